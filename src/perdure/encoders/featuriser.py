"""The one way from typed rows to features, and `open_source`, which joins it to a reader.

    source = open_source(data, ReadOptions(label=...), known=remembered, classes=spellings)
    for rows in source.rows():
        used = rows.take(rows.usable)
        learner.add(source.featurise(used), used.labels, used.weights)
    remembered = source.description

- A mistake in the data raises `PerdureError`, possibly after earlier rows have been given, so
  save nothing until they have ended. A lesson with no usable row is such a mistake.
- What was skipped or cut is counted, and said in a `PerdureWarning` when the rows end.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from perdure.data.description import ENCODED_ROLES, Column, InputDescription, Role
from perdure.data.limits import check_features
from perdure.data.notices import listed
from perdure.data.rows import (
    IMAGE_OPTIONS,
    TEXT_OPTIONS,
    LabelUse,
    ReadOptions,
    Request,
    Rows,
    Source,
    as_chunks,
    plain_features,
)
from perdure.data.sources import Data, read_source
from perdure.encoders.kept import Encoders
from perdure.encoders.running import FEW, encode_pictures, text_features
from perdure.errors import PerdureError
from perdure.progress import Progress, silent


def open_source(
    data: Data,
    options: ReadOptions | None = None,
    *,
    labels: Any = None,
    weights: Any = None,
    known: InputDescription | None = None,
    classes: Mapping[str, str] | Iterable[str] = (),
    label_use: LabelUse = "required",
    encoders: Encoders | None = None,
    cache: bool = True,
    teaching: bool = False,
    progress: Progress = silent,
) -> Source:
    """Open data, check it against what a model remembers, and load its encoders if it needs any.

    Args:
        data: a file, a folder, `-` for standard input, or anything in memory.
        options: the user's flags.
        labels, weights: one for each row, beside data in memory.
        known: what the model remembers. Its columns and its encoders are then used.
        classes: each class's name, by every spelling that means it, or else just the names.
        label_use: whether every row must have a label, those of a table without one are skipped
            (`partial`), the data may have labels, or has them left unread.
        encoders: those that the model has loaded already.
        cache: whether features may be stored. Answering stores nothing.
        teaching: whether the rows are going to be taught.
        progress: told how far the reading has come.
    """
    spellings = classes if isinstance(classes, Mapping) else {name: name for name in classes}
    options = options or ReadOptions()
    request = Request(options, known, label_use, progress, spellings, teaching=teaching)
    return _joined(read_source(data, request, labels, weights), request, encoders, cache)


def frame_features(
    frame: Any, known: InputDescription | None = None, encoders: Encoders | None = None
) -> tuple[InputDescription, np.ndarray]:
    """A data frame's description, and float64 features for every row. No column is the label."""
    request = Request(ReadOptions(), known, "ignored", labels=[None] * len(frame))
    source = _joined(read_source(frame, request), request, encoders, True)
    parts = []
    for rows in source.rows():
        parts.append(np.zeros((len(rows), source.description.n_features)))
        parts[-1][rows.usable] = source.featurise(rows.take(rows.usable))
    return source.description, np.concatenate(parts)


def _joined(source: Source, request: Request, kept: Encoders | None, cache: bool) -> Source:
    featuriser = Featuriser(source, request, kept or Encoders(), cache)
    joined = replace(source, description=featuriser.description, featurise=featuriser)
    return replace(joined, chunks=lambda: as_chunks(joined))


class Featuriser:
    """The features of one source's rows.

    Attributes:
        description: the source's, with the encoders as they were loaded.
    """

    def __init__(self, source: Source, request: Request, kept: Encoders, cache: bool) -> None:
        self._notices, self._unit = request.notices, source.unit
        # For a few rows, the disk costs more than it can save.
        self._cached = cache and (source.length is None or source.length >= FEW)
        self._encoders: dict[Role, Any] = {}
        self.description = source.description
        if source.is_features:
            return
        inputs = source.description.inputs
        try:
            self._encoders = _encoders(source.name, {one.role for one in inputs}, request, kept)
        except PerdureError as error:
            encoded = [repr(one.name) for one in inputs if one.role in ENCODED_ROLES]
            if request.known or len(inputs) == 1 or not encoded:
                raise
            # Someone with a table of numbers and one column of names expects no encoder.
            raise PerdureError(
                f"{error}\nAn encoder is needed for the texts or pictures in {listed(encoded)}. "
                "To do without, leave those columns out (--ignore)."
            ) from error
        inputs = tuple(map(self._with_encoder, inputs))
        check_features(sum(column.width for column in inputs), source.name)
        self.description = source.description.with_inputs(inputs)

    def _with_encoder(self, column: Column) -> Column:
        encoder = self._encoders.get(column.role)
        return replace(column, width=encoder.width, encoder=encoder.identity) if encoder else column

    def __call__(self, rows: Rows) -> np.ndarray:
        """[rows, features], for usable rows."""
        if rows.block is not None:
            return rows.block
        if not len(rows):
            return np.zeros((0, self.description.n_features), np.float32)
        parts = [
            self._encoded(column, values, rows)
            if column.encoder
            else plain_features(column, values)
            for column, values in zip(self.description.inputs, rows.inputs, strict=True)
        ]
        self._notices.warn()
        return parts[0] if self.description.encoder else np.hstack(parts, dtype=np.float64)

    def _encoded(self, column: Column, values: Any, rows: Rows) -> np.ndarray:
        """float32 [rows, width], and zero for an empty cell."""
        encoder, notices = self._encoders[column.role], self._notices
        out = np.zeros((len(rows), column.width), np.float32)
        if column.role == "text":
            places = [f"{self._unit} {position}" for position in rows.positions.tolist()]
            given, found = text_features(encoder, values, places, notices, cached=self._cached)
            out[given] = found
            return out
        given = np.array([value is not None for value in values], bool)
        vectors = encode_pictures(encoder, compress(values, given), notices, cached=self._cached)
        for row, vector in zip(np.flatnonzero(given).tolist(), vectors, strict=True):
            if vector is None:
                raise PerdureError(f"A picture changed while it was being read. {notices}")
            out[row] = vector
        return out


def _encoders(name: str, roles: set[Role], request: Request, kept: Encoders) -> dict[Role, Any]:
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
        found["text"] = kept.text(
            options.encoder, options.device, known.get("text"), prompt=options.prompt
        )
    if "image" in roles:
        found["image"] = kept.image(
            options.image_encoder or (None if "text" in roles else options.encoder),
            options.image_size,
            options.device,
            known.get("image"),
            crop=options.crop,
            bit_depth=options.bit_depth,
        )
    return found
