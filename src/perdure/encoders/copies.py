"""Setting up an encoder from its publisher's files, and making its ONNX copy."""

import atexit
import importlib.metadata
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from perdure.data.description import Role
from perdure.data.limits import check_features
from perdure.encoders import architectures
from perdure.encoders.base import FACTS, Encoder, Facts, TextEncoder
from perdure.encoders.files import EncoderFiles, first_line
from perdure.encoders.vetting import vet
from perdure.errors import PerdureError, PerdureWarning, naming_extras
from perdure_runtime.features import Graph, TextGraph
from perdure_runtime.pictures import decode

MAX_BYTES = 1 << 30
"""The weights of the largest encoder that PyTorch exports unasked."""

TOLERANCE = 2e-5
"""How far a copy's features may lie from the original's, as a share of their length."""

SAMPLE_TEXTS = ("a", "Where is my new card? It's late, café №7 ☕", "and so on, " * 400)


def build(
    files: EncoderFiles,
    role: Role,
    size: int | None,
    engine: str,
    may_average: bool,
    place: Path,
    open_copy: Callable[[Path, Facts], Encoder],
) -> Encoder:
    """The encoder. Where `engine` is `onnx` and it has a faithful copy, that is kept at `place`."""
    try:
        vet(files)
        writer = architectures.writer(files, role, size) if engine == "onnx" else None
        encoder = (
            open_copy(*_kept(writer, place))
            if writer
            else _original(files, role, size, engine, may_average)
        )
    except PerdureError:
        raise
    except Exception as error:  # Each library and architecture raises types of its own.
        raise PerdureError(f"Cannot use the encoder {files.name}: {first_line(error)}") from error
    check_features(encoder.width, f"The encoder {files.name}")
    # The cache holds what a new model would get, so no encoder that gives its first patch.
    is_usual = isinstance(encoder, TextEncoder) or not encoder.takes_first_patch
    if writer or engine != "onnx" or not is_usual or files.size > MAX_BYTES:
        return encoder
    # A failure takes as long as a success, so it is remembered until a library changes.
    versions = "-".join(map(importlib.metadata.version, ("torch", "transformers")))
    failure = place.with_name(f"{place.name}-{versions}.failed")
    if failure.exists():
        return encoder
    try:
        return open_copy(*_kept(lambda folder: write_copy(encoder, folder), place))
    except OSError:  # The disk is full.
        return encoder
    except PerdureError as error:
        with suppress(OSError):
            failure.write_text(str(error), "utf-8")
        warnings.warn(f"{error} It runs through PyTorch instead.", PerdureWarning, stacklevel=1)
        return encoder


def _original(
    files: EncoderFiles, role: Role, size: int | None, engine: str, may_average: bool
) -> Encoder:
    device = "cpu" if engine == "onnx" else engine
    with naming_extras("text" if role == "text" else "vision"):
        from perdure.encoders import picture_models, pytorch, text_models

        with pytorch.quiet_loading():
            if role == "text":
                return text_models.build(files, device)
            return picture_models.build(files, size, device, may_average)


def _kept(write: Callable[[Path], Facts], place: Path) -> tuple[Path, Facts]:
    """Write a copy. If the cache cannot hold it, it lasts as long as the process."""
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        made = Path(tempfile.mkdtemp(prefix=".", dir=place.parent))
    except OSError:
        made = Path(tempfile.mkdtemp(prefix="perdure-"))
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    facts = write(made)
    (made / FACTS).write_bytes(msgspec.json.encode(facts))
    made.chmod(0o755)  # An image may be built by one account and run by another.
    with suppress(OSError):  # Or another process was quicker.
        made = made.rename(place)
    return made, facts


def write_copy(original: Encoder, folder: Path) -> Facts:
    """Write a copy into `folder`, and refuse it unless it gives the original's features."""
    refusal = f"The encoder {original.identity.name} cannot be copied to ONNX"
    facts = Facts(original.identity, original.width)
    if isinstance(original, TextEncoder):
        facts.prompt, facts.unknown_id = original.read.prompt, original.unknown_id
    else:
        facts.preparation, facts.stated = original.preparation, original.stated
    try:
        original.write(folder)
        expected, found = _sample_features(original, folder)
    except (PerdureError, OSError):
        raise
    except Exception as error:  # The exporter and the runtime raise types of their own.
        raise PerdureError(f"{refusal}: {first_line(error.__cause__ or error)}.") from error
    distance, length = np.linalg.norm([found - expected, expected], axis=2)
    if not np.all(distance <= TOLERANCE * length):
        raise PerdureError(f"{refusal}: the copy gives other features.")
    return facts


def sample_pictures() -> list[np.ndarray]:
    """Noise in odd sizes, on which a crop that is one pixel off would show."""
    random = np.random.default_rng(0)
    shapes = [(301, 450, 3), (263, 151, 3), (90, 131, 3)]
    return [random.integers(0, 256, shape, np.uint8) for shape in shapes]


def _sample_features(original: Encoder, copy: Path) -> list[np.ndarray]:
    if isinstance(original, TextEncoder):  # Alone and padded, with a prompt and without.
        batches = ([*SAMPLE_TEXTS[:2], "a or b"], ""), (SAMPLE_TEXTS[::2], "query: ")
        runs = original.read.run, TextGraph(copy)
        return [np.concatenate([run(*batch) for batch in batches]) for run in runs]
    pictures = [decode(pixels) for pixels in sample_pictures()]
    own, plain = (np.stack([*map(f, pictures)]) for f in (original.prepare, original.preparation))
    return [original.run(own), Graph(copy / "encoder.onnx")(pixels=plain)["features"]]
