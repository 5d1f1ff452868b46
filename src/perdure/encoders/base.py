"""What the rest of the package sees of a frozen encoder, whichever library runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from perdure.data.description import EncoderIdentity
from perdure_runtime.features import TextReader
from perdure_runtime.pictures import Preparation


@dataclass(frozen=True)
class TextEncoder:
    """Several threads may use it at once.

    Attributes:
        read: tidy texts to float32 [rows, width].
        write: puts `encoder.onnx` and `tokenizer.json` into a folder.
        unknown_id: the token for what the vocabulary lacks, if there is one.
    """

    identity: EncoderIdentity
    width: int
    read: TextReader
    write: Callable[[Path], None]
    unknown_id: int | None = None


@dataclass(frozen=True)
class ImageEncoder:
    """Several threads may use it at once.

    Attributes:
        run: prepared pictures [rows, channels, side, side] to float32 [rows, width].
        write: puts `encoder.onnx` into a folder.
        prepare: an RGB picture to float32 [channels, side, side].
        preparation: the same in plain numbers.
        stated: the numbers in its settings, where its processor treats colours otherwise.
        takes_first_patch: whether it has only patches, and a model remembers it without their mean.
    """

    identity: EncoderIdentity
    width: int
    run: Callable[[np.ndarray], np.ndarray]
    write: Callable[[Path], None]
    prepare: Callable[[Any], np.ndarray]
    preparation: Preparation
    stated: Preparation | None = None
    device: str = "cpu"
    takes_first_patch: bool = False


Encoder = ImageEncoder | TextEncoder

FACTS = "facts.json"


class Facts(msgspec.Struct, omit_defaults=True):
    """What a copy's graph does not say of itself. Each is the field of `Encoder` of that name."""

    identity: EncoderIdentity
    width: int
    prompt: str = ""
    unknown_id: int | None = None
    preparation: Preparation | None = None
    stated: Preparation | None = None
