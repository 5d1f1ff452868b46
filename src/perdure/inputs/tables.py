"""A table's header and its rows, without what people put around them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from perdure.errors import PerdureError
from perdure.inputs.description import column_key
from perdure.inputs.limits import MAX_CELL_CHARACTERS, check_cell, check_features
from perdure.inputs.notices import Notices, listed
from perdure.inputs.table_files import DelimitedFile, Row, Rows, TableFile, readings

_ROWS_ABOVE_HEADER = 30
_SAMPLE_ROWS = 500
_BLOCK_CHARACTERS = 2_000_000
_RULE = re.compile(r"[-=:+\s]{3,}")


@dataclass(frozen=True)
class Block:
    """Consecutive rows, each with one cell for each name in the header."""

    numbers: list[int]
    cells: list[list[str]]

    def column(self, position: int) -> list[str]:
        return [row[position] for row in self.cells]


@dataclass(frozen=True)
class Table:
    """A table whose header has been found.

    Attributes:
        header: the columns' names. One with no name is "".
        header_row: the number of the row that they stand in.
        longest: how many cells a row may have, counting empty ones at its end.
    """

    file: TableFile
    header: list[str]
    header_row: int
    longest: int

    @property
    def path(self) -> Path:
        return self.file.path

    def place(self, number: int) -> str:
        return f"Row {number} of {self.path}"

    def columns_are(self) -> str:
        return f"Its columns are: {listed([repr(name[:60]) for name in self.header], shown=20)}."

    def find(self, name: str) -> int | None:
        """The position of a column. An exact match wins over one in another case or spacing."""
        found = self._positions.get(name) or self._loose_positions.get(column_key(name), [])
        if len(found) > 1:
            raise PerdureError(f"{self.path} has {len(found)} columns named {name!r}. Rename them.")
        return found[0] if found else None

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        return _positions_of(self.header)

    @cached_property
    def _loose_positions(self) -> dict[str, list[int]]:
        return _positions_of(map(column_key, self.header))

    def sample(self) -> Block:
        """The first rows, from which the columns' roles are judged."""
        return next(self.blocks(_SAMPLE_ROWS, Notices()))

    def blocks(self, size: int, notices: Notices) -> Iterator[Block]:
        """The rows below the header, up to `size` at a time. Empty rows hold nothing to skip."""
        block, characters, any_rows = Block([], []), 0, False
        width, last_number = len(self.header), self.header_row
        with closing(self.file.rows()) as rows:
            for number, cells in rows:
                content = "".join(cells)
                if number == self.header_row or not content.strip():
                    continue
                if width == 1 and number > last_number + 1:  # Here an empty row is an empty cell.
                    for empty in range(last_number + 1, number):
                        notices.add("Skipped empty rows", f"row {empty}")
                last_number = max(number, last_number)
                if number < self.header_row:
                    notices.add("Skipped rows above the header", f"row {number}")
                    continue
                if len(content) > MAX_CELL_CHARACTERS:
                    check_cell(max(map(len, cells)), self.place(number))
                if not any_rows and _RULE.fullmatch(content):
                    notices.add("Skipped the line under the header", f"row {number}")
                    continue
                if len(cells) != width:
                    cells = self._fitted(number, cells)
                if self._repeats_header(cells):
                    notices.add("Skipped repeats of the header", f"row {number}")
                    continue
                if len(block.cells) == size or characters > _BLOCK_CHARACTERS:
                    yield block
                    block, characters = Block([], []), 0
                block.numbers.append(number)
                block.cells.append(cells)
                characters, any_rows = characters + len(content), True
        if not any_rows:
            raise PerdureError(f"{self.path} has a header but no rows. {self.columns_are()}")
        yield block

    def _repeats_header(self, cells: list[str]) -> bool:
        # Joining files end to end leaves their headers in. A lone cell may be just a text.
        return (
            cells[-1].strip() == self.header[-1]
            and len(cells) > 1
            and list(map(_name, cells)) == self.header
        )

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        width = len(self.header)
        spills = bool("".join(cells[width:]).strip())
        if not isinstance(self.file, DelimitedFile):
            if spills:
                raise PerdureError(f"{self.place(number)} has a value in a column with no name.")
            return cells[:width] + [""] * (width - len(cells))
        if spills or not width <= len(cells) <= self.longest:
            advice = (
                f"A cell that holds {self.file.separator!r} must be in quotes."
                if len(cells) > width
                else "Complete the row, or remove it if it is a note or was cut short."
            )
            raise PerdureError(
                f"{self.place(number)} has {len(cells)} cell{'s' * (len(cells) > 1)} where the "
                f"header has {width}: {listed([repr(cell[:40]) for cell in cells])}. {advice}"
            )
        return cells[:width]


def _name(cell: str) -> str:
    return cell.replace("\ufeff", "").strip()  # Joined or re-saved files keep byte-order marks.


def _positions_of(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def find_table(
    path: Path,
    encoding: str | None,
    sheet: str | None,
    expected: Collection[str],
    customary: Collection[str],
) -> Table:
    """Find the header, and with it the separator: it is the row that names the wanted columns.

    Args:
        expected: names that the user gave or the model remembers.
        customary: names that such columns often have.
    """
    weights = dict.fromkeys(customary, 1) | dict.fromkeys(map(column_key, expected), 2)
    candidates = [
        candidate
        for file in readings(path, encoding, sheet)
        if (candidate := _best_header(file, weights)) is not None
    ]
    if not candidates:
        for file in readings(path, encoding, sheet)[:1]:
            _first_rows(file.rows())  # Says what stopped the first row, if something did.
        raise PerdureError(f"{path} is empty.")
    _, table = max(candidates, key=lambda candidate: candidate[0])
    check_features(len(table.header) - 1, str(path))
    if "\0" in "".join(table.header):
        raise PerdureError(
            f"{path} is not UTF-8 text. If it is a table, give --encoding, such as utf-16-le."
        )
    return table


def _first_rows(rows: Rows) -> list[Row]:
    with closing(rows):
        filled = (row for row in rows if "".join(row[1]).strip())
        return list(islice(filled, 2 * _ROWS_ABOVE_HEADER))


def _best_header(file: TableFile, weights: dict[str, int]) -> tuple[tuple[int, ...], Table] | None:
    """The likeliest header under one way of splitting the file, and how well it fits."""
    rows = _first_rows(file.rows(strict=False) if isinstance(file, DelimitedFile) else file.rows())
    if not rows:
        return None
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    usual_filled = Counter(filled).most_common(1)[0][0]

    def score(at: int) -> int:
        total = sum(
            weights.get(key, 0) for key in {column_key(_name(cell)) for cell in rows[at][1]}
        )
        # One customary word below a row as full as its own is a value, such as the label "class".
        return 0 if total == 1 and max(filled[:at], default=0) >= filled[at] else total

    def is_full(at: int) -> bool:
        return filled[at] >= min(usual_filled, 2)

    searched = range(1 if file.header_is_first else min(len(rows), _ROWS_ABOVE_HEADER + 1))
    at = max(
        searched,
        key=lambda at: (score(at), is_full(at), score(at) or filled[at] >= usual_filled - 1),
    )
    number, cells = rows[at]
    names = [_name(cell) for cell in cells]
    usual_length = Counter(len(row) for _, row in rows[at + 1 :] or rows).most_common(1)[0][0]
    longest = max(len(names), usual_length)
    while not names[-1]:
        names.pop()
    fitting = sum(len(names) <= len(row) <= len(cells) for _, row in rows[at:])
    return (score(at), len(names), fitting), Table(file, names, number, longest)
