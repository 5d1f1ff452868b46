"""Decoding one picture, upright and in RGB."""

from __future__ import annotations

import importlib.util
import io
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from perdure.errors import PerdureError, import_extra
from perdure.inputs.limits import MAX_IMAGE_PIXELS
from perdure.inputs.notices import Notices

if TYPE_CHECKING:
    from PIL.Image import Image

Picture = Path | np.ndarray
"""A file, or uint8 pixels [height, width] or [height, width, 3]."""

# Naming the decoders keeps a disguised file from rare ones, such as EPS, which runs a program.
_SUFFIXES = {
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
PICTURE_SUFFIXES = frozenset(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")


class UnreadablePicture(PerdureError):
    """One picture cannot be decoded. Its neighbours may be fine."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}.")
        self.path = path
        self.reason = reason

    def note_in(self, notices: Notices) -> None:
        notices.add("Skipped unreadable pictures", f"{self.path} ({self.reason})")


@cache
def _decoders() -> tuple[str, ...]:
    pillow = import_extra("PIL.Image", "vision")
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    pillow.init()
    # Pillow warns from 89 megapixels. MAX_IMAGE_PIXELS is the limit here.
    warnings.filterwarnings("ignore", category=pillow.DecompressionBombWarning)
    return tuple(name for name in _SUFFIXES if name in pillow.OPEN)


def read_content(picture: Picture) -> bytes:
    """The bytes that decide what a picture looks like."""
    if isinstance(picture, np.ndarray):
        return repr(picture.shape).encode() + picture.tobytes()
    try:
        return picture.read_bytes()
    except OSError as error:
        raise UnreadablePicture(picture, (error.strerror or str(error)).lower()) from error


def open_picture(picture: Picture, content: bytes | None = None) -> Image:
    """The picture as a viewer shows it. `content` saves reading its file again."""
    pillow = import_extra("PIL.Image", "vision")
    if isinstance(picture, np.ndarray):
        return _in_rgb(pillow.fromarray(picture))
    content = read_content(picture) if content is None else content
    too_large = f"more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    try:
        image = pillow.open(io.BytesIO(content), formats=_decoders())
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise pillow.DecompressionBombError
        import_extra("PIL.ImageOps", "vision").exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except pillow.DecompressionBombError as error:
        raise UnreadablePicture(picture, too_large) from error
    except pillow.UnidentifiedImageError as error:
        reason = "not a picture" if content else "empty file"
        if content[4:11] in _HEIC_BRANDS:
            reason = "HEIC needs `pip install pillow-heif`"
        raise UnreadablePicture(picture, reason) from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        raise UnreadablePicture(picture, f"damaged: {error}") from error


def _in_rgb(image: Image) -> Image:
    from PIL import Image as pillow

    if image.mode.startswith(("I", "F")):  # Plain conversion would clip these at 255.
        levels = np.asarray(image)
        white = 1 if image.mode == "F" else 65_535
        if not (levels.min() >= 0 and levels.max() <= white):
            raise ValueError(f"its levels lie outside 0 to {white:,}")
        grey = np.rint(levels * (255 / white)).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = pillow.fromarray(grey)
    if image.has_transparency_data:
        paper = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def read_pixels(picture: Picture, size: int | None = None) -> np.ndarray:
    """uint8 [height, width, 3], squeezed to a square of `size` if one is given."""
    image = open_picture(picture)
    return np.asarray(image if size is None else image.resize((size, size)))
