"""A safetensors file with a format version and a checksum, which safetensors itself lacks."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from perdure.errors import PerdureError
from perdure.storage import previous_version

FORMAT = "perdure"
VERSION = 1
MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors."""


def damaged(path: Path, why: str) -> PerdureError:
    way_back = " `perdure revert` restores the version before its last change."
    return PerdureError(
        f"{path} is damaged: {why}.{way_back if previous_version(path).is_file() else ''}"
    )


def checksum(record: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(record.encode())
    for name, tensor in sorted(tensors.items()):
        kind = str(tensor.dtype).removeprefix("torch.")
        digest.update(f"\n{name} {kind} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def serialised(record: str, tensors: Mapping[str, Tensor]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": FORMAT, "version": str(VERSION), "model": record}
    try:
        return safetensors.torch.save(plain, metadata | {"checksum": checksum(record, plain)})
    except safetensors.SafetensorError as error:  # Its labels alone would pass the header's limit.
        raise PerdureError(f"The model cannot be saved ({error}).") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        what = "is not a file" if path.exists() else "does not exist"
        raise PerdureError(f"The model {path} {what}. `perdure learn MODEL DATA` makes one.")


def read(path: Path) -> tuple[str, dict[str, Tensor]]:
    """The record and the tensors, checked against the checksum."""
    require_file(path)
    # One open file serves for both reads, so a save in between cannot mix two versions.
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        metadata = _metadata(path, file.read(length) if length <= MAX_HEADER_BYTES else b"")
        file.seek(0)
        content = file.readall()
    try:
        tensors = safetensors.torch.load(content)
        intact = checksum(metadata["model"], tensors) == metadata["checksum"]
    except (safetensors.SafetensorError, AttributeError, KeyError, RuntimeError, ValueError):
        raise damaged(path, "it is cut short, or its header does not fit its content") from None
    if not intact:
        raise damaged(path, "its checksum does not match")
    return metadata["model"], tensors


def _metadata(path: Path, header: bytes) -> dict[str, str]:
    try:
        metadata: dict[str, str] = json.loads(header)["__metadata__"]
        kind, version = metadata["format"], int(metadata["version"])
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        kind, version = "", 0
    if kind != FORMAT or version < 1:
        if header.startswith(b'{"__metadata__"') and previous_version(path).is_file():
            raise damaged(path, "its header cannot be read")
        raise PerdureError(f"{path} is not a perdure model, or its header is damaged.")
    if version > VERSION:
        raise PerdureError(
            f"{path} is in format {version}, which is newer than this perdure reads ({VERSION}). "
            "Upgrade perdure to open it."
        )
    return metadata
