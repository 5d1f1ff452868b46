"""The fixed random layer of the `exact` learner."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor, nn

from perdure.learners.scaling import Scaling

BIAS_DEVIATION = 2.0
MAX_CARRIED = 2048
DEFAULT_FEATURES = 4608
"""Units and carried inputs together. Half of a float64 matrix of this size takes 85 MB."""


def _carried(n_features: int) -> int:
    return n_features if n_features <= MAX_CARRIED else 0


def expanded_size(n_features: int, width: int) -> int:
    """The length of φ."""
    return width + _carried(n_features)


def default_width(n_features: int) -> int:
    """Up to 4,096 units: fewer for a narrow table, and fewer beside a wide carry path."""
    return min(max(512, 128 * n_features), 4096, DEFAULT_FEATURES - _carried(n_features))


def random_weights(seed: int, n_inputs: int, width: int) -> Tensor:
    """Uniform weights [n_inputs, width] with mean 0 and variance 1.

    Model files hold the seed, not the weights, so this function may never change. That is why it
    reads SHAKE-128, a fixed standard: NumPy and PyTorch may change their generators' output.
    """
    content = hashlib.shake_128(f"perdure random layer {seed}".encode()).digest(n_inputs * width)
    levels = torch.tensor(np.frombuffer(content, np.uint8), dtype=torch.float64)
    return levels.sub_(127.5).div_(math.sqrt((256**2 - 1) / 12)).view(n_inputs, width)


class RandomLayer(nn.Module):
    """φ(x) = [relu(z R / √features + b), z], with z the scaled input.

    The carry path z is left out when it is very wide. LWN puts every row on one sphere, where
    b = 0 is best. Scaled columns fill their space, so there the units' kinks are spread out.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, scaling: Scaling, width: int, seed: int) -> None:
        super().__init__()
        n_features = len(scaling.centre)
        weights = random_weights(seed, n_features + 1, width)
        self.scaling = scaling
        self.register_buffer("weight", weights[:-1].div_(math.sqrt(n_features)), persistent=False)
        self.register_buffer("bias", BIAS_DEVIATION * weights[-1], persistent=False)
        self.carried = _carried(n_features)
        self.out_features = expanded_size(n_features, width)

    def forward(self, x: Tensor) -> Tensor:
        z = self.scaling(x)
        units = z @ self.weight.to(z.dtype)
        if self.scaling.by_column:
            units += self.bias.to(z.dtype)
        return torch.cat([units.relu_(), z], 1) if self.carried else units.relu_()
