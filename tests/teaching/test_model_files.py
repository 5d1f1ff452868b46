"""What a model file holds, and that a damaged or hostile one is refused."""

import errno
import hashlib
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import safe_open

from perdure import methods
from perdure.errors import PerdureError
from perdure.estimator import ContinualClassifier
from perdure.model import Model
from teaching.lessons import arrays, blobs, forge, same_state, stored, table

FIXTURES = Path(__file__).with_name("format_1")


@pytest.fixture
def path(tmp_path):
    ContinualClassifier(width=8).fit(*blobs({"a": 5, "b": 5}, features=3)).save(tmp_path / "m")
    return tmp_path / "m"


@pytest.mark.parametrize("name", ["exact", "network"])
def test_a_file_of_format_1_still_predicts_and_learns(name, tmp_path):
    """The files are fixed for good. They knew `bee`, which was dropped."""
    expected = json.loads((FIXTURES / "probabilities.json").read_text())[name]
    model = Model.load(FIXTURES / f"{name}.perdure")
    assert model.classes == ["ant", "café"]
    np.testing.assert_allclose(model.predict_proba(FIXTURES / "rows.csv"), expected, atol=1e-9)
    model.learn(lesson := table(tmp_path / "new.csv", {"dog": 20}))
    assert model.predict(lesson) == ["dog"] * 20


@pytest.mark.parametrize("name", ["exact", "fecam", "multi-label", "network"])
def test_a_file_of_format_2_still_predicts_and_learns(name):
    """The files are fixed for good. They learnt rows.jsonl, which has gaps and categories."""
    folder = FIXTURES.with_name("format_2")
    expected = json.loads((folder / "probabilities.json").read_text())[name]
    model = Model.load(folder / f"{name}.perdure")
    np.testing.assert_allclose(model.predict_proba(folder / "rows.jsonl"), expected, atol=1e-9)
    dogs = [{"legs": 4, "grams": 9000 + n, "coat": "fur", "label": "dog"} for n in range(20)]
    assert model.learn(dogs).added == {"dog": 20}
    assert model.predict(dogs[:1]) in (["dog"], [["dog"]])


def test_the_documented_format_is_enough_to_check_a_file_and_to_predict(path):
    model = ContinualClassifier("exact:feature_map=relu", width=8)
    model.fit(*blobs({"a": 5, "b": 5}, features=3)).save(path)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    t = safetensors.numpy.load_file(path)
    each = json.loads(metadata["tensors"])
    assert each.keys() == t.keys()
    for name in t:
        about = f"\n{name} {t[name].dtype} {list(t[name].shape)}\n".encode()
        assert each[name] == hashlib.sha256(about + t[name].tobytes()).hexdigest()
    assert (metadata["format"], metadata["version"]) == ("perdure", "3")
    whole = hashlib.sha256(("3" + metadata["model"] + metadata["tensors"]).encode())
    assert metadata["checksum"] == whole.hexdigest()

    x = blobs({"a": 3, "b": 3}, seed=1, features=3)[0]
    levels = np.frombuffer(hashlib.shake_128(b"perdure random layer 0").digest(4 * 8), np.uint8)
    r = (levels.reshape(4, 8) - 127.5) / np.sqrt((256**2 - 1) / 12)
    z = 3 * np.arcsinh((x - t["scaling.centre"]) * t["scaling.gain"] / 3)
    phi = np.hstack([np.maximum(z @ r[:3] / np.sqrt(3) + 2 * r[3], 0), z])
    nearest = (((z @ t["novelty.whitener"])[:, None] - t["novelty.means"]) ** 2).sum(2).min(1)
    damping = 0.02 + 0.98 / (1 + ((1 + nearest) / (1 + t["novelty.usual"][0])) ** 6 / 256)
    odds = np.exp(((phi @ t["weight"].T + t["bias"]) * t["scale"] + t["shift"]) * damping[:, None])
    probabilities = ContinualClassifier.load(path).predict_proba(x)
    np.testing.assert_allclose(probabilities, odds / odds.sum(1, keepdims=True))


def test_every_cut_file_is_refused(path):
    content = path.read_bytes()
    for length in [*range(20), *np.random.default_rng(0).integers(len(content), size=200), -1]:
        path.write_bytes(content[:length])
        with pytest.raises(PerdureError, match="damaged"):
            Model.load(path)


@pytest.mark.parametrize("settings", [{"width": 8}, {"head": "mlp", "method": "er", "hidden": 4}])
def test_every_flipped_bit_is_refused(settings, path):
    ContinualClassifier(**settings).fit(*blobs({"a": 5, "b": 5}, features=3)).save(path)
    content, random = path.read_bytes(), np.random.default_rng(0)
    for bit in [*range(64), *random.integers(8 * len(content), size=500)]:
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        with pytest.raises(PerdureError, match=r"damaged|newer"):
            Model.load(path)


