"""From a name, or from what a model remembers, to a checked encoder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from perdure.data.description import EncoderIdentity
from perdure.data.limits import check_features
from perdure.devices import resolve_device
from perdure.encoders import copies, timm_models
from perdure.encoders.base import Encoder, ImageEncoder, TextEncoder
from perdure.encoders.files import EncoderFiles, from_hub, in_folder
from perdure.encoders.vetting import vet
from perdure.errors import PerdureError

DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

Extra = Literal["text", "vision"]
Kind = TypeVar("Kind", ImageEncoder, TextEncoder)


def load_image_encoder(
    name: str | None = None,
    size: int | None = None,
    device: str = "cpu",
    known: EncoderIdentity | None = None,
) -> ImageEncoder:
    """Load `name`, or else the `known` encoder, or else the default. It must match `known`.

    Unless `known` says otherwise, it crops pictures as it was published.
    """
    name = name or (known.name if known else DEFAULT_IMAGE_ENCODER)
    size = size or (known.image_size if known else None)
    encoder = _load(ImageEncoder, name, size, resolve_device(device), known)
    if known:
        encoder = seeing(encoder, known.whole, known.bit_depth)
        require_same(known, encoder.identity)
    return encoder


def load_text_encoder(
    name: str | None = None, device: str = "cpu", known: EncoderIdentity | None = None
) -> TextEncoder:
    """Load `name`, or else the `known` encoder, or else the default. It must match `known`."""
    name = name or (known.name if known else DEFAULT_TEXT_ENCODER)
    encoder = _load(TextEncoder, name, None, resolve_device(device), known)
    if known:
        encoder = replace(encoder, identity=replace(encoder.identity, prompt=known.prompt))
        require_same(known, encoder.identity)
    return encoder


def seeing(encoder: ImageEncoder, whole: bool, bit_depth: int | None) -> ImageEncoder:
    """The same network, with pictures stretched to its square if it is to see them `whole`."""
    identity = replace(encoder.identity, whole=whole, bit_depth=bit_depth)
    if not whole:
        return replace(encoder, identity=identity)
    stretch = replace(encoder.preparation, fit="stretch", resize=encoder.preparation.side)
    return replace(encoder, identity=identity, prepare=stretch, preparation=stretch)


def require_same(known: EncoderIdentity, found: EncoderIdentity) -> None:
    if why := known.difference(found):
        raise PerdureError(
            f"The model cannot use these features: {why}. It needs the encoder and the settings "
            "that it was taught with. Leave out --encoder and its settings, or give --encoder a "
            "folder that holds the original files."
        )


def _load(
    kind: type[Kind], name: str, size: int | None, device: str, known: EncoderIdentity | None
) -> Kind:
    extra: Extra = "text" if kind is TextEncoder else "vision"
    uses_copy = device == "cpu" and copies.are_used()
    may_average = known is None or known.patch_mean

    def serves(copy: Encoder | None) -> bool:
        return copy is not None and (may_average or not copy.identity.patch_mean)

    if uses_copy and known and known.name == name and known.revision:
        # A commit never changes, so its copy needs neither the Hub nor the original files.
        copy = copies.find(known.weights, known.preprocessing.get("files"), size)
        if isinstance(copy, kind) and serves(copy):
            return replace(
                copy, identity=replace(copy.identity, name=name, revision=known.revision)
            )
    files = _locate(name, known, extra)
    if known and known.weights != files.weights:  # Said before the slow loading.
        require_same(known, replace(known, name=files.name, weights=files.weights))
    copy = copies.find(files.weights, files.settings, size) if uses_copy else None
    if not (isinstance(copy, kind) and serves(copy)):
        original = _built(files, extra, size, device, may_average)
        assert isinstance(original, kind)
        # The cache holds what a new model would get, so no encoder that gives its first patch.
        is_usual = isinstance(original, TextEncoder) or not original.takes_first_patch
        is_wanted = uses_copy and is_usual and files.size <= copies.MAX_BYTES
        copy = copies.keep(original, size) if is_wanted else None
        if not isinstance(copy, kind):
            return original
    return replace(copy, identity=replace(copy.identity, name=files.name, revision=files.revision))


def _locate(name: str, known: EncoderIdentity | None, extra: Extra) -> EncoderFiles:
    was_on_hub = known is not None and known.name == name and known.revision is not None
    if not was_on_hub:
        folder = os.path.expanduser(name)  # noqa: PTH111 (Path's methods raise on odd names.)
        if os.path.isdir(folder) or Path(folder).is_absolute() or name.startswith("."):  # noqa: PTH112
            return in_folder(Path(folder))
        name = _hub_name(name, extra)
    # The Hub's newest commit may hold other weights than those that the model was taught with.
    return from_hub(name, known.revision if known and known.name == name else None, extra)


def _hub_name(name: str, extra: Extra) -> str:
    owner, _, model = name.rpartition("/")
    if extra == "text":
        return name if owner else f"sentence-transformers/{name}"
    is_short = not owner or (owner == "timm" and "." not in model)
    return timm_models.hub_name(model) if is_short else name


def _built(
    files: EncoderFiles, extra: Extra, size: int | None, device: str, may_average: bool
) -> Encoder:
    import torch

    from perdure.encoders import image_encoders, text_encoders

    encoder: Encoder
    try:
        vet(files)
        # Building a network draws its first weights from the global generator.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            if extra == "text":
                encoder = text_encoders.build(files, device)
            else:
                encoder = image_encoders.build(files, size, device, may_average)
    except PerdureError:
        raise
    except Exception as error:  # Each library and architecture raises types of its own.
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise PerdureError(f"Cannot use the encoder {files.name}: {cause}") from error
    check_features(encoder.width, f"The encoder {files.name}")
    return encoder
