"""Optimisers and schedules for a stack of seeds. Each gives the weights of `torch.optim`'s."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import ClassVar, TypeVar

import numpy as np
from torch import Tensor

from perdure.errors import PerdureError, unknown
from perdure.naming import read_settings, spelled
from perdure.network.gradient import per_seed

COUNT = "steps"
"""The moment that counts each seed's steps. Every other has its parameter's shape."""


@dataclass(frozen=True)
class _Named:
    name: ClassVar[str]
    shares: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is not str):
            is_share, value = name in self.shares, getattr(self, name)
            if not 0 <= value < (1 if is_share else math.inf):
                limits = "at least 0" + " and below 1" * is_share
                raise PerdureError(f"{self.name}: {name} must be {limits}, not {value}.")

    def __str__(self) -> str:
        return spelled(self.name, self)


@dataclass(frozen=True)
class Optimizer(_Named, ABC):
    """Turns a gradient into the direction that a weight moves against, by the learning rate."""

    weight_decay: float = 0.0

    @property
    @abstractmethod
    def moments(self) -> tuple[str, ...]:
        """The names of the tensors that it keeps for each parameter. They start at zero."""

    @property
    def is_plain(self) -> bool:
        """Whether the direction is the gradient itself."""
        return not self.moments and not self.weight_decay

    @property
    def steepest(self) -> float:
        """The largest product of rate and curvature at which its steps do not grow without end."""
        return math.inf

    def direction(self, gradient: Tensor, weight: Tensor, *moments: Tensor) -> Tensor:
        """Update the `moments` in place, and give the direction."""
        if self.weight_decay:
            gradient = gradient.add(weight, alpha=self.weight_decay)
        return self._direction(gradient, *moments)

    @abstractmethod
    def _direction(self, gradient: Tensor, *moments: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class SGD(Optimizer):
    """v ← momentum v + g. The direction is v, or with `nesterov` g + momentum v."""

    momentum: float = 0.0
    nesterov: bool = False

    shares = ("momentum",)

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    @property
    def steepest(self) -> float:
        return 2 * (1 + self.momentum) / (1 + 2 * self.momentum * self.nesterov)

    def _direction(self, gradient: Tensor, *moments: Tensor) -> Tensor:
        if not moments:
            return gradient
        velocity = moments[0].mul_(self.momentum).add_(gradient)
        return gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity


@dataclass(frozen=True)
class Adam(Optimizer):
    """The running mean of g over the root of that of g², each unbiased (Kingma and Ba 2015)."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    shares = ("beta1", "beta2")

    @property
    def moments(self) -> tuple[str, ...]:
        return "mean", "square", COUNT

    def _direction(self, gradient: Tensor, *moments: Tensor) -> Tensor:
        mean, square, count = moments
        steps = per_seed(count.add_(1), gradient).double()
        mean.lerp_(gradient, 1 - self.beta1)
        square.mul_(self.beta2).addcmul_(gradient, gradient, value=1 - self.beta2)
        first, second = ((1 - beta**steps).to(mean.dtype) for beta in (self.beta1, self.beta2))
        return mean / (square / second).sqrt_().add_(self.eps).mul_(first)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam, with the weight decay kept out of its moments (Loshchilov and Hutter 2019)."""

    weight_decay: float = 0.01

    def direction(self, gradient: Tensor, weight: Tensor, *moments: Tensor) -> Tensor:
        return self._direction(gradient, *moments).add_(weight, alpha=self.weight_decay)


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """g over the root of the sum of all g² so far (Duchi et al. 2011)."""

    eps: float = 1e-10

    @property
    def moments(self) -> tuple[str, ...]:
        return ("square",)

    def _direction(self, gradient: Tensor, *moments: Tensor) -> Tensor:
        return gradient / moments[0].addcmul_(gradient, gradient).sqrt().add_(self.eps)


@dataclass(frozen=True)
class Constant(_Named):
    """One learning rate, after rising evenly to it over the share `warmup` of each task's steps."""

    warmup: float = 0.0

    @property
    def varies(self) -> bool:
        return self != Constant()

    def factor(self, done: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The factor on each seed's rate, once it has `done` so many of its task's `steps`."""
        risen: np.ndarray = np.minimum((done + 1) / np.maximum(self.warmup * steps, 1), 1)
        return risen


@dataclass(frozen=True)
class Cosine(Constant):
    """The same, times half a cosine that falls from 1 to 0 over each task."""

    def factor(self, done: np.ndarray, steps: np.ndarray) -> np.ndarray:
        fallen: np.ndarray = super().factor(done, steps) * (1 + np.cos(np.pi * done / steps)) / 2
        return fallen


@dataclass(frozen=True)
class MultiStep(Constant):
    """The same, times `gamma` from each share of the task in `at` on, as in `at=0.7+0.9`."""

    at: str = "0.5+0.75"
    gamma: float = 0.1

    name = "step"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"0?\.\d+(\+0?\.\d+)*", self.at):
            raise PerdureError(f"step: at lists shares of a task, like 0.7+0.9, not {self.at!r}.")

    def factor(self, done: np.ndarray, steps: np.ndarray) -> np.ndarray:
        drops = sum(done >= np.rint(float(share) * steps) for share in self.at.split("+"))
        return np.asarray(super().factor(done, steps) * self.gamma**drops)


@dataclass(frozen=True)
class Restarts(Constant):
    """Half cosines from 1 to `least` that double in length (Loshchilov and Hutter 2017)."""

    cycles: int = 7
    least: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.cycles <= 30:
            raise PerdureError(f"restarts: cycles must be from 1 to 30, not {self.cycles}.")

    def factor(self, done: np.ndarray, steps: np.ndarray) -> np.ndarray:
        # Time runs from 1 to 2^cycles, and each power of two starts a cycle.
        through = 2 * np.frexp(1 + done * (2**self.cycles - 1) / steps)[0] - 1
        fallen = self.least + (1 - self.least) * (1 + np.cos(np.pi * through)) / 2
        return np.asarray(super().factor(done, steps) * fallen)


OPTIMIZERS = {kind.name: kind for kind in (SGD, Adam, AdamW, Adagrad)}
SCHEDULES = {kind.name: kind for kind in (Constant, Cosine, MultiStep, Restarts)}
Kind = TypeVar("Kind", bound=_Named)


def named(what: str, kinds: Mapping[str, type[Kind]], text: str) -> Kind:
    """The optimiser or schedule for a name with settings.

    >>> named("optimizer", OPTIMIZERS, "sgd:momentum=0.9")
    SGD(weight_decay=0.0, momentum=0.9, nesterov=False)
    """
    name, _, listed = str(text).strip().lower().partition(":")
    if name not in kinds:
        raise unknown(what, name, kinds)
    return kinds[name](**read_settings(name, kinds[name], listed))
