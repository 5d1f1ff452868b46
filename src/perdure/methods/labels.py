"""Sets of classes, as methods need them."""

import torch
from torch import Tensor


def classes_in(y: Tensor, n_classes: int) -> Tensor:
    """Which classes occur among each seed's labels `y` [seeds, rows], bool [seeds, classes]."""
    return y.new_zeros(len(y), n_classes, dtype=torch.bool).scatter_(1, y, True)
