"""A folder with all that `perdure_runtime` needs to predict, and nothing to learn on from."""

import io
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import perdure_runtime
from perdure.analysis.answers import label_threshold
from perdure.core.calibration import calibration_facts, recheck_calibration, stale_notice
from perdure.core.state import State
from perdure.data.description import Column, Role
from perdure.data.memory_source import Inline
from perdure.data.sources import Data
from perdure.encoders import copies, loading
from perdure.encoders.base import Encoder, TextEncoder
from perdure.encoders.featuriser import open_source
from perdure.errors import PerdureError, PerdureWarning
from perdure.export.bundled import READING, open_bundle
from perdure.export.graph import made_up_rows, readout, require_agreement
from perdure.export.int8 import quantise
from perdure_runtime.bundle import FORMAT, MANIFEST, READOUT, VERSION
from perdure_runtime.pictures import decode

LEAST_AGREEMENT = 0.95
"""The share of inputs on which an int8 bundle must give the model's answer."""

_OWN_FILES = {
    MANIFEST,
    READOUT,
    "text",
    "text/encoder.onnx",
    "text/encoder.data",
    "text/tokenizer.json",
    "image",
    "image/encoder.onnx",
}
_CHECKED_ROWS = 4
_FEWEST_COMPARED, _MOST_MADE_UP = 20, 600
_OPENINGS = ("", "Hi, ", "One more thing. ", "Good morning! ", "Quickly: ")
_PHRASINGS = ("{}", "I have a question about {}.", "What about {}?", "Help me with {}, please")
_TYPICAL_TEXTS = (
    "Where is my new card? It's late, café №7 ☕",
    "The weather has been dreadful lately, with rain almost every day.",
    "Please send the invoice for order 1234 to our new office.",
)


class Agreement(NamedTuple):
    """Of how many inputs an int8 bundle gave the model's answer to what share."""

    share: float
    inputs: int