def test_a_newer_format_is_named(path):
    safetensors.torch.save_file({"x": torch.zeros(1)}, path, {"format": "perdure", "version": "4"})
    with pytest.raises(PerdureError, match="format 4, which is newer"):
        Model.load(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_are_refused_and_a_pickle_is_not_run(path, tmp_path):
    deep = b"[" * 100_000
    for content in (
        pickle.dumps(Trap(tmp_path / "ran")),
        b"a,b\n1,2\n",
        (2**62).to_bytes(8, "little") + b"{}",
        len(deep).to_bytes(8, "little") + deep,
        safetensors.torch.save({"x": torch.zeros(1)}, {"format": "pt"}),
    ):
        path.write_bytes(content)
        with pytest.raises(PerdureError, match="not a perdure model"):
            Model.load(path)
    assert not (tmp_path / "ran").exists()


FORGERIES = {
    "a huge width": lambda r, t: r["settings"].update(width=10**9),
    "a width that the tensors lack": lambda r, t: r["settings"].update(width=16_000),
    "a huge network": lambda r, t: r["settings"].update(head="hcn", hidden=8_000),
    "many features": lambda r, t: r["input"].update(n_features=60_000),
    "a module as the method": lambda r, t: r["settings"].update(head="mlp", method="os:system"),
    "more labels than outputs": lambda r, t: r["labels"].append("c"),
    "one label twice": lambda r, t: r.update(labels=["a", "a"]),
    "mixed labels": lambda r, t: r.update(labels=["a", 1]),
    "all dropped": lambda r, t: r.update(dropped=["a", "b"]),
    "a wrong history": lambda r, t: t.update(history=t["history"][:-1]),
    "a row of no lesson": lambda r, t: t["record.lesson"].fill_(7),
    "a row of no label": lambda r, t: t["record.label"].fill_(7),
    "a short record": lambda r, t: t.update({"record.weight": t["record.weight"][1:]}),
    "an old name of no class": lambda r, t: r.update(aliases={"x": "y"}),
    "a missing tensor": lambda r, t: t.pop("scatter"),
    "a short tensor": lambda r, t: t.update(scatter=t["scatter"][1:]),
    "another type": lambda r, t: t.update(bias=t["bias"].half()),
    "a NaN": lambda r, t: t["weight"][0].fill_(torch.nan),
    "a negative count": lambda r, t: t["counts"].neg_(),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_file_is_refused_before_a_learner_is_built(forgery, path, monkeypatch):
    forge(path, FORGERIES[forgery])
    monkeypatch.setattr(torch.nn.Module, "__init__", lambda self: pytest.fail("It was built."))
    with pytest.raises(PerdureError, match="damaged"):
        Model.load(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda r, t: t["method.tasks"].fill_(10**12),
        lambda r, t: t["method.y"].fill_(5),
        lambda r, t: t.update({"method.x": t["method.x"][:, 1:]}),
        lambda r, t: t.pop("method.x"),
        lambda r, t: t["tasks"].fill_(-3),
    ],
)
def test_a_forged_memory_is_refused(change, path):
    ContinualClassifier("mlp", "gem", epochs=1).fit(*blobs({"a": 5, "b": 5})).save(path)
    forge(path, change)
    with pytest.raises(PerdureError, match="damaged"):
        Model.load(path)


def test_a_method_from_another_package_may_keep_what_it_likes(path, monkeypatch):
    class Tallying(methods.Method):
        def end(self, network, task):
            network.state[f"labels of {network.task}"] = task.y

    monkeypatch.setitem(methods.METHODS, "tallying", Tallying)
    model = ContinualClassifier("mlp", "tallying", epochs=1).fit(*blobs({"a": 2}))
    model.partial_fit(*blobs({"b": 3})).save(path)
    ContinualClassifier.load(path).save(path)
    assert stored(path)[1]["method.labels of 1"].tolist() == [[1, 1, 1]]


def test_no_odd_value_in_the_record_gives_a_traceback(path):
    content, record, refusals = path.read_bytes(), stored(path)[0], 0
    parts = [lambda r: r, lambda r: r["settings"], lambda r: r["input"], lambda r: r["calibration"]]
    for part in parts:
        for key in part(record):
            for value in (None, -1, 1e999, True, "\ud800", [[]], {"a": None}):
                path.write_bytes(content)
                forge(path, lambda r, t: part(r).update({key: value}))  # noqa: B023
                try:
                    model = Model.load(path)
                except PerdureError:
                    refusals += 1
                else:
                    assert json.dumps(model.info())
                    assert model.classifier.predict(blobs({"b": 1}, features=3)[0]) == ["b"]
    assert refusals > 100


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_link_and_a_mode_survive_a_save(path, tmp_path):
    umask = os.umask(0)
    os.umask(umask)
    assert path.stat().st_mode & 0o777 == 0o666 & ~umask
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    with Model.editing(link) as model:
        model.rename("a", "c")
    assert link.is_symlink()
    assert Model.load(path).classes == ["b", "c"]
    assert {p.stat().st_mode & 0o777 for p in (path, tmp_path / "m.previous")} == {0o640}


def test_a_full_disk_leaves_the_model_and_its_previous_version(perdure, tmp_path, monkeypatch):
    for label in "ab":
        perdure("learn", "m", arrays(tmp_path / f"{label}.npz", {label: 5}), "--width", 8)
    lesson, write = arrays(tmp_path / "c.npz", {"c": 5}), Path.write_bytes

    def fill_up(file, content):
        write(file, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    perdure("learn", "m", lesson, refused="No space left on device")


def test_the_previous_version_is_kept_without_hard_links(path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", unsupported)
    Model.load(path).drop("a").save(path)
    assert Model.revert(path).classes == ["a", "b"]


def test_saving_and_loading_changes_nothing(path, tmp_path):
    Model.load(path).save(tmp_path / "copy")
    assert same_state(path, tmp_path / "copy")
    assert stored(path)[0] == stored(tmp_path / "copy")[0]
