"""Sizes past which input is refused before it can exhaust memory. All are well above real use."""

from perdure.errors import PerdureError
from perdure_runtime import cells

MAX_FEATURES = 65_536
MAX_CLASSES = 100_000
MAX_LABEL_CHARACTERS = 1_000
MAX_CELL_CHARACTERS = cells.MAX_CHARACTERS
MAX_LINE_CHARACTERS = 20_000_000
MAX_JSON_CHARACTERS = 200_000_000
MAX_IMAGE_SIZE = 2_048
"""The side of the square that pictures are resized to."""


def check_features(count: int, where: str = "The data") -> None:
    if count > MAX_FEATURES:
        raise PerdureError(
            f"{where} has {count:,} features per row, and the limit is {MAX_FEATURES:,}. "
            "Reduce them first, for instance with an encoder."
        )


def check_classes(count: int, where: str = "The data") -> None:
    if count > MAX_CLASSES:
        raise PerdureError(
            f"{where} has more than the limit of {MAX_CLASSES:,} classes. "
            "Check that the labels are classes, and not ids or measurements."
        )


def check_image_size(size: int | None) -> None:
    if size is not None and not 1 <= size <= MAX_IMAGE_SIZE:
        raise PerdureError(f"--image-size must be from 1 to {MAX_IMAGE_SIZE:,}, not {size}.")


def check_cell(characters: int, where: str) -> None:
    if characters > MAX_CELL_CHARACTERS:
        raise PerdureError(
            f"{where} has a text of more than the limit of {MAX_CELL_CHARACTERS:,} characters."
        )
