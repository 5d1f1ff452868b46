"""Backbones from timm and transformers: untrained, or pretrained and adapted."""

import difflib
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional

from perdure.backbones.built_in import BACKBONES
from perdure.encoders.files import locate
from perdure.encoders.picture_models import picture_module
from perdure.errors import PerdureError, import_extra, unknown
from perdure_runtime.pictures import Preparation

LORA_RANK = 8
_LUMA = (0.299, 0.587, 0.114)


def is_pretrained(name: str, adapt: str | None = None) -> bool:
    """A timm name without a tag, such as `resnet18`, is pretrained only if it is to be adapted."""
    if name not in BACKBONES:
        return bool(adapt or {".", "/"} & set(name.removeprefix("timm/")) or Path(name).is_dir())
    if adapt:
        raise PerdureError(f"adapt needs a pretrained backbone, such as resnet18. {name} is not.")
    return False


@dataclass(frozen=True)
class Published:
    """What a run must know of a pretrained backbone. `weights` is a hash of its files."""

    preparation: Preparation
    weights: str

    @property
    def side(self) -> int:
        return self.preparation.side

    def crop(self, picture: Image) -> np.ndarray:
        """The square that it sees of an RGB picture, uint8 [side, side, 3]."""
        return np.asarray(self.preparation.square(picture))


def published(name: str, size: int | None = None, adapt: str | None = None) -> Published | None:
    """None for a backbone that starts untrained."""
    if not is_pretrained(name, adapt):
        return None
    with torch.random.fork_rng(devices=[]):
        _, preparation = picture_module(name, size)
    files = locate(name, "image")
    return Published(preparation, f"{files.weights[:16]}{files.settings[:16]}")


class LibraryModel(nn.Module):
    """A library's `model`, from pictures [rows, channels, height, width] to features.

    Args:
        preparation: what a pretrained one does first, to levels from 0 to 1.
        is_fixed: whether it stays in evaluation mode, so that its batch statistics hold.
    """

    def __init__(
        self, model: nn.Module, preparation: Preparation | None = None, is_fixed: bool = False
    ) -> None:
        super().__init__()
        self.model, self.preparation, self.is_fixed = model, preparation, is_fixed

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_fixed)

    def forward(self, x: Tensor) -> Tensor:
        x = _prepared(x, self.preparation) if self.preparation else x
        # Batch norm refuses a lone training row once that has shrunk to one pixel.
        features: Tensor = self.model(torch.cat([x, x]) if self.training and len(x) == 1 else x)
        return features[: len(x)]


def _prepared(x: Tensor, how: Preparation) -> Tensor:
    """What `how` does, in operations that a gradient can pass. Its own square is left as it is."""
    x = x[:, :3] if x.shape[1] >= 3 else x[:, :1].expand(-1, 3, -1, -1)
    if len(how.mean) == 1:
        x = (x * x.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    if (shape := x.shape[2:]) != (how.side, how.side):
        size = [
            how.resize * (min(shape) if how.fit == "stretch" else n) // min(shape) for n in shape
        ]
        mode = "bilinear" if how.filter == "bilinear" else "bicubic"
        top, left = ((round if how.rounding == "even" else int)((n - how.side) / 2) for n in size)
        x = functional.interpolate(x, size, mode=mode, antialias=True).clamp(0, 1)
        x = x[..., top : top + how.side, left : left + how.side]
    mean, std = x.new_tensor([how.mean, how.std])[..., None, None]
    return (x.flip(1) if how.flip else x).sub(mean).div(std)


def pretrained(name: str, adapt: str | None, size: int | None) -> LibraryModel:
    model, preparation = picture_module(name, size)
    model.requires_grad_(adapt is None)
    if adapt not in (None, "frozen"):
        peft = import_extra("peft", "vision")
        layers = [part for part, layer in model.named_modules() if _takes_lora(layer)]
        lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=layers)
        peft.inject_adapter_in_model(lora, model)
    return LibraryModel(model, preparation, is_fixed=adapt is not None)


def _takes_lora(layer: nn.Module) -> bool:
    """Subclasses are left out, since they may pad, or read their weight, in ways of their own."""
    if type(layer) is nn.Conv2d:
        return layer.groups == 1 and layer.dilation == (1, 1)
    return type(layer) is nn.Linear


def untrained(name: str, shape: tuple[int, int, int]) -> LibraryModel:
    """A timm architecture for pictures of (channels, height, width)."""
    if not importlib.util.find_spec("timm") and difflib.get_close_matches(name, BACKBONES):
        raise unknown("backbone", name, BACKBONES)
    timm, name = import_extra("timm", "vision"), name.removeprefix("timm/")
    if name not in (known := timm.list_models()):
        nearest = difflib.get_close_matches(name, [*BACKBONES, *known], n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PerdureError(
            f"Unknown backbone {name!r}.{hint} Choose {', '.join(BACKBONES)}, a timm model, or a "
            "picture model on the Hugging Face Hub."
        )
    arguments: dict[str, object] = {"num_classes": 0, "in_chans": shape[0]}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = shape[1:]
    return LibraryModel(timm.create_model(name, **arguments))