def export_bundle(
    folder: Path, state: State, int8: bool = False, check: Data = None, name: str = ""
) -> Agreement | None:
    """Write the bundle, check it against the model, and only then put it in `folder`'s place.

    Args:
        int8: whether to round its encoders to 8 bits.
        check: inputs on which to compare the rounded bundle with the model.
        name: the model file's.
    """
    if int8 and not state.description.encoders:
        raise PerdureError("--int8 speeds up an encoder, and this model has none.")
    if check is not None and not int8:
        raise PerdureError("--check goes with --int8. Any other bundle gives the model's answers.")
    if int8 and check is None and state.description.kind != "text":
        raise PerdureError("--int8 needs real inputs to compare with the model: give --check DATA.")
    if notice := stale_notice(state := recheck_calibration(state)):
        warnings.warn(notice, PerdureWarning, stacklevel=3)
    _require_replaceable(folder)
    target = Path(os.path.realpath(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        _write(new, state, name)
        _check(new, state)
        agreement = _round(new, state, check) if int8 else None
        _require_replaceable(folder)  # Writing took a while.
        try:
            if target.exists():
                new.chmod(target.stat().st_mode)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
    return agreement


def _require_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not perdure_runtime.is_bundle(folder):
        raise PerdureError(
            f"{folder} exists and is not a bundle, so it was left alone. Choose another name."
        )
    for path in folder.rglob("*"):
        if path.relative_to(folder).as_posix() not in _OWN_FILES and path.name != ".DS_Store":
            raise PerdureError(
                f"{path} is no part of the bundle and would be lost with it, so {folder} was left "
                "alone. Move that, or choose another name."
            )


def _write(folder: Path, state: State, name: str) -> None:
    description, calibration = state.description, state.calibration
    least = calibration.min_confidence
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "model": {
            "name": name,
            "version": state.version,
            "exported": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "learner": str(state.settings),
            "examples": state.examples,
            "labels": state.classes,
            "counts": {label: state.counts[label] for label in state.class_names},
            "old_names": dict(state.aliases),
        },
        "calibration": calibration_facts(state),
        "reading": {field: getattr(description, field) for field in READING},
        "kind": description.kind,
        "classes": state.class_names,
        "multi_label": state.multi_label,
        "min_confidence": label_threshold(least) if state.multi_label else least,
        "max_novelty": calibration.max_novelty,
        "columns": [{"name": c.name, "role": c.role, "width": c.width} for c in description.inputs],
        "gaps": description.takes_gaps,
    }
    if text := description.main_text:
        manifest["bare_column"] = description.inputs.index(text)
    for role, known in description.encoders.items():
        (folder / role).mkdir()
        try:
            copies.write_copy(encoder := _encoder(state, role), folder / role)
        except FileNotFoundError:  # The cache has been emptied since the encoder was loaded.
            loading.forget()
            copies.write_copy(encoder := _encoder(state, role), folder / role)
        # A folder's path says nothing elsewhere, and may be private.
        manifest[role] = {"encoder": known.name if known.revision else Path(known.name).name}
        if isinstance(encoder, TextEncoder):
            manifest[role] |= {"prompt": encoder.read.prompt, "windows": known.windows}
        else:
            manifest[role]["preparation"] = asdict(encoder.preparation)
            manifest[role]["bit_depth"] = known.bit_depth
    graph = readout(state, np.float64, with_novelty=True)
    (folder / READOUT).write_bytes(graph.SerializeToString())
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _encoder(state: State, role: Role) -> Encoder:
    load = loading.load_text_encoder if role == "text" else loading.load_image_encoder
    return load(known=state.description.encoders[role])


def _features(state: State, data: Data) -> Iterator[np.ndarray]:
    source = open_source(data, known=state.description, label_use="ignored", cache=False)
    return (source.featurise(rows.take(rows.usable)) for rows in source.rows())


def _round(folder: Path, state: State, check: Data) -> Agreement:
    """Round the bundle's encoders, and refuse it if that changes too many answers."""
    for role in state.description.encoders:
        encoder = _encoder(state, role)
        if isinstance(encoder, TextEncoder):
            ids = [np.array([encoder.read.tokens(text).ids]) for text in _TYPICAL_TEXTS]
            samples = [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in ids]
        else:
            pixels = [encoder.preparation(decode(one)) for one in copies.sample_pictures()]
            samples = [{"pixels": np.stack(pixels)}]
        quantise(folder / role, samples)
    names = [name.replace("_", " ") for name in state.class_names]
    texts = [a + b.format(name) for a in _OPENINGS for b in _PHRASINGS for name in names]
    made_up = Inline(texts[:_MOST_MADE_UP])
    answers = []
    for one in (state, open_bundle(folder)):
        parts = _features(one, made_up if check is None else check)
        found = np.concatenate([one.probabilities(part) for part in parts])
        threshold = label_threshold(state.calibration.min_confidence)
        answers.append(found >= threshold if state.multi_label else found.argmax(1)[:, None])
    if (count := len(answers[0])) < _FEWEST_COMPARED:
        raise PerdureError(f"--check needs at least {_FEWEST_COMPARED} inputs, and has {count}.")
    agreement = Agreement(float((answers[0] == answers[1]).all(1).mean()), count)
    if agreement.share < LEAST_AGREEMENT:
        inputs = "texts made from the classes' names" if check is None else "inputs"
        advice = "give real inputs with --check, or " if check is None else ""
        raise PerdureError(
            f"Nothing was written: in int8 the bundle gives the model's answer to only "
            f"{agreement.share:.1%} of {count:,} {inputs}, and {LEAST_AGREEMENT:.0%} are needed. "
            f"You can {advice}leave out --int8."
        )
    manifest = json.loads((folder / MANIFEST).read_bytes()) | {"int8": agreement._asdict()}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return agreement


def _check(folder: Path, state: State) -> None:
    """Give made-up raw inputs to the runtime and to the model's own reader."""
    description, features, start = state.description, made_up_rows(state), 0
    columns = []
    for column in description.inputs:
        columns.append(_made_up_cells(column, features[:_CHECKED_ROWS, start].tolist()))
        start += column.width
    inputs = columns[0] if description.encoder else list(zip(*columns, strict=True))
    if description.mixed:
        inputs.append((*inputs[0][:1], *[None] * (len(columns) - 1)))
    with warnings.catch_warnings(action="ignore"):  # One of the texts is too long, on purpose.
        rows = np.concatenate(list(_features(state, Inline(inputs))))
    answers = perdure_runtime.load(folder).answers(inputs)
    novelty = None if answers[0].novelty is None else [answer.novelty for answer in answers]
    require_agreement(state, rows, [answer.probabilities for answer in answers], novelty)


def _made_up_cells(column: Column, numbers: list[float]) -> list[Any]:
    if column.role == "number":
        return numbers
    if column.role == "image":
        return [_as_png(pixels) for pixels in (copies.sample_pictures() * 2)[:_CHECKED_ROWS]]
    if column.role == "text":
        return [*copies.SAMPLE_TEXTS, " It\u2019s lost "]
    return [numbers[0], "New  York", "", "yes"]


def _as_png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    decode(pixels).save(file, "PNG")
    return file.getvalue()
