"""One picture, whether it is a file or in memory."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from perdure.errors import PerdureError, import_extra
from perdure_runtime.cells import is_picture as is_picture
from perdure_runtime.errors import Undecodable
from perdure_runtime.pictures import SUFFIXES, decode

if TYPE_CHECKING:
    from PIL.Image import Image

    from perdure.data.rows import Notices

Picture: TypeAlias = "Path | bytes | Image | np.ndarray"
"""A file, its bytes, a Pillow image, or uint8 pixels [height, width] or [height, width, 3]."""

PICTURE_SUFFIXES = frozenset(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_DECODING_THREADS = 4


def has_picture_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(PICTURE_SUFFIXES))


class UnreadablePicture(PerdureError):
    """One picture cannot be decoded. Its neighbours may be fine."""

    def __init__(self, picture: Picture, reason: str) -> None:
        self.name, self.reason = picture_name(picture), reason
        super().__init__(f"Cannot read {self.name}: {reason}.")

    def note_in(self, notices: Notices) -> None:
        notices.add("Skipped unreadable pictures", f"{self.name} ({self.reason})")


def picture_name(picture: Picture) -> str:
    """What to call it in a message or a table."""
    if isinstance(picture, Path):
        return str(picture)
    if isinstance(picture, bytes):
        return f"a picture of {len(picture):,} bytes"
    height, width = picture.shape[:2] if isinstance(picture, np.ndarray) else picture.size[::-1]
    return f"a picture of {width} × {height}"


def read_content(picture: Picture) -> bytes:
    """The bytes that decide what a picture looks like."""
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, np.ndarray):
        return repr(picture.shape).encode() + picture.tobytes()
    if not isinstance(picture, Path):
        has_deep_levels = picture.mode.startswith(("I", "F"))  # Decoding would round them.
        return read_content(np.asarray(picture if has_deep_levels else open_picture(picture)))
    try:
        return picture.read_bytes()
    except OSError as error:
        raise UnreadablePicture(picture, (error.strerror or str(error)).lower()) from error


def open_picture(
    picture: Picture, content: bytes | None = None, bit_depth: int | None = None
) -> Image:
    """The picture as a viewer shows it. `content` saves reading its file again."""
    import_extra("PIL.Image", "vision")
    try:
        if isinstance(picture, Path):
            return decode(read_content(picture) if content is None else content, bit_depth)
        return decode(picture, bit_depth)
    except Undecodable as error:
        raise UnreadablePicture(picture, str(error)) from error


def unreadable(picture: Picture) -> UnreadablePicture | None:
    """Why the picture cannot be decoded, if it cannot."""
    try:
        decode(read_content(picture) if isinstance(picture, Path) else picture, roughly=True)
    except Undecodable as error:
        return UnreadablePicture(picture, str(error))
    except UnreadablePicture as error:
        return error
    return None


def unreadable_among(pictures: Sequence[Picture]) -> list[UnreadablePicture | None]:
    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        return list(pool.map(unreadable, pictures))


def read_pixels(picture: Picture, size: int | None = None) -> np.ndarray:
    """uint8 [height, width, 3], squeezed to a square of `size` if one is given."""
    image = open_picture(picture)
    return np.asarray(image if size is None else image.resize((size, size)))
