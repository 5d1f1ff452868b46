"""A table's header and its rows, without what people put around them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

from perdure.data.limits import MAX_CELL_CHARACTERS, check_cell
from perdure.data.notices import Notices, listed
from perdure.data.tables.files import Rows, TableFile
from perdure.errors import PerdureError
from perdure_runtime.cells import column_key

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

    def place(self, row: int) -> str:
        return f"row {self.numbers[row]}"


@dataclass(frozen=True)
class Table:
    """A table whose header has been found.

    Attributes:
        header: the columns' names. One with no name is "".
        header_row: the number of the row that they stand in.
        longest: how many cells a row may have, counting empty ones at its end.
        keeps_empty: whether a row with nothing in it is kept, where it is a row and not spacing.
    """

    file: TableFile
    header: list[str]
    header_row: int
    longest: int
    keeps_empty: bool = False

    @property
    def name(self) -> str:
        return self.file.name

    def place(self, number: int) -> str:
        return f"Row {number} of {self.name}"

    def columns_are(self) -> str:
        return f"Its columns are: {listed([repr(name[:60]) for name in self.header], shown=20)}."

    def find(self, name: str) -> int | None:
        """The position of a column. An exact match wins over one in another case or spacing."""
        found = self._positions.get(name) or self._loose_positions.get(column_key(name), [])
        if len(found) > 1:
            raise PerdureError(f"{self.name} has {len(found)} columns named {name!r}. Rename them.")
        return found[0] if found else None

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        return _positions_of(self.header)

    @cached_property
    def _loose_positions(self) -> dict[str, list[int]]:
        return _positions_of(map(column_key, self.header))

    @cached_property
    def sample(self) -> Block:
        """The first rows, from which the columns' roles are judged."""
        return next(self.blocks(_SAMPLE_ROWS, Notices()))

    def filled(self, position: int) -> list[str]:
        """The cells of a column in the sample that are not blank."""
        return [cell for row in self.sample.cells if (cell := row[position].strip())]

    def blocks(self, size: int, notices: Notices) -> Iterator[Block]:
        """The rows below the header, up to `size` at a time."""
        block, characters = Block([], []), 0
        with closing(self._rows(notices)) as rows:
            for number, cells in rows:
                if len(block.cells) == size or characters > _BLOCK_CHARACTERS:
                    yield block
                    block, characters = Block([], []), 0
                if (length := sum(map(len, cells))) > MAX_CELL_CHARACTERS:
                    check_cell(max(map(len, cells)), self.place(number))
                block.numbers.append(number)
                block.cells.append(cells)
                characters += length
        if not block.cells and not (self.keeps_empty and self.file.length == 0):
            hint = " If that row is an example, give --no-header." * (not self.file.names_columns)
            raise PerdureError(f"{self.name} has a header but no rows. {self.columns_are()}{hint}")
        yield block

    def _rows(self, notices: Notices) -> Rows:
        width, typed = len(self.header), self.file.names_columns
        is_first, following = True, max(self.header_row, 0) + 1
        with closing(self.file.rows()) as rows:
            for number, cells in rows:
                content = "".join(cells)
                if number == self.header_row:
                    continue
                if typed:
                    if self.keeps_empty or content.strip():
                        yield number, cells
                    continue
                # In a lone column, an empty line is an empty cell if a row follows it.
                is_cell = self.keeps_empty and width == 1 and number > self.header_row
                if not content.strip() and not (is_cell and cells == [""] and self.file.separator):
                    continue
                if number < self.header_row:
                    notices.add("Skipped rows above the header", f"row {number}")
                    continue
                if is_cell:
                    yield from ((empty, [""]) for empty in range(following, number))
                following = number + 1
                if is_first and self.header_row > 0 and _RULE.fullmatch(content):
                    notices.add("Skipped the line under the header", f"row {number}")
                    continue
                if len(cells) != width:
                    cells = self._fitted(number, cells)
                if self.header_row > 0 and self._repeats_header(cells):
                    notices.add("Skipped repeats of the header", f"row {number}")
                    continue
                is_first = False
                yield number, cells

    def _repeats_header(self, cells: list[str]) -> bool:
        # Joining files end to end leaves their headers in. A lone cell may be just a text.
        return (
            cells[-1].strip() == self.header[-1]
            and len(cells) > 1
            and list(map(column_name, cells)) == self.header
        )

    def _fitted(self, number: int, cells: list[str]) -> list[str]:
        width = len(self.header)
        spills = bool("".join(cells[width:]).strip())
        if self.file.separator is None:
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


def column_name(cell: str) -> str:
    return cell.replace("\ufeff", "").strip()  # Joined or re-saved files keep byte-order marks.


def _positions_of(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions
