"""Backbones by name, behind a layer that gives flat rows their shape."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from perdure.backbones import library
from perdure.backbones.built_in import BACKBONES
from perdure.errors import PerdureError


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


def make_backbone(
    name: str,
    image_shape: Sequence[int] | None,
    adapt: str | None = None,
    size: int | None = None,
) -> Backbone:
    """A built-in, timm or transformers network for pictures of (height, width[, channels]).

    A pretrained one takes levels from 0 to 1, and prepares them as its publisher does, or for
    another `size`. With `adapt` its own weights are fixed, and unless that is `frozen` it gains
    a LoRA adapter. New weights come from PyTorch's global generator, like any module's.

    >>> make_backbone("reduced-resnet18", (32, 32, 3)).out_features
    160
    """
    pictures = Pictures(image_shape, f"The backbone {name}")
    shape = (pictures.channels, pictures.height, pictures.width)
    try:
        if library.is_pretrained(name, adapt):
            body: nn.Module = library.pretrained(name, adapt, size)
        else:
            body = (
                BACKBONES[name](shape[0]) if name in BACKBONES else library.untrained(name, shape)
            )
        with torch.no_grad():
            out_features = body.eval()(torch.zeros(1, *shape)).numel()
    except (RuntimeError, AssertionError) as error:
        raise PerdureError(
            f"The backbone {name} cannot read pictures of {pictures.width} × {pictures.height}. "
            f"Another image size may do. It said: {error}"
        ) from error
    return Backbone(pictures, body.train(), out_features)


def as_it_asks(module: nn.Module, image_shape: Sequence[int] | None) -> nn.Module:
    """A user's module, behind `Pictures` if it has the attribute `takes_pictures = True`."""
    if not getattr(module, "takes_pictures", False):
        return module
    return nn.Sequential(Pictures(image_shape, type(module).__name__), module)
