"""The closed-form learners' settings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch

from perdure.errors import PerdureError, unknown
from perdure.learners.base import (
    Examples,
    Learner,
    LearnerSettings,
    Problem,
    State,
    require_layout,
    whole_number,
)
from perdure.learners.exact import ExactLearner
from perdure.learners.ncm import NearestMeanLearner
from perdure.learners.random_layer import default_width, expanded_size
from perdure.learners.scaling import SCALINGS

MAX_RANDOM_WEIGHTS = 1 << 28


@dataclass(frozen=True)
class _ClosedForm(LearnerSettings):
    scaling: str = "auto"

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise unknown("scaling", self.scaling, SCALINGS)

    def learner(self, problem: Problem) -> Learner:
        return _Sums(self, problem)

    def for_new_model(self, problem: Problem) -> Self:
        is_encoded = [block.kind for block in problem.blocks] == ["embedding"]
        settings = super().for_new_model(problem)
        return replace(settings, scaling="rows") if is_encoded and self.scaling == "auto" else self


@dataclass(frozen=True)
class NearestMean(_ClosedForm):
    name: ClassVar[str] = "ncm"


@dataclass(frozen=True)
class Exact(_ClosedForm):
    width: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width is not None:
            object.__setattr__(self, "width", whole_number("width", self.width, 1, 16_384))

    def for_new_model(self, problem: Problem) -> Self:
        width = self.width or default_width(problem.n_features)
        if width > (most := MAX_RANDOM_WEIGHTS // problem.n_features):
            raise PerdureError(
                f"With {problem.n_features:,} features, width can be at most {most:,}."
            )
        return replace(super().for_new_model(problem), width=width)


class _Sums(Learner):
    def __init__(self, settings: _ClosedForm, problem: Problem) -> None:
        super().__init__(settings, problem)
        self._built: Any = None

    @property
    def _sums(self) -> Any:
        if self._built is None:
            settings: Any = self.settings
            common = (self.problem.n_features, self.problem.n_classes, self.problem.seeds[0], "cpu")
            if isinstance(settings, Exact):
                self._built = ExactLearner(*common, settings.width, settings.scaling)
            else:
                self._built = NearestMeanLearner(*common, settings.scaling)
        return self._built

    def teach(self, lesson: Iterable[Examples], sign: int = 1) -> None:
        for part in lesson:
            self._sums.grow(part.n_classes)
            self._sums.add(torch.from_numpy(part.x), torch.from_numpy(part.y), sign)

    def subtract(self, lesson: Iterable[Examples]) -> None:
        self.teach(lesson, -1)

    def absorb(self, other: Self, outputs: np.ndarray) -> None:
        if not isinstance(other, _Sums):
            other._refuse("be merged")
        for (name, mine), theirs in zip(
            self._terms().items(), other._terms().values(), strict=False
        ):
            if mine != theirs:
                raise PerdureError(
                    f"These models cannot be merged: the first has {name} {mine}, not {theirs}."
                )
        self._sums.grow(int(outputs.max()) + 1)
        self._sums.absorb(other._sums, torch.from_numpy(outputs))

    def regroup(self, outputs: np.ndarray) -> None:
        self._sums.regroup(torch.from_numpy(outputs))

    def overdrawn(self) -> list[int]:
        return list(self._sums.overdrawn())

    def logits(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._sums.scores(torch.from_numpy(x))[0])

    def scores(self, x: Any, task: int | None = None) -> Any:
        return self._sums.scores(x)

    def fork(self) -> Self:
        fork = type(self)(self.settings, self.problem)  # type: ignore[arg-type]
        fork._built = self._sums.fork()
        return fork

    def blank(self) -> Learner:
        blank: Any = super().blank()
        blank._sums.scaling.load_state(self._sums.scaling.state())
        return blank  # type: ignore[no-any-return]

    def module(self) -> Any:
        return self._sums.module()

    def _terms(self) -> dict[str, Any]:
        terms = self.settings.stored() | {"seed": self.problem.seeds[0]}
        del terms["scaling"]  # It is compared by what it came to.
        return terms if isinstance(self.settings, Exact) else {"head": "ncm"}

    def chosen(self) -> dict[str, Any]:
        return {"scaling": self._sums.scaling.chosen}

    def retained(self) -> list[str]:
        products = ", and the sum of products of features over all"
        products *= isinstance(self.settings, Exact)
        said = [f"No example, only the sum of each class's features{products}."]
        said.append("Sums are not anonymous: those over few examples can give their features away.")
        if self._sums.scaling.chosen == "columns":
            said.append("Each column's median and spread in the first lesson.")
        return said

    def state(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self._sums.state().items()}

    def load_state(self, state: State) -> None:
        features, classes = self.problem.n_features, self.problem.n_classes
        size, layout = features, {}
        if isinstance(self.settings, Exact):
            size = expanded_size(features, self.settings.width or 0)
            layout = {"gram": ("float64", (size * (size + 1) // 2,))}
        require_layout(
            state,
            {
                "scaling.by_column": ("bool", ()),
                "scaling.settled": ("bool", ()),
                "scaling.centre": ("float64", (features,)),
                "scaling.gain": ("float64", (features,)),
                "counts": ("int64", (classes,)),
                "class_sums": ("float64", (classes, size)),
                "weight": ("float64", (classes, size)),
                "bias": ("float64", (classes,)),
                **layout,
            },
        )
        if not (state["counts"] > 0).all():
            raise PerdureError("its counts are not those of a model")
        self._sums.load_state({name: torch.from_numpy(part) for name, part in state.items()})
