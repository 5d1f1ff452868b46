"""A network's settings."""

from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

from perdure.errors import PerdureError, unknown
from perdure.heads import HeadSpec
from perdure.learners.base import Learner, LearnerSettings, Problem, whole_number
from perdure.learners.gradient import GradientLearner
from perdure.learners.neural.lessons import NetworkLearner
from perdure.learners.scaling import SCALINGS
from perdure.learners.tuning import seeds_per_stack
from perdure.methods import METHODS, Method, make_method
from perdure.network.custom import OwnModule

BOUNDED_REPLAY = "er:memory=2000,policy=reservoir"
"""What a bare `er` means in lessons. The papers' 50 rows for each task would grow with each."""


@dataclass(frozen=True)
class NetworkSettings(LearnerSettings):
    """A head, a method, and how they are trained."""

    name: ClassVar[str] = "network"

    head: str | OwnModule = "mlp"
    method: str | Method = "naive"
    scaling: str | None = None
    hidden: int = 100
    lr: float = 0.01
    batch_size: int = 10
    epochs: int | None = None
    depth: int = 2
    gate_source: str = "input"
    lwn: str = "hidden"

    def __post_init__(self) -> None:
        for name, most in (("hidden", 8_192), ("batch_size", 65_536), ("epochs", 10_000)):
            if (value := getattr(self, name)) is not None or name != "epochs":
                object.__setattr__(self, name, whole_number(name, value, 1, most))
        if not isinstance(self.lr, Real) or not 0 < self.lr < float("inf"):
            raise PerdureError(f"lr must be a number above zero, not {self.lr!r}.")
        if self.scaling not in (*SCALINGS, None):
            raise unknown("scaling", self.scaling, SCALINGS)
        if isinstance(spec := self.spec, HeadSpec):
            object.__setattr__(self, "head", spec.name)
        elif not callable(spec):
            raise PerdureError("head must be a name, such as 'exact' or 'mhc:0.1+lwn'.")
        if not isinstance(self.method, Method):
            object.__setattr__(self, "method", str(self.method).replace(" ", "").lower())
        make_method(self.method)

    @property
    def spec(self) -> HeadSpec | OwnModule:
        if not isinstance(self.head, str):
            return self.head
        shape = {"hidden": self.hidden, "depth": self.depth, "gate_source": self.gate_source}
        return HeadSpec.parse(self.head, lwn=self.lwn, **shape)

    def __str__(self) -> str:
        head = self.head
        return head if isinstance(head, str) else getattr(head, "__name__", type(head).__name__)

    def learner(self, problem: Problem) -> Learner:
        if self.scaling:
            return NetworkLearner(self, problem)
        shape = problem.n_features, problem.n_classes
        training = self.method, problem.seeds, self.lr, self.batch_size, problem.task_ids
        return GradientLearner(self.spec, *shape, *training, problem.device)  # type: ignore[return-value]

    def for_new_model(self, problem: Problem) -> Self:
        if not isinstance(self.head, str):
            raise PerdureError("head must be a name, such as 'exact' or 'mhc:0.1+lwn'.")
        if self.sees_all_tasks:
            raise PerdureError(f"{self.method} needs all lessons at once. exact gives its result.")
        scaling = self.scaling or "auto"
        if scaling == "auto" and [block.kind for block in problem.blocks] == ["embedding"]:
            scaling = "rows"
        method = BOUNDED_REPLAY if self.method == "er" else self.method
        return replace(super().for_new_model(problem), scaling=scaling, method=method)

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"method": str(self.method)}

    def description(self) -> dict[str, Any]:
        method, spec = make_method(self.method), self.spec
        return {
            "head": str(self),
            "head_settings": spec.described() if isinstance(spec, HeadSpec) else None,
            "method": str(method),
            "method_settings": {name: repr(value) for name, value in asdict(method).items()},
            "lr": self.lr,
            "batch_size": self.batch_size,
        }

    def own_code(self) -> list[object]:
        kind = type(make_method(self.method))
        own: list[object] = [] if isinstance(self.head, str) else [self.head]
        return own if kind in METHODS.values() else [*own, kind]

    def seeds_per_stack(self, problem: Problem) -> int:
        if not isinstance(spec := self.spec, HeadSpec):
            return 1
        return seeds_per_stack(problem.n_features, spec, make_method(self.method))

    @property
    def needs_task_id(self) -> bool:
        return make_method(self.method).needs_task_id

    @property
    def sees_all_tasks(self) -> bool:
        return make_method(self.method).sees_all_tasks
