"""The plain values of a TOML file or of flags, checked against a dataclass's attributes."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from perdure.bench.loading import NAMES
from perdure.errors import PerdureError, unknown

FLAG_SPELLINGS = {"head": "heads", "method": "methods"}
_WORDS = {bool: "true or false", str: "text in quotes", float: "a number", int: "a whole number"}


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


def as_attributes(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be written as their flags are: `first-examples`, `head`."""
    return {FLAG_SPELLINGS.get(key, key.replace("-", "_")): value for key, value in keys.items()}


def check_keys(kind: type, keys: Mapping[str, Any]) -> None:
    """Refuse a key that the dataclass lacks, or a value of the wrong type."""
    annotations = {field.name: field.type for field in fields(kind)}
    for name, value in keys.items():
        if name not in annotations:
            raise unknown("key", name, annotations)
        parts = set(_parts(annotations[name]))
        allowed = tuple(part for part in parts if isinstance(part, type) and part is not Sequence)
        allowed += (int,) if float in parts else ()
        for one in value if Sequence in parts and isinstance(value, list | tuple) else [value]:
            if not isinstance(one, allowed) or (isinstance(one, bool) and bool not in parts):
                wanted = next(word for plain, word in _WORDS.items() if plain in parts)
                raise PerdureError(f"{name} must be {wanted}, not {value!r}.")


def _parts(annotation: object) -> Iterator[object]:
    """The types in a union, with `Sequence` and its items' types for any list among them."""
    origin = get_origin(annotation)
    if origin is Sequence:
        yield Sequence
    if origin is None:
        yield annotation
    elif origin is Sequence or origin in (UnionType, Union):
        for argument in get_args(annotation):
            yield from _parts(argument)
