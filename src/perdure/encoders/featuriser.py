"""The one way from columns of numbers, categories, texts and pictures to rows of features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import Any

import numpy as np

from perdure.data.chunks import IMAGE_OPTIONS, TEXT_OPTIONS, Chunk, Request, rows_per_chunk
from perdure.data.description import CATEGORY_WIDTH, Column, InputDescription, Role
from perdure.data.labels import RowLabel
from perdure.data.limits import check_features
from perdure.data.notices import Notices
from perdure.data.numerals import NumberReader
from perdure.encoders.running import FEW, encode_pictures, text_features
from perdure.errors import PerdureError
from perdure_runtime.cells import category_vector, either_parts

_ENCODED_PER_CHUNK = 512
_WIDTHS = {"number": 1, "category": CATEGORY_WIDTH, "either": 1 + CATEGORY_WIDTH}


@dataclass(frozen=True)
class Batch:
    """Consecutive rows, before they are features.

    Attributes:
        cells: as in `Chunk`.
        inputs: each input's values for every row: text, or pictures with None for an empty cell.
        place: says where the row at a position is, as in "row 7".
        reached: told what share of the rows has been done.
        labels: every row's label, with None for a row that is to be skipped for lack of one.
        weights: every row's weight.
    """

    cells: Sequence[Sequence[str]]
    inputs: Sequence[Sequence[Any]]
    place: Callable[[int], str]
    reached: Callable[[float], None]
    labels: Sequence[RowLabel | None] | None = None
    weights: np.ndarray | None = None


class Featuriser:
    """The features of one piece of data, by the model's columns or else by `roles`.

    Args:
        name: what messages call the data.
        roles: each input's name and role.
        rows_in_memory: the data's length, unless it is read from disk.
    """

    def __init__(
        self,
        name: str,
        roles: Sequence[tuple[str, Role]],
        request: Request,
        rows_in_memory: int | None = None,
    ) -> None:
        self._name, self._request = name, request
        self._in_memory = rows_in_memory is not None
        # For a few rows, the disk costs more than it can save.
        self._cached = rows_in_memory is None or rows_in_memory >= FEW
        self._encoders = _encoders(name, {role for _, role in roles}, request)
        known = request.known
        inputs = tuple(
            self._column(name, role, known.inputs[at] if known else None)
            for at, (name, role) in enumerate(roles)
        )
        check_features(sum(column.width for column in inputs), name)
        self.description = (
            known.with_inputs(inputs)
            if known
            else replace(InputDescription.of(inputs), multi_label=request.multi_label)
        )

    def _column(self, name: str, role: Role, known: Column | None) -> Column:
        name = (known and known.name) or name  # The first lesson's names stay.
        if encoder := self._encoders.get(role):
            return Column(name, role, encoder.width, encoder.identity)
        return Column(name, role, known.width if known else _WIDTHS[role])

    def rows_at_once(self, cells_in_row: int = 1) -> int:
        rows = rows_per_chunk(max(4 * cells_in_row, self.description.n_features))
        return min(rows, _ENCODED_PER_CHUNK) if self._encoders else rows

    def chunks(
        self, batches: Iterable[Batch], notices: Notices, numbers: NumberReader | None = None
    ) -> Iterator[Chunk]:
        """A chunk for each batch. At the end, `notices` are given as warnings."""
        numbers, any_usable = numbers or NumberReader(), False
        for batch in batches:
            chunk = self._chunk(batch, notices, numbers)
            batch.reached(1)
            any_usable |= bool(chunk.usable.any())
            yield chunk
        of_pictures = self.description.kind == "images"
        # Predicting gives an empty answer for each row, but not for files that are all unreadable.
        are_files = of_pictures and not self._in_memory
        if not any_usable and (are_files or self._request.label_use != "ignored"):
            nothing = "No picture could be read" if of_pictures else "No row can be used"
            raise PerdureError(f"{nothing} in {self._name}. {notices}".strip())
        notices.warn()

    def _chunk(self, batch: Batch, notices: Notices, numbers: NumberReader) -> Chunk:
        columns = self.description.inputs
        usable = wanted_rows(len(batch.cells), batch.labels, batch.weights, batch.place, notices)
        rows = np.flatnonzero(usable).tolist()
        wanted = replace(batch, place=lambda at: batch.place(rows[at]))
        if len(rows) < len(usable):
            wanted = replace(wanted, inputs=[list(compress(one, usable)) for one in batch.inputs])
        features, filled = self._features(wanted, notices, numbers)
        usable[rows] = filled
        return Chunk(
            batch.cells,
            usable,
            features if filled.all() else features[filled],
            None if batch.labels is None else list(compress(batch.labels, usable)),
            None if batch.weights is None else batch.weights[usable],
            [pair for pair in zip(columns, batch.inputs, strict=True) if pair[0].encoder],
        )

    def _features(
        self, batch: Batch, notices: Notices, numbers: NumberReader
    ) -> tuple[np.ndarray, np.ndarray]:
        """Features [rows, width], and which rows have something to classify by."""
        description, count, place = self.description, len(batch.inputs[0]), batch.place
        columns = description.inputs
        features = np.zeros((count, description.n_features), "f4" if description.encoder else "f8")
        starts = accumulate((column.width for column in columns), initial=0)
        # Among numbers and categories alone, even a row of empty cells says something.
        filled, skipped = np.full(count, not self._encoders), np.zeros(count, bool)
        numeric: list[tuple[int, str, Sequence[str]]] = []
        for column, start, values in zip(columns, starts, batch.inputs, strict=False):
            part = features[:, start : start + column.width]
            if column.encoder:
                given, encoded = self._encode(column, values, part, batch, notices)
                filled |= encoded
                skipped |= given & ~encoded & (column.role == "image")
                continue
            if self._encoders:
                filled |= np.array([bool(cell.strip()) for cell in values], bool)
            if column.role == "number":
                numeric.append((start, column.name, values))
            elif column.role == "category":
                part[:] = _vectors(column.name, values, column.width)
            else:
                parts = [either_parts(cell) for cell in values]
                numeric.append((start, column.name, [number for number, _ in parts]))
                part[:, 1:] = _vectors(column.name, [word for _, word in parts], column.width - 1)
        if numeric and count:

            def where(cell: int) -> str:
                row = place(cell % count).capitalize()
                return f"{row} of {self._name}, column {numeric[cell // count][1]!r},"

            # All columns are read as one, since a file has one decimal mark.
            cells = [cell for _, _, values in numeric for cell in values]
            read = numbers.read(cells, where, gaps=description.gaps or bool(description.mixed))
            features[:, [start for start, _, _ in numeric]] = read.reshape(-1, count).T
        for row in np.flatnonzero(~filled & ~skipped).tolist():
            what = "empty texts" if description.kind == "text" else "rows with no input"
            notices.add(f"Skipped {what}", place(row))
        return features, filled & ~skipped

    def _encode(
        self,
        column: Column,
        values: Sequence[Any],
        out: np.ndarray,
        batch: Batch,
        notices: Notices,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fill `out`. Gives which rows had a value, and which of them could be encoded."""
        encoder = self._encoders[column.role]
        if column.role == "text":
            places = [batch.place(row) for row in range(len(values))]
            encoded, rows = text_features(encoder, values, places, notices, cached=self._cached)
            out[encoded] = rows
            return encoded, encoded
        given = np.array([value is not None for value in values], bool)
        encoded = np.zeros(len(values), bool)
        found = encode_pictures(encoder, compress(values, given), notices, cached=self._cached)
        for row, vector in zip(np.flatnonzero(given).tolist(), found, strict=True):
            if vector is not None:
                out[row], encoded[row] = vector, True
            batch.reached((row + 1) / len(values))
        return given, encoded


