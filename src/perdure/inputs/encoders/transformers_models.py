"""Image models of the transformers library."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from perdure.errors import PerdureError, import_extra
from perdure.inputs.encoders.base import ImageNetwork
from perdure.inputs.encoders.files import EncoderFiles

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

DATA_ONLY = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def quiet_loading(extra: str) -> Iterator[None]:
    """Hide the library's bar, and its report that the model's classifier went unused."""
    logging = import_extra("transformers.utils.logging", extra)
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def load(files: EncoderFiles, size: int | None) -> ImageNetwork:
    transformers = import_extra("transformers", "vision")
    pillow = import_extra("PIL.Image", "vision")
    if not files.matching(["preprocessor_config.json", "processor_config.json"]):
        raise PerdureError(f"{files.name} is not an image encoder: it has no image processor.")
    with quiet_loading("vision"):
        # Pillow's resizing is the one that the published models were evaluated with.
        processor = transformers.AutoImageProcessor.from_pretrained(
            files.folder, backend="pil", **DATA_ONLY
        )
        model, report = transformers.AutoModel.from_pretrained(
            files.folder, use_safetensors=True, output_loading_info=True, **DATA_ONLY
        )
    # The library fills missing weights with random ones, which differ in each process.
    missing = sorted(key for key in report["missing_keys"] if "mask_token" not in key)
    if needed := [key for key in missing if not key.startswith("pooler.")]:
        raise PerdureError(f"The encoder {files.name} lacks weights, such as {needed[0]!r}.")

    def as_published(picture: Image, **changes: bool) -> Tensor:
        pixels: Tensor = processor(picture, return_tensors="pt", **changes)["pixel_values"][0]
        return pixels

    own_size, _ = shape = as_published(pillow.new("RGB", (64, 48))).shape[-2:]
    keeps_proportions = shape != as_published(pillow.new("RGB", (48, 64))).shape[-2:]
    is_resized = size not in (None, own_size) or keeps_proportions
    side = size or own_size

    def resized(picture: Image) -> Tensor:
        square = import_extra("PIL.ImageOps", "vision").fit(picture, (side, side))
        return as_published(square, do_resize=False, do_center_crop=False)

    run = getattr(model, "get_image_features", model.forward)  # CLIP's kind has a text half too.
    can_stretch = "interpolate_pos_encoding" in inspect.signature(run).parameters
    stretch = {"interpolate_pos_encoding": True} if is_resized and can_stretch else {}
    return ImageNetwork(
        model,
        resized if is_resized else as_published,
        lambda pixels: _pooled(run(pixel_values=pixels, **stretch), has_pooler=not missing),
        side,
        {"resize": "to a square" if is_resized else "as published"},
    )


def _pooled(output: Any, has_pooler: bool) -> Any:
    """The model's own summary of a picture, or else its class token or its mean feature map."""
    if not hasattr(output, "keys"):
        return output
    if has_pooler and output.get("pooler_output") is not None:
        return output["pooler_output"].flatten(1)
    hidden = output["last_hidden_state"]
    return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))
