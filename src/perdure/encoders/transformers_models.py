"""Image models of the transformers library, and what its text models share with them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perdure.encoders.base import ImageNetwork
from perdure.encoders.files import EncoderFiles
from perdure.errors import PerdureError, import_extra
from perdure_runtime.pictures import Preparation

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

DATA_ONLY = {"trust_remote_code": False, "local_files_only": True}
_POOLER = re.compile(r"(\w+\.)?pooler\.")  # Older releases put the architecture's name first.
_CLASS_TOKEN = re.compile(r"(cls|class)_?(token|embed)")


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


def with_every_weight(kind: Any, folder: Path, name: str, **options: Any) -> tuple[Any, bool]:
    """The model in `folder`, and whether its pooler, if it has one, was trained."""
    model, report = kind.from_pretrained(
        folder, use_safetensors=True, output_loading_info=True, **DATA_ONLY, **options
    )
    # The library fills missing weights with random ones, which differ in each process.
    missing = sorted(key for key in report["missing_keys"] if "mask_token" not in key)
    if needed := [key for key in missing if not _POOLER.match(key)]:
        raise PerdureError(f"The encoder {name} lacks weights, such as {needed[0]!r}.")
    return model, not missing


def load(files: EncoderFiles, size: int | None, may_average: bool) -> ImageNetwork:
    """Without `may_average`, a model that has no class token gives its first patch."""
    transformers = import_extra("transformers", "vision")
    pillow = import_extra("PIL.Image", "vision")
    if not files.matching(["preprocessor_config.json", "processor_config.json"]):
        raise PerdureError(f"{files.name} is not an image encoder: it has no image processor.")
    with quiet_loading("vision"):
        # Pillow's resizing is the one that the published models were evaluated with.
        processor = transformers.AutoImageProcessor.from_pretrained(
            files.folder, backend="pil", **DATA_ONLY
        )
        model, has_pooler = with_every_weight(transformers.AutoModel, files.folder, files.name)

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
    prepare = resized if is_resized else as_published

    def output(pixels: Tensor) -> Any:
        return _summary_or_map(run(pixel_values=pixels, **stretch), has_pooler)

    has_class_token = any(_CLASS_TOKEN.search(name) for name, _ in model.named_parameters())
    has_only_patches = (
        not has_class_token
        and output(prepare(pillow.new("RGB", (64, 48)))[None].to(model.dtype)).ndim == 3
    )

    def features(pixels: Tensor) -> Tensor:
        found: Tensor = output(pixels)
        if found.ndim == 3:  # [rows, tokens, width]
            return found.mean(1) if has_only_patches and may_average else found[:, 0]
        return found.mean((2, 3)) if found.ndim == 4 else found

    settings = {"resize": "to a square" if is_resized else "as published"}
    numbers = _in_numbers(processor.to_dict(), side, is_resized)
    return ImageNetwork(model, prepare, features, settings, numbers, has_only_patches)


def _summary_or_map(output: Any, has_pooler: bool) -> Any:
    """The model's own summary of a picture, or else its tokens or its feature map."""
    if not hasattr(output, "keys"):
        return output
    if has_pooler and output.get("pooler_output") is not None:
        return output["pooler_output"].flatten(1)
    return output["last_hidden_state"]


def _in_numbers(settings: dict[str, Any], side: int, is_resized: bool) -> Preparation:
    """What the usual processors do. Whoever relies on it compares it with the processor."""
    size = settings.get("size") or {}
    short = size.get("shortest_edge")
    resize = short or size.get("height") or side
    if settings.get("crop_pct") and short:  # ConvNeXt's kind, which stretches large pictures.
        short, resize = (short, int(short / settings["crop_pct"])) if short < 384 else (None, short)
    filters = import_extra("PIL.Image", "vision").Resampling
    resampling = filters.BICUBIC if is_resized else filters(settings.get("resample", 2))
    is_normalised = settings.get("do_normalize")
    return Preparation(
        side,
        "middle" if is_resized else "short side" if short else "stretch",
        side if is_resized else resize,
        resampling.name.lower(),
        "down",
        np.broadcast_to(settings["image_mean"] if is_normalised else 0.0, 3).tolist(),
        np.broadcast_to(settings["image_std"] if is_normalised else 1.0, 3).tolist(),
    )
