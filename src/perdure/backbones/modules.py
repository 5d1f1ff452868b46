"""Backbones by name, behind a layer that gives flat rows their shape."""

import difflib
import importlib.util
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from perdure.backbones.resnet import reduced_resnet18
from perdure.errors import PerdureError, import_extra, unknown


class Pictures(nn.Module):
    """Turns flat rows into pictures [rows, channels, height, width], without a copy."""

    def __init__(self, image_shape: Sequence[int] | None, reader: str) -> None:
        super().__init__()
        if image_shape is None:
            raise PerdureError(
                f"{reader} needs pictures, but the data holds features. Leave out any encoder."
            )
        self.height, self.width, self.channels = (*image_shape, 1)[:3]

    def forward(self, x: Tensor) -> Tensor:
        # The permuted view is channels-last, the faster format for convolutions.
        return x.reshape(-1, self.height, self.width, self.channels).permute(0, 3, 1, 2)


class Backbone(nn.Module):
    """Maps flat pictures [..., features] to [..., out_features]. `body` reads shaped pictures."""

    def __init__(self, pictures: Pictures, body: nn.Module, out_features: int) -> None:
        super().__init__()
        self.pictures, self.body, self.out_features = pictures, body, out_features

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.body(self.pictures(x))
        return features.reshape(*x.shape[:-1], -1)


def convnet(channels: int) -> nn.Sequential:
    """Two 3 × 3 convolutions of 32 and 64 channels, each with 2 × 2 max pooling and a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


BACKBONES: dict[str, Callable[[int], nn.Module]] = {
    "convnet": convnet,
    "reduced-resnet18": reduced_resnet18,
}
"""The built-in backbones, each as a function of the pictures' channels."""


def make_backbone(name: str, image_shape: Sequence[int] | None) -> Backbone:
    """One of `BACKBONES`, or a timm model, for pictures of (height, width[, channels]).

    The weights come from PyTorch's global generator, like any module's. A timm name with a tag,
    such as `resnet18.a1_in1k`, starts from those published weights.

    >>> make_backbone("reduced-resnet18", (32, 32, 3)).out_features
    160
    """
    pictures = Pictures(image_shape, f"The backbone {name}")
    try:
        body = BACKBONES[name](pictures.channels) if name in BACKBONES else _timm(name, pictures)
        blank = torch.zeros(1, pictures.channels, pictures.height, pictures.width)
        with torch.no_grad():
            out_features = body.eval()(blank).numel()
    except (RuntimeError, AssertionError) as error:
        raise PerdureError(
            f"The backbone {name} cannot read pictures of {pictures.width} × {pictures.height}. "
            f"Another image size may do. It said: {error}"
        ) from error
    return Backbone(pictures, body.train(), out_features)


class _NeverOneRow(nn.Module):
    """Doubles a lone training row, which batch norm refuses once it has shrunk to one pixel."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.model(torch.cat([x, x]) if self.training and len(x) == 1 else x)
        return features[: len(x)]


def _timm(name: str, pictures: Pictures) -> nn.Module:
    if not importlib.util.find_spec("timm") and difflib.get_close_matches(name, BACKBONES):
        raise unknown("backbone", name, BACKBONES)
    timm = import_extra("timm", "vision")
    name = name.removeprefix("timm/")
    is_published = "." in name
    known = timm.list_pretrained() if is_published else timm.list_models()
    if name not in known:
        nearest = difflib.get_close_matches(name, [*BACKBONES, *known], n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise PerdureError(
            f"Unknown backbone {name!r}.{hint} Choose {', '.join(BACKBONES)} or a timm model."
        )
    arguments: dict[str, object] = {"num_classes": 0, "in_chans": pictures.channels}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = (pictures.height, pictures.width)
    try:
        return _NeverOneRow(timm.create_model(name, pretrained=is_published, **arguments))
    except OSError as error:
        raise PerdureError(f"The weights of {name} could not be downloaded: {error}") from error


def as_it_asks(module: nn.Module, image_shape: Sequence[int] | None) -> nn.Module:
    """A user's module, behind `Pictures` if it has the attribute `takes_pictures = True`."""
    if not getattr(module, "takes_pictures", False):
        return module
    return nn.Sequential(Pictures(image_shape, type(module).__name__), module)
