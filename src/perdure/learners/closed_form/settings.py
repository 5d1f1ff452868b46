"""The closed-form learners' settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from perdure.errors import PerdureError, unknown
from perdure.learners.base import Learner, LearnerSettings, Problem, whole_number
from perdure.learners.closed_form import scatter
from perdure.learners.closed_form.exact import ExactLearner
from perdure.learners.closed_form.fecam import FeCAMLearner
from perdure.learners.closed_form.lda import LDALearner
from perdure.learners.closed_form.ncm import NearestMeanLearner
from perdure.learners.closed_form.random_layer import default_width
from perdure.learners.closed_form.table_layer import TABLE_WIDTH
from perdure.learners.scaling import NARROW, SCALINGS

FEATURE_MAPS = ("relu", "table")
MAX_WIDTH = 16_384
MAX_RANDOM_WEIGHTS = 1 << 28


@dataclass(frozen=True)
class _ClosedForm(LearnerSettings):
    scaling: str = "auto"

    def __post_init__(self) -> None:
        if self.scaling not in SCALINGS:
            raise unknown("scaling", self.scaling, SCALINGS)

    def for_new_model(self, problem: Problem) -> Self:
        return super().for_new_model(problem)._scaled_for(problem)

    def _scaled_for(self, problem: Problem) -> Self:
        return (
            replace(self, scaling="rows")
            if _is_encoded(problem) and self.scaling == "auto"
            else self
        )


@dataclass(frozen=True)
class NearestMean(_ClosedForm):
    """`ncm`: the nearest class mean.

    Attributes:
        scaling: how rows are scaled: `auto`, `rows`, `columns` or `none`.
    """

    name: ClassVar[str] = "ncm"
    for_learning: ClassVar[frozenset[str]] = frozenset({"class_sums", "squares"})

    def learner(self, problem: Problem) -> Learner:
        return NearestMeanLearner(self, problem, self.scaling)


@dataclass(frozen=True)
class LDA(_ClosedForm):
    """`lda`: class means, and one covariance that all classes share.

    Attributes:
        scaling: as for `NearestMean`.
        shrinkage: how far the covariance is moved towards a multiple of the identity, up to 1.
    """

    for_learning: ClassVar[frozenset[str]] = scatter.TENSORS | {"class_sums"}
    shrinkage: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.shrinkage, int | float) or not 1e-6 <= self.shrinkage <= 1:
            raise PerdureError(f"shrinkage must be from 0.000001 to 1, not {self.shrinkage!r}.")

    def learner(self, problem: Problem) -> Learner:
        if problem.n_features > MAX_WIDTH:
            raise PerdureError(f"lda takes at most {MAX_WIDTH:,} features. Use exact or ncm.")
        return LDALearner(self, problem, self.scaling)


@dataclass(frozen=True)
class FeCAM(_ClosedForm):
    """`fecam`: class means, and a shrunk and normalised covariance for each class.

    Attributes:
        scaling: as for `NearestMean`.
        gamma1, gamma2: the shrinkage of each covariance's diagonal, and of the rest.
    """

    gamma1: float = 1.0
    gamma2: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("gamma1", self.gamma1), ("gamma2", self.gamma2)):
            if not isinstance(value, int | float) or not 0 <= value <= 1e6:
                raise PerdureError(f"{name} must be from 0 to 1,000,000, not {value!r}.")

    def learner(self, problem: Problem) -> Learner:
        return FeCAMLearner(self, problem, self.scaling)


@dataclass(frozen=True)
class Exact(_ClosedForm):
    """`exact`: ridge regression on fixed random features.

    Attributes:
        scaling: as for `NearestMean`.
        width: the number of random units. By default it follows the input's width.
        stepped_ridge: whether the ridge is rounded to a power of two, so that a small lesson is a
            low-rank update. It is for every model, and not for experiments.
        feature_map: `relu`, or `table` for one that suits columns of any kind and scale. A new
            model has `table` unless it reads one embedding, and an experiment has `relu`.
    """

    for_learning: ClassVar[frozenset[str]] = scatter.TENSORS | {"class_sums"}
    width: int | None = None
    stepped_ridge: bool = False
    feature_map: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width is not None:
            object.__setattr__(self, "width", whole_number("width", self.width, 1, MAX_WIDTH))
        if self.feature_map not in (None, *FEATURE_MAPS):
            raise unknown("feature map", self.feature_map, FEATURE_MAPS)

    def learner(self, problem: Problem) -> Learner:
        if (self.width or 0) > (most := MAX_RANDOM_WEIGHTS // problem.n_features):
            raise PerdureError(
                f"With {problem.n_features:,} features, width can be at most {most:,}."
            )
        return ExactLearner(self, problem)

    def for_new_model(self, problem: Problem) -> Self:
        feature_map = self.feature_map or ("relu" if _is_encoded(problem) else "table")
        width, kinds = default_width(problem.n_features), [block.kind for block in problem.blocks]
        may_be_embedding = problem.n_features >= NARROW and "category" not in kinds
        if feature_map == "table" and not (may_be_embedding or "embedding" in kinds):
            width = TABLE_WIDTH
        settings = self._scaled_for(problem)
        return replace(
            settings, width=self.width or width, stepped_ridge=True, feature_map=feature_map
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Format 1 predicts from its stored weights, and takes the steps with its next lesson."""
        return super().from_stored({"stepped_ridge": True, "feature_map": "relu", **stored})


def _is_encoded(problem: Problem) -> bool:
    return [block.kind for block in problem.blocks] == ["embedding"]
