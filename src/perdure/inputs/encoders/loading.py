"""From a name, or from what a model remembers, to a checked encoder."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from perdure.errors import PerdureError
from perdure.inputs.description import EncoderIdentity
from perdure.inputs.devices import resolve_device
from perdure.inputs.encoders import timm_models
from perdure.inputs.encoders.base import ImageEncoder, TextEncoder
from perdure.inputs.encoders.files import EncoderFiles, from_hub, in_folder
from perdure.inputs.encoders.vetting import vet
from perdure.inputs.limits import check_features

DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

Encoder = TypeVar("Encoder", ImageEncoder, TextEncoder)


def load_image_encoder(
    name: str | None = None,
    size: int | None = None,
    device: str = "cpu",
    known: EncoderIdentity | None = None,
) -> ImageEncoder:
    """Load `name`, or else the `known` encoder, or else the default. It must match `known`."""
    from perdure.inputs.encoders.image_encoders import build

    device = resolve_device(device)
    files = _locate(name or (known.name if known else DEFAULT_IMAGE_ENCODER), known, "vision")
    size = size or (known.image_size if known else None)
    return _checked(files, known, lambda: build(files, size, device))


def load_text_encoder(
    name: str | None = None, device: str = "cpu", known: EncoderIdentity | None = None
) -> TextEncoder:
    """Load `name`, or else the `known` encoder, or else the default. It must match `known`."""
    from perdure.inputs.encoders.text_encoders import build

    device = resolve_device(device)
    files = _locate(name or (known.name if known else DEFAULT_TEXT_ENCODER), known, "text")
    return _checked(files, known, lambda: build(files, device))


def _locate(name: str, known: EncoderIdentity | None, extra: str) -> EncoderFiles:
    was_on_hub = known is not None and known.name == name and known.revision is not None
    if not was_on_hub:
        folder = os.path.expanduser(name)  # noqa: PTH111 (Path's methods raise on odd names.)
        if os.path.isdir(folder) or Path(folder).is_absolute() or name.startswith("."):  # noqa: PTH112
            return in_folder(Path(folder))
        name = _hub_name(name, extra)
    # The Hub's newest commit may hold other weights than those that the model was taught with.
    return from_hub(name, known.revision if known and known.name == name else None, extra)


def _hub_name(name: str, extra: str) -> str:
    owner, _, model = name.rpartition("/")
    if extra == "text":
        return name if owner else f"sentence-transformers/{name}"
    is_short = not owner or (owner == "timm" and "." not in model)
    return timm_models.hub_name(model) if is_short else name


def _checked(
    files: EncoderFiles, known: EncoderIdentity | None, build: Callable[[], Encoder]
) -> Encoder:
    import torch

    weights = files.weights
    if known and known.weights != weights:  # Said before the slow loading.
        _require_same(known, replace(known, name=files.name, weights=weights))
    try:
        vet(files)
        # Building a network draws its first weights from the global generator.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            encoder = build()
    except PerdureError:
        raise
    except Exception as error:  # Each library and architecture raises types of its own.
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise PerdureError(f"Cannot use the encoder {files.name}: {cause}") from error
    check_features(encoder.width, f"The encoder {files.name}")
    if known:
        _require_same(known, encoder.identity)
    return encoder


def _require_same(known: EncoderIdentity, found: EncoderIdentity) -> None:
    if why := known.difference(found):
        raise PerdureError(
            f"The model cannot use these features: {why}. It needs the encoder and the settings "
            "that it was taught with. Leave out --encoder and --image-size, or give --encoder a "
            "folder that holds the original files."
        )
