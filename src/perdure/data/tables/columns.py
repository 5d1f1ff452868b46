"""Which columns of a table are the inputs: those given, those remembered, or those that suit."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.data.description import Column, InputDescription, Role
from perdure.data.notices import Notices, listed
from perdure.data.rows import Request
from perdure.data.tables.headers import TEXT_NAMES
from perdure.data.tables.labelling import Labelling, given_column, layout_hint
from perdure.data.tables.picture_names import PictureFinder
from perdure.data.tables.roles import Verdict, judge, shown
from perdure.data.tables.table import Table
from perdure.errors import PerdureError
from perdure_runtime.cells import column_key

TEXTS_ALONE = "Took as empty the columns that the model has beside its text"

_GIVEN_ROLES: tuple[Role, ...] = ("text", "image", "category", "number")
_COLUMNS_NAMED = 100
_BESIDE_TEXT = "Used columns beside the text as inputs (none filters rows); --ignore leaves one out"
_UNUSED = "Left out columns that the model does not use"


@dataclass(frozen=True)
class Input:
    """One of the model's inputs, and its position in the header if this table has it."""

    name: str
    role: Role
    position: int | None


def choose_inputs(
    table: Table, labelling: Labelling, finder: PictureFinder, request: Request
) -> tuple[list[Input], list[str]]:
    """The inputs in the order of the features, and the names of the columns that are left out."""
    options, known, notices = request.options, request.known, Notices(_COLUMNS_NAMED)
    given: dict[int, Role] = {}
    for role in _GIVEN_ROLES:
        for name in options.names(role):
            if given.setdefault(given_column(table, name, role), role) != role:
                raise PerdureError(f"The column {name!r} was given two roles. Choose one.")
    if labelling.id in given:
        raise PerdureError("The column of ids (--id) is never a feature, so it can have no role.")
    ignored = {given_column(table, name, "ignore") for name in options.names("ignore")}
    others = [
        position
        for position, name in enumerate(table.header)
        if position not in labelling.positions
        and position not in ignored
        and (position in given or position not in labelling.sheet.added)
        and (name or (not known and table.filled(position)))
    ]
    if known is None:
        inputs = _inferred(table, others, given, labelling, finder, notices)
    elif known.inputs[0].name or (given and known.encoder):
        inputs = _remembered(table, known, given, notices)
    else:
        inputs = _matched(table, known, others, given, finder)
    used = {one.position for one in inputs if one.position is not None}
    for position in sorted(used & (labelling.positions | ignored)):
        other_role = "ignored" if position in ignored else "the label, the weight or the id"
        name = table.header[position]
        raise PerdureError(
            f"The column {name!r} is the model's input, so it cannot be {other_role}."
        )
    if known and request.needs_labels:
        told = set(map(column_key, known.left_out))
        for position in others:
            if position not in used and column_key(table.header[position]) not in told:
                notices.add(_UNUSED, shown(table, position))
    elif not known:
        for position in sorted(labelling.sheet.added - used - labelling.positions - ignored):
            notices.add(
                "Left out columns that perdure adds to a sheet", repr(table.header[position])
            )
    notices.warn()
    unused = set(range(len(table.header))) - used - labelling.positions
    return inputs, [table.header[at] for at in sorted(unused) if table.header[at]]


def main_text(inputs: Sequence[Column]) -> Column | None:
    """The text column that stands for a whole row where texts are given alone."""
    texts = [column for column in inputs if column.role == "text"]
    texts = [column for column in texts if column_key(column.name) in TEXT_NAMES] or texts
    return texts[0] if len(texts) == 1 else None


