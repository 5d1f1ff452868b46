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

import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from perdure.data.description import ENCODED_ROLES, Column, InputDescription, Role
from perdure.data.limits import check_features
from perdure.data.options import IMAGE_OPTIONS, TEXT_OPTIONS, ReadOptions
from perdure.data.rows import LabelUse, Request, Rows, Source, input_key
from perdure.data.sources import Data, read_source
from perdure.encoders.base import TextEncoder
from perdure.encoders.feature_cache import FeatureCache
from perdure.encoders.languages import MULTILINGUAL_ENCODER, foreign_texts, reads_only_english
from perdure.encoders.loading import bundled, load_image_encoder, load_text_encoder
from perdure.encoders.pictures import encode_pictures
from perdure.errors import PerdureError, PerdureWarning, listed
from perdure.progress import Progress, silent
from perdure_runtime.cells import tidy
from perdure_runtime.features import READ_CHARACTERS, featurise

_FEW = 32
"""For fewer rows in memory than this, the cache's disk costs more than it can save."""
_UNKNOWN_SHARE = 1 / 3
_UNKNOWN_SCRIPT = (
    "The encoder does not know the script of some texts, so they look alike to it. A multilingual "
    f"one, such as {MULTILINGUAL_ENCODER}, may read these"
)
_SAMPLED_ROWS, _SAMPLED_TEXTS = 20_000, 300
_FOREIGN_SHARE, _FOREIGN_TEXTS = 0.1, 3


