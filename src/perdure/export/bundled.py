"""A bundle, read back as a state that answers and is evaluated like any model's."""

import uuid
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import perdure_runtime
from perdure.core.calibration import Calibration, classes_digest
from perdure.core.state import State, problem_of
from perdure.data.description import Column, EncoderIdentity, InputDescription
from perdure.encoders import loading
from perdure.encoders.base import Encoder, ImageEncoder, TextEncoder
from perdure.errors import PerdureError
from perdure.learners.base import Learner, LearnerSettings, Problem
from perdure_runtime.pictures import Preparation

READING = ("label", "weight", "no_header", "left_out", "id")
"""The fields of a description that tell how its model's files are laid out."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise PerdureError("A bundle only answers. Use the model file that it was exported from.")


class _Readout(Learner):
    teach = logits = load_state = margins = _refuse

    origin: dict[str, Any]

    def chosen(self) -> dict[str, Any]:
        return self.origin

    def state(self) -> dict[str, np.ndarray]:
        return {}

    def retained(self) -> list[str]:
        return ["Weights that derive from the data, and each class's mean features and spread."]


@dataclass(frozen=True)
class _Bundle(LearnerSettings):
    name = "bundle"

    def learner(self, problem: Problem) -> _Readout:
        return _Readout(self, problem)


@dataclass(frozen=True, eq=False, kw_only=True)
class BundleState(State):
    """It can be asked, and never changed.

    Attributes:
        bundle: the runtime's own object, whose `manifest["model"]` says which model it was.
        encoders: those that its description names, which are found only while they are held here.
    """

    bundle: perdure_runtime.Bundle
    encoders: list[Encoder] = field(default_factory=list)

    require_whole = require_record = blank = _refuse

    @property
    def version(self) -> int:
        return self.bundle.version or 0

    @property
    def unknown_examples(self) -> float:
        return 0

    @cached_property
    def predicted(self) -> list[int]:
        return list(range(len(self.labels)))

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return self._output("probabilities", features)

    def log_probabilities(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(np.log(self.probabilities(features).clip(1e-38, 1 - 1e-9)))

    def logits(self, features: np.ndarray) -> np.ndarray:
        logs = self.log_probabilities(features)
        return logs - np.log1p(-np.exp(logs)) if self.multi_label else logs

    def novelty(self, features: np.ndarray) -> np.ndarray:
        return self._output("novelty", features)

    def _output(self, name: str, features: np.ndarray) -> np.ndarray:
        found = self.bundle.readout(features=np.asarray(features, np.float64))
        if name not in found:
            raise PerdureError("This bundle's learner cannot tell what is unfamiliar.")
        return found[name].astype(np.float64)


def open_bundle(folder: Path) -> BundleState:
    try:
        bundle = perdure_runtime.load(folder)
    except perdure_runtime.InputError as error:
        raise PerdureError(str(error)) from error
    manifest = bundle.manifest
    model, fit = manifest.get("model", {}), manifest.get("calibration") or {}
    widths = {column["role"]: column["width"] for column in bundle.columns}
    encoders = {role: _encoder(bundle, role, widths[role]) for role in bundle.encoders}
    identities = {role: encoder.identity for role, encoder in encoders.items()}
    loading.bundled.update({encoder.identity.weights: encoder for encoder in encoders.values()})
    columns = tuple(Column(**one, encoder=identities.get(one["role"])) for one in bundle.columns)
    description = InputDescription.of(columns)
    description = replace(
        description, multi_label=bundle.multi_label, **manifest.get("reading", {})
    )
    if bundle.kind == "numbers":
        names = description.columns if any(column.name for column in columns) else None
        description = replace(description, columns=names, gaps=manifest["gaps"])
    examples = model.get("examples", 0)
    calibration = Calibration(min_confidence=bundle.min_confidence, max_novelty=bundle.max_novelty)
    if fit and not fit["stale"]:
        fitted = {name: fit[name] for name in ("temperature", "precision", "rows")}
        digest = classes_digest(bundle.classes)
        calibration = replace(calibration, **fitted, examples=examples, classes=digest)
    learner = _Bundle().learner(problem_of(description, 0, "cpu", len(bundle.classes)))
    origin = {"from": model.get("name"), **{key: model.get(key) for key in ("learner", "exported")}}
    learner.origin = {key: fact for key, fact in origin.items() if fact}
    if "int8" in manifest:
        learner.origin["int8 agreement"] = round(manifest["int8"]["share"], 4)
    return BundleState(
        learner=learner,
        description=description,
        labels=tuple(model.get("labels", bundle.classes)),
        counts=model.get("counts") or dict.fromkeys(bundle.classes, 0),
        examples=examples,
        aliases=model.get("old_names", {}),
        calibration=calibration,
        stored_bytes=sum(file.stat().st_size for file in folder.expanduser().rglob("*.*")),
        bundle=bundle,
        encoders=list(encoders.values()),
    )


def _encoder(bundle: perdure_runtime.Bundle, role: str, width: int) -> Encoder:
    run: Any = bundle.encoders[role]
    facts = bundle.manifest[role]
    identity = EncoderIdentity(facts["encoder"], None, f"bundle {uuid.uuid4()}", {}, None)
    if role == "text":
        return TextEncoder(replace(identity, windows=run.windows), width, run, _refuse)
    numbers = Preparation(**facts["preparation"])
    identity = replace(identity, image_size=numbers.side, bit_depth=facts["bit_depth"])
    return ImageEncoder(identity, width, run, _refuse, numbers, numbers)
