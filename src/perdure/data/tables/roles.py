"""Working out which columns of a first lesson are inputs, and what each holds."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import compress, pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np

from perdure.data.description import ENCODED_ROLES, TEXT_NAMES, InputDescription, Role
from perdure.data.folders import PictureFinder
from perdure.data.labels import SPREADSHEET_ERROR, spelling_key
from perdure.data.pictures import has_picture_suffix, unreadable
from perdure.data.rows import Notices, Rows
from perdure.data.tables.table import PictureCell, Table, count_words
from perdure.errors import PerdureError, listed
from perdure_runtime.cells import category_key, column_key, is_empty, is_number

_ID_NAME = re.compile(
    r"|unnamed: \d+|index|idx|level 0|index level \d+|#|no\.?|nr\.?|row( ?(no|number))?"
    r"|(.*[ .-])?(id|uuid|guid)|id [^\d]+"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](Id|ID)")
_DATE_NAME = re.compile(r"(.* )?(date|datetime|timestamp)|date of .*|(created|updated) at")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)"
)
_FOREIGN_MONTH = r"(?<=\d/)[^\W\d]{3,5}(?=\.?/\d\d)"  # A tracker writes 10/Okt/25.
_DATE_SIGN = re.compile(
    r"^(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d|\d{4}))(?![\d.])|^\d{4}年\d\d?月"
    rf"|{_FOREIGN_MONTH}|(\d\d?\w*\W+{_MONTH}|{_MONTH}\W+\d\d?\w*)\W+\d\d|\d:\d\d(:\d\d|\s*[ap]m)",
    re.IGNORECASE,
)
"""A day, a month and a year, or a time of day."""
_DATE_PART = re.compile(
    rf"\W|\d(?:st|nd|rd|th|t)?|{_FOREIGN_MONTH}|{_MONTH}"
    r"|(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?"
    r"|[ap]m|at|days?|z|utc|gmt|[a-z]{1,2}[sde]t\b|[年月日]",
    re.IGNORECASE,
)
_PICTURE_NAME = re.compile(r"\b(image|img|picture|photo|file)")
_TOOLS_NAME = re.compile(r"annotator|annotated by|labell?er|labell?ed by|(input|task) hash")
_LABEL_STUDIO_NAMES = ("annotator", "lead time", "agreement", "history")
_ROWS_TO_SUSPECT_COUNTING = 8
_ROWS_TO_SUSPECT_IDS = 30
_ROWS_TO_SUSPECT_A_LEAK = 3
_WORDS_IN_A_TEXT = 2.5
_WORDS_IN_A_REPEATED_TEXT = 5
_VALUES_SHOWN = 5

_GIVE_A_ROLE = "give one a role (--number, --category, --text) to use it"
LEAKING = f"Left out columns that only restate the label; {_GIVE_A_ROLE}"
_IDS = f"Left out columns of ids or dates; {_GIVE_A_ROLE}"
_DECLARED = f"Left out an index, durations, or other columns about the label; {_GIVE_A_ROLE}"
_TOOLS = f"Left out a labelling tool's own columns; {_GIVE_A_ROLE}"
_EMPTY = f"Left out empty columns beside a text or a picture; {_GIVE_A_ROLE}"
_REPEATED = "Left out columns that share a name; rename one to use it"
_PACKED = "Left out columns of lists or objects; give each value a column, or save vectors as .npz"
_BYTES = "Left out columns of bytes that are not pictures"
_NO_PICTURES = "Left out names of pictures, since none of those files is beside the table"
_CODES = "Used columns that look like row numbers or codes; --ignore leaves one out"
_NO_FILES = (
    "Learnt as text what look like names of files, since no such picture is beside the table"
)
_CASES = "Took values that differ only in case as one category"
_BESIDE_TEXT = "Used columns beside the text as inputs (none filters rows); --ignore leaves one out"


class Verdict(NamedTuple):
    """A column's role, or None to leave it out, and what the user should hear about that."""

    role: Role | None
    notice: str | None = None


def is_label_studios(table: Table) -> bool:
    return bool(table.named("annotation_id") and table.named("lead_time"))


