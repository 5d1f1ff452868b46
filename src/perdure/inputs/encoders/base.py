"""What the rest of the package sees of a frozen encoder, whichever library runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from perdure.inputs.description import EncoderIdentity

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor, nn


@dataclass(frozen=True)
class ImageNetwork:
    """An image model as its library gives it.

    Attributes:
        module: holds the weights.
        prepare: an RGB picture to the network's input [channels, height, width].
        features: a batch of inputs to [rows, width].
        size: the height of that input.
        settings: what `prepare` does, as JSON values.
    """

    module: nn.Module
    prepare: Callable[[Image], Tensor]
    features: Callable[[Tensor], Tensor]
    size: int
    settings: dict[str, Any]


@dataclass(frozen=True)
class ImageEncoder:
    """`prepare` may run on several threads at once. `encode` gives float32 [rows, width]."""

    identity: EncoderIdentity
    width: int
    batch_size: int
    prepare: Callable[[Image], Tensor]
    encode: Callable[[Sequence[Tensor]], np.ndarray]


@dataclass(frozen=True)
class TextEncoder:
    """`encode` gives float32 [rows, width], from the first `max_tokens` tokens of each text."""

    identity: EncoderIdentity
    width: int
    max_tokens: int
    is_too_long: Callable[[str], bool]
    encode: Callable[[Sequence[str]], np.ndarray]
