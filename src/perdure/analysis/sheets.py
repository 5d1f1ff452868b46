"""The input's rows as CSV, with columns added."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from perdure.data.spreadsheets import inert
from perdure_runtime.cells import column_key

LABEL_SEPARATOR = "|"


def write_sheet(
    file: TextIO, header: Sequence[str], added: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Write `rows` under the input's `header` and then the `added` columns."""
    rows = iter(rows)
    first = list(islice(rows, 1))  # Most mistakes show here, before anything is written.
    lines = chain([[*_apart_from(header, added), *added]], first, rows)
    csv.writer(_UnixLines(file)).writerows(map(inert, line) for line in lines)


def as_cell(label: str | Sequence[str] | None) -> str:
    """A class, or all of a row's labels."""
    return label if isinstance(label, str) else LABEL_SEPARATOR.join(label or ())


@dataclass(frozen=True)
class _UnixLines:
    """Ends rows with LF alone. Told to do that, `csv` would leave a CR inside a cell unquoted."""

    file: TextIO

    def write(self, row: str) -> None:
        self.file.write(row[:-2] + "\n")


def _apart_from(header: Sequence[str], added: Sequence[str]) -> Iterator[str]:
    """The input's own `label` column comes out as `input_label`."""
    ours = {column_key(name) for name in added}
    taken = ours | {column_key(name) for name in header}
    for name in header:
        if column_key(name) in ours:
            while column_key(name) in taken:
                name = f"input_{name}"
        yield name
