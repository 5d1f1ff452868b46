"""What the cells of a spreadsheet mean beyond their text."""

import re

UNSURE = "unknown"
"""What `predict` writes in place of a label that it is unsure of."""

SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!|NAME\?)")

_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@]|[+-](?![\d.,]+(?:[eE][+-]?\d+)?%?\s*$))")


def inert(cell: str) -> str:
    """A spreadsheet runs a cell such as `=1+1` unless it starts with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def as_before_inert(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell
