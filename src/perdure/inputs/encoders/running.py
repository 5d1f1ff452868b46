"""Encoding pictures and texts, but only those that the cache lacks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from perdure.errors import PerdureError
from perdure.inputs.encoders.base import ImageEncoder, TextEncoder
from perdure.inputs.encoders.feature_cache import FeatureCache, content_key
from perdure.inputs.notices import Notices
from perdure.inputs.pictures import Picture, UnreadablePicture, open_picture, read_content

if TYPE_CHECKING:
    from torch import Tensor

_DECODING_THREADS = min(os.cpu_count() or 1, 4)
_LONGEST_SIDE_RATIO = 32


@dataclass
class _Job:
    """One picture on its way: found in the cache, being decoded, or unreadable."""

    key: bytes = b""
    features: np.ndarray | None = None
    decoding: Future[Tensor] | None = None
    error: UnreadablePicture | None = None


def encode_pictures(
    encoder: ImageEncoder, pictures: Iterable[Picture], notices: Notices
) -> Iterator[np.ndarray | None]:
    """Each picture's features in turn, or None for an unreadable one, which `notices` then names.

    Threads decode the next batch while the network runs on this one.
    """
    remaining = iter(pictures)
    with (
        closing(FeatureCache(encoder.identity)) as cache,
        ThreadPoolExecutor(_DECODING_THREADS) as pool,
    ):

        def start(picture: Picture) -> _Job:
            try:
                content = read_content(picture)
            except UnreadablePicture as error:
                return _Job(error=error)
            key = content_key(content)
            if (features := cache.get(key)) is not None:
                return _Job(key, features)
            return _Job(key, decoding=pool.submit(_prepared, encoder, picture, content))

        following = list(map(start, islice(remaining, encoder.batch_size)))
        while batch := following:
            following = list(map(start, islice(remaining, encoder.batch_size)))
            _finish(batch, encoder, cache)
            for job in batch:
                if job.error:
                    job.error.note_in(notices)
                yield job.features


def _prepared(encoder: ImageEncoder, picture: Picture, content: bytes) -> Tensor:
    image = open_picture(picture, content)
    # Enlarging the short side of a thin strip would take gigabytes, and only its middle is used.
    width, height = (min(side, _LONGEST_SIDE_RATIO * min(image.size)) for side in image.size)
    if (width, height) != image.size:
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    return encoder.prepare(image)


def _finish(batch: Sequence[_Job], encoder: ImageEncoder, cache: FeatureCache) -> None:
    inputs = {}
    for job in batch:
        try:
            if job.decoding:
                inputs[job.key] = job.decoding.result()
        except UnreadablePicture as error:
            job.error = error
    if inputs:
        fresh = _stored(list(inputs), encoder.encode(list(inputs.values())), encoder, cache)
        for job in batch:
            job.features = fresh.get(job.key, job.features)


def encode_texts(encoder: TextEncoder, texts: Sequence[str], cache: FeatureCache) -> np.ndarray:
    """float32 [texts, width]."""
    keys = [content_key(text.encode()) for text in texts]
    found = {key: row for key in set(keys) if (row := cache.get(key)) is not None}
    if missing := {key: text for key, text in zip(keys, texts, strict=True) if key not in found}:
        found |= _stored(list(missing), encoder.encode(list(missing.values())), encoder, cache)
    return np.array([found[key] for key in keys], np.float32).reshape(-1, encoder.width)


def _stored(
    keys: list[bytes],
    features: np.ndarray,
    encoder: ImageEncoder | TextEncoder,
    cache: FeatureCache,
) -> dict[bytes, np.ndarray]:
    if not np.isfinite(features).all():
        raise PerdureError(f"The encoder {encoder.identity.name} gave NaN or infinity.")
    by_key = dict(zip(keys, features, strict=True))
    cache.put(by_key)
    return by_key
