"""What every kind of data is turned into, and what it is asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from perdure.data.description import Column, InputDescription
from perdure.data.labels import RowLabel
from perdure.encoders.kept import Encoders
from perdure.errors import PerdureError
from perdure.progress import Progress

LabelUse = Literal["required", "partial", "optional", "ignored"]
Names = str | Sequence[str] | None

_CHUNK_ROWS = 2_048
_CHUNK_CELLS = 1 << 20


def rows_per_chunk(width: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(width, 1)))


@dataclass(frozen=True)
class ReadOptions:
    """How to read data. Each field is the command-line flag of the same name.

    Attributes:
        label: the column that holds the classes. With `multi_label`, or several of 0 and 1.
        text, image, category, number: the column or columns that have this role.
        ignore: columns to leave out of the features.
        encoder: a model on the Hugging Face Hub, or a folder that holds one.
        image_encoder: the same for the pictures of a table whose texts take `encoder`.
        image_size: the side of the square that pictures are resized to.
        prompt: what is put before every text, for an encoder that needs that.
        crop: whether to keep only the middle square of each picture.
        bit_depth: the bits really used in 16-bit pictures that do not declare them.
        encoding: of a CSV, TSV or JSON file that is not UTF-8.
        decimal: "." or ",", for a CSV or TSV file whose numbers do not show which it uses.
        quotes: `csv` if quotes wrap the cells of a CSV or TSV file, or `literal` if they are text.
        no_header: whether the first row is an example. The columns are then called 0, 1, 2 ...
        sheet: the sheet of an xlsx file. By default, the first that holds anything.
        multi_label: whether a row has any number of labels.
        weight: the column that says how many times each row counts.
        device: where the encoder runs.
    """

    label: Names = None
    text: Names = None
    ignore: Names = ()
    encoder: str | None = None
    image_size: int | None = None
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    device: str = "cpu"
    image: Names = None
    category: Names = None
    number: Names = None
    weight: str | None = None
    multi_label: bool = False
    no_header: bool = False
    quotes: str | None = None
    image_encoder: str | None = None
    prompt: str | None = None
    crop: bool = False
    bit_depth: int | None = None

    def names(self, *options: str) -> list[str]:
        """The columns that these options name. A data frame's may be called by a number."""
        given = [getattr(self, option) for option in options]
        lists = [[one] if isinstance(one, str | int) else one for one in given if one is not None]
        return [str(name) for names in lists for name in names]


COLUMN_OPTIONS = ("label", "text", "image", "category", "number", "ignore", "weight")
TEXT_OPTIONS = ("prompt",)
IMAGE_OPTIONS = ("image_encoder", "image_size", "crop", "bit_depth")


@dataclass(frozen=True)
class Request:
    """The arguments of `open_source`, as each kind of source receives them.

    Attributes:
        labels, weights: one for each row, where they were given beside data in memory.
    """

    options: ReadOptions
    known: InputDescription | None
    label_use: LabelUse
    progress: Progress
    encoders: Encoders
    classes: Sequence[str] = ()
    labels: Sequence[RowLabel | None] | None = None
    weights: np.ndarray | None = None

    @property
    def multi_label(self) -> bool:
        return self.known.multi_label if self.known else self.options.multi_label

    @property
    def needs_labels(self) -> bool:
        return self.label_use in ("required", "partial")

    def refuse_options(self, data: object, *names: str) -> None:
        """Stop an option from being given and silently having no effect."""
        for name in names:
            if getattr(self.options, name):
                raise PerdureError(f"--{name.replace('_', '-')} does not apply to {data}.")

    def require_rows(self, count: int) -> None:
        """Refuse labels or weights that are not one for each of `count` rows."""
        for what, given in (("labels", self.labels), ("weights", self.weights)):
            if given is not None and len(given) != count:
                raise PerdureError(f"There are {count:,} items but {len(given):,} {what}.")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of the data.

    Attributes:
        cells: for every row, the text that identifies it, under `Source.header`.
        usable: bool [rows]. False for a row with no input, no weight or a label yet to be given.
        features: floats [usable rows, features], finite but for NaN in an empty cell of numbers.
            There may be no usable row.
        labels: one for each usable row, or None. With several labels, each is a tuple of names.
        weights: float64 [usable rows] above zero, or None if all are 1.
        encoded: each column that went through an encoder, with every row's text or picture.
    """

    cells: Sequence[Sequence[str]]
    usable: np.ndarray
    features: np.ndarray
    labels: list[Any] | None
    weights: np.ndarray | None = None
    encoded: Sequence[tuple[Column, Sequence[Any]]] = ()

    @property
    def pictures(self) -> list[Path | None] | None:
        """Every row's picture file, from the first column of pictures if there is one."""
        for column, items in self.encoded:
            if column.role == "image":
                return [item if isinstance(item, Path) else None for item in items]
        return None


@dataclass(frozen=True)
class Source:
    """Data that has been opened.

    Attributes:
        name: the file's or folder's own name, without its path.
        description: what a model that learns this data should remember.
        header: the names of a chunk's cells.
        labelled: whether the chunks carry labels.
        chunks: reads the data from its start, each time that it is called.
    """

    name: str
    description: InputDescription
    header: tuple[str, ...]
    labelled: bool
    chunks: Callable[[], Iterator[Chunk]]
