"""`exact`: ridge regression on fixed random features, in the family of RanPAC and ACIL."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from perdure.learners.arrays import Array
from perdure.learners.base import Examples, Problem, Tensors
from perdure.learners.closed_form import calibration, ridge
from perdure.learners.closed_form.novelty import MAX_WHITENED, Novelty
from perdure.learners.closed_form.random_layer import (
    Layer,
    LevelledLayer,
    RandomLayer,
    default_width,
)
from perdure.learners.closed_form.readout import NEVER, Readout, Scorer
from perdure.learners.closed_form.scatter import Scatter
from perdure.learners.closed_form.sums import Features, SummingLearner, pooled
from perdure.learners.closed_form.table_layer import TableLayer
from perdure.learners.scaling import Scaling

if TYPE_CHECKING:
    from perdure.learners.closed_form.settings import Exact

_MAX_PILOT_WEIGHTS = 1 << 23
"""A pilot fit for more classes than that allows is solved anew, and not kept to be updated."""


class ExactLearner(SummingLearner):
    """Keeps the scatter of φ beside the class sums, and no example.

    The ridge, the weights and the calibration are functions of those sums alone. So for a given
    scaling, any lessons in any order give the model that one lesson with everything would.
    """

    settings: Exact
    scatter: Scatter

    def __init__(self, settings: Exact, problem: Problem) -> None:
        super().__init__(settings, problem, settings.scaling)
        self._warm = ridge.WarmStart()

    @cached_property
    def layer(self) -> Layer:
        """It is first needed once the scaling is settled, and forks share it."""
        width = self.settings.width or default_width(self.problem.n_features)
        kind: Callable[[Scaling, int, int], Layer] = RandomLayer
        if self.settings.feature_map == "table":
            is_wide_row = not self.scaling.by_column and self.scaling.numbers.all()
            kind = LevelledLayer if is_wide_row else TableLayer
        return kind(self.scaling, width, self.problem.seeds[0])

    @property
    def features(self) -> Features:
        return partial(self.layer, self.scaling)

    @property
    def size(self) -> int:
        return self.layer.size

    def _terms(self) -> dict[str, Any]:
        own = {"feature map": self.settings.feature_map, "width": self.settings.width}
        own["seed"] = self.problem.seeds[0]
        return super()._terms() | own

    def retained(self) -> list[str]:
        return self._retained("and the sum of products of features over all")

    # The sums

    def _begin(self) -> None:
        self.scatter = Scatter.zeros(self.size)

    def _take(self, lesson: Iterable[Examples], sign: float) -> None:
        super()._take(lesson, sign)
        if self.class_sums.shape[1]:
            self.scatter = self.scatter.compact()

    def _add(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        before = self.scatter
        self.scatter, rows = before.plus(phi, weight)
        if self._warm.takes(len(phi)) and min(before.total, self.scatter.total) > 0:
            targets = before.centred(self._targets(y), self.counts / before.total, weight)
            self._warm = self._warm.plus(ridge.Change(rows, targets, float(np.sign(weight[0]))))
        else:
            self._warm = ridge.WarmStart()

    def _targets(self, y: np.ndarray) -> np.ndarray:
        if y.ndim == 1:
            return np.asarray(y[:, None] == np.arange(len(self.counts)), float)
        return np.pad(y.astype(float), ((0, 0), (0, len(self.counts) - y.shape[1])))

    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        self.scatter += other.scatter
        self._warm = ridge.WarmStart()

    def regroup(self, outputs: np.ndarray) -> None:
        super().regroup(outputs)
        self._warm = self._warm.regrouped(partial(pooled, outputs))

    # The solution

    @property
    def fit(self) -> ridge.Fit:
        """The ridge regression on all that has been taught."""
        return self._once("fit", self._fit)

    def _fit(self) -> ridge.Fit:
        pilots: list[ridge.Solution] = []

        def fitting(penalty: np.ndarray) -> ridge.Fit:
            fit = self._warm.fit(self.scatter, self.class_sums, self.counts, penalty)
            if fit.weight.size <= _MAX_PILOT_WEIGHTS:
                pilots.append(fit.solution)
            return fit

        stepped = self.settings.stepped_ridge
        fit = self.layer.fitted(self.scatter, fitting, ridge.on_grid if stepped else float)
        # A ridge that moves with every row is never met again.
        kept = dict.fromkeys([*pilots, fit.solution]) if stepped else ()
        self._warm = ridge.WarmStart(tuple(kept))
        return fit

    def _solve(self) -> Scorer:
        taught, outputs = self.counts > 0, len(self.counts)
        if not self.problem.multi_label and taught.sum() < 2:
            bias = np.where(taught, 1.0, NEVER)
            return Readout.uncalibrated(np.zeros((outputs, self.size)), bias)
        fit, scale, shift = self.fit, np.ones(outputs), np.zeros(outputs)
        if self.problem.multi_label:
            scale, shift = calibration.log_odds(fit)
        else:
            scale[taught] = calibration.logit_scales(fit, taught, self.layer.boost)
        return Readout(fit.weight, np.where(taught, fit.bias, NEVER), scale, shift)

    def left_out(self, examples: Examples) -> np.ndarray:
        """At the present penalty. A row of weight 2 is left out whole."""
        fit, phi = self.fit, self.features(examples.x)
        own = fit.leverage(phi) * (1 if examples.weight is None else examples.weight)
        margins = phi @ fit.weight.T + fit.bias - own[:, None] * self._targets(examples.y)
        return np.where(self.counts > 0, margins / np.maximum(1 - own, 1e-12)[:, None], NEVER)

    def _fit_novelty(self) -> Novelty:
        columns, measured, scatter = self.layer.probe, self.layer.measured, self.scatter
        spread = (
            scatter.square(columns) if len(measured) <= MAX_WHITENED else scatter.diagonal[columns]
        )
        if self.problem.multi_label:  # Its labels overlap, so all rows count as one class.
            return Novelty.fitted(
                scatter.mean[None, columns], np.array([scatter.total]), spread, measured
            )
        novelty = Novelty.of_sums(self.class_sums[:, columns], self.counts, spread, measured)
        if len(novelty.means) < 2 or not self.counts.all():
            return novelty
        return novelty.with_margins(self.fit)

    def _novelty_formula(self) -> Features:
        scorer = self._scorer if self._novelty.reads_margins else None
        return partial(_novelty_of, self.features, self.layer.probe, scorer, self._novelty)

    # The state

    def _own_state(self) -> dict[str, np.ndarray]:
        return self.scatter.state()

    def _load_sums(self, state: Tensors) -> None:
        self.scatter = Scatter.loaded(state, self.size)

    def _loaded_answers(self, state: Tensors, is_format_1: bool) -> dict[str, Any]:
        readout = Readout.loaded(state, len(self.counts), self.size, is_format_1)
        if not is_format_1:
            return {"scorer": readout, "novelty": Novelty.loaded(state, len(self.layer.measured))}
        # It holds the scaled weights. The unscaled biases add up to 1, which gives the scale away.
        boosts = calibration.boosts(self.counts, self.layer.boost)
        scale = boosts * (readout.bias / boosts).sum()
        if not (scale > 0).all():
            return {"scorer": readout}
        weight, bias = readout.weight / scale[:, None], readout.bias / scale
        return {"scorer": replace(readout, weight=weight, bias=bias, scale=scale)}


def _novelty_of(
    features: Features, probe: slice, scorer: Scorer | None, novelty: Novelty, x: Array
) -> Array:
    phi = features(x)
    return novelty(phi[:, probe], scorer.margins(phi) if scorer else None)