def open_source(
    data: Data,
    options: ReadOptions | None = None,
    *,
    labels: Any = None,
    weights: Any = None,
    known: InputDescription | None = None,
    classes: Mapping[str, str] | Iterable[str] = (),
    label_use: LabelUse = "required",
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
        label_use: whether the data must have labels, may have them, or has them left unread.
        cache: whether the feature cache is used. Answering stores nothing.
        teaching: whether the rows are going to be taught.
        progress: told how far the reading has come.
    """
    spellings = classes if isinstance(classes, Mapping) else {name: name for name in classes}
    options = options or ReadOptions()
    request = Request(options, known, label_use, progress, spellings, teaching=teaching)
    source = read_source(data, request, labels, weights)
    featuriser = Featuriser(source, request, cache)
    return replace(source, description=featuriser.description, featurise=featuriser)


class Featuriser:
    """The features of one source's rows.

    Attributes:
        description: the source's, with the encoders as they were loaded.
    """

    def __init__(self, source: Source, request: Request, cache: bool) -> None:
        self._notices, self._unit = request.notices, source.unit
        self._cached = cache and (source.length is None or source.length >= _FEW)
        self._encoders: dict[Role, Any] = {}
        self.description = source.description
        if source.is_features:
            return
        inputs = source.description.inputs
        try:
            self._encoders = _encoders(source.name, {one.role for one in inputs}, request)
        except PerdureError as error:
            encoded = [repr(one.name) for one in inputs if one.role in ENCODED_ROLES]
            if request.known or len(inputs) == 1 or not encoded:
                raise
            # Someone with a table of numbers and one column of names expects no encoder.
            raise PerdureError(
                f"{error}\nAn encoder is needed for the texts or pictures in {listed(encoded)}. "
                "To do without, leave those columns out (--ignore)."
            ) from error
        if "text" in self._encoders and (request.teaching or not request.known):
            self._encoders["text"] = _for_language(self._encoders["text"], source, request)
        self._cached &= not any(one.identity.weights in bundled for one in self._encoders.values())
        inputs = tuple(map(self._with_encoder, inputs))
        if not request.known:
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
        inputs = self.description.inputs
        for column, values in zip(inputs, rows.inputs, strict=True):
            if column.role == "text":
                self._note_unread(values, rows.positions.tolist())
        features = featurise(inputs, rows.inputs, {"text": self._texts, "image": self._pictures})
        self._notices.warn()
        return features

    def _note_unread(self, texts: list[str], positions: list[int]) -> None:
        encoder: TextEncoder = self._encoders["text"]
        read = encoder.read
        if not read.tokeniser:
            return
        frame = len(read.tokens(""))
        for text, position in zip(map(tidy, texts), positions, strict=True):
            tokens, place = read.tokens(text), f"{self._unit} {position}"
            if tokens.overflowing and not read.windows:
                cut = f"Cut texts to the encoder's {len(tokens)} tokens"
                self._notices.add(f"{cut}; after `perdure upgrade` they are read whole", place)
            elif len(text) > READ_CHARACTERS and read.tokeniser.truncation:
                ends = f"Read only the first and last {READ_CHARACTERS // 2:,} characters of texts"
                self._notices.add(ends, place)
            unknown, total = tokens.ids.count(encoder.unknown_id), len(tokens) - frame
            if unknown > _UNKNOWN_SHARE * max(total, 0):
                self._notices.add(_UNKNOWN_SCRIPT, f"{place} ({unknown} of {total} tokens unknown)")

    def _texts(self, texts: list[str]) -> np.ndarray:
        encoder: TextEncoder = self._encoders["text"]

        def encode(texts: list[str]) -> np.ndarray:
            if not np.isfinite(features := encoder.read(texts)).all():
                raise PerdureError(f"The encoder {encoder.identity.name} gave NaN.")
            return features

        if not self._cached:
            return encode(texts)
        keys = [input_key("text", text) for text in texts]
        with closing(FeatureCache(encoder.identity)) as cache:
            found = cache.get(keys)
            if missing := {k: text for k, text in zip(keys, texts, strict=True) if k not in found}:
                cache.put(fresh := dict(zip(missing, encode(list(missing.values())), strict=True)))
                found |= fresh
        return np.array([found[key] for key in keys])

    def _pictures(self, pictures: list[Any]) -> np.ndarray:
        found = list(
            encode_pictures(self._encoders["image"], pictures, self._notices, self._cached)
        )
        if any(features is None for features in found):
            raise PerdureError(f"A picture changed while it was being read. {self._notices}")
        return np.array(found)


def _for_language(encoder: TextEncoder, source: Source, request: Request) -> TextEncoder:
    """`encoder` if it reads the source's texts. If not, a new model gets one that does."""
    options, tokeniser = request.options, encoder.read.tokeniser
    if not reads_only_english(tokeniser):
        return encoder
    columns = [at for at, column in enumerate(source.description.inputs) if column.role == "text"]
    rows = chain.from_iterable(
        zip(*(block.inputs[at] for at in columns), strict=True) for block in source.rows()
    )
    texts = [text for row in islice(rows, _SAMPLED_ROWS) if (text := tidy(" ".join(row)))]
    texts = texts[:: len(texts) // _SAMPLED_TEXTS + 1]
    fewest = max(_FOREIGN_TEXTS, _FOREIGN_SHARE * len(texts))
    if not request.known:  # A wrong choice lasts, so one text of one is enough.
        fewest = min(fewest, len(texts) // 2 + 1)
    if not (count := (found := foreign_texts(tokeniser, texts, fewest)).total()):
        return encoder
    fact = (
        f"{count / len(texts):.0%} of the texts in {source.name} are not in English (most are in "
        f"{found.most_common(1)[0][0]!r})"
    )
    if not request.known and not options.encoder:
        message = f"{fact}, so they are read by {MULTILINGUAL_ENCODER}. --encoder names another."
        warnings.warn(message, PerdureWarning, stacklevel=2)
        return load_text_encoder(MULTILINGUAL_ENCODER, options.device, prompt=options.prompt)
    fact += f", and the encoder {encoder.identity.name} reads only English."
    if request.known:
        fact += f" `perdure upgrade MODEL DATA --encoder {MULTILINGUAL_ENCODER}` cures that."
    if 2 * count > len(texts) and not options.encoder:
        raise PerdureError(f"{fact} To teach them all the same, give --encoder the present one.")
    warnings.warn(fact, PerdureWarning, stacklevel=2)
    return encoder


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
        found["text"] = load_text_encoder(
            options.encoder, options.device, known.get("text"), prompt=options.prompt
        )
    if "image" in roles:
        found["image"] = load_image_encoder(
            options.image_encoder or (None if "text" in roles else options.encoder),
            options.image_size,
            options.device,
            known.get("image"),
            crop=options.crop,
            bit_depth=options.bit_depth,
        )
    return found
