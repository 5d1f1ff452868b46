"""Encoding pictures and texts, but only those that the cache lacks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np

from perdure.data.notices import Notices
from perdure.data.pictures import (
    Picture,
    UnreadablePicture,
    open_picture,
    picture_name,
    read_content,
)
from perdure.encoders.base import Encoder, ImageEncoder, TextEncoder
from perdure.encoders.feature_cache import FeatureCache, content_key
from perdure.errors import PerdureError
from perdure_runtime.pictures import DIM
from perdure_runtime.texts import tidy

FEW = 32
"""Fewer inputs in memory than this are a program's live traffic, and should pass the cache by."""

_DECODING_THREADS = min(os.cpu_count() or 1, 4)
_UNKNOWN_SHARE = 1 / 3
_UNKNOWN_SCRIPT = (
    "The encoder does not know the script of some texts, so they look alike to it. A multilingual "
    "one, such as sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, may read these"
)
_DIM = f"{DIM} If so, give that bit depth (--bit-depth 12). Such pictures"


@dataclass
class _Job:
    """One picture on its way: found in the cache, being decoded, or unreadable."""

    picture: Picture
    key: bytes = b""
    features: np.ndarray | None = None
    decoding: Future[tuple[np.ndarray, bool]] | None = None
    is_dim: bool = False
    error: UnreadablePicture | None = None


def encode_pictures(
    encoder: ImageEncoder, pictures: Iterable[Picture], notices: Notices, cached: bool = True
) -> Iterator[np.ndarray | None]:
    """Each picture's features in turn, or None for an unreadable one, which `notices` then names.

    Threads decode the next batch while the network runs on this one.
    """
    remaining = iter(pictures)
    with (
        closing(FeatureCache(encoder.identity, cached)) as cache,
        ThreadPoolExecutor(_DECODING_THREADS) as pool,
    ):

        def start(picture: Picture) -> _Job:
            try:
                content = read_content(picture)
            except UnreadablePicture as error:
                return _Job(picture, error=error)
            key = content_key(content)
            if (features := cache.get(key)) is not None:
                return _Job(picture, key, features)
            return _Job(picture, key, decoding=pool.submit(_prepared, encoder, picture, content))

        following = list(map(start, islice(remaining, encoder.batch_size)))
        while batch := following:
            following = list(map(start, islice(remaining, encoder.batch_size)))
            _finish(batch, encoder, cache)
            for job in batch:
                if job.error:
                    job.error.note_in(notices)
                if job.is_dim:
                    notices.add(_DIM, picture_name(job.picture))
                yield job.features


def _prepared(encoder: ImageEncoder, picture: Picture, content: bytes) -> tuple[np.ndarray, bool]:
    image = open_picture(picture, content, encoder.identity.bit_depth)
    return encoder.prepare(image), image.info["dim"]


def _finish(batch: Sequence[_Job], encoder: ImageEncoder, cache: FeatureCache) -> None:
    inputs = {}
    for job in batch:
        try:
            if job.decoding:
                inputs[job.key], job.is_dim = job.decoding.result()
        except UnreadablePicture as error:
            job.error = error
    if inputs:
        fresh = _finite(list(inputs), encoder.encode(list(inputs.values())), encoder)
        for job in batch:
            job.features = fresh.get(job.key, job.features)
            if job.is_dim:  # Found in the cache, it would pass without a warning.
                inputs.pop(job.key, None)
        cache.put({key: fresh[key] for key in inputs})


def text_key(text: str) -> bytes:
    """The key of a text's features in the cache."""
    return content_key(tidy(text).encode())


def text_features(
    encoder: TextEncoder,
    texts: Sequence[str],
    places: Sequence[str],
    notices: Notices,
    cached: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Which texts are not empty, and the float32 features [usable, width] of those.

    `notices` names, by their `places`, the texts that were cut or that the encoder cannot read.
    """
    texts = [tidy(text) for text in texts]
    usable = np.array([bool(text) for text in texts], bool)
    frame = encoder.tokens(encoder.prompt).total
    for text, place in compress(zip(texts, places, strict=True), usable):
        total, unknown, is_cut = encoder.tokens(encoder.prompt + text)
        if is_cut:
            notices.add(f"Cut texts to the encoder's {total} tokens", place)
        if unknown > _UNKNOWN_SHARE * max(total - frame, 0):
            notices.add(_UNKNOWN_SCRIPT, f"{place} ({unknown} of {total - frame} tokens unknown)")
    with closing(FeatureCache(encoder.identity, cached)) as cache:
        return usable, _encode_texts(encoder, list(compress(texts, usable)), cache)


def _encode_texts(encoder: TextEncoder, texts: Sequence[str], cache: FeatureCache) -> np.ndarray:
    """float32 [texts, width], for tidy texts."""
    keys = [text_key(text) for text in texts]
    found = {key: row for key in set(keys) if (row := cache.get(key)) is not None}
    if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in found}:
        fresh = _finite(list(missing), encoder.encode(list(missing.values())), encoder)
        cache.put(fresh)
        found |= fresh
    return np.array([found[key] for key in keys], np.float32).reshape(-1, encoder.width)


def _finite(keys: list[bytes], features: np.ndarray, encoder: Encoder) -> dict[bytes, np.ndarray]:
    if not np.isfinite(features).all():
        raise PerdureError(f"The encoder {encoder.identity.name} gave NaN or infinity.")
    return dict(zip(keys, features, strict=True))
