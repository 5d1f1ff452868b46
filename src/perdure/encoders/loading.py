"""From a name, or from what a model remembers, to a checked encoder that the process shares.

On a CPU an encoder runs as its copy: a folder in the cache that holds it as ONNX. A model whose
copy is there needs nothing but this module to start.
"""

import hashlib
import json
import os
import shutil
import threading
import weakref
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from perdure.data.cache import cache_folder
from perdure.data.description import EncoderIdentity, Role
from perdure.devices import resolve_device
from perdure.encoders.base import FACTS, Encoder, Facts, ImageEncoder, TextEncoder
from perdure.errors import PerdureError
from perdure_runtime.features import Graph, TextGraph, TextReader

DEFAULT_IMAGE_ENCODER = "facebook/dinov2-small"
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_COPY_VERSION = 2
"""Raise it when a change makes the copies in users' caches wrong."""
_MOST_LOADED = 8

_lock = threading.Lock()
_networks: dict[tuple[str, str], Encoder] = {}
"""By the hashes of their files, and by where they run."""
_asked: dict[tuple[object, ...], Encoder] = {}
"""The same by what was asked for, so that asking again touches neither disk nor network."""

bundled: weakref.WeakValueDictionary[str, Encoder] = weakref.WeakValueDictionary()
"""The encoders of the open bundles, by their identities' `weights`."""


def load_text_encoder(
    name: str | None = None,
    device: str = "cpu",
    known: EncoderIdentity | None = None,
    prompt: str | None = None,
) -> TextEncoder:
    """The encoder `name`, or else the `known` one, or else the default. It must match `known`."""
    name = name or (known.name if known else DEFAULT_TEXT_ENCODER)
    encoder: TextEncoder = _shared("text", name, None, device, known)
    prompt = known.prompt if known and prompt is None else prompt
    identity = replace(encoder.identity, prompt=prompt, windows=known is None or known.windows)
    require_same(known, identity)
    prompt = encoder.read.prompt if prompt is None else prompt
    read = replace(encoder.read, prompt=prompt, windows=identity.windows)
    return replace(encoder, identity=identity, read=read)


def load_image_encoder(
    name: str | None = None,
    size: int | None = None,
    device: str = "cpu",
    known: EncoderIdentity | None = None,
    crop: bool = False,
    bit_depth: int | None = None,
) -> ImageEncoder:
    """The same for pictures. A new model sees them whole, unless it is told to `crop`."""
    if bit_depth is not None and not 8 <= bit_depth <= 16:
        raise PerdureError(f"The bit depth must be from 8 to 16, not {bit_depth}.")
    name = name or (known.name if known else DEFAULT_IMAGE_ENCODER)
    size = size or (known.image_size if known else None)
    encoder: ImageEncoder = _shared("image", name, size, device, known)
    whole = not crop and (known is None or known.whole)
    own_colours = whole and bool(encoder.stated) and (known is None or known.own_colours)
    bit_depth = bit_depth or (known.bit_depth if known else None)
    identity = replace(encoder.identity, whole=whole, own_colours=own_colours, bit_depth=bit_depth)
    require_same(known, identity)
    if not whole:
        return replace(encoder, identity=identity)
    numbers = encoder.stated if encoder.stated and not own_colours else encoder.preparation
    stretch = replace(numbers, fit="stretch", resize=numbers.side)
    return replace(encoder, identity=identity, prepare=stretch, preparation=stretch)


def require_same(known: EncoderIdentity | None, found: EncoderIdentity) -> None:
    if known and (why := known.difference(found)):
        raise PerdureError(
            f"The model cannot use these features: {why}. It needs the encoder and the settings "
            "that it was taught with. Leave out --encoder and its settings, or give --encoder a "
            "folder that holds the original files. `perdure upgrade` moves it to another encoder."
        )


def forget() -> None:
    """Let go of every encoder. The next use loads it again."""
    _networks.clear()
    _asked.clear()