def inferred_roles(
    table: Table, others: Sequence[int], given: dict[int, Role], label: str, notices: Notices
) -> dict[int, Role]:
    """The `given` roles, and those of the `others` that are inputs."""
    finder = picture_finder(table)

    def verdicts_for(positions: Sequence[int]) -> dict[int, Verdict]:
        alone = len({*positions, *given}) == 1
        return {at: judge(table, at, finder, alone) for at in positions if at not in given}

    verdicts = verdicts_for(others)
    if len(others) > 1 and len(kept := [at for at in verdicts if verdicts[at].role]) == 1:
        verdicts |= verdicts_for(kept)
    found = {at: verdict.role for at, verdict in verdicts.items()} | given
    encoded = {at for at in found if found[at] in ENCODED_ROLES}
    has_text, label_words = "text" in found.values(), set(column_key(label).split())
    roles = dict(given)
    for position, (role, notice) in verdicts.items():
        key = column_key(table.header[position])
        is_beside = role not in (None, "image") and len(encoded) > (position in encoded)
        if notice == _NO_PICTURES:
            _require_pictures(table, position, has_text)
        if role == "text" and "text" in given.values():
            role, notice = None, "Left out texts that were not named with the others (--text)"
        elif is_beside and label_words and label_words < set(key.split()):
            role, notice = None, LEAKING
        elif is_beside and _TOOLS_NAME.fullmatch(key):
            role, notice = None, _TOOLS
        elif is_beside and role == "either" and not table.filled(position):
            role, notice = None, _EMPTY
        elif role and role != "text" and has_text and not notice:
            notice = _BESIDE_TEXT
        if notice:
            notices.add(notice, shown(table, position))
        if role:
            roles[position] = role
    if not roles:
        raise PerdureError(
            f"{table.name} has no column to classify by. {table.columns_are()} {notices}".strip()
        )
    return dict(sorted(roles.items()))


def _require_pictures(table: Table, position: int, has_text: bool) -> None:
    """Without its pictures, a table of them would be learnt from whatever stands beside them."""
    first = table.filled(position)[0]
    if is_label_studios(table) or not (has_text or "://" in first):
        raise PerdureError(
            f"{table.name} has names of pictures in the column {table.header[position]!r}, such as "
            f"{first[:80]!r}, but none of those files is beside it or in a folder beside it. Put "
            "them there, or do without them (--ignore)."
        )


def matched_roles(
    table: Table, known: InputDescription, others: Sequence[int], given: dict[int, Role]
) -> list[int]:
    """The inputs of a model that was taught from lists, folders or arrays, with no names."""
    role, finder = known.inputs[0].role, picture_finder(table)
    roles = {at: given.get(at) or judge(table, at, finder, len(others) == 1).role for at in others}
    kept = [at for at in others if roles[at]]
    if role == "number":
        if len(kept) != known.n_features:
            raise PerdureError(
                f"{table.name} has {len(kept):,} columns to classify by, but the model takes "
                f"{known.n_features:,} numbers. Leave others out with --ignore. "
                f"{table.columns_are()}"
            )
        return kept
    suited = [at for at in kept if roles[at] == role] or [
        at for at in kept if role == "text" and roles[at] == "category"
    ]
    if len(suited) != 1:
        raise PerdureError(
            f"The model takes {known.kind}. Name the {role} column of {table.name} with --{role}. "
            f"{table.columns_are()}"
        )
    return suited


def picture_finder(table: Table) -> PictureFinder:
    return PictureFinder(table.name, table.file.folder, searches=table.file.length is None)


def judge(table: Table, position: int, finder: PictureFinder, alone: bool) -> Verdict:
    """What a column holds, by its name and its first cells. It may be the only input, `alone`."""
    name, key = table.header[position], column_key(table.header[position])
    if name and len(table.named(name)) > 1:
        return Verdict(None, _REPEATED)
    if name in table.file.not_inputs:
        return Verdict(None, _DECLARED)
    if key in _LABEL_STUDIO_NAMES and is_label_studios(table):
        return Verdict(None, _TOOLS)
    if held := [one.picture for one in table.sample.text(position) if isinstance(one, PictureCell)]:
        return Verdict(None, _BYTES) if all(map(unreadable, held)) else Verdict("image")
    cells = [cell for cell in table.filled(position) if not is_empty(cell)]
    if cells and all(map(has_picture_suffix, cells)):
        return Verdict("image") if finder.share_found(cells) else Verdict(None, _NO_PICTURES)
    may_name_files = bool(_PICTURE_NAME.search(key)) and _shape(cells) == "code"
    if (may_name_files or (alone and _is_id(name))) and finder.share_found(cells) > 0.5:
        return Verdict("image")
    if cells and key in ("text", "utterance") and not all(map(_is_packed, cells)):
        return Verdict("text")  # Even if it starts with digits. A `sentence` may be years in jail.
    if _is_id(name) or _is_date(name, cells):
        return Verdict(None, _IDS)
    if cells and all(map(_is_packed, cells)):
        return Verdict(None, _PACKED)

    words = [cell for cell in cells if not _is_meant_as_number(cell)]
    if name in table.file.categories and not words:
        return Verdict("category")
    if cells and 2 * len(words) < len(cells) and not _has_repeats(words):
        return Verdict("number", _CODES if _looks_coded(cells) else None)
    if key in TEXT_NAMES or _shape(words) == "sentence":
        return Verdict("text")
    if alone and cells and name not in table.file.categories and not _are_few_words(cells):
        return Verdict("text", _NO_FILES if may_name_files else None)
    if len(words) >= _ROWS_TO_SUSPECT_IDS and len(set(words)) > 0.9 * len(words):
        return Verdict(None, _IDS)
    if not cells or 2 * len(words) < len(cells):
        return Verdict("either")
    keys = {category_key(cell) for cell in words}
    return Verdict("category", _CASES if len(keys) < len(set(words)) else None)


