"""Texts, from a list or a table's column, as chunks."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.chunks import Chunk, Request, Source
from perdure.inputs.description import InputDescription
from perdure.inputs.encoders.base import TextEncoder
from perdure.inputs.encoders.feature_cache import FeatureCache
from perdure.inputs.encoders.loading import load_text_encoder
from perdure.inputs.encoders.running import encode_texts
from perdure.inputs.labels import without_half_characters
from perdure.inputs.limits import check_cell
from perdure.inputs.notices import Notices

TEXTS_PER_CHUNK = 512
# Phones and word processors swap in curly quotes and long dashes, which are tokens of their own.
_AS_TYPED = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


@dataclass(frozen=True)
class Texts:
    """Consecutive texts, before encoding. `places` says where each is, as in "row 7"."""

    texts: Sequence[str]
    places: Sequence[str]
    cells: Sequence[Sequence[str]]
    labels: Sequence[str] | None


def text_encoder(name: str, request: Request) -> TextEncoder:
    request.require_kind("text", name)
    request.refuse_options("text", "image_size")
    options, known = request.options, request.known
    return load_text_encoder(options.encoder, options.device, known.encoder if known else None)


def text_chunks(
    name: str, encoder: TextEncoder, read: Callable[[Notices], Iterable[Texts]]
) -> Iterator[Chunk]:
    notices = Notices()
    used = 0
    with closing(FeatureCache(encoder.identity)) as cache:
        for block in read(notices):
            texts = [_tidy(text) for text in block.texts]
            for text, place in zip(texts, block.places, strict=True):
                if not text:
                    notices.add("Skipped empty texts", place)
                elif encoder.is_too_long(text):
                    notices.add(f"Cut texts to the encoder's {encoder.max_tokens} tokens", place)
            usable = np.array([bool(text) for text in texts])
            features = encode_texts(encoder, list(compress(texts, usable)), cache)
            labels = None if block.labels is None else list(compress(block.labels, usable))
            used += len(features)
            yield Chunk(block.cells, usable, features, labels)
    if not used:
        raise PerdureError(f"Every text in {name} is empty.")
    notices.warn()


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", without_half_characters(text)).translate(_AS_TYPED).strip()


def open_texts(texts: Sequence[str], labels: Sequence[str] | None, request: Request) -> Source:
    name = "the list of texts"
    if labels is None and request.label_use == "required":
        raise PerdureError("A list of texts needs a list of labels.")
    request.refuse_options(name, "label", "text", "ignore")
    for position, text in enumerate(texts):
        check_cell(len(text), f"Item {position}")
    encoder = text_encoder(name, request)

    def read(notices: Notices) -> Iterator[Texts]:
        for start in range(0, len(texts), TEXTS_PER_CHUNK):
            stop = min(start + TEXTS_PER_CHUNK, len(texts))
            places = [f"item {position}" for position in range(start, stop)]
            cells = [(text,) for text in texts[start:stop]]
            yield Texts(texts[start:stop], places, cells, labels and labels[start:stop])
            request.progress("Encoding texts", stop, len(texts))

    description = InputDescription("text", encoder.width, encoder=encoder.identity)
    if request.known:
        description = replace(request.known, encoder=encoder.identity)
    return Source(
        name, description, ("text",), labels is not None, lambda: text_chunks(name, encoder, read)
    )
