"""The field's two networks for small pictures, each a function of the pictures' channels."""

import torch
from torch import Tensor, nn

BASE_CHANNELS = 20


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def reduced_resnet18(channels: int) -> nn.Sequential:
    """Lopez-Paz and Ranzato's (2017) ResNet-18 with 20 base channels, and so 160 features."""
    width = BASE_CHANNELS
    layers: list[nn.Module] = [_convolution(channels, width, 3, 1), nn.ReLU()]
    for stride in (1, 1, 2, 1, 2, 1, 2, 1):
        layers.append(_ResidualBlock(width, width * stride, stride))
        width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def convnet(channels: int) -> nn.Sequential:
    """Two 3 × 3 convolutions of 32 and 64 channels, each with 2 × 2 max pooling and a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((channels, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


BACKBONES = {"convnet": convnet, "reduced-resnet18": reduced_resnet18}
