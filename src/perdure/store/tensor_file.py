"""A safetensors file with a format version and checksums, which safetensors itself lacks."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from perdure.errors import PerdureError
from perdure.storage import previous_version

FORMAT = "perdure"
VERSION = 2
MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors."""


def damaged(path: Path, why: str) -> PerdureError:
    way_back = " `perdure revert` restores the version before its last change."
    return PerdureError(
        f"{path} is damaged: {why}.{way_back if previous_version(path).is_file() else ''}"
    )


def checksum(text: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def serialised(record: str, tensors: Mapping[str, np.ndarray]) -> bytes:
    plain = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    # One checksum for each tensor, so that a reader can leave some out.
    each = json.dumps({name: checksum("", {name: plain[name]}) for name in sorted(plain)})
    metadata = {"format": FORMAT, "version": str(VERSION), "model": record, "tensors": each}
    try:
        return safetensors.numpy.save(plain, metadata | {"checksum": checksum(record + each, {})})
    except safetensors.SafetensorError as error:  # Its labels alone would pass the header's limit.
        raise PerdureError(f"The model cannot be saved ({error}).") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        what = "is not a file" if path.exists() else "does not exist"
        hint = "`perdure learn MODEL DATA` makes one."
        if previous_version(path).is_file():
            hint = "`perdure revert` restores its previous version."
        raise PerdureError(f"The model {path} {what}. {hint}")


def is_model(path: Path) -> bool:
    """Whether a file is a model of any version, sound or not."""
    return f'"format":"{FORMAT}"'.encode() in _header(path)


class TensorFile:
    """An open file. Whatever it gives has been checked against its checksum."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file = path, file
        metadata = file.metadata()
        self.version, self.record = _version(path, metadata), metadata["model"]
        self.checksum: str = metadata["checksum"]
        self._read: dict[str, np.ndarray] = {}
        if self.version == 1:  # It has one checksum for everything.
            self._read = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            self._require(checksum(self.record, self._read) == self.checksum)
        else:
            self._require(checksum(self.record + metadata["tensors"], {}) == self.checksum)
            self._checksums = json.loads(metadata["tensors"])
            self._require(set(self._checksums) == set(file.keys()))

    def tensors(self, leave: Collection[str] = ()) -> dict[str, np.ndarray]:
        """All tensors but those in `leave`, which stay unread where the version allows."""
        names = [name for name in self._file.keys() if name not in leave]  # noqa: SIM118
        for name in set(names).difference(self._read):
            self._read[name] = tensor = self._file.get_tensor(name)
            self._require(checksum("", {name: tensor}) == self._checksums[name])
        return {name: self._read[name] for name in names}

    def tensor_bytes(self) -> int:
        """The size of all tensors, from the header alone."""
        parts = map(self._file.get_slice, self._file.keys())
        bits = {"BOOL": 8}
        return sum(
            math.prod(part.get_shape()) * (bits.get(kind) or int(kind.lstrip("BFIU"))) // 8
            for part in parts
            if (kind := part.get_dtype())
        )

    def _require(self, is_intact: bool) -> None:
        if not is_intact:
            raise damaged(self._path, "its checksum does not match")


@contextmanager
def opened(path: Path) -> Iterator[TensorFile]:
    """The file stays open throughout, so a save in between cannot mix two versions."""
    require_file(path)
    header = _header(path)
    try:
        with safetensors.safe_open(path, "np") as file:
            yield TensorFile(path, file)
    except PerdureError:
        raise
    except (safetensors.SafetensorError, KeyError, RecursionError, TypeError, ValueError):
        try:
            metadata = json.loads(header)["__metadata__"]
        except (KeyError, RecursionError, TypeError, ValueError):
            metadata = {}
        _version(path, metadata)
        raise damaged(path, "it is cut short, or its header does not fit its content") from None


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length) if length <= MAX_HEADER_BYTES else b""


def _version(path: Path, metadata: Any) -> int:
    try:
        kind, version = metadata["format"], int(metadata["version"])
    except (KeyError, OverflowError, TypeError, ValueError):
        kind, version = "", 0
    if kind != FORMAT or version < 1:
        if _header(path).startswith(b'{"__metadata__"') and previous_version(path).is_file():
            raise damaged(path, "its header cannot be read")
        raise PerdureError(f"{path} is not a perdure model, or its header is damaged.")
    if version > VERSION:
        raise PerdureError(
            f"{path} is in format {version}, which is newer than this perdure reads ({VERSION}). "
            "Upgrade perdure to open it."
        )
    return version