def leaking_inputs(
    description: InputDescription, lesson: Iterable[Rows], given: set[str]
) -> list[str]:
    """The inputs that are the label in other words: each class has one value, and no other has it.

    It reads only as far as some input may still be one. `given` are the keys of those to be kept.
    """
    inputs = description.inputs
    suspect = np.array(
        [one.role != "image" and column_key(one.name) not in given for one in inputs]
    )
    usual: dict[str, np.ndarray] = {}
    first: dict[str, list[Any]] = {}
    count = 0
    for rows in lesson:
        rows = rows.take(rows.usable)
        columns = rows.inputs if rows.block is None else rows.block.T
        codes = np.zeros((len(rows), len(inputs)))
        for at in np.flatnonzero(suspect).tolist():
            codes[:, at] = (
                np.nan_to_num(columns[at], nan=np.pi)
                if inputs[at].role == "number"
                else [*map(hash, columns[at])]
            )
        keys = {label: spelling_key(label) for label in set(rows.labels or ())}
        labels = [keys[label] for label in rows.labels or ()]
        for row, label in enumerate(labels):
            if label not in usual:
                usual[label], first[label] = codes[row].copy(), [column[row] for column in columns]
        if labels:
            suspect &= (codes == [usual[label] for label in labels]).all(axis=0)
            suspect &= np.diff(np.sort(list(usual.values()), axis=0), axis=0).all(axis=0)
        count += len(rows)
        if not suspect.any():
            return []
    is_proven = len(usual) > 1 and count >= _ROWS_TO_SUSPECT_A_LEAK * len(usual)
    for at in np.flatnonzero(suspect).tolist():
        # In a few rows or one class, a measurement may do the same. Then it must name the class.
        names_class = count >= _ROWS_TO_SUSPECT_A_LEAK and all(
            isinstance(values[at], str)
            and f" {column_key(label)} " in f" {column_key(values[at])} "
            for label, values in first.items()
        )
        suspect[at] = is_proven or names_class
    # The one text is what the model is for, however often it is repeated.
    encoded = np.array([one.role in ENCODED_ROLES for one in inputs])
    if suspect[encoded].all():
        suspect &= ~encoded
    return [] if suspect.all() else [one.name for one in compress(inputs, suspect)]


def shown(table: Table, position: int) -> str:
    """A column's name, and its values if they are few words, such as a reviewer's verdicts."""
    name, cells = table.header[position], table.filled(position)
    values = sorted(set(cells))
    title = repr(name) if name else f"column {position + 1}, which has no name"
    are_few = 0 < len(values) <= _VALUES_SHOWN and all(len(value) <= 20 for value in values)
    return f"{title} ({listed(values)})" if are_few else title


def _shape(cells: Sequence[str]) -> Literal["sentence", "code", "words"]:
    """A category's name may have several words too, but it comes again and again."""
    lengths = [count_words(cell[:200]) for cell in cells] or [0]
    are_distinct = 2 * len(set(cells)) > len(cells)
    if median(lengths) >= (_WORDS_IN_A_TEXT if are_distinct else _WORDS_IN_A_REPEATED_TEXT):
        return "sentence"
    return "code" if are_distinct and max(lengths) == 1 else "words"


def _is_packed(cell: str) -> bool:
    return cell[0] + cell[-1] in ("[]", "{}")


def _has_repeats(words: Sequence[str]) -> bool:
    """Among numbers, a word that comes again and again is a value like `5more`, and no slip."""
    return len(words) >= 3 * max(len(set(words)), 1)


def _is_meant_as_number(cell: str) -> bool:
    """10², infinity and #DIV/0! count, so that the reader of numbers gets to refuse them."""
    if cell.lower().lstrip("+-") in ("inf", "infinity") or SPREADSHEET_ERROR.fullmatch(cell):
        return True
    return is_number(unicodedata.normalize("NFKC", cell))


def _are_few_words(cells: Iterable[str]) -> bool:
    cells = [cell.lower() for cell in cells]
    single = all(count_words(cell) == 1 for cell in cells)
    return set(cells) <= {"yes", "no", "y", "n"} or (single and 2 * len(set(cells)) <= len(cells))


def _is_id(name: str) -> bool:
    is_named_so = _ID_NAME.fullmatch(column_key(name)) or _CAMEL_CASE_ID.fullmatch(name)
    return bool(is_named_so) and name != "NO"


def _is_date(name: str, cells: Sequence[str]) -> bool:
    return bool(_DATE_NAME.fullmatch(column_key(name))) or (
        bool(cells)
        and all(_DATE_SIGN.search(cell) and not _DATE_PART.sub("", cell) for cell in cells)
    )


def _looks_coded(cells: Sequence[str]) -> bool:
    if any(re.fullmatch(r"0\d{3,}", cell) for cell in cells):
        return True
    whole = all(re.fullmatch(r"\d{1,19}", cell) for cell in cells)
    enough = len(cells) >= _ROWS_TO_SUSPECT_COUNTING
    return whole and enough and all(int(a) < int(b) for a, b in pairwise(cells))
