"""The sheets that perdure writes for people to review, and how they are recognised again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from perdure_runtime.cells import column_key

UNSURE = "unknown"
"""What `predict` writes in place of a label that it is unsure of."""

SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!|NAME\?)")

_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@]|[+-](?![\d.,]+(?:[eE][+-]?\d+)?%?\s*$))")
_ADDED = re.compile(r"(label|confidence) \d+|confidence|novelty|guess|group( size)?|likely|doubt")


def inert(cell: str) -> str:
    """A spreadsheet runs a cell such as `=1+1` unless it starts with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def as_before_inert(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


@dataclass(frozen=True)
class Sheet:
    """What `predict`, `suggest` or `audit` added to a table.

    Attributes:
        added: the positions of the columns that are neither inputs nor labels.
        predicted: the position of `predict`'s labels, among which `UNSURE` may stand.
        partly_filled: whether an empty label means that nobody has given one yet.
    """

    added: frozenset[int] = frozenset()
    predicted: int | None = None
    partly_filled: bool = False


def recognise_sheet(header: Sequence[str]) -> Sheet:
    keys = [column_key(name) for name in header]
    for at, (before, key) in enumerate(zip(["", *keys], keys, strict=False)):
        predicted = (before, key) == ("label", "confidence")
        if predicted or (at and key == "guess") or keys[at : at + 2] == ["likely", "doubt"]:
            added = {p for p in range(at, len(keys)) if _ADDED.fullmatch(keys[p])}
            # The input's own column of one of these names comes out as `input_label`.
            displaced = {p: re.sub("^(input )+", "", keys[p]) for p in range(at)}
            added |= {p for p, key in displaced.items() if key != keys[p] and key in keys[at - 1 :]}
            return Sheet(frozenset(added), at - 1 if predicted else None, key == "guess")
    return Sheet()
