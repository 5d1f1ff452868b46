"""Data sets for `perdure run`: from disk, and by name from a server on this machine."""

import gzip
import hashlib
import io
import struct
import tarfile
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from inputs.samples import class_folders, noise, picture, read, write
from perdure.bench.data import downloads
from perdure.bench.loading import load_dataset
from perdure.data.cache import cache_folder
from perdure.errors import PerdureError, PerdureWarning


def idx_files(rows=6, side=4):
    """Each pixel is ten times its picture's label."""
    files = {}
    for split, count in (("train", rows), ("t10k", 3)):
        labels = (np.arange(count) % 3).astype(np.uint8)
        pixels = (10 * labels).repeat(side * side).tobytes()
        files[f"{split}-images-idx3-ubyte"] = struct.pack(">4I", 2051, count, side, side) + pixels
        files[f"{split}-labels-idx1-ubyte"] = struct.pack(">2I", 2049, count) + labels.tobytes()
    return files


def zipped(files):
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()}


def saved(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def tar_of(files, *special):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for member in special:
            archive.addfile(member)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def assert_is_the_idx_sample(data):
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 1, 2, 0, 1, 2], [0, 1, 2])
    assert (data.image_shape, data.x_train.dtype) == ((4, 4), np.float32)
    np.testing.assert_allclose(
        data.x_train * 255, np.tile(10 * data.y_train[:, None], 16), atol=1e-4
    )


def test_digits_are_all_there_once():
    data, digits = load_dataset("digits"), load_digits()
    ours = np.c_[np.r_[data.x_train, data.x_test] * 16, np.r_[data.y_train, data.y_test]]
    assert sorted(ours.tolist()) == sorted(np.c_[digits.data, digits.target].tolist())
    assert (data.image_shape, len(set(data.y_test))) == ((8, 8), 10)


@pytest.mark.parametrize("form", [dict, zipped])
@pytest.mark.parametrize("inside", ["", "raw"])
def test_idx_folders(tmp_path, form, inside):
    saved(tmp_path / inside, form(idx_files()))
    assert_is_the_idx_sample(load_dataset(tmp_path))


@pytest.mark.parametrize("form", [dict, zipped])
def test_a_cut_or_missing_idx_file_is_named(tmp_path, form):
    files = form(idx_files())
    name = next(iter(files))
    with pytest.raises(PerdureError, match=f"{name} is (cut short|damaged)"):
        load_dataset(saved(tmp_path, files | {name: files[name][:-5]}))
    (tmp_path / name).unlink()
    with pytest.raises(PerdureError, match="lacks train-images"):
        load_dataset(tmp_path)


def test_loading_idx_takes_little_more_than_the_result(tmp_path):
    saved(tmp_path, zipped(idx_files(rows=3000, side=28)))
    tracemalloc.start()
    try:
        data = load_dataset(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.4 * data.x_train.nbytes


def test_npz_labels_are_matched_by_name(tmp_path):
    x = np.array([[0.5, -3], [1, 2], [7, 300]], np.float16)
    np.savez(tmp_path / "f.npz", x_train=x, y_train=[100, -1, 7], x_test=x[:2], y_test=[7.0, 100.0])
    data = load_dataset(tmp_path / "f.npz")
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([2, 0, 1], [1, 2])
    assert (data.name, data.image_shape, data.x_train.tolist()) == ("f", None, x.tolist())


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"y_test": [5]}, {}, "no training rows: 5"),
        ({"x_test": [[1.0, 2.0]]}, {}, "shape"),
        ({"x_train": [[np.nan]]}, {}, "nan"),
        ({"y_train": np.array(["a"], object)}, {}, "pickle"),
        ({}, {"encoder": "resnet18"}, "features, not pictures"),
    ],
)
def test_a_wrong_npz_is_refused(tmp_path, changes, options, message):
    arrays = {"x_train": [[1.0]], "y_train": [0], "x_test": [[1.0]], "y_test": [0]}
    np.savez(tmp_path / "f.npz", **arrays | changes)
    with pytest.raises(PerdureError, match=message):
        load_dataset(tmp_path / "f.npz", **options)


def test_a_mistyped_name_lists_the_choices():
    with pytest.raises(PerdureError, match=r"Did you mean 'mnist'.*digits, mnist.*cub200"):
        load_dataset("mnits")


def test_picture_folders_are_encoded_once(tmp_path, timm_encoder, encoded_pictures):
    class_folders(tmp_path / "train", ["ant", "cat", "dog"])
    class_folders(tmp_path / "Test", ["cat", "dog"], each=1, seed=1)
    write(tmp_path / "train" / "cat" / "0a.jpg", b"")
    with pytest.warns(PerdureWarning, match="0a.jpg"):
        first = load_dataset(tmp_path, timm_encoder)
    assert (first.y_train.tolist(), first.y_test.tolist()) == ([0, 0, 1, 1, 2, 2], [1, 2])
    (tmp_path / "train" / "cat" / "0a.jpg").unlink()
    encoded_pictures.clear()
    assert load_dataset(tmp_path, timm_encoder).fingerprint == first.fingerprint
    assert not encoded_pictures
    np.testing.assert_array_equal(
        first.x_test, read(tmp_path / "Test", encoder=timm_encoder, crop=True).features
    )


