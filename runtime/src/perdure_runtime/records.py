"""From a list of texts, pictures or records to rows of features."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perdure_runtime.cells import category_vector, cell_number, cell_text, column_key, either_parts
from perdure_runtime.errors import InputError, Undecodable
from perdure_runtime.graphs import Graph
from perdure_runtime.pictures import DIM, Preparation, decode, is_picture
from perdure_runtime.texts import MAX_CHARACTERS, TextGraph, tidy


class Featuriser:
    """Makes a bundle's features: each column's in turn, side by side."""

    def __init__(self, folder: Path, manifest: dict[str, Any], threads: int | None) -> None:
        self._columns, self._takes_gaps = manifest["columns"], manifest["gaps"]
        self._is_lone = manifest["kind"] in ("text", "images")
        self._has_encoder = "text" in manifest or "image" in manifest
        if text := manifest.get("text"):
            self._texts, self._prompt = TextGraph(folder / "text", threads), text["prompt"]
        if image := manifest.get("image"):
            self._pictures = Graph(folder / "image" / "encoder.onnx", threads)
            self._prepare, self._bit_depth = Preparation(**image["preparation"]), image["bit_depth"]

    def rows(self, inputs: Iterable[Any]) -> list[list[Any]]:
        """Each input as its values in the order of the columns."""
        is_single = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
        if is_single or hasattr(inputs, "columns"):
            raise InputError("Give a list of inputs, even of one, and a data frame as its records.")
        keys = [column_key(column["name"]) for column in self._columns]
        rows, unseen = [], None
        for position, item in enumerate(inputs):
            if isinstance(item, Mapping):
                record = {column_key(str(name)): value for name, value in item.items()}
                if keys == [""] and len(record) == 1:  # It was taught from a plain list.
                    record = {"": record.popitem()[1]}
                unseen = (set(keys) if unseen is None else unseen) - record.keys()
                rows.append([record.get(key) for key in keys])
            elif self._is_lone or item is None:
                rows.append([item] * len(keys))
            elif isinstance(item, list | tuple | np.ndarray) and len(item) == len(keys):
                rows.append(list(item))
            else:
                raise InputError(
                    f"Item {position} is not a record, or a row of {len(keys)} values."
                )
        if unseen:  # One record may leave out an empty cell, but all of them hardly do.
            missing = [
                c["name"] for c, key in zip(self._columns, keys, strict=True) if key in unseen
            ]
            if not all(missing):
                raise InputError("The model's inputs have no names, so give them without any.")
            raise InputError(
                f"No record has the column {missing[0]!r}. For an empty cell, give None."
            )
        return rows

    def features(
        self, rows: Sequence[Sequence[Any]], first: int, paths: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """float64 [rows, features], and which rows can be used. Messages count from `first`."""
        parts = []
        # Among numbers and categories alone, even a row of empty cells says something.
        filled, broken = np.full(len(rows), not self._has_encoder), np.zeros(len(rows), bool)
        for column, values in zip(self._columns, zip(*rows, strict=True), strict=True):
            part, texts = np.zeros((len(rows), column["width"])), {}
            for row, value in enumerate(values):
                try:
                    if column["role"] == "text":
                        if text := self._text(value):
                            texts[row], filled[row] = text, True
                    elif column["role"] != "image":
                        part[row] = self._of_cell(column, cell := cell_text(value))
                        filled[row] |= bool(cell.strip())
                    elif not _is_missing(value):
                        part[row], filled[row] = self._of_picture(value, paths), True
                except (Undecodable, OSError) as error:
                    broken[row] = True
                    warnings.warn(f"Cannot read item {first + row}: {error}.", stacklevel=2)
                except ValueError as error:
                    name = f", column {column['name']!r}" if column["name"] else ""
                    raise InputError(f"Item {first + row}{name}: {error}.") from error
            if texts:
                part[list(texts)] = self._texts.encode(list(texts.values()), self._prompt)
            parts.append(part)
        return np.concatenate(parts, axis=1), filled & ~broken

    def _of_cell(self, column: dict[str, Any], cell: str) -> Any:
        name, width = column["name"], column["width"]
        if column["role"] == "category":
            return category_vector(name, cell, width)
        if column["role"] == "either":
            numeral, word = either_parts(cell)
            return [cell_number(numeral), *category_vector(name, word, width - 1)]
        if np.isnan(number := cell_number(cell)) and not self._takes_gaps:
            raise ValueError("the model takes no empty cells")
        return number

    def _text(self, value: object) -> str:
        if is_picture(value) or isinstance(value, os.PathLike | np.ndarray):
            raise ValueError("the model takes a text here, not a picture")
        if len(text := cell_text(value)) > MAX_CHARACTERS:
            raise ValueError(f"the text has more than the limit of {MAX_CHARACTERS:,} characters")
        return tidy(text)

    def _of_picture(self, value: Any, paths: bool) -> np.ndarray:
        if paths and isinstance(value, str | os.PathLike):
            value = Path(value).read_bytes()
        if not (is_picture(value) or isinstance(value, np.ndarray)):
            raise ValueError("give a picture as " + "its path or " * paths + "its bytes")
        image = decode(value, self._bit_depth)
        if image.info["dim"]:
            warnings.warn(f"{DIM} Teach the model with that bit depth.", stacklevel=2)
        features: np.ndarray = self._pictures(pixels=self._prepare(image)[None])["features"][0]
        return features


def _is_missing(value: object) -> bool:
    return isinstance(value, str | float | None) and not cell_text(value).strip()
