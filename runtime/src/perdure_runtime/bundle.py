"""A bundle that has been loaded, and its answers."""

import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from perdure_runtime.errors import InputError
from perdure_runtime.features import Graph, TextGraph, TextReader, featurise
from perdure_runtime.pictures import DIM, Preparation, decode
from perdure_runtime.records import as_rows, picture_content, typed

FORMAT = "perdure bundle"
VERSION = 2
MANIFEST = "bundle.json"
READOUT = "readout.onnx"

_ROWS_AT_ONCE = 256


class Answer(NamedTuple):
    """The prediction for one input.

    Attributes:
        label: the most probable class, or a multi-label model's list of labels. None if the input
            fails a stored threshold, or is unusable, as an empty text or a broken picture is.
        confidence: the highest probability, or None for an unusable input.
        novelty: how unlike everything taught it is, from 0 to 1, if the model can tell.
        probabilities: in the order of `classes`, and NaN for an unusable input.
    """

    label: str | list[str] | None
    confidence: float | None
    novelty: float | None
    probabilities: np.ndarray


class Bundle:
    """A classifier that only predicts. Several threads may use it at once.

    Its inputs are a list of texts; of pictures, each a path, a file's bytes, a Pillow image or
    uint8 pixels; or of records, each a dictionary or a row of values in the order of `columns`.
    A data frame or a dictionary of columns stands for its records.

    Attributes:
        classes: in the order of `predict_proba`'s columns.
        kind: `text`, `images`, `numbers` or `mixed`.
        columns: each input's `name`, `role` and `width`.
        multi_label: whether an input has any number of labels.
        min_confidence, max_novelty: the thresholds that the model was calibrated with.
        version: that of the model when it was exported, or None in a bundle of format 1.
        manifest: all of `bundle.json`.
        encoders: what encodes its tidy texts, and its prepared pictures, under their roles.
        readout: the graph from `features` to `probabilities` and `novelty`.
    """

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        self._folder, self._stored = folder.absolute(), (folder / MANIFEST).read_bytes()
        self.manifest = manifest = json.loads(self._stored)
        if manifest["version"] > VERSION:
            raise InputError(f"The bundle {folder} needs a newer perdure-runtime.")
        self.classes: list[str] = manifest["classes"]
        self.kind: str = manifest["kind"]
        self.columns: list[dict[str, Any]] = manifest["columns"]
        self.multi_label: bool = manifest["multi_label"]
        self.min_confidence: float = manifest["min_confidence"]
        self.max_novelty: float = manifest["max_novelty"]
        self.version: int | None = manifest.get("model", {}).get("version")
        self.encoders: dict[str, Callable[[Any], np.ndarray]] = {}
        if text := manifest.get("text"):
            run, windows = TextGraph(folder / "text", threads), text.get("windows", False)
            self.encoders["text"] = TextReader(run, run.tokeniser, text["prompt"], windows)
        if image := manifest.get("image"):
            graph = Graph(folder / "image" / "encoder.onnx", threads)
            self._prepare = Preparation(**image["preparation"])
            self.encoders["image"] = lambda pictures: np.concatenate(
                [graph(pixels=pixels[None])["features"] for pixels in pictures]
            )
        self.readout = Graph(folder / READOUT, threads)
        self._columns = [SimpleNamespace(**column) for column in self.columns]
        texts = [at for at, column in enumerate(self._columns) if column.role == "text"]
        bare = 0 if self.kind == "images" else texts[0] if len(texts) == 1 else None
        self._bare = manifest.get("bare_column", bare)

    def is_replaced(self) -> bool:
        """Whether another bundle has been exported to its folder since it was loaded."""
        try:
            return (self._folder / MANIFEST).read_bytes() != self._stored
        except OSError:
            return False

    def predict(self, inputs: Any) -> list[Any]:
        """Each input's `Answer.label`."""
        return [answer.label for answer in self.answers(inputs)]

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Probabilities [inputs, classes], with NaN for an unusable input."""
        rows = [answer.probabilities for answer in self.answers(inputs)]
        return np.array(rows, np.float64).reshape(-1, len(self.classes))

    def answers(self, inputs: Any, paths: bool = True) -> list[Answer]:
        """An answer for each input. With `paths` false, no input is ever opened as a file.

        Raises:
            InputError: for an input of the wrong kind, a missing column or a word among numbers.
        """
        rows = as_rows(inputs, self._columns, self._bare)
        return [
            answer
            for start in range(0, len(rows), _ROWS_AT_ONCE)
            for answer in self._answered(rows[start : start + _ROWS_AT_ONCE], start, paths)
        ]

    def _answered(self, rows: list[list[Any]], first: int, paths: bool) -> Iterator[Answer]:
        def picture(cell: Any) -> np.ndarray:
            image = decode(picture_content(cell, paths), self.manifest["image"]["bit_depth"])
            if image.info["dim"]:
                warnings.warn(f"{DIM} Teach the model with that bit depth.", stacklevel=2)
            return self._prepare(image)

        inputs, usable = typed(rows, self._columns, first, self.manifest["gaps"], picture)
        features = featurise(self._columns, inputs, self.encoders)
        found = self.readout(features=features.astype(np.float64))
        for row, probabilities in enumerate(found["probabilities"]):
            if not usable[row]:
                yield Answer(None, None, None, np.full(len(self.classes), np.nan))
                continue
            novelty = float(found["novelty"][row]) if "novelty" in found else None
            label = self._label(probabilities, novelty or 0)
            yield Answer(label, float(probabilities.max()), novelty, probabilities)

    def _label(self, probabilities: np.ndarray, novelty: float) -> str | list[str] | None:
        if self.multi_label:
            given = np.flatnonzero(probabilities >= self.min_confidence)
            return [self.classes[at] for at in sorted(given, key=lambda at: -probabilities[at])]
        is_sure = probabilities.max() >= self.min_confidence and novelty <= self.max_novelty
        return self.classes[probabilities.argmax()] if is_sure else None


def is_bundle(folder: str | os.PathLike[str]) -> bool:
    """Whether `folder` says that it is a bundle."""
    try:
        return bool(json.loads(Path(folder, MANIFEST).read_bytes())["format"] == FORMAT)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False


def load(folder: str | os.PathLike[str], threads: int | None = None) -> Bundle:
    """Load what `perdure export MODEL FOLDER --bundle` wrote. It then needs its files no more.

    Args:
        threads: how many share one call. By default `OMP_NUM_THREADS`, or else every core.
    """
    folder = Path(folder).expanduser()
    if not is_bundle(folder):
        raise InputError(
            f"{folder} is not a bundle. `perdure export MODEL FOLDER --bundle` writes one."
        )
    try:
        bundle = Bundle(folder, threads)
    except (InputError, ImportError):
        raise
    except Exception as error:  # ONNX Runtime and tokenizers raise types of their own.
        raise InputError(f"The bundle {folder} is damaged or incomplete: {error}") from error
    # An export in between would have left it with the files of two models.
    return load(folder, threads) if bundle.is_replaced() else bundle
