"""An image model of either library, made ready to run through PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from perdure.encoders import timm_models, transformers_models
from perdure.encoders.base import ImageEncoder
from perdure.encoders.files import EncoderFiles
from perdure.encoders.onnx_export import as_onnx
from perdure.encoders.precision import full_precision
from perdure.errors import PerdureError, import_extra
from perdure_runtime.pictures import without_far_ends

if TYPE_CHECKING:
    from PIL.Image import Image


def build(files: EncoderFiles, size: int | None, device: str, may_average: bool) -> ImageEncoder:
    """The encoder with its published preprocessing."""
    if "architecture" in files.read("config.json"):
        network = timm_models.load(files, size)
    else:
        network = transformers_models.load(files, size, may_average)
    network.module.eval().to(device, torch.float32)
    for weight in network.module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def prepare(picture: Image) -> np.ndarray:
        return np.asarray(network.prepare(without_far_ends(picture)))

    def encode(pictures: Sequence[np.ndarray]) -> np.ndarray:
        batch = torch.from_numpy(np.stack(pictures)).to(device, memory_format=torch.channels_last)
        with full_precision(device):
            return np.asarray(network.features(batch).cpu())

    gradient = import_extra("PIL.Image", "vision").linear_gradient("L").convert("RGB")
    examples = [prepare(gradient)] * 2

    def write(folder: Path) -> None:
        pixels = {"pixels": torch.from_numpy(np.stack(examples))}
        graph = as_onnx(network.features, network.module, pixels, ["features"])
        (folder / "encoder.onnx").write_bytes(graph.SerializeToString())

    # The width is measured, since the one that a model declares can be wrong.
    first, second = encode(examples)
    if first.ndim != 1 or np.linalg.norm(first - second) > 1e-3 * np.linalg.norm(first):
        raise PerdureError(f"{files.name} does not give one fixed vector for a picture.")
    identity = files.identity(network.settings, network.preparation.side)
    return ImageEncoder(
        replace(identity, patch_mean=network.has_only_patches and may_average),
        len(first),
        device,
        prepare,
        network.preparation,
        encode,
        write,
        takes_first_patch=network.has_only_patches and not may_average,
    )
