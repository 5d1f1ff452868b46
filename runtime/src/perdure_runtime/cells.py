"""How one cell of a table becomes features. Teaching and the runtime share this one copy."""

import hashlib
import json
import math
import re
import sys
import unicodedata

import numpy as np

MAX_CHARACTERS = 1_000_000

EMPTY = frozenset({"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "none", "null"})
"""What stands for an empty cell among numbers and categories, in any case."""

OTHER_MARK = {".": ",", ",": "."}
NUMBER_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{other} '’]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}
TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
LARGEST = float(np.finfo(np.float32).max)

_TRUTH = {"true": 1.0, "false": 0.0}
_CURRENCY = re.compile("[$¢£¥\u20a0-\u20c0] ?")
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_WHOLE = re.compile(r"(-?\d+)\.0+")
# Phones and word processors swap in curly quotes and long dashes, which are tokens of their own.
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def tidy(text: str) -> str:
    """The text as it is encoded, whichever keyboard typed it."""
    whole = text.encode(errors="ignore").decode()  # JSON that was cut may hold half an emoji.
    return unicodedata.normalize("NFC", whole).translate(_AS_TYPED).strip()


def column_key(name: str) -> str:
    """What is left of a column's name without its case, spacing and way of composing accents."""
    return _folded(name.replace("_", " "))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def cell_text(value: object) -> str:
    """A stored value as a CSV file would hold it. The number 7.0 is "7", and None is ""."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):  # The float32 nearest to 0.1 is "0.1".
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, np.ndarray | tuple | set | frozenset):
        value = value.tolist() if isinstance(value, np.ndarray) else list(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def is_picture(item: object) -> bool:
    """Whether it is a picture in memory: a file's bytes, or a Pillow image."""
    pillow = sys.modules.get("PIL.Image")  # Whoever holds such an image has imported it.
    return isinstance(item, bytes) or (pillow is not None and isinstance(item, pillow.Image))


def is_empty(cell: str) -> bool:
    return cell.strip().lower() in EMPTY


def category_key(cell: str) -> str:
    """One spelling of a category: `New  York` is `new york`, `3.0` is `3`, and `n/a` is empty."""
    # A leading apostrophe is the one that stops a spreadsheet's formula.
    key = _folded(tidy(_INVISIBLE.sub("", cell))).removeprefix("'")
    whole = _WHOLE.fullmatch(key)
    return "" if key in EMPTY else whole[1] if whole else key


def category_vector(column: str, value: object, width: int) -> np.ndarray:
    """The fixed unit vector of a value, float64 [width], where `width` is a multiple of 8.

    It is the first bits of SHAKE-256 over the UTF-8 of the column's key, a zero byte and the
    value's key, each byte's highest bit first. A one is +1/sqrt(width), and a zero its negative.
    """
    named = f"{column_key(column)}\0{category_key(cell_text(value))}".encode(errors="ignore")
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(named).digest(width // 8), np.uint8))
    return (2.0 * bits - 1) / math.sqrt(width)


def numeral(cell: str) -> tuple[str, bool]:
    """A cell without its currency or percent sign, and whether it had the latter. (5) is -5."""
    text = cell
    if not any(unicodedata.category(one) == "No" for one in set(cell)):  # 10² is not 102.
        text = unicodedata.normalize("NFKC", cell)
    text = _CURRENCY.sub("", text.replace("−", "-"), count=1).strip().removeprefix("'")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    return text.removesuffix("%").rstrip(), text.endswith("%")


def numeral_value(text: str, percent: bool, mark: str = ".") -> float | None:
    """What a `numeral` is worth under a decimal mark, or None if it is no number."""
    if not NUMBER_FORMS[mark].fullmatch(text):
        return _TRUTH.get(text.lower())
    value = float(re.sub(f"[{OTHER_MARK[mark]} '’]", "", text).replace(mark, "."))
    return value / 100 if percent else value


def is_number(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark."""
    text, percent = numeral(cell)
    return any(numeral_value(text, percent, mark) is not None for mark in OTHER_MARK)


def cell_number(value: object) -> float:
    """A record's value in a column of numbers, or NaN if it is empty. The decimal mark is a point.

    Raises:
        ValueError: if it is no number, is too large, or may be two numbers, as `1,234` may.
    """
    cell = cell_text(value)
    if is_empty(cell):
        return math.nan
    text, percent = numeral(cell)
    number = numeral_value(text, percent)
    if number is None or abs(number) > LARGEST or ("," in text and TWO_WAYS.fullmatch(text)):
        raise ValueError(f"{cell[:40]!r} is not a plain number")
    return number
