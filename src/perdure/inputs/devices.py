"""Choosing where tensors live."""

import re

from perdure.errors import PerdureError, unknown


def resolve_device(device: str) -> str:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that this machine has."""
    if device == "cpu":
        return device
    named = re.fullmatch(r"auto|cuda(?::(0|[1-9][0-9]*))?", device)
    if not named:
        raise unknown("device", device, ["auto", "cpu", "cuda", "cuda:N"])

    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto":
        return "cuda" if gpus else "cpu"
    if not gpus:
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise PerdureError(f"Cannot use {device!r}: this PyTorch {cause}. Use --device cpu.")
    if int(named[1] or 0) >= gpus:
        raise PerdureError(f"Cannot use {device!r}: the GPUs here are cuda:0 to cuda:{gpus - 1}.")
    return device
