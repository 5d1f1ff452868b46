"""The encoders that one model has loaded."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from perdure.data.description import EncoderIdentity
from perdure.encoders.base import ImageEncoder, TextEncoder
from perdure.encoders.loading import (
    Kind,
    load_image_encoder,
    load_text_encoder,
    require_same,
    seeing,
)
from perdure.errors import PerdureError


class Encoders:
    """Loads and checks each encoder once, so that later calls touch neither disk nor network.

    Several threads may use it at once. A copy shares it, and a pickle of it is empty.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[tuple[object, ...], Any] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def text(
        self,
        name: str | None,
        device: str,
        known: EncoderIdentity | None,
        prompt: str | None = None,
    ) -> TextEncoder:
        """The encoder `name`, or else the `known` one, or else the default."""
        encoder = self._once(
            ("text", device), name, known, lambda: load_text_encoder(name, device, known)
        )
        prompt = known.prompt if known and prompt is None else prompt
        identity = replace(encoder.identity, prompt=prompt)
        if known:
            require_same(known, identity)
        return replace(encoder, identity=identity)

    def image(
        self,
        name: str | None,
        size: int | None,
        device: str,
        known: EncoderIdentity | None,
        crop: bool = False,
        bit_depth: int | None = None,
    ) -> ImageEncoder:
        """The same for pictures. A new model sees them whole, unless it is told to `crop`."""
        if bit_depth is not None and not 8 <= bit_depth <= 16:
            raise PerdureError(f"The bit depth must be from 8 to 16, not {bit_depth}.")
        cropping = known and replace(known, whole=False)
        encoder = self._once(
            ("image", device),
            name,
            known,
            lambda: load_image_encoder(name, size, device, cropping),
            size,
        )
        whole = not crop and (known is None or known.whole)
        encoder = seeing(encoder, whole, bit_depth or (known.bit_depth if known else None))
        if known:
            require_same(known, encoder.identity)
        return encoder

    def _once(
        self,
        use: tuple[str, str],
        name: str | None,
        known: EncoderIdentity | None,
        load: Callable[[], Kind],
        size: int | None = None,
    ) -> Kind:
        with self._lock:
            asked = _key(use, name, size, known)
            if asked not in self._kept:
                found = self._kept[asked] = load()
                # A model comes back with the identity that it was given, with the name or without.
                for later in (name, None):
                    self._kept[_key(use, later, None, found.identity)] = found
            encoder: Kind = self._kept[asked]
            return encoder


def _key(
    use: tuple[str, str], name: str | None, size: int | None, known: EncoderIdentity | None
) -> tuple[object, ...]:
    if known is None:
        return *use, name, size
    return *use, name or known.name, size or known.image_size, known.weights, known.patch_mean