def _inferred(
    table: Table,
    others: Sequence[int],
    given: dict[int, Role],
    labelling: Labelling,
    finder: PictureFinder,
    notices: Notices,
) -> list[Input]:
    def verdicts_for(positions: Sequence[int]) -> dict[int, Verdict]:
        alone = len({*positions, *given}) == 1
        return {at: judge(table, at, finder, alone) for at in positions if at not in given}

    verdicts = verdicts_for(others)
    if len(others) > 1 and len(kept := [at for at in verdicts if verdicts[at].role]) == 1:
        verdicts |= verdicts_for(kept)
    has_text = "text" in [*given.values(), *(verdict.role for verdict in verdicts.values())]
    label_words = set(column_key(labelling.name or "").split())
    roles = dict(given)
    for position, (role, notice) in verdicts.items():
        name = table.header[position]
        if role == "text" and "text" in given.values():
            role, notice = None, "Left out texts that were not named with the others (--text)"
        elif role and has_text and label_words and label_words < set(column_key(name).split()):
            role, notice = None, "Left out columns beside the text that are named after the label"
        elif role and role != "text" and has_text and not notice:
            notice = _BESIDE_TEXT
        if notice:
            notices.add(notice, shown(table, position))
        if role:
            table.find(name)  # Refuses a name that two columns share.
            roles[position] = role
    if not roles:
        raise PerdureError(
            f"{table.name} has no column to classify by. {table.columns_are()} {notices}".strip()
        )
    return [Input(table.header[at], roles[at], at) for at in sorted(roles)]


def _remembered(
    table: Table, known: InputDescription, given: dict[int, Role], notices: Notices
) -> list[Input]:
    columns = known.inputs
    found = [table.find(column.name) if column.name else None for column in columns]
    if known.kind == "images" and found == [None]:  # As the sheets for a folder call it.
        found = [table.find("path")]
    for position, role in given.items():
        if position in found:
            fits = columns[found.index(position)].role in (role, "either")
        else:  # A text or a picture may have another name here.
            free = [at for at, c in enumerate(columns) if c.role == role and found[at] not in given]
            free.sort(key=lambda at: found[at] is not None)
            fits = bool(free) and role in ("text", "image")
            if fits:
                found[free[0]] = position
        if not fits:
            raise PerdureError(
                f"The column {table.header[position]!r} cannot be given another role (--{role}), "
                f"since the first lesson fixed the roles. The model takes {known}."
            )
    present = [column for column, at in zip(columns, found, strict=True) if at is not None]
    missing = [repr(column.name) for column, at in zip(columns, found, strict=True) if at is None]
    if missing and present == [main_text(columns)]:
        for name in missing:
            notices.add(TEXTS_ALONE, name)
    elif missing:
        flag = {"text": "--text", "images": "--image"}.get(known.kind)
        advice = f" Give {flag} if it has another name here." if flag else ""
        raise PerdureError(
            f"{table.name} lacks the column{'s' * (len(missing) > 1)} {listed(missing)}, which the "
            f"model needs.{advice} {table.columns_are()}{layout_hint(table, not present)}"
        )
    if len(set(found) - {None}) < len(present):
        raise PerdureError(
            f"The model has columns that differ only in case or spacing, and {table.name} lacks "
            f"one of them. {table.columns_are()}"
        )
    return [
        Input(column.name or table.header[at or 0], column.role, at)
        for column, at in zip(columns, found, strict=True)
    ]


def _matched(
    table: Table,
    known: InputDescription,
    others: Sequence[int],
    given: dict[int, Role],
    finder: PictureFinder,
) -> list[Input]:
    """The columns for a model that was taught from lists, folders or arrays, with no names."""
    role = known.inputs[0].role
    roles = {at: given.get(at) or judge(table, at, finder, len(others) == 1).role for at in others}
    kept = [at for at in others if roles[at]]
    if role == "number":
        if len(kept) != known.n_features:
            raise PerdureError(
                f"{table.name} has {len(kept):,} columns to classify by, but the model takes "
                f"{known.n_features:,} numbers. Leave others out with --ignore. "
                f"{table.columns_are()}"
            )
        return [Input(table.header[at], role, at) for at in kept]
    customary = TEXT_NAMES if role == "text" else ("path",)
    suited = (
        [at for at in others if column_key(table.header[at]) in customary]
        or [at for at in kept if roles[at] == role]
        or [at for at in kept if role == "text" and roles[at] == "category"]
    )
    if len(suited) != 1:
        raise PerdureError(
            f"The model takes {known.kind}. Name the {role} column of {table.name} with --{role}. "
            f"{table.columns_are()}"
        )
    return [Input(table.header[suited[0]], role, suited[0])]
