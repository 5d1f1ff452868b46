"""From a picture's bytes to the numbers that an encoder takes."""

from __future__ import annotations

import importlib.util
import io
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from perdure_runtime.errors import Undecodable

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
SUFFIXES = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
    "GIF": (".gif",),
    "BMP": (".bmp",),
    "TIFF": (".tif", ".tiff"),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "HEIF": (".heic", ".heif"),
}
"""Naming the decoders keeps a disguised file from rare ones, such as EPS, which runs a program."""

DIM = "A 16-bit picture is nearly black, as it is if its camera has only 10 or 12 bits."

_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_LARGEST_LEVEL = 258, 262, 281
_WHITE, _DIM_WHITE = 2**16 - 1, 2**12 - 1
_LONGEST_SIDE_RATIO = 32


@cache
def _decoders() -> tuple[str, ...]:
    from PIL import Image as pillow

    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    pillow.init()
    # Pillow warns from 89 megapixels. MAX_PIXELS is the limit here.
    warnings.filterwarnings("ignore", category=pillow.DecompressionBombWarning)
    return tuple(name for name in SUFFIXES if name in pillow.OPEN)


def decode(
    picture: bytes | Image | np.ndarray, bit_depth: int | None = None, roughly: bool = False
) -> Image:
    """The picture upright and in RGB, as a viewer shows it.

    `bit_depth` is the number of bits in use in a 16-bit picture that declares none. Without it, one
    that seems to use 12 or fewer comes out nearly black, with `info["dim"]` set. `roughly` is
    quicker, and only shows whether it can be decoded.
    """
    from PIL import Image as pillow
    from PIL import UnidentifiedImageError

    content = picture if isinstance(picture, bytes) else b""
    try:
        if isinstance(picture, bytes):
            image: Image = pillow.open(io.BytesIO(content), formats=_decoders())
        else:
            image = pillow.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        if image.width * image.height > MAX_PIXELS:
            raise pillow.DecompressionBombError
        if not image.width * image.height:
            raise ValueError("it has no pixels")
        if roughly and content:
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
        white = _declared_white(image, content) or (bit_depth and 2**bit_depth - 1)
        is_negative = getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == 0
        is_deep_colour = bool(content) and image.mode in ("RGB", "RGBA") and _has_16_bits(image)
        image = _upright(image.copy() if image is picture else image)  # The caller's is left alone.
        if image.mode.startswith(("I", "F")):  # Plain conversion would clip these at 255.
            return _from_levels(
                np.asarray(image), white, image.info.get("transparency"), is_negative
            )
        if (
            is_deep_colour
            and 0 < np.asarray(image)[..., :3].max() <= min(white or _DIM_WHITE, 32_767) // 256 + 1
        ):
            low = np.asarray(_upright(_low_bytes(content)))
            return _from_levels(np.asarray(image).astype(np.uint16) << 8 | low, white)
        return _in_rgb(image)
    except Undecodable:
        raise
    except pillow.DecompressionBombError as error:
        raise Undecodable(f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        reason = "not a picture" if content else "empty file"
        if content[4:11] in _HEIC_BRANDS:
            reason = "HEIC needs `pip install pillow-heif`"
        raise Undecodable(reason) from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        raise Undecodable(f"damaged: {error}") from error


def _upright(image: Image) -> Image:
    from PIL import ImageOps

    image.load()
    # Pillow turns the picture and then writes its EXIF anew, which fails on an odd tag.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _layouts(image: Image) -> list[tuple[Any, ...]]:
    """For each tile that is yet to be decoded, its raw mode and then its decoder's settings."""
    return [
        one[3] if isinstance(one[3], tuple) else (one[3],) for one in getattr(image, "tile", ())
    ]


def _has_16_bits(image: Image) -> bool:
    layout = [*_layouts(image), ("",)][0]
    return bool(re.search(";16[BLN]", str(layout[0]))) or (
        image.format == "PPM" and layout[-1] == _WHITE
    )


def _low_bytes(content: bytes) -> Image:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    from PIL import Image as pillow

    image: Any = pillow.open(io.BytesIO(content), formats=_decoders())
    for at, (mode, *settings) in enumerate(_layouts(image)):
        if not re.fullmatch("RGB[AX]?;16[BLN]", mode):
            raise Undecodable("16 bits, and nearly black; save it as a PNG or TIFF file in RGB")
        is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
        tile, swapped = image.tile[at], mode[:-1] + "BL"[is_big]
        image.tile[at] = tile._replace(args=(swapped, *settings) if settings else swapped)
    return cast("Image", image)


def _declared_white(image: Image, content: bytes) -> int | None:
    """The level of white, if a file says that it uses fewer than 16 bits."""
    white = _WHITE
    if tags := getattr(image, "tag_v2", None):
        white = 2 ** min(tags.get(_TIFF_BITS, (16,))[0], 16) - 1
        # Some programs give the camera's largest level here, and others the picture's brightest.
        if (largest := int(np.max(tags.get(_TIFF_LARGEST_LEVEL, white)))) & (largest + 1) == 0:
            white = min(white, largest)
    elif image.format == "PNG" and (at := content.find(b"sBIT", 0, content.find(b"IDAT"))) > 0:
        white = 2 ** content[at + 4] - 1
    elif image.format == "PPM" and any(
        255 < one[-1] < _WHITE for one in _layouts(image) if len(one) == 2
    ):
        return _WHITE  # Pillow has stretched its levels already.
    return white if white < _WHITE else None


def _from_levels(
    levels: np.ndarray, white: int | None, clear: object = None, is_negative: bool = False
) -> Image:
    """A picture from floats, or from 16 bits of which `white` is the highest level in use."""
    from PIL import Image as pillow

    colours = levels[..., :3] if levels.ndim == 3 else levels
    brightest, full = colours.max(), 1 if levels.dtype.kind == "f" else _WHITE
    if not (colours.min() >= 0 and brightest <= full):
        raise ValueError(f"its levels lie outside 0 to {full:,}")
    is_dim = not white and full > 1 and 0 < brightest <= _DIM_WHITE
    # Levels past the stated depth have been stretched to 16 bits, as PNG's standard asks.
    white = min(white, full) if white and brightest <= white else full
    pixels = np.rint((white - colours if is_negative else colours) * (255 / white)).astype(np.uint8)
    if levels.ndim == 2:
        pixels[levels == clear] = 255
    elif levels.shape[2] == 4:
        opaque = white if levels[..., 3].max() <= white else full
        pixels = np.dstack([pixels, np.rint(levels[..., 3] * (255 / opaque)).astype(np.uint8)])
    return _in_rgb(pillow.fromarray(pixels), bool(is_dim))


def _in_rgb(image: Image, is_dim: bool = False) -> Image:
    from PIL import Image as pillow

    if image.has_transparency_data:
        paper = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info["dim"] = is_dim
    return image


def without_far_ends(image: Image) -> Image:
    """Enlarging the short side of a thin strip would take gigabytes, and its middle is enough."""
    width, height = (min(side, _LONGEST_SIDE_RATIO * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    is_whole = (width, height) == image.size
    return image if is_whole else image.crop((left, top, left + width, top + height))


@dataclass(frozen=True)
class Preparation:
    """An encoder's preprocessing, in plain numbers.

    Attributes:
        side: of the square that the encoder sees.
        fit: `stretch` resizes both sides to `resize`, and `short side` only the shorter, with the
            other in proportion; the middle `side` pixels are then kept. `middle` resizes the
            largest square in the middle to `side`.
        filter: Pillow's name for the resampling, in lower case.
        rounding: of the offset of the part that is kept: `down`, or to the `even` neighbour.
        mean, std: for each channel, of levels from 0 to 1. One channel means grey.
        flip: whether the channels are put in the order BGR first.
    """

    side: int
    fit: Literal["stretch", "short side", "middle"]
    resize: int
    filter: str
    rounding: Literal["down", "even"]
    mean: Sequence[float]
    std: Sequence[float]
    flip: bool = False

    def square(self, image: Image) -> Image:
        from PIL import Image as pillow
        from PIL import ImageOps

        resampling = pillow.Resampling[self.filter.upper()]
        if self.fit == "stretch":
            size = [self.resize] * 2
        else:
            image = without_far_ends(image)
            size = [int(self.resize * length / min(image.size)) for length in image.size]
        if self.fit == "middle":
            return ImageOps.fit(image, (self.side, self.side), resampling)
        rounded = round if self.rounding == "even" else int
        left, top = (rounded((length - self.side) / 2) for length in size)
        resized = image.resize((size[0], size[1]), resampling)
        return resized.crop((left, top, left + self.side, top + self.side))

    def __call__(self, image: Image) -> np.ndarray:
        """float32 [channels, side, side], for an RGB picture."""
        square = self.square(image.convert("L") if len(self.mean) == 1 else image)
        levels = np.atleast_3d(np.asarray(square, np.float32))[..., :: -1 if self.flip else 1] / 255
        mean, std = np.array([self.mean, self.std], np.float32)
        pixels: np.ndarray = ((levels - mean) / std).transpose(2, 0, 1)
        return pixels