def test_pictures_of_several_sizes_need_a_size_to_serve_as_pixels(tmp_path):
    class_folders(tmp_path, ["train/cat", "test/cat"])
    picture(tmp_path / "train" / "cat" / "wide.png", width=60)
    with pytest.raises(PerdureError, match="--image-size"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, image_size=8).image_shape == (8, 8, 3)


@pytest.fixture
def server(monkeypatch):
    """Serves `server.files`, or misbehaves as `server.fault` says."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            content = (
                b"<html>Sign in</html>" if served.fault == "HTML" else served.files[self.path[1:]]
            )
            if served.fault != "silence":
                self.send_response(403 if served.fault == "403" else 200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                is_half = served.fault in ("half", "stall")
                self.wfile.write(content[: len(content) // 2] if is_half else content)
            if served.fault in ("silence", "stall"):
                ended.wait(20)

        def log_message(self, *_):
            pass

    def offer(name, files):
        served.files = files
        address = f"http://127.0.0.1:{served.server_port}"
        checksums = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        entry = {f"{address}/{file}": f"sha256:{checksum}" for file, checksum in checksums.items()}
        monkeypatch.setitem(downloads.DOWNLOADS, name, entry)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.fault, served.offer = [], None, offer
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        ended.set()
        served.shutdown()


def test_a_name_is_downloaded_once_and_a_damaged_copy_again(server):
    server.offer("mnist", zipped(idx_files()))
    for _ in range(2):
        assert_is_the_idx_sample(load_dataset("mnist"))
    assert len(server.requests) == 4
    write(cache_folder() / "data" / "mnist" / "t10k-labels-idx1-ubyte.gz", "damaged")
    assert_is_the_idx_sample(load_dataset("mnist"))
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("403", "403"),
        ("HTML", "wrong checksum"),
        ("half", "IncompleteRead|wrong checksum"),
        ("silence", "timed out"),
        ("stall", "timed out"),
    ],
)
def test_a_failed_download_says_where_to_put_the_file(server, monkeypatch, fault, cause):
    server.offer("kmnist", files := zipped(idx_files()))
    server.fault = fault
    if cause == "timed out":
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.3)
    with pytest.raises(PerdureError, match=cause) as refusal:
        load_dataset("kmnist")
    folder = cache_folder() / "data" / "kmnist"
    assert f"save it as {folder / next(iter(files))}" in str(refusal.value)
    assert all(path.suffix == ".lock" for path in folder.iterdir())
    saved(folder, files)
    assert_is_the_idx_sample(load_dataset("kmnist"))


def test_cifar100_by_name_equals_its_pictures_in_folders(tmp_path, server, timm_encoder):
    files = {}
    for split, seed in (("train", 0), ("test", 1)):
        pictures = [noise([seed, label], 32, 32) for label in range(2)]
        records = [
            bytes([19, at]) + p.transpose(2, 0, 1).tobytes() for at, p in enumerate(pictures)
        ]
        files[f"cifar-100-binary/{split}.bin"] = b"".join(records)
        for name, pixels in zip(("apple", "fish"), pictures, strict=True):
            Image.fromarray(pixels).save(write(tmp_path / split / name / "0.png", b""))
    server.offer("cifar100", {"cifar.tar.gz": tar_of(files)})
    for encoder in (None, timm_encoder):
        by_name, local = (load_dataset(data, encoder, 32) for data in ("cifar100", tmp_path))
        assert by_name.fingerprint == local.fingerprint
    assert len(server.requests) == 1


def test_cub200_follows_its_official_split(tmp_path, server):
    files = {
        "images.txt": b"1 001.Auk/a.png\n2 001.Auk/b.png\n3 002.Tern/c.png\n4 002.Tern/d.png\n",
        "image_class_labels.txt": b"1 1\n2 1\n3 2\n4 2\n",
        "train_test_split.txt": b"1 0\n2 1\n3 1\n4 0\n",
    }
    for seed, name in enumerate(["001.Auk/a", "001.Auk/b", "002.Tern/c", "002.Tern/d"]):
        files[f"images/{name}.png"] = picture(tmp_path / "p.png", seed).read_bytes()
    server.offer("cub200", {"cub.tgz": tar_of({f"CUB_200_2011/{n}": c for n, c in files.items()})})
    for data in (load_dataset("cub200"), load_dataset(saved(tmp_path / "copy", files))):
        assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 1], [0, 1])
        np.testing.assert_array_equal(
            np.rint(data.x_test * 255), [noise(s).ravel() for s in (0, 3)]
        )


@pytest.mark.parametrize("escape", ["parent", "absolute", tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, escape):
    if isinstance(escape, bytes):
        link = tarfile.TarInfo("link")
        link.type, link.linkname = escape, str(tmp_path)
        content = tar_of({"link/outside": b"x"}, link)
    else:
        name = "../outside" if escape == "parent" else str(tmp_path / "outside")
        content = tar_of({"fine": b"x", name: b"x"})
    with pytest.raises(PerdureError, match="Refused to unpack"):
        downloads.unpack(write(tmp_path / "a.tgz", content), tmp_path / "unpacked")
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == ["a.tgz"]
