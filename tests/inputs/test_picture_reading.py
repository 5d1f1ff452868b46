"""Pictures are read as a viewer shows them, and folders give no phantom class."""

import importlib.util
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from inputs.samples import class_folders, noise, picture, read, write
from perdure.data.pictures import read_pixels
from perdure.errors import PerdureError
from perdure_runtime.errors import Undecodable
from perdure_runtime.pictures import decode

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


def deep_png(levels):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def deep_tiff(levels, packed=False, **more):
    height, width, channels = np.atleast_3d(levels).shape
    body = levels.astype("<u2").tobytes()
    body = zlib.compress(body) if packed else body
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 273: 8, 277: channels}
    tags |= {262: more.get("photometric", 2 if channels == 3 else 1), 279: len(body)}
    tags |= {281: more["largest"]} if "largest" in more else {}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory


COLOUR = noise(0, 6, 8)
GREY = COLOUR[..., 0] // 2


def in_bits(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(">u2")


@pytest.mark.parametrize(
    ("content", "bit_depth", "twin"),
    [
        (deep_png(in_bits(COLOUR, 16)), None, COLOUR),
        (deep_png(in_bits(COLOUR, 12)), 12, COLOUR),
        (deep_png(np.dstack([in_bits(COLOUR, 12), np.full((6, 8), 65_535)])), 12, COLOUR),
        (deep_tiff(in_bits(COLOUR, 12)), 12, COLOUR),
        (deep_tiff(in_bits(COLOUR, 10), packed=True), 10, COLOUR),
        (deep_tiff(in_bits(COLOUR, 12), largest=4_095), None, COLOUR),
        (deep_tiff(in_bits(255 - GREY, 16), photometric=0), None, GREY),
        (deep_tiff(in_bits(255 - GREY, 16), packed=True, photometric=0), None, GREY),
        (deep_tiff(in_bits(GREY, 16), largest=int(in_bits(GREY, 16).max())), None, GREY),
        (b"P5 8 6 4095 " + in_bits(GREY // 9, 12).tobytes(), 12, GREY // 9),
        (b"P5 8 6 65535 " + in_bits(GREY, 12).tobytes(), 12, GREY),
    ],
    ids=range(11),
)
def test_a_deep_picture_is_read_as_its_8_bit_twin(content, bit_depth, twin):
    image = decode(content, bit_depth)
    expected = np.broadcast_to(np.atleast_3d(twin), (6, 8, 3))
    np.testing.assert_allclose(np.asarray(image).astype(int), expected, atol=1)
    assert not image.info["dim"]


def test_deep_colour_that_is_nearly_black_is_noticed_or_refused():
    assert decode(deep_png(in_bits(COLOUR, 12))).info["dim"]
    with pytest.raises(Undecodable, match="nearly black"):
        decode(b"P6 8 6 65535 " + in_bits(COLOUR, 12).tobytes())


def test_an_odd_exif_tag_does_not_stop_a_picture_from_being_turned(tmp_path):
    # The orientation, and then a resolution as text where a fraction belongs.
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 4, b"n/a")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(np.rot90(COLOUR)).save(path := tmp_path / "p.png", exif=exif)
    with pytest.raises((TypeError, ValueError, struct.error)):
        ImageOps.exif_transpose(Image.open(path))
    np.testing.assert_array_equal(read_pixels(path), COLOUR)
