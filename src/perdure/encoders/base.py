"""What the rest of the package sees of a frozen encoder, whichever library runs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perdure.data.description import EncoderIdentity
from perdure_runtime.pictures import Preparation

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor, nn

# A CPU is fastest when a batch's activations stay near its caches. A GPU needs enough to fill it.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_LARGEST_BATCH = 256


@dataclass(frozen=True)
class ImageNetwork:
    """An image model as its library gives it.

    Attributes:
        module: holds the weights.
        prepare: an RGB picture to the network's input [channels, height, width], as published.
        features: a batch of inputs to [rows, width].
        settings: what `prepare` does, as a model file keeps it.
        preparation: what `prepare` does, if the library does nothing unusual.
        has_only_patches: whether it gives neither a summary of the picture nor a class token.
    """

    module: nn.Module
    prepare: Callable[[Image], Tensor]
    features: Callable[[Tensor], Tensor]
    settings: dict[str, Any]
    preparation: Preparation
    has_only_patches: bool = False


@dataclass(frozen=True)
class ImageEncoder:
    """Several threads may use it at once.

    Attributes:
        prepare: an RGB picture to float32 [channels, side, side].
        preparation: the same in plain numbers, for a copy.
        encode: prepared pictures to float32 [rows, width].
        write: puts `encoder.onnx` into a folder.
        takes_first_patch: whether it has only patches, and a model remembers it without their mean.
    """

    identity: EncoderIdentity
    width: int
    device: str
    prepare: Callable[[Image], np.ndarray]
    preparation: Preparation
    encode: Callable[[Sequence[np.ndarray]], np.ndarray]
    write: Callable[[Path], None]
    takes_first_patch: bool = False

    @property
    def batch_size(self) -> int:
        fitting = _BATCH_PIXELS[self.device.partition(":")[0]] // self.preparation.side**2
        return min(max(fitting, 1), _LARGEST_BATCH)


class Tokens(NamedTuple):
    """How a text was read: its tokens, those that the vocabulary lacks, and whether it was cut."""

    total: int
    unknown: int
    is_cut: bool


@dataclass(frozen=True)
class TextEncoder:
    """Several threads may use it at once.

    Attributes:
        own_prompt: what its publisher puts before a text, unless the identity has a prompt.
        unknown_id: the token for what the vocabulary lacks, if there is one.
        tokens: counts a text's tokens, with those that frame it.
        run: texts and a prompt to float32 [rows, width].
        write: puts `encoder.onnx` and `tokenizer.json` into a folder.
    """

    identity: EncoderIdentity
    width: int
    own_prompt: str
    unknown_id: int | None
    tokens: Callable[[str], Tokens]
    run: Callable[[Sequence[str], str], np.ndarray]
    write: Callable[[Path], None]

    @property
    def prompt(self) -> str:
        return self.own_prompt if self.identity.prompt is None else self.identity.prompt

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        return self.run(texts, self.prompt)


Encoder = ImageEncoder | TextEncoder
