"""An image model of timm or transformers, made ready to run through PyTorch."""

import inspect
import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from perdure.encoders.architectures import RESIZES, stated_preparation
from perdure.encoders.base import ImageEncoder
from perdure.encoders.files import EncoderFiles, locate
from perdure.encoders.pytorch import (
    DATA_ONLY,
    as_onnx,
    full_precision,
    quiet_loading,
    with_every_weight,
)
from perdure.encoders.vetting import vet
from perdure.errors import PerdureError, naming_extras
from perdure_runtime.pictures import Preparation, without_far_ends

_CLASS_TOKEN = re.compile(r"(cls|class)_?(token|embed)")


class _Published(NamedTuple):
    """`module` maps pixels to features, and `prepare` is its library's own preprocessing."""

    module: nn.Module
    prepare: Callable[[Image.Image], Tensor]
    settings: dict[str, Any]
    preparation: Preparation
    has_only_patches: bool = False


def picture_module(name: str, size: int | None = None) -> tuple[nn.Module, Preparation]:
    """A fresh, trainable network from prepared pixels to the features that the encoder gives."""
    vet(files := locate(name, "image"))
    with naming_extras("vision"), quiet_loading():
        found = _published(files, size, True)
    return found.module.float(), _with_true_colours(found)


def build(files: EncoderFiles, size: int | None, device: str, may_average: bool) -> ImageEncoder:
    """The encoder with its published preprocessing."""
    found = _published(files, size, may_average)
    module, numbers = found.module.eval().to(device, torch.float32), _with_true_colours(found)
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def prepare(picture: Image.Image) -> np.ndarray:
        return np.asarray(found.prepare(without_far_ends(picture)))

    def run(pixels: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(pixels).to(device, memory_format=torch.channels_last)
        with full_precision(device):
            return np.asarray(module(batch).cpu())

    def write(folder: Path) -> None:
        graph = as_onnx(module, module, {"pixels": torch.from_numpy(examples)}, ["features"])
        (folder / "encoder.onnx").write_bytes(graph.SerializeToString())

    # The width is measured, since the one that a model declares can be wrong.
    examples = np.stack([prepare(Image.linear_gradient("L").convert("RGB"))] * 2)
    first, second = run(examples)
    if first.ndim != 1 or np.linalg.norm(first - second) > 1e-3 * np.linalg.norm(first):
        raise PerdureError(f"{files.name} does not give one fixed vector for a picture.")
    identity = files.identity(found.settings, numbers.side)
    return ImageEncoder(
        replace(identity, patch_mean=found.has_only_patches and may_average),
        len(first),
        run,
        write,
        prepare,
        numbers,
        None if numbers == found.preparation else found.preparation,
        device,
        takes_first_patch=found.has_only_patches and not may_average,
    )


def _with_true_colours(found: _Published) -> Preparation:
    """Some processors flip the channels or scale twice. Plain pictures show what they do."""
    colours = [(0, 0, 0), (255, 255, 255), (200, 90, 30)]
    plain = [Image.new("RGB", (64, 64), colour) for colour in colours]
    middle = found.preparation.side // 2
    black, white, orange = (np.asarray(found.prepare(one))[:, middle, middle] for one in plain)
    std = 1 / (white - black)
    measured = replace(found.preparation, mean=(-black * std).tolist(), std=std.tolist())
    for numbers in (found.preparation, measured, replace(measured, flip=True)):
        if np.allclose(numbers(plain[2])[:, middle, middle], orange, atol=1e-3):
            return numbers
    raise ValueError("its processor mixes the colour channels")


def _published(files: EncoderFiles, size: int | None, may_average: bool) -> _Published:
    config = files.read("config.json")
    if "architecture" not in config:
        return _of_transformers(files, size, may_average)

    import timm

    published = config.get("pretrained_cfg", config)
    settings = timm.data.resolve_data_config(pretrained_cfg=published)
    channels, height, _ = settings["input_size"]
    arguments = dict(config.get("model_args") or {})
    if size not in (None, height):
        settings |= {"input_size": (channels, size, size), "crop_pct": 1.0, "crop_mode": "center"}
        if published.get("fixed_input_size"):
            arguments["img_size"] = size
    # Naming the one file keeps timm from choosing another in the folder, which may be pickle. With
    # the classifier at its stored size, timm insists on finding every weight.
    stored = {
        "file": str(files.folder / "model.safetensors"),
        "custom_load": False,
        "input_size": published["input_size"],
        "num_classes": config.get("num_classes", published.get("num_classes", 1000)),
        "label_offset": 0,
    }
    if not (name := config["architecture"]).isidentifier():  # "hf-hub:" would lead elsewhere.
        raise ValueError(f"{name!r} is not an architecture")
    arguments["num_classes"] = stored["num_classes"]
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=stored, **arguments)
    model.reset_classifier(0)
    transform = timm.data.create_transform(**settings)
    kept = ("input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode")
    side = settings["input_size"][1]
    return _Published(
        model,
        lambda picture: transform(picture.convert("L") if channels == 1 else picture),
        {key: settings[key] for key in kept},
        Preparation(
            side,
            "stretch" if settings["crop_mode"] == "squash" else "short side",
            math.floor(side / settings["crop_pct"]),
            settings["interpolation"],
            "even",
            list(settings["mean"]),
            list(settings["std"]),
        ),
    )


