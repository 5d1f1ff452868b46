"""The usual augmentation for small pictures: a random shift and a mirror image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def augmented(
    x: Tensor, image_shape: Sequence[int], generators: Sequence[np.random.Generator]
) -> Tensor:
    """Shift each picture by up to an eighth of its side, and mirror half of them.

    `x` is [seeds, rows, features], and each seed draws from its own generator. The border is
    filled by reflection.
    """
    height, width = image_shape[:2]
    sources = np.array([_source_pixels(x.shape[1], height, width, one) for one in generators])
    pixels = x.unflatten(2, (height * width, -1))
    index = torch.as_tensor(sources, device=x.device).unsqueeze(-1).expand_as(pixels)
    moved: Tensor = pixels.gather(2, index).flatten(2)
    return moved


def _source_pixels(rows: int, height: int, width: int, random: np.random.Generator) -> np.ndarray:
    """Where each pixel of each picture comes from, [rows, height × width]."""

    def shifted(side: int) -> np.ndarray:
        most = max(side // 8, 1)
        padded = np.pad(np.arange(side), most, mode="reflect")
        return np.asarray(padded[random.integers(2 * most + 1, size=(rows, 1)) + np.arange(side)])

    down, across = shifted(height), shifted(width)
    across = np.where(random.random((rows, 1)) < 0.5, across, across[:, ::-1])
    return np.asarray(down[:, :, None] * width + across[:, None, :]).reshape(rows, -1)
