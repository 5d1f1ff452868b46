"""What a closed-form learner has solved: from features to logits, and to novelty."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from perdure.learners.base import Tensors, require_layout
from perdure.learners.closed_form.scatter import whitener
from perdure.learners.scaling import Array

NEVER = -1e30
"""The score of an output of which nothing is known. It is finite, so a softmax is defined."""
MAX_WHITENED = 1_024
"""Wider inputs are measured column by column, which keeps the file and a correction small."""


PLAIN, DAMPED, RELATIVE = range(3)
"""Logits are linear in the margins; or also shrunk for a far row; or also relative to the best."""


class Scorer(Protocol):
    """What a closed-form learner has solved. It holds none of the sums."""

    @property
    def rule(self) -> int: ...

    def margins(self, phi: Array) -> Array: ...

    def logits(self, margins: Array) -> Array: ...

    def state(self) -> dict[str, np.ndarray]: ...


def damping(distance: Array) -> Array:
    """For a row at this `Novelty.distance`, a factor on its logits. The same class still wins."""
    odds = distance * distance * distance / 16
    return (0.02 + 0.98 / (1 + odds * odds))[:, None]


@dataclass(frozen=True, eq=False)
class Readout:
    """margins = `weight` φ + `bias`, and logits = `scale` margins + `shift`, for each output.

    Attributes:
        pull, pull_bias: what a pool adds to the margins. It only reorders the outputs that it
            knew, whose rows are not zero, and leaves the best of their margins as it was. So it
            cannot outweigh a class that came later.
    """

    weight: np.ndarray
    bias: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    rule: int = PLAIN
    pull: np.ndarray | None = None
    pull_bias: np.ndarray | None = None

    @classmethod
    def uncalibrated(cls, weight: np.ndarray, bias: np.ndarray) -> "Readout":
        return cls(weight, bias, np.ones_like(bias), np.zeros_like(bias))

    def margins(self, phi: Array) -> Array:
        margins = phi @ self.weight.T + self.bias
        if self.pull is None:
            return margins
        pulled, pooled = margins + (phi @ self.pull.T + self.pull_bias), self.pull.any(1)
        others = np.where(pooled, 0.0, NEVER)
        gained = (pulled + others).max(1) - (margins + others).max(1)
        return pulled - gained[:, None] * pooled

    def logits(self, margins: Array) -> Array:
        if self.rule == RELATIVE:  # A lead of 0.1 says more at a best margin of 0.3 than of 1.
            margins = margins / (0.4 + np.maximum(margins.max(1), 0.0))[:, None]
        return margins * self.scale + self.shift

    def state(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(v) for name, v in vars(self).items() if v is not None}

    @classmethod
    def loaded(cls, state: Tensors, outputs: int, size: int, is_format_1: bool) -> "Readout":
        if is_format_1:
            state = {**state, "scale": np.ones(outputs), "shift": np.zeros(outputs)}
        shapes = {
            "weight": (outputs, size),
            **dict.fromkeys(("bias", "scale", "shift"), (outputs,)),
        }
        if "pull" in state or "pull_bias" in state:
            shapes |= {"pull": (outputs, size), "pull_bias": (outputs,)}
        require_layout(state, {name: ("float64", shape) for name, shape in shapes.items()})
        rule = state.get("rule", np.array(PLAIN))
        require_layout({"rule": rule}, {"rule": ("int64", ())})
        return cls(**{name: state[name] for name in shapes}, rule=int(rule))


@dataclass(frozen=True, eq=False)
class Novelty:
    """How unlike everything taught a row is: its Mahalanobis distance from the nearest class.

    Attributes:
        whitener: [d, d], or [d] for one that only scales columns.
        means: whitened, [classes, d].
        usual: the squared distance that is expected of an unseen row of a taught class, and
            the same for the distance from its margins to the nearest one-hot label.
        powers: the weight of each of those two in a geometric mean.
        peaks: under the cosine readout, each output's margin at its own prototype, which then
            stands for its label.
    """

    whitener: np.ndarray
    means: np.ndarray
    usual: np.ndarray
    powers: np.ndarray
    peaks: np.ndarray | None = None

    @classmethod
    def of_sums(
        cls, class_sums: np.ndarray, counts: np.ndarray, scatter: np.ndarray, measured: np.ndarray
    ) -> "Novelty":
        taught = counts > 0
        return cls.fitted(
            class_sums[taught] / counts[taught, None], counts[taught], scatter, measured
        )

    @classmethod
    def fitted(
        cls,
        means: np.ndarray,
        counts: np.ndarray,
        scatter: np.ndarray,
        measured: np.ndarray,
        few_shot: bool = False,
    ) -> "Novelty":
        """From the `scatter` of all rows about their mean, [d, d], or its diagonal.

        `measured` marks the columns whose unit is their own spread. The others' unit is 1.
        `few_shot` allows for rows so few beside their width that unseen ones leave their span.
        """
        rows, classes, full = counts.sum(), len(counts), scatter.ndim == 2
        between = (means - counts @ means / rows) * np.sqrt(counts)[:, None]
        within = scatter - between.T @ between if full else scatter - (between**2).sum(0)
        variances = np.maximum(scatter.diagonal() if full else scatter, 0) / rows
        # The floor lets the covariance be inverted, and keeps it from trusting a few rows.
        floor = np.where(measured, 0.1 * variances + 1e-4 + 1 / rows, 1.0)
        spare = max(rows - classes, 0) + 1
        if full:
            transform = whitener(within / spare + np.diag(floor))
            share = 1 - floor @ (transform**2).sum(1) / len(floor)
        else:
            transform = 1 / np.sqrt(np.maximum(within, 0) / spare + floor)
            share = 1 - floor @ transform**2 / len(floor)
        seen = share * len(floor)
        # Unseen rows lie farther out than those that the covariance and the means were fitted to.
        unseen = seen / max(1 - full * seen / spare, 0.1) * (1 + min(classes / rows, 1))
        # With one row to a class nothing shows its spread, so the spread between them stands in.
        guess = (variances / floor).sum() / spare
        if few_shot:
            spread = ((within.diagonal() if full else within) / floor).sum() / spare
            unseen = max(unseen, spread * (1 + min(classes / rows, 1)) / (1 + spare**0.5 / 8))
            guess *= (rows + 1) / max(rows - 1, 1)
        whitened = means @ transform if full else means * transform
        return cls(transform, whitened, np.array([unseen + guess, 1.0]), np.array([1.0, 0.0]))

    def with_margins(
        self, signal: float, usual: float, peaks: np.ndarray | None = None
    ) -> "Novelty":
        """Many classes crowd their space, and then a row's margins tell more than its distance."""
        share = np.clip(1.25 * signal, 0, 1) * len(self.means) / (len(self.means) + 8)
        both = np.array([self.usual[0], np.clip(usual, 0.05, 1)])
        return replace(self, usual=both, powers=np.array([1 - share, share]), peaks=peaks)

    def distance(self, z: Array) -> Array:
        """For each row of `z`, as a multiple of the usual one."""
        z = z @ self.whitener if self.whitener.ndim == 2 else z * self.whitener
        nearest = -(2 * (z @ self.means.T) - (self.means**2).sum(1)).max(1)
        # The added 1 steadies the ratio where a few columns make the distance erratic.
        return (np.maximum((z * z).sum(1) + nearest, 0.0) + 1) / float(self.usual[0] + 1)

    def __call__(self, distance: Array, margins: Array) -> Array:
        """From 0 to 1 for each row, and 0.5 at twice the usual squared distance."""
        level = float(self.powers[0]) * np.log(distance)
        if self.powers[1]:
            to_label = self._to_label(margins) / float(self.usual[1])
            level = level + float(self.powers[1]) * np.log(0.5 + to_label / 2)
        return 1 / (1 + 8 * np.exp(-3 * level))

    def _to_label(self, margins: Array) -> Array:
        best = margins.max(1)
        if self.peaks is None:
            return (margins * margins).sum(1) - 2 * best + 1
        # A class's own rows also score high for its lookalikes, so the runner-up counts little.
        is_best = margins == best[:, None]
        peak = np.where(is_best, self.peaks, 0.0).max(1)
        short = 1 - np.minimum(best / peak, 1.0)
        rival = np.where(is_best, 0.0, margins).max(1) / peak
        return short * short + 0.07 * rival * rival

    def state(self) -> dict[str, np.ndarray]:
        return {f"novelty.{name}": v for name, v in vars(self).items() if v is not None}

    @classmethod
    def loaded(cls, state: Tensors, size: int) -> "Novelty":
        square = "novelty.whitener" in state and state["novelty.whitener"].ndim == 2
        shapes = {
            "whitener": (size, size) if square else (size,),
            "means": (max(len(np.atleast_1d(state.get("novelty.means", 0))), 1), size),
            "usual": (2,),
            "powers": (2,),
        }
        if "novelty.peaks" in state:
            shapes["peaks"] = state["counts"].shape
        require_layout(state, {f"novelty.{n}": ("float64", shape) for n, shape in shapes.items()})
        return cls(**{name: state[f"novelty.{name}"] for name in shapes})