def _shared(
    role: Role, name: str, size: int | None, device: str, known: EncoderIdentity | None
) -> Any:
    """The encoder as it was published."""

    def key(name: str, size: int | None, known: EncoderIdentity | None) -> tuple[object, ...]:
        hashes = known and (known.weights, str(known.preprocessing.get("files")), known.patch_mean)
        stored_name = known and known.name
        return role, name, size, stored_name, hashes, device, os.environ.get("PERDURE_ONNX")

    asked = key(name, size, known)
    if known and name == known.name and (held := bundled.get(known.weights)):
        return held
    if found := _asked.get(asked):
        return found
    with _lock:
        if found := _asked.get(asked):
            return found
        if len(_networks) > _MOST_LOADED:
            forget()
        # Only its own library runs an encoder on a GPU.
        library = "sentence_transformers" if role == "text" else "timm"
        place = resolve_device(device)
        place = "cpu" if place != "cpu" and device == "auto" and not find_spec(library) else place
        found = _load(role, name, size, place, known)
        _asked[key(found.identity.name, found.identity.image_size, found.identity)] = found
        if known or found.identity.revision:  # A folder may hold another encoder by next time.
            _asked[asked] = found
        if known and known.has_moved:  # Once found, it also answers to the name that models hold.
            _asked[key(known.name, size, replace(found.identity, name=known.name))] = found
        return found


def _load(
    role: Role, name: str, size: int | None, device: str, known: EncoderIdentity | None
) -> Encoder:
    engine = "onnx" if device == "cpu" and os.environ.get("PERDURE_ONNX") != "0" else device
    may_average = known is None or known.patch_mean

    def find(weights: str, settings: object, name: str, revision: str | None) -> Encoder | None:
        for stored_size in dict.fromkeys([None, size]):  # None is the published size.
            place = _place(weights, settings, stored_size)
            found = _networks.get((place.name, engine))
            if not found and engine == "onnx" and os.path.isdir(place):  # noqa: PTH112
                found = _cached(place, size)
            if (
                found
                and isinstance(found, TextEncoder) == (role == "text")
                and size in (None, found.identity.image_size)
                and (may_average or not found.identity.patch_mean)
            ):
                _networks[place.name, engine] = found
                return replace(
                    found, identity=replace(found.identity, name=name, revision=revision)
                )
        return None

    # A commit never changes, so its copy needs neither the Hub nor the original files.
    if known and known.name == name and known.revision:  # noqa: SIM102
        if found := find(known.weights, known.preprocessing.get("files"), name, known.revision):
            return found

    from perdure.encoders.files import locate

    files = locate(name, role, known)
    if known and known.weights != files.weights:  # Said before the slow loading.
        require_same(known, replace(known, name=files.name, weights=files.weights))
    if found := find(files.weights, files.settings, files.name, files.revision):
        return found

    from perdure.encoders.copies import build

    place = _place(files.weights, files.settings, size)
    found = build(files, role, size, engine, may_average, place, _opened)
    if isinstance(found, TextEncoder) or not found.takes_first_patch:
        _networks[place.name, engine] = found
    return found


def _place(weights: str, settings: object, size: int | None) -> Path:
    name = hashlib.sha256(json.dumps([_COPY_VERSION, weights, settings, size]).encode()).hexdigest()
    return cache_folder() / "encoders" / name[:32]


def _cached(place: Path, size: int | None) -> Encoder | None:
    try:
        facts = msgspec.json.decode((place / FACTS).read_bytes(), type=Facts)
        return _opened(place, facts) if size in (None, facts.identity.image_size) else None
    except Exception:  # It is damaged, and each library has errors of its own.
        shutil.rmtree(place, ignore_errors=True)
    return None


def _opened(folder: Path, facts: Facts) -> Encoder:
    def write(target: Path) -> None:
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(FACTS), dirs_exist_ok=True)

    if numbers := facts.preparation:
        graph = Graph(folder / "encoder.onnx")
        return ImageEncoder(
            facts.identity,
            facts.width,
            lambda pixels: graph(pixels=pixels)["features"],
            write,
            numbers,
            numbers,
            facts.stated,
        )
    run = TextGraph(folder)
    read = TextReader(run, run.tokeniser, facts.prompt)
    return TextEncoder(facts.identity, facts.width, read, write, facts.unknown_id)
