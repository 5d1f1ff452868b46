"""What the routes need of a model that answers, and a bundle as one."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import perdure_runtime
from perdure.errors import PerdureError
from perdure.service.schemas import Answer, Column, Count, Input, Ranked, Summary

_KINDS = {"text": "text", "images": "pictures"}
_COLUMN_KINDS = {"image": "picture", "either": "category"}


class Served(Protocol):
    def answers(self, inputs: list[Input], top: int) -> list[Answer | None]:
        """None stands for an input that cannot be used."""

    def info(self) -> dict[str, Any]: ...

    def overview(self) -> Summary: ...

    def takes(self) -> Summary:
        """Only the part of `overview` that tells what an input is."""


def taking(name: str, kind: str, columns: Iterable[tuple[str, str]], multi_label: bool) -> Summary:
    """From the kind of a model's input, and each of its columns' name and role."""
    named = [
        Column.model_validate({"name": name, "kind": _COLUMN_KINDS.get(role, role)})
        for name, role in columns
        if name
    ]
    shown = _KINDS.get(kind, "records" if named else "numbers")
    return Summary.model_validate(
        {"name": name, "kind": shown, "columns": named, "multi_label": multi_label}
    )


def answer_of(
    label: Any, ranking: Sequence[tuple[str, float]], novelty: float | None, top: int
) -> Answer | None:
    """`ranking` has the best class and all of a list of labels, or is empty if nothing was read."""
    if not ranking:
        return None
    confidences = [confidence for _, confidence in ranking]
    return Answer(
        label=label,
        confidence=confidences[: len(label)] if isinstance(label, list) else confidences[0],
        novelty=novelty,
        ranking=[Ranked(label=name, confidence=value) for name, value in ranking[:top]],
    )


class ServedBundle:
    """A folder that `export --bundle` wrote. It cannot learn."""

    def __init__(self, folder: Path) -> None:
        try:
            self._bundle = bundle = perdure_runtime.load(folder)
        except perdure_runtime.InputError as error:
            raise PerdureError(str(error)) from error
        columns = ((column["name"], column["role"]) for column in bundle.columns)
        self._takes = taking(folder.resolve().name, bundle.kind, columns, bundle.multi_label)

    def answers(self, inputs: list[Input], top: int) -> list[Answer | None]:
        try:
            found = self._bundle.answers(inputs, paths=False)
        except perdure_runtime.InputError as error:
            raise PerdureError(str(error)) from error
        return [answer_of(x.label, self._ranking(x.probabilities), x.novelty, top) for x in found]

    def _ranking(self, probabilities: np.ndarray) -> list[tuple[str, float]]:
        if np.isnan(probabilities).any():
            return []
        order = np.argsort(-probabilities, kind="stable").tolist()
        return [(self._bundle.classes[at], float(probabilities[at])) for at in order]

    def info(self) -> dict[str, Any]:
        bundle = self._bundle
        described = {"kind": bundle.kind, "multi_label": bundle.multi_label}
        return {"classes": dict.fromkeys(bundle.classes), "input": described}

    def takes(self) -> Summary:
        return self._takes

    def overview(self) -> Summary:
        classes = [Count(name=name) for name in self._bundle.classes]
        return self._takes.model_copy(update={"classes": classes})
