"""Encoding pictures, but only those that the cache lacks."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice

import numpy as np

from perdure.data.pictures import Picture, UnreadablePicture, open_picture, picture_name
from perdure.data.rows import Notices, input_key
from perdure.encoders.base import ImageEncoder
from perdure.encoders.feature_cache import FeatureCache
from perdure.errors import PerdureError
from perdure_runtime.pictures import DIM

# A CPU is fastest when a batch's activations stay near its caches. A GPU needs enough to fill it.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_LARGEST_BATCH = 256
_BATCHES_AHEAD = 8
_DECODING_THREADS = min(os.cpu_count() or 1, 4)
_DIM = f"{DIM} If so, give that bit depth (--bit-depth 12). Such pictures"


def encode_pictures(
    encoder: ImageEncoder, pictures: Iterable[Picture], notices: Notices, cached: bool = True
) -> Iterator[np.ndarray | None]:
    """Each picture's features in turn, or None for an unreadable one, which `notices` then names.

    Threads decode the next batches while the network runs on this one.
    """

    def prepared(picture: Picture) -> tuple[np.ndarray, bool] | UnreadablePicture:
        try:
            image = open_picture(picture, bit_depth=encoder.identity.bit_depth)
        except UnreadablePicture as error:
            return error
        return encoder.prepare(image), image.info["dim"]

    fitting = _BATCH_PIXELS[encoder.device.partition(":")[0]] // encoder.preparation.side**2
    size, remaining = min(max(fitting, 1), _LARGEST_BATCH), iter(pictures)
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(_DECODING_THREADS))
        cache = stack.enter_context(closing(FeatureCache(encoder.identity))) if cached else None
        while group := list(islice(remaining, _BATCHES_AHEAD * size)):
            keys = [input_key("image", picture) for picture in group]
            found = cache.get(keys) if cache else {}
            missing = [at for at, key in enumerate(keys) if key not in found]
            decoded = zip(missing, pool.map(prepared, [group[at] for at in missing]), strict=True)
            while batch := list(islice(decoded, size)):
                pixels, dim = {}, set()
                for at, outcome in batch:
                    if isinstance(outcome, UnreadablePicture):
                        outcome.note_in(notices)
                        continue
                    pixels[keys[at]], is_dim = outcome
                    if is_dim:  # Found in the cache, it would pass without a warning.
                        notices.add(_DIM, picture_name(group[at]))
                        dim.add(keys[at])
                if pixels:
                    features = encoder.run(np.stack(list(pixels.values())))
                    if not np.isfinite(features).all():
                        raise PerdureError(f"The encoder {encoder.identity.name} gave NaN.")
                    found.update(zip(pixels, features, strict=True))
                if cache:
                    cache.put({key: found[key] for key in pixels if key not in dim})
            yield from map(found.get, keys)