def wanted_rows(
    count: int,
    labels: Sequence[RowLabel | None] | None,
    weights: np.ndarray | None,
    place: Callable[[int], str],
    notices: Notices,
) -> np.ndarray:
    """bool [count]: the rows that have a label, if any is read, and a weight above zero."""
    wanted = np.ones(count, bool) if weights is None else weights > 0
    for row in np.flatnonzero(~wanted).tolist():
        notices.add("Skipped rows of weight 0", place(row))
    if labels is not None and None in labels:
        for row, label in enumerate(labels):
            if label is None:
                wanted[row] = False
                notices.add("Skipped rows that have no label yet", place(row))
    return wanted


def _vectors(name: str, cells: Sequence[str], width: int) -> np.ndarray:
    """[cells, width]. Nothing is kept between chunks, however many values the column has."""
    order = {cell: at for at, cell in enumerate(dict.fromkeys(cells))}
    vectors = np.array([category_vector(name, cell, width) for cell in order]).reshape(-1, width)
    return vectors[[order[cell] for cell in cells]]


def _encoders(name: str, roles: set[Role], request: Request) -> dict[Role, Any]:
    """The encoder of texts and that of pictures, where `roles` need them."""
    options, known = request.options, request.known.encoders if request.known else {}
    found: dict[Role, Any] = {}
    if "text" not in roles:
        request.refuse_options(f"{name}, which has no text", *TEXT_OPTIONS)
    if "image" not in roles:
        request.refuse_options(f"{name}, which has no pictures", *IMAGE_OPTIONS)
    if not roles & {"text", "image"}:
        request.refuse_options(f"{name}, which has no text (--text names a column)", "encoder")
    if "text" in roles:
        found["text"] = request.encoders.text(
            options.encoder, options.device, known.get("text"), prompt=options.prompt
        )
    if "image" in roles:
        found["image"] = request.encoders.image(
            options.image_encoder or (None if "text" in roles else options.encoder),
            options.image_size,
            options.device,
            known.get("image"),
            crop=options.crop,
            bit_depth=options.bit_depth,
        )
    return found
