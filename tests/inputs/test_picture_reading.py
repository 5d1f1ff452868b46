"""Pictures are read as a viewer shows them, and folders give no phantom class."""

import importlib.util

import numpy as np
import pytest
from PIL import Image

from inputs.samples import class_folders, noise, picture, read, write
from perdure.data.pictures import read_pixels
from perdure.errors import PerdureError

# How a camera stores an upright picture under each EXIF orientation.
AS_STORED = {
    1: lambda p: p,
    2: lambda p: p[:, ::-1],
    3: lambda p: p[::-1, ::-1],
    4: lambda p: p[::-1],
    5: lambda p: p.swapaxes(0, 1),
    6: lambda p: np.rot90(p),
    7: lambda p: p[::-1, ::-1].swapaxes(0, 1),
    8: lambda p: np.rot90(p, -1),
}


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_every_orientation_comes_out_upright(tmp_path, orientation, suffix):
    upright = noise(0, 2, 3).repeat(16, 0).repeat(16, 1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.ascontiguousarray(AS_STORED[orientation](upright)))
    exact = {"quality": 100, "subsampling": 0} if suffix == ".jpg" else {}
    stored.save(path := tmp_path / f"p{suffix}", exif=exif, **exact)
    np.testing.assert_allclose(read_pixels(path), upright, atol=3)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("CMYK", (255, 0, 0, 0), "p.jpg", (0, 255, 255)),
        ("P", (200, 10, 30), "p.gif", (200, 10, 30)),
        ("L", 90, "p.png", (90, 90, 90)),
        ("1", 1, "p.bmp", (255, 255, 255)),
        ("I;16", 257 * 100, "p.png", (100, 100, 100)),
        ("I;16", 257 * 100, "p.tiff", (100, 100, 100)),
        ("F", 0.2, "p.tiff", (51, 51, 51)),
        ("RGBA", (0, 0, 0, 0), "p.png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "p.png", (255, 204, 204)),
        ("LA", (0, 0), "p.png", (255, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_that_is_seen(tmp_path, mode, colour, name, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    np.testing.assert_allclose(read_pixels(tmp_path / name), np.full((8, 8, 3), expected), atol=1)


def test_a_transparent_palette_entry_is_white(tmp_path):
    Image.new("P", (2, 2), (0, 0, 0)).save(tmp_path / "p.png", transparency=0)
    assert read_pixels(tmp_path / "p.png").min() == 255


def test_clutter_makes_no_class_and_is_counted(tmp_path, timm_encoder):
    root = class_folders(
        tmp_path / "pets", ["cat", "dog", ".ipynb_checkpoints", "__MACOSX"], each=1
    )
    picture(root / "cat" / "holiday" / "A.JPG")
    picture(root / "loose.png")
    write(root / "cat" / "._0.jpg", "resource fork")
    write(root / "dog" / "notes.txt", "good dog")
    (root / "fish").mkdir()
    (root / "dog" / "again").symlink_to(root)
    got = read(root, encoder=timm_encoder)
    assert got.labels == ["cat", "cat", "dog"]
    for count in (
        "hidden and system files (3)",
        "not pictures (1)",
        "no pictures (1)",
        "links that loop (1)",
        "in no class folder (1)",
    ):
        assert count in got.said


def test_the_outer_folder_of_a_data_set_is_not_two_classes(tmp_path):
    class_folders(tmp_path, ["train/cat", "test/cat"])
    with pytest.raises(PerdureError, match=r"test/ and train/: parts of a data set.*train\."):
        read(tmp_path)


def test_a_class_may_be_called_train(tmp_path, timm_encoder):
    folder = class_folders(tmp_path, ["bus", "train"], each=1)
    assert read(folder, encoder=timm_encoder).labels == ["bus", "train"]


def test_loose_pictures_can_be_predicted_but_not_learnt(tmp_path, timm_encoder):
    path = picture(tmp_path / "p.png")
    for data in (tmp_path, path):
        assert read(data, encoder=timm_encoder, label_use="ignored").cells == [[str(path)]]
        with pytest.raises(PerdureError, match=r"folder (for each class|of its own)"):
            read(data, encoder=timm_encoder)


def test_bad_pictures_are_named_and_rows_stay_aligned(tmp_path, timm_encoder):
    good = [picture(tmp_path / f"{at}.jpg", at) for at in range(3)]
    cut = write(tmp_path / "cut.jpg", good[0].read_bytes()[:1200])
    empty = write(tmp_path / "empty.jpg", b"")
    heic = write(tmp_path / "phone.HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    paths = [cut, good[0], empty, good[1], heic, tmp_path / "gone.png", good[2]]
    got = read(paths, labels=list("abcdefg"), encoder=timm_encoder)
    assert got.usable == [False, True, False, True, False, False, True]
    assert (got.labels, got.cells) == (["b", "d", "g"], [[str(path)] for path in paths])
    alone = [read([path], labels=["x"], encoder=timm_encoder).features[0] for path in good]
    np.testing.assert_array_equal(got.features, alone)
    for named in ("(4)", "cut.jpg (damaged", "empty.jpg (empty file", "gone.png (no such file"):
        assert named in got.said
    assert "pip install pillow-heif" in got.said or importlib.util.find_spec("pillow_heif")
    with pytest.raises(PerdureError, match=r"No picture could be read.*cut\.jpg"):
        read([cut], labels=["x"], encoder=timm_encoder)


def test_postscript_under_a_pictures_name_is_not_opened(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "p.jpg", format="EPS")
    with pytest.raises(PerdureError, match="not a picture"):
        read_pixels(tmp_path / "p.jpg")


def test_a_list_of_file_names_is_not_taken_for_texts(tmp_path, timm_encoder, text_encoder):
    names = [str(picture(tmp_path / f"{at}.png", at)) for at in range(2)]
    names.append(str(write(tmp_path / "Thumbs.db", "x")))
    assert read(names, labels=list("abc"), encoder=timm_encoder).labels == ["a", "b"]
    for_text = read(["hello"], labels=["x"], encoder=text_encoder).description
    with pytest.raises(PerdureError, match="takes text"):
        read(names, known=for_text, label_use="ignored")
    assert read(["I cannot open scan.png"], known=for_text, label_use="ignored").usable == [True]


def test_a_thin_strip_is_encoded_from_its_middle(tmp_path, timm_encoder):
    strip = np.zeros((1, 200_000, 3), np.uint8)
    strip[:, 99_000:101_000] = 200
    Image.fromarray(strip).save(tmp_path / "strip.png")
    Image.new("RGB", (9, 9), (200, 200, 200)).save(tmp_path / "square.png")
    square, thin = read(tmp_path, encoder=timm_encoder, crop=True, label_use="ignored").features
    np.testing.assert_allclose(thin, square, atol=1e-5)
