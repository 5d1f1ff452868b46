"""An image model of either library, made ready to run."""

from collections.abc import Sequence

import numpy as np
import torch

from perdure.errors import PerdureError, import_extra
from perdure.inputs.encoders import timm_models, transformers_models
from perdure.inputs.encoders.base import ImageEncoder
from perdure.inputs.encoders.files import EncoderFiles

# A CPU is fastest when a batch's activations stay near its caches. A GPU needs enough to fill it.
_BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_LARGEST_BATCH = 256


def build(files: EncoderFiles, size: int | None, device: str) -> ImageEncoder:
    is_timm = "architecture" in files.read("config.json")
    network = (timm_models if is_timm else transformers_models).load(files, size)
    network.module.eval().to(device, torch.float32)
    for weight in network.module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def encode(pictures: Sequence[torch.Tensor]) -> np.ndarray:
        batch = torch.stack(list(pictures)).to(device, memory_format=torch.channels_last)
        with torch.inference_mode():
            return np.asarray(network.features(batch).cpu())

    # The width is measured, since the one that a model declares can be wrong.
    gradient = import_extra("PIL.Image", "vision").linear_gradient("L").convert("RGB")
    first, second = encode([network.prepare(gradient)] * 2)
    if first.ndim != 1 or np.linalg.norm(first - second) > 1e-3 * np.linalg.norm(first):
        raise PerdureError(f"{files.name} does not give one fixed vector for a picture.")
    batch_size = _BATCH_PIXELS[torch.device(device).type] // network.size**2
    return ImageEncoder(
        files.identity(network.settings, network.size),
        len(first),
        min(max(batch_size, 1), _LARGEST_BATCH),
        network.prepare,
        encode,
    )
