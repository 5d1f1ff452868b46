"""Choosing where tensors live."""

import ctypes
import os
import re
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from perdure.errors import PerdureError, PerdureWarning, naming_extras, unknown


def resolve_device(device: str) -> str:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that works on this machine."""
    if checked_device(device) == "cpu" or (device == "auto" and not _could_have_gpu()):
        return "cpu"

    with naming_extras():
        import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device == "auto":
        if gpus and (fault := _fault_of("cuda")):
            warnings.warn(f"Using the CPU, since {fault}.", PerdureWarning, stacklevel=2)
            return "cpu"
        return "cuda" if gpus else "cpu"
    if not gpus:
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        raise PerdureError(f"Cannot use {device!r}: this PyTorch {cause}. Use --device cpu.")
    if int(device.partition(":")[2] or 0) >= gpus:
        raise PerdureError(f"Cannot use {device!r}: the GPUs here are cuda:0 to cuda:{gpus - 1}.")
    if fault := _fault_of(device):
        raise PerdureError(f"Cannot use {device!r}: {fault}. Use --device cpu.")
    return device


def checked_device(device: str) -> str:
    """Refuse a mistyped name, without looking at the machine or importing PyTorch."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]*))?", device):
        raise unknown("device", device, ["auto", "cpu", "cuda", "cuda:N"])
    return device


def _could_have_gpu() -> bool:
    """Importing PyTorch takes seconds, and without a driver it would find nothing."""
    if sys.modules.get("torch"):
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        if not Path("/dev/kfd").exists():  # AMD's driver.
            return False
    return bool(find_spec("torch"))


def _fault_of(device: str) -> str | None:
    """PyTorch lists a GPU that it has no kernels for, and fails only when one is launched."""
    import torch

    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return f"this PyTorch cannot run on the GPU ({str(error).strip().splitlines()[0]})"
    return None
