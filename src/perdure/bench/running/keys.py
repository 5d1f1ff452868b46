"""A dataclass's attributes as keys: what a TOML file or a flag may give for each."""

import inspect
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date, time
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec

from perdure.bench.loading import NAMES
from perdure.errors import PerdureError, unknown

FLAG_SPELLINGS = {"head": "heads", "method": "methods"}
_ENTRY = re.compile(r"^    (\w+(?:, \w+)*): (.*(?:\n {8}.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Key:
    """One attribute, as its class's annotation and docstring declare it.

    Attributes:
        kinds: the plain types among those that it takes.
        owner: the class that declares it.
    """

    kinds: tuple[type, ...]
    takes_list: bool
    default: object
    text: str
    owner: type


@cache
def keys_of(kind: type) -> dict[str, Key]:
    """Every attribute of a dataclass that plain values can give, by name."""
    documented = {
        name: (" ".join(text.split()), owner)
        for owner in reversed(kind.__mro__)
        for names, text in _ENTRY.findall(inspect.cleandoc(owner.__doc__ or ""))
        for name in names.split(", ")
    }
    found = {}
    for field in fields(kind):
        parts = list(_parts(field.type))
        if kinds := tuple(one for one in (bool, str, float, int) if one in parts):
            text, owner = documented.get(field.name, ("", kind))
            found[field.name] = Key(kinds, Sequence in parts, field.default, text, owner)
    return found


def _parts(annotation: object) -> Iterator[object]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from () if isinstance(argument, list) else _parts(argument)


def check_keys(kind: type, keys: Mapping[str, Any]) -> None:
    """Refuse a key that the dataclass lacks, or a plain value of the wrong type."""
    known = keys_of(kind)
    for name, value in keys.items():
        if name not in known:
            raise unknown("key", name, known)
        items = value if known[name].takes_list and isinstance(value, list | tuple) else [value]
        try:
            for item in items:  # Objects, which only Python can give, are the class's to check.
                if isinstance(item, str | float | int | list | dict | date | time):
                    msgspec.convert(item, reduce(or_, known[name].kinds))
        except msgspec.ValidationError as error:
            raise PerdureError(f"{name} cannot be {value!r}. {error}.") from None


def as_attributes(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be written as their flags are: `first-examples`, `head`."""
    return {FLAG_SPELLINGS.get(key, key.replace("-", "_")): value for key, value in keys.items()}


def read_keys(path: Path) -> dict[str, Any]:
    """A TOML file's keys as attributes, with its `data` taken relative to the file."""
    try:
        keys = as_attributes(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, RecursionError) as error:
        raise PerdureError(f"{path} is not TOML in UTF-8: {error}") from error

    def located(data: object) -> object:
        if isinstance(data, list):
            return [located(one) for one in data]
        is_path = isinstance(data, str) and data not in NAMES
        return path.parent / Path(str(data)).expanduser() if is_path else data

    return {name: located(value) if name == "data" else value for name, value in keys.items()}
