"""A folder with all that `perdure_runtime` needs to predict, and nothing to learn on from."""

import io
import json
import os
import tempfile
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import perdure_runtime
from perdure.analysis.answers import label_threshold
from perdure.core.state import State
from perdure.data.description import Column
from perdure.data.memory_source import Inline
from perdure.encoders import copies
from perdure.encoders.base import Encoder, TextEncoder
from perdure.encoders.featuriser import open_source
from perdure.encoders.kept import Encoders
from perdure.errors import PerdureError, import_extra
from perdure.export.graph import made_up_rows, readout, require_agreement
from perdure_runtime.bundle import FORMAT, MANIFEST, READOUT, VERSION
from perdure_runtime.pictures import decode

_OWN_FILES = {
    MANIFEST,
    READOUT,
    "text",
    "text/encoder.onnx",
    "text/tokenizer.json",
    "image",
    "image/encoder.onnx",
}
_CHECKED_ROWS = 4


def export_bundle(folder: Path, state: State, encoders: Encoders) -> None:
    """Write the bundle, check it against the model, and only then put it in `folder`'s place."""
    import_extra("onnxruntime", "onnx")
    _require_replaceable(folder)
    target = Path(os.path.realpath(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        _write(new, state, encoders)
        _check(new, state, encoders)
        _require_replaceable(folder)  # Writing took a while.
        try:
            if target.exists():
                new.chmod(target.stat().st_mode)
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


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


def _write(folder: Path, state: State, encoders: Encoders) -> None:
    description, calibration = state.description, state.calibration
    least = calibration.min_confidence
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "kind": description.kind,
        "classes": state.class_names,
        "multi_label": state.multi_label,
        "min_confidence": label_threshold(least) if state.multi_label else least,
        "max_novelty": calibration.max_novelty,
        "columns": [{"name": c.name, "role": c.role, "width": c.width} for c in description.inputs],
        "gaps": description.gaps or bool(description.mixed),
    }
    for role, known in description.encoders.items():
        encoder: Encoder
        if role == "text":
            encoder = encoders.text(None, "cpu", known)
        else:
            encoder = encoders.image(None, None, "cpu", known)
        (folder / role).mkdir()
        copies.write(encoder, folder / role)
        # A folder's path says nothing elsewhere, and may be private.
        manifest[role] = {"encoder": known.name if known.revision else Path(known.name).name}
        if isinstance(encoder, TextEncoder):
            manifest[role]["prompt"] = encoder.prompt
        else:
            manifest[role]["preparation"] = asdict(encoder.preparation)
            manifest[role]["bit_depth"] = known.bit_depth
    graph = readout(state, np.float64, with_novelty=True)
    (folder / READOUT).write_bytes(graph.SerializeToString())
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _check(folder: Path, state: State, encoders: Encoders) -> None:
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
        source = open_source(
            Inline(inputs), known=description, label_use="ignored", encoders=encoders
        )
        rows = np.concatenate([chunk.features for chunk in source.chunks()])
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
