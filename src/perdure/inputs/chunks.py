"""What every kind of data is turned into, and what it is asked for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.description import InputDescription, Kind
from perdure.progress import Progress

LabelUse = Literal["required", "optional", "ignored"]

_CHUNK_ROWS = 2_048
_CHUNK_CELLS = 1 << 20


def rows_per_chunk(width: int) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(width, 1)))


@dataclass(frozen=True)
class ReadOptions:
    """How to read data. Each field is the command-line flag of the same name.

    Attributes:
        label: the column that holds the classes.
        text: the column that holds the text to classify.
        ignore: columns to leave out of the features.
        encoder: a model on the Hugging Face Hub, or a folder that holds one.
        image_size: the side of the square that pictures are resized to.
        encoding: of a CSV, TSV or JSON Lines file that is not UTF-8.
        decimal: "." or ",", for a CSV or TSV file whose numbers do not show which it uses.
        sheet: the sheet of an xlsx file. By default, the first that holds anything.
        device: where the encoder runs.
    """

    label: str | None = None
    text: str | None = None
    ignore: Sequence[str] = ()
    encoder: str | None = None
    image_size: int | None = None
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    device: str = "cpu"


@dataclass(frozen=True)
class Request:
    """The arguments of `open_source`, as each kind of source receives them."""

    options: ReadOptions
    known: InputDescription | None
    label_use: LabelUse
    progress: Progress

    def refuse_options(self, data: object, *names: str) -> None:
        """Stop an option from being given and silently having no effect."""
        for name in names:
            if getattr(self.options, name):
                raise PerdureError(f"--{name.replace('_', '-')} does not apply to {data}.")

    def require_kind(self, kind: Kind, data: object) -> None:
        if self.known and self.known.kind != kind:
            raise PerdureError(f"The model takes {self.known.kind}, but {data} holds {kind}.")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of the data.

    Attributes:
        cells: for every row, the text that identifies it, under `Source.header`.
        usable: bool [rows]. False for an unreadable picture or an empty text.
        features: finite floats [usable rows, features]. There may be no usable row.
        labels: one for each usable row, or None.
    """

    cells: Sequence[Sequence[str]]
    usable: np.ndarray
    features: np.ndarray
    labels: list[str] | None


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
