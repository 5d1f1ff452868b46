"""Which columns of a table are the label, the text and the features."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from perdure.errors import PerdureError
from perdure.inputs.chunks import Request
from perdure.inputs.description import InputDescription, column_key
from perdure.inputs.notices import Notices, listed
from perdure.inputs.numerals import is_number
from perdure.inputs.pictures import PICTURE_SUFFIXES
from perdure.inputs.tables import Table

LABEL_NAMES = ("label", "labels", "class", "category", "target", "intent")
TEXT_NAMES = ("text", "sentence", "utterance")

_ID_NAME = re.compile(
    r"|unnamed: \d+|index|idx|level 0|index level \d+|#|no\.?|nr\.?|row( ?(no|number))?"
    r"|(.*[ .-])?(id|uuid|guid)|id [^\d]+"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](Id|ID)")
_DATE_NAME = re.compile(r"(.* )?(date|datetime|timestamp)|date of .*|(created|updated) at")
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d|\d{4}))([ T]\d\d?:.*)?")
_LIST = re.compile(r"\[\s*-?\d.*,.*\d\s*\]|\{\s*[\"'].*\}", re.DOTALL)
_ROWS_TO_SUSPECT_COUNTING = 8


@dataclass(frozen=True)
class Roles:
    """Positions in the header. A table has either a text column or feature columns."""

    label: int | None
    text: int | None = None
    features: tuple[int, ...] = ()


def assign_roles(table: Table, request: Request) -> Roles:
    """Use the names that were given or remembered, and infer only what is unambiguous."""
    options, known = request.options, request.known
    ignored = {_given(table, name, "--ignore") for name in options.ignore}
    label = _label_column(table, request, ignored)
    if options.text is not None:
        roles = Roles(label, _given(table, options.text, "--text"))
    elif known and (known.text or known.columns):
        roles = _remembered(table, known, label)
    else:
        roles = _inferred(table, known, label, ignored)
    used = {roles.text, *roles.features}
    for position in used & {label, *ignored} - {None}:
        other_role = "the label" if position == label else "ignored"
        name = table.header[position or 0]
        raise PerdureError(
            f"The column {name!r} is the model's input, so it cannot be {other_role}."
        )
    if request.label_use == "required":
        notices = Notices()
        if known and known.columns:  # Otherwise the user has chosen, or has been told already.
            for position, name in enumerate(table.header):
                if name and position not in used | ignored | {label}:
                    notices.add("Left out columns that the model does not use", repr(name))
        notices.warn()
    return Roles(None, roles.text, roles.features) if request.label_use == "ignored" else roles


def _given(table: Table, name: str, flag: str) -> int:
    position = table.find(name)
    if position is None:
        raise PerdureError(f"{table.path} has no column {name!r} ({flag}). {table.columns_are()}")
    return position


def _named(table: Table, names: Sequence[str], among: Sequence[int]) -> list[int]:
    """The columns called by the first of `names` or, failing that, by any of them."""
    keys = {position: column_key(table.header[position]) for position in among}
    return [p for p in among if keys[p] == names[0]] or [p for p in among if keys[p] in names]


def _label_column(table: Table, request: Request, ignored: set[int]) -> int | None:
    options, known = request.options, request.known
    if options.label is not None:
        return _given(table, options.label, "--label")
    if known and known.label:
        position = table.find(known.label)
        if position is None and request.label_use == "required":
            raise PerdureError(
                f"{table.path} lacks the label column {known.label!r}. Give --label if it has "
                f"another name here. {table.columns_are()}"
            )
        return position
    inputs = [options.text, *((known.text, *(known.columns or ())) if known else ())]
    taken = ignored | {table.find(name) for name in inputs if name}
    found = _named(table, LABEL_NAMES, [p for p in range(len(table.header)) if p not in taken])
    if len(found) == 1:
        return found[0]
    if request.label_use == "required" or (found and request.label_use == "optional"):
        raise PerdureError(
            f"Cannot tell which column of {table.path} holds the classes. Name it with --label. "
            f"{table.columns_are()}{_header_hint(table)}"
        )
    return None


def _header_hint(table: Table) -> str:
    if any(map(is_number, table.header)) or len(table.header) == 1:
        return " The first row must name the columns, each in a cell of its own."
    return ""


def _remembered(table: Table, known: InputDescription, label: int | None) -> Roles:
    names = [known.text] if known.text else list(known.columns or ())
    found = [table.find(name) for name in names]
    if missing := [repr(name) for name, at in zip(names, found, strict=True) if at is None]:
        advice = " Give --text if it has another name here." if known.text else ""
        raise PerdureError(
            f"{table.path} lacks the column{'s' * (len(missing) > 1)} {listed(missing)}, which the "
            f"model needs.{advice} {table.columns_are()}{_header_hint(table)}"
        )
    positions = tuple(position for position in found if position is not None)
    if len(set(positions)) < len(positions):
        raise PerdureError(
            f"The model has columns that differ only in case or spacing, and {table.path} lacks "
            f"one of them. {table.columns_are()}"
        )
    return Roles(label, positions[0]) if known.text else Roles(label, features=positions)


def _inferred(
    table: Table, known: InputDescription | None, label: int | None, ignored: set[int]
) -> Roles:
    sample, notices = table.sample(), Notices()
    values: dict[int, list[str]] = {}
    for position, name in enumerate(table.header):
        cells = [cell.strip() for cell in sample.column(position) if cell.strip()]
        if position == label or position in ignored or not (name or cells):
            continue
        if _is_id(name) or _is_date(name, cells):
            title = repr(name) if name else f"column {position + 1}, which has no name"
            notices.add("Left out columns of ids or dates; rename one to use it", title)
        else:
            table.find(name)  # Refuses a name that two columns share.
            values[position] = cells
    if not values:
        raise PerdureError(f"{table.path} has no column to classify by. {table.columns_are()}")

    worded = [position for position, cells in values.items() if _is_worded(cells)]
    for position in worded:
        _refuse_packed(table, position, values[position])
    texts = _named(table, TEXT_NAMES, list(values)) or (worded if len(values) == 1 else [])
    if len(texts) == 1 and not (known and known.kind == "numbers"):
        for position in sorted(values.keys() - texts):
            notices.add("Left out columns beside the text", repr(table.header[position]))
        notices.warn()
        return Roles(label, texts[0])
    if known and known.kind == "text":
        raise PerdureError(
            f"Name the text column of {table.path} with --text. {table.columns_are()}"
        )
    if worded:
        raise _words_among_numbers(table, worded, values)
    for position, cells in values.items():
        if _counts_up(cells) or any(re.fullmatch(r"0\d{3,}", cell) for cell in cells):
            notices.add(
                "Used columns that look like row numbers or codes; --ignore leaves one out",
                repr(table.header[position]),
            )
    notices.warn()
    return Roles(label, features=tuple(values))


def _is_id(name: str) -> bool:
    return (
        bool(_ID_NAME.fullmatch(column_key(name)) or _CAMEL_CASE_ID.fullmatch(name))
        and name != "NO"
    )


def _is_date(name: str, cells: Sequence[str]) -> bool:
    return bool(
        _DATE_NAME.fullmatch(column_key(name)) or (cells and all(map(_DATE.fullmatch, cells)))
    )


def _is_worded(cells: Sequence[str]) -> bool:
    """Whether this is a column of words, and not one of numbers with some bad cells."""
    first = cells[:40]
    return 2 * sum(map(is_number, first)) < len(first)


def _counts_up(cells: Sequence[str]) -> bool:
    if len(cells) < _ROWS_TO_SUSPECT_COUNTING or not all(
        re.fullmatch(r"\d{1,19}", c) for c in cells
    ):
        return False
    return all(int(a) < int(b) for a, b in pairwise(cells))


def _refuse_packed(table: Table, position: int, cells: Sequence[str]) -> None:
    """Stop vectors and file names from being learnt as if they were sentences."""
    if all(map(_LIST.fullmatch, cells)):
        what = "lists or objects. Give each value a column, or save vectors as an .npz with x and y"
    elif all(cell.lower().endswith(tuple(PICTURE_SUFFIXES)) for cell in cells):
        what = (
            "names of pictures. To learn from pictures, give a folder with a folder for each class"
        )
    else:
        return
    name = table.header[position]
    raise PerdureError(
        f"The column {name!r} of {table.path} holds {what}. To do without it, give "
        f"--ignore {shlex.quote(name)}, or name the text column with --text."
    )


def _words_among_numbers(
    table: Table, worded: Sequence[int], values: dict[int, list[str]]
) -> PerdureError:
    examples = [f"{table.header[p]!r} (such as {values[p][0][:40]!r})" for p in worded]
    longest = max(worded, key=lambda position: sum(map(len, values[position])))
    advice = f"To classify by one column's text, give --text {shlex.quote(table.header[longest])}."
    if len(worded) < len(values):
        flags = " ".join(f"--ignore {shlex.quote(table.header[p])}" for p in worded[:20])
        advice += (
            f" To classify by the numbers, give {flags}, or write those columns as plain numbers "
            "(for categories, a column of 0 and 1 for each)."
        )
    return PerdureError(
        f"{table.path} has columns that are not numbers: {listed(examples)}. {advice}"
    )
