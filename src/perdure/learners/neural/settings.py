"""A network's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from perdure.backbones import is_pretrained
from perdure.errors import PerdureError, unknown
from perdure.heads import HeadSpec
from perdure.learners.base import LearnerSettings, Problem, whole_number
from perdure.learners.neural.fast.sizes import seeds_per_stack
from perdure.learners.neural.learner import NetworkLearner
from perdure.learners.neural.loop import rows_at_once
from perdure.learners.neural.modules import OwnModule
from perdure.learners.neural.optimizers import OPTIMIZERS, SCHEDULES, Constant, Optimizer, named
from perdure.learners.neural.options import NetworkOptions
from perdure.learners.scaling import SCALINGS
from perdure.methods import Method, make_method, stored_name

_CHOICES = {
    "scaling": SCALINGS,
    "optimizer_state": ("keep", "reset"),
    "short_batch": ("share", "mean"),
}
# A lesson's limits, which bound what a stranger's file can ask for. An experiment has none.
_MOST = {"hidden": 8_192, "depth": 1_000, "batch_size": 65_536, "epochs": 10_000}
_OF_HEAD = ("hidden", "depth", "gate_source", "lwn", "init", "dropout")
_OF_TRAINING = ("optimizer", "schedule", "optimizer_state", "backbone", "adapt", "augment")
_OF_PICTURES = ("backbone", "adapt", "image_size", "augment")
_NOT_A_NAME = "head must be a name, such as 'exact' or 'mhc:0.1+lwn'."


@dataclass(frozen=True)
class NetworkSettings(LearnerSettings, NetworkOptions):
    """A head, a method, and how they are trained. It takes all of `NetworkOptions`, and these.

    Attributes:
        head: a name such as `mhc:0.7+lwn`, or a module of your own, or a function of
            `(in_features, n_classes)` that builds one.
        method: a `Method` or its name.
        scaling: how a lesson's rows are scaled: `auto`, `rows`, `columns` or `none`.
        lwn: as in `HeadSpec`.
        lr: the learning rate, unless the method has its own.
        epochs: passes over a lesson. By default five, or more for a lesson of few rows.
        fast: whether to take the fast path. Without it, the reference engine trains.
    """

    name: ClassVar[str] = "network"

    head: str | HeadSpec | OwnModule = "mlp"
    method: str | Method = "naive"
    _: KW_ONLY
    scaling: str = "auto"
    lwn: str = HeadSpec.lwn
    lr: float = 0.01
    epochs: int | None = None
    fast: bool = True

    def __post_init__(self) -> None:
        def spell(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        if isinstance(given := self.head, HeadSpec):
            for name in _OF_HEAD:
                spell(name, getattr(given, name))
            spell("head", given.name)
        for name, most in _MOST.items():
            if (value := getattr(self, name)) is not None or name != "epochs":
                is_larger = isinstance(value, Integral) and int(value) > most
                spell(name, int(value) if is_larger else whole_number(name, value, 1, most))
        if not isinstance(self.method, Method):
            spell("method", str(self.method).replace(" ", ""))
        for rate in (self.lr, self.rate):
            if not isinstance(rate, Real) or not 0 < rate < float("inf"):
                raise PerdureError(f"lr must be a number above zero, not {rate!r}.")
        spell("lr", float(self.lr))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name.replace("_", " "), getattr(self, name), choices)
        if self.adapt not in (None, "frozen", "all") or (self.adapt and not self.backbone):
            raise PerdureError(
                f"adapt is {self.adapt!r}, but a network takes frozen or all, with a backbone. "
                "first is for experiments, and for methods that do not wrap the module."
            )
        if isinstance(self.spec, HeadSpec):
            spell("head", self.spec.name)
        elif not callable(self.spec):
            raise PerdureError(_NOT_A_NAME)
        spell("optimizer", str(self.built_optimizer))
        spell("schedule", str(self.built_schedule))

    # The settings as objects

    @cached_property
    def spec(self) -> HeadSpec | OwnModule:
        if not isinstance(self.head, str):
            return self.head
        return HeadSpec.parse(self.head, **{name: getattr(self, name) for name in _OF_HEAD})

    @property
    def bare_head(self) -> HeadSpec | None:
        """The head, if it is one of perdure's and the whole network. Only then can seeds stack."""
        is_bare = not (self.backbone or self.built_method.overrides("wrap"))
        return self.spec if is_bare and isinstance(self.spec, HeadSpec) else None

    @cached_property
    def built_method(self) -> Method:
        return make_method(self.method)

    @property
    def built_optimizer(self) -> Optimizer:
        return named("optimizer", OPTIMIZERS, self.optimizer)

    @property
    def built_schedule(self) -> Constant:
        return named("schedule", SCHEDULES, self.schedule)

    @property
    def rate(self) -> float:
        """The learning rate that holds."""
        own = self.built_method.lr if _has_own_rate(self.built_method) else None
        return self.lr if own is None else own

    def __str__(self) -> str:
        head = self.head
        return head if isinstance(head, str) else getattr(head, "__name__", type(head).__name__)

    def learner(self, problem: Problem) -> NetworkLearner:
        return NetworkLearner(self, problem)

    # For lessons

    def for_new_model(self, problem: Problem) -> Self:
        if not isinstance(self.head, str):
            raise PerdureError(_NOT_A_NAME)
        if self.sees_all_tasks:
            raise PerdureError(f"{self.method} needs all lessons at once. exact gives its result.")
        self._check_for_lessons()
        scaling, method = self.scaling, self.built_method
        if scaling == "auto" and [block.kind for block in problem.blocks] == ["embedding"]:
            scaling = "rows"
        if isinstance(self.method, str) and self.method.lower() == method.name:
            method = replace(method, **method.lesson_defaults)
        return replace(super().for_new_model(problem), scaling=scaling, method=method)

    def _check_for_lessons(self) -> None:
        for name, most in _MOST.items():
            whole_number(name, getattr(self, name) or 1, 1, most)
        if self.backbone or self.adapt or self.augment:
            raise PerdureError(
                "backbone, adapt and augment are for experiments. A taught model reads pictures "
                "through a frozen encoder."
            )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        method = make_method(str(stored.get("method", cls.method)), imports=False)
        settings = super().from_stored({**stored, "method": method})
        settings._check_for_lessons()
        return settings

    def stored(self) -> dict[str, Any]:
        stored = super().stored() | {"head": self.head, "method": stored_name(self.built_method)}
        return {name: v for name, v in stored.items() if name not in ("fast", *_OF_PICTURES)}

    # For experiments

    def description(self) -> dict[str, Any]:
        method = self._method_but_rate()
        # A keyword-only setting is one that older results lack, so its default stays out.
        settings = {
            field.name: repr(getattr(method, field.name))
            for field in fields(method)
            if not field.kw_only or getattr(method, field.name) != field.default
        }
        training = {name: getattr(self, name) for name in _OF_TRAINING}
        changed = {name: v for name, v in training.items() if v != getattr(NetworkSettings, name)}
        # A result that lacks one of these has what is left out here.
        if self.short_batch != "mean":
            changed["short_batch"] = self.short_batch
        if self.backbone and is_pretrained(self.backbone, self.adapt):
            changed["backbone_size"] = self.image_size or "published"
        if method.revision:
            changed["revision"] = method.revision
        return {
            "head": str(self),
            "head_settings": self.spec.described() if isinstance(self.spec, HeadSpec) else None,
            "method": str(method),
            "method_settings": settings,
            "lr": self.rate,
            "batch_size": self.batch_size,
        } | changed

    def _method_but_rate(self) -> Method:
        method = self.built_method
        return replace(method, lr=None) if _has_own_rate(method) else method

    def own_code(self) -> list[object]:
        kind = type(self.built_method)
        own: list[object] = [] if isinstance(self.head, str) else [self.head]
        return own if kind.__module__.startswith("perdure.") else [*own, kind]

    def seeds_per_stack(self, problem: Problem) -> int:
        if not (head := self.bare_head):
            return 1
        return seeds_per_stack(problem.n_features, head, self.built_method, self.built_optimizer)

    def stacks_unevenly(self, rows: int) -> bool:
        # Seeds part only between chunks. The generators of a head's dropout are not rewound.
        together = rows - rows % rows_at_once(self.batch_size)
        return together > 0 and not self.dropout and self.built_method.stacks_unevenly(together)

    def stacks_with(self, other: LearnerSettings) -> bool:
        if not isinstance(other, NetworkSettings):
            return False
        one, another = (replace(s, lr=1.0, method=s._method_but_rate()) for s in (self, other))
        return one == another

    def stacked_learner(self, problem: Problem, each: Sequence[Self]) -> NetworkLearner:
        return NetworkLearner(self, problem, rates=[settings.rate for settings in each])

    @property
    def needs_task_id(self) -> bool:
        return self.built_method.needs_task_id

    @property
    def needs_boundaries(self) -> bool:
        return self.built_method.needs_boundaries

    @property
    def sees_all_tasks(self) -> bool:
        return self.built_method.sees_all_tasks


def _has_own_rate(method: Method) -> bool:
    """A method that declares an `lr` for itself means something else by it."""
    return method.lr is not None and any(f.name == "lr" and f.kw_only for f in fields(method))
