"""Working out what each column of a first lesson holds."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from perdure.data.description import Role
from perdure.data.notices import listed
from perdure.data.spreadsheets import SPREADSHEET_ERROR
from perdure.data.tables.headers import TEXT_NAMES
from perdure.data.tables.memory import PictureCell
from perdure.data.tables.picture_names import PictureFinder, has_picture_suffix
from perdure.data.tables.table import Table
from perdure_runtime.cells import category_key, column_key, is_empty, is_number

_ID_NAME = re.compile(
    r"|unnamed: \d+|index|idx|level 0|index level \d+|#|no\.?|nr\.?|row( ?(no|number))?"
    r"|(.*[ .-])?(id|uuid|guid)|id [^\d]+"
)
_CAMEL_CASE_ID = re.compile(r".*[a-z](Id|ID)")
_DATE_NAME = re.compile(r"(.* )?(date|datetime|timestamp)|date of .*|(created|updated) at")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d|\d{4})"
    rf"|(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -](\d\d|\d{{4}}))(,?[ T]\d\d?:.*)?"
    r"|(-?\d+ days?,? \+?)?\d\d?:\d\d:\d\d(\.\d+)?",
    re.IGNORECASE,
)
_PICTURE_NAME = re.compile(r"\b(image|img|picture|photo|file)")
_ROWS_TO_SUSPECT_COUNTING = 8
_ROWS_TO_SUSPECT_IDS = 30
_WORDS_IN_A_TEXT = 2.5
_WORDS_IN_A_REPEATED_TEXT = 5
_VALUES_SHOWN = 5

_IDS = "Left out columns of ids or dates; give one a role (--number, --category, --text) to use it"
_PACKED = "Left out columns of lists or objects; give each value a column, or save vectors as .npz"
_NO_PICTURES = "Left out names of pictures, since none of those files is beside the table"
_CODES = "Used columns that look like row numbers or codes; --ignore leaves one out"
_NO_FILES = (
    "Learnt as text what look like names of files, since no such picture is beside the table"
)
_CASES = "Took values that differ only in case as one category"


class Verdict(NamedTuple):
    """A column's role, or None to leave it out, and what the user should hear about that."""

    role: Role | None
    notice: str | None = None


def judge(table: Table, position: int, finder: PictureFinder, alone: bool) -> Verdict:
    """What a column holds, by its name and its first cells. It may be the only input, `alone`."""
    name, filled = table.header[position], table.filled(position)
    cells = [cell for cell in filled if not is_empty(cell)]
    if any(isinstance(row[position], PictureCell) for row in table.sample.cells):
        return Verdict("image")
    if cells and all(map(has_picture_suffix, cells)):
        return Verdict("image") if finder.share_found(cells) else Verdict(None, _NO_PICTURES)
    may_name_files = bool(_PICTURE_NAME.search(column_key(name))) and _shape(cells) == "code"
    if (may_name_files or (alone and _is_id(name))) and finder.share_found(cells) > 0.5:
        return Verdict("image")
    if name in table.file.index or _is_id(name) or _is_date(name, cells):
        return Verdict(None, _IDS)
    if cells and all(cell[0] + cell[-1] in ("[]", "{}") for cell in cells):
        return Verdict(None, _PACKED)

    words = [cell for cell in cells if not _is_meant_as_number(cell)]
    if name in table.file.categories and not words:
        return Verdict("category")
    if cells and 2 * len(words) < len(cells) and not _has_repeats(words):
        return Verdict("number", _CODES if _looks_coded(cells) else None)
    if column_key(name) in TEXT_NAMES or _shape(words) == "sentence":
        return Verdict("text")
    if alone and cells and not _are_few_words(cells):
        return Verdict("text", _NO_FILES if may_name_files else None)
    if len(words) >= _ROWS_TO_SUSPECT_IDS and len(set(words)) > 0.9 * len(words):
        return Verdict(None, _IDS)
    if not cells or 2 * len(words) < len(cells):
        return Verdict("either")
    keys = {category_key(cell) for cell in words}
    return Verdict("category", _CASES if len(keys) < len(set(words)) else None)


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


def count_words(text: str) -> float:
    """Chinese, Japanese and Thai put no spaces between words, so their letters are counted."""
    unspaced = 0 if text.isascii() else len(re.findall("[\u0e00-\u0eff\u3040-\u9fff]", text))
    return max(len(text.split()), unspaced / 3)


def _has_repeats(words: Sequence[str]) -> bool:
    """Among numbers, a word that comes again and again is a value like `5more`, and no slip."""
    return len(words) >= 3 * max(len(set(words)), 1)


def _is_meant_as_number(cell: str) -> bool:
    """10², infinity and #DIV/0! count, so that the reader of numbers gets to refuse them."""
    is_failed = cell.lower().lstrip("+-") in ("inf", "infinity") or SPREADSHEET_ERROR.fullmatch(
        cell
    )
    return bool(is_failed) or is_number(unicodedata.normalize("NFKC", cell))


def _are_few_words(cells: Iterable[str]) -> bool:
    cells = [cell.lower() for cell in cells]
    single = all(count_words(cell) == 1 for cell in cells)
    return set(cells) <= {"yes", "no", "y", "n"} or (single and 2 * len(set(cells)) <= len(cells))


def _is_id(name: str) -> bool:
    is_named_so = _ID_NAME.fullmatch(column_key(name)) or _CAMEL_CASE_ID.fullmatch(name)
    return bool(is_named_so) and name != "NO"


def _is_date(name: str, cells: Sequence[str]) -> bool:
    return bool(
        _DATE_NAME.fullmatch(column_key(name)) or (cells and all(map(_DATE.fullmatch, cells)))
    )


def _looks_coded(cells: Sequence[str]) -> bool:
    if any(re.fullmatch(r"0\d{3,}", cell) for cell in cells):
        return True
    whole = all(re.fullmatch(r"\d{1,19}", cell) for cell in cells)
    enough = len(cells) >= _ROWS_TO_SUSPECT_COUNTING
    return whole and enough and all(int(a) < int(b) for a, b in pairwise(cells))
