"""Encoding in full float32, whatever the program around has asked of PyTorch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_users = 0
_before: list[tuple[object, str, object]] = []


def _switches() -> list[tuple[object, str, object]]:
    """Each global switch, with the value that forbids TF32 and bfloat16."""
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):  # Before PyTorch 2.9.
        return [(owner, "allow_tf32", False) for owner in (backends.cuda.matmul, backends.cudnn)]
    cpu = backends.mkldnn
    owners = (backends.cuda.matmul, backends.cudnn.conv, cpu.matmul, cpu.conv)
    return [(owner, "fp32_precision", "ieee") for owner in owners]


@contextmanager
def full_precision(device: str) -> Iterator[None]:
    """TF32 keeps three digits, too few for a lesson to be subtracted after another device read it.

    The switches are the whole process's, so the last thread to leave puts them back.
    """
    global _users
    with _lock:
        if not _users:
            _before[:] = [(owner, name, getattr(owner, name)) for owner, name, _ in _switches()]
            for switch in _switches():
                setattr(*switch)
        _users += 1
    try:
        with torch.inference_mode(), torch.autocast(torch.device(device).type, enabled=False):
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                for switch in _before:
                    setattr(*switch)