class _Summary(nn.Module):
    """A transformers model's own summary of a picture, or else one of its tokens or its map."""

    def __init__(self, model: Any, has_pooler: bool, is_resized: bool) -> None:
        super().__init__()
        self.model, self.has_pooler, self.averages = model, has_pooler, False
        # CLIP's kind has a text half too.
        self.method = "get_image_features" if hasattr(model, "get_image_features") else "forward"
        takes = inspect.signature(getattr(model, self.method)).parameters
        self.options = {"interpolate_pos_encoding": True} if is_resized else {}
        self.options = {name: value for name, value in self.options.items() if name in takes}

    def output(self, pixels: Tensor) -> Any:
        output = getattr(self.model, self.method)(pixel_values=pixels, **self.options)
        if not hasattr(output, "keys"):
            return output
        if self.has_pooler and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        return output["last_hidden_state"]

    def forward(self, pixels: Tensor) -> Tensor:
        found: Tensor = self.output(pixels)
        if found.ndim == 3:  # [rows, tokens, width]
            return found.mean(1) if self.averages else found[:, 0]
        return found.mean((2, 3)) if found.ndim == 4 else found


def _of_transformers(files: EncoderFiles, size: int | None, may_average: bool) -> _Published:
    """Without `may_average`, a model that has no class token gives its first patch."""
    from transformers import AutoImageProcessor, AutoModel

    if not files.matching(["preprocessor_config.json", "processor_config.json"]):
        raise PerdureError(f"{files.name} is not an image encoder: it has no image processor.")
    # Pillow's resizing is the one that the published models were evaluated with.
    processor = AutoImageProcessor.from_pretrained(files.folder, backend="pil", **DATA_ONLY)
    model, has_pooler = with_every_weight(AutoModel, files.folder, files.name)

    def as_published(picture: Image.Image, **changes: bool) -> Tensor:
        pixels: Tensor = processor(picture, return_tensors="pt", **changes)["pixel_values"][0]
        return pixels

    def resized(picture: Image.Image) -> Tensor:
        square = ImageOps.fit(picture, (side, side))
        return as_published(square, do_resize=False, do_center_crop=False)

    own_size, _ = shape = as_published(wide := Image.new("RGB", (64, 48))).shape[-2:]
    keeps_proportions = shape != as_published(Image.new("RGB", (48, 64))).shape[-2:]
    is_resized, side = size not in (None, own_size) or keeps_proportions, size or own_size
    prepare = resized if is_resized else as_published
    module = _Summary(model, has_pooler, is_resized)
    has_only_patches = (
        not any(_CLASS_TOKEN.search(name) for name, _ in model.named_parameters())
        and module.output(prepare(wide)[None].to(model.dtype)).ndim == 3
    )
    module.averages = has_only_patches and may_average
    numbers = stated_preparation(processor.to_dict(), side, is_resized)
    return _Published(module, prepare, {"resize": RESIZES[is_resized]}, numbers, has_only_patches)
