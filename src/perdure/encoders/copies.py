"""ONNX copies of encoders, which start in a fraction of the time that importing PyTorch takes.

A copy is a folder that `perdure_runtime` can run. The cache keeps one for each encoder, and a
bundle holds one.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from perdure.data.cache import cache_folder
from perdure.data.description import EncoderIdentity
from perdure.encoders.base import Encoder, ImageEncoder, TextEncoder, Tokens
from perdure.errors import PerdureError, PerdureWarning
from perdure_runtime.graphs import Graph
from perdure_runtime.pictures import Preparation, decode
from perdure_runtime.texts import TextGraph

MAX_BYTES = 1 << 30
"""The weights of the largest encoder that is copied unasked."""

TOLERANCE = 2e-5
"""How far a copy's features may lie from the original's, as a share of their length."""

SAMPLE_TEXTS = ("a", "Where is my new card? It's late, café №7 ☕", "and so on, " * 400)

_VERSION = 1
"""Raise it when a change makes the copies in users' caches wrong."""


class _Facts(msgspec.Struct, omit_defaults=True):
    """What the graph does not say of itself."""

    identity: EncoderIdentity
    width: int
    preparation: Preparation | None = None
    own_prompt: str = ""
    unknown_id: int | None = None


def are_used() -> bool:
    is_installed = all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript")))
    return is_installed and os.environ.get("PERDURE_ONNX") != "0"


def find(weights: str, settings: object, size: int | None) -> Encoder | None:
    """The cached copy of the encoder with these hashes. A `size` of None is the published one."""
    for stored_size in dict.fromkeys([None, size]):
        folder = _place(weights, settings, stored_size)
        try:
            facts = msgspec.json.decode((folder / "facts.json").read_bytes(), type=_Facts)
            if size in (None, facts.identity.image_size):
                return _opened(folder, facts)
        except Exception:  # It is missing or damaged, and each library has errors of its own.
            shutil.rmtree(folder, ignore_errors=True)
    return None


def keep(original: Encoder, size: int | None) -> Encoder | None:
    """Put a copy into the cache and give it, unless the encoder has no faithful one."""
    identity = original.identity
    folder = _place(identity.weights, identity.preprocessing["files"], size)
    # A failure takes as long as a success, so it is remembered until a library changes.
    versions = "-".join(map(importlib.metadata.version, ("torch", "transformers", "onnxscript")))
    failure = folder.with_name(f"{folder.name}-{versions}.failed")
    try:
        if failure.exists():
            return None
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            (made := Path(scratch, "copy")).mkdir()
            (made / "facts.json").write_bytes(msgspec.json.encode(_facts(original)))
            write(original, made)
            made.rename(folder)
    except PerdureError as error:
        failure.write_text(str(error), "utf-8")
        warnings.warn(f"{error} It runs through PyTorch instead.", PerdureWarning, stacklevel=1)
    except OSError:  # The cache cannot be written, or another process was quicker.
        pass
    return find(identity.weights, identity.preprocessing["files"], size)


def write(original: Encoder, folder: Path) -> None:
    """Write a copy into `folder`, and refuse it unless it gives the original's features."""
    refusal = f"The encoder {original.identity.name} cannot be copied to ONNX"
    try:
        original.write(folder)
        copy = _opened(folder, _facts(original))
        expected, found = _sample_features(original), _sample_features(copy)
    except (PerdureError, OSError):
        raise
    except Exception as error:  # The exporter and the runtime raise types of their own.
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise PerdureError(f"{refusal}: {cause.rstrip('.')}.") from error
    distance, length = np.linalg.norm([found - expected, expected], axis=2)
    if not np.all(distance <= TOLERANCE * length):
        raise PerdureError(f"{refusal}: the copy gives other features.")


def sample_pictures() -> list[np.ndarray]:
    """Noise in odd sizes, on which a crop that is one pixel off would show."""
    random = np.random.default_rng(0)
    shapes = [(301, 450, 3), (263, 151, 3), (90, 131, 3)]
    return [random.integers(0, 256, shape, np.uint8) for shape in shapes]


def _sample_features(encoder: Encoder) -> np.ndarray:
    if isinstance(encoder, TextEncoder):  # Alone and padded, with a prompt and without.
        batches = [
            encoder.encode([*SAMPLE_TEXTS[:2], "a or b"]),
            encoder.run(SAMPLE_TEXTS[::2], "query: "),
        ]
        return np.concatenate(batches)
    return encoder.encode([encoder.prepare(decode(pixels)) for pixels in sample_pictures()])


def _place(weights: str, settings: object, size: int | None) -> Path:
    name = hashlib.sha256(json.dumps([_VERSION, weights, settings, size]).encode()).hexdigest()
    return cache_folder() / "encoders" / name[:32]


def _facts(encoder: Encoder) -> _Facts:
    facts = _Facts(encoder.identity, encoder.width)
    if isinstance(encoder, ImageEncoder):
        facts.preparation = encoder.preparation
    else:
        facts.own_prompt, facts.unknown_id = encoder.own_prompt, encoder.unknown_id
    return facts


def _opened(folder: Path, facts: _Facts) -> Encoder:
    def copy_files(target: Path) -> None:
        ignored = shutil.ignore_patterns("facts.json")
        shutil.copytree(folder, target, ignore=ignored, dirs_exist_ok=True)

    if numbers := facts.preparation:
        graph = Graph(folder / "encoder.onnx")

        def encode(pictures: Sequence[np.ndarray]) -> np.ndarray:
            return graph(pixels=np.stack(pictures))["features"]

        return ImageEncoder(
            facts.identity, facts.width, "cpu", numbers, numbers, encode, copy_files
        )
    texts = TextGraph(folder)

    def tokens(text: str) -> Tokens:
        found = texts.tokeniser.encode(text)
        unknown = sum(token == facts.unknown_id for token in found.ids)
        return Tokens(len(found), unknown, bool(found.overflowing))

    return TextEncoder(
        facts.identity,
        facts.width,
        facts.own_prompt,
        facts.unknown_id,
        tokens,
        texts.encode,
        copy_files,
    )
