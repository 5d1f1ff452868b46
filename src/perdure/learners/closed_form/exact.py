"""`exact`: a linear readout of fixed random features, in the family of RanPAC and ACIL."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from perdure.errors import PerdureError, unknown
from perdure.learners.base import Examples, Learner, Problem, Tensors, whole_number
from perdure.learners.closed_form import calibration, cosine, pool, ridge
from perdure.learners.closed_form.cosine import CosineReadout
from perdure.learners.closed_form.features import SQUARE_WIDTH, RandomLayer, default_width
from perdure.learners.closed_form.priors import Priors
from perdure.learners.closed_form.readout import (
    DAMPED,
    MAX_WHITENED,
    NEVER,
    PLAIN,
    RELATIVE,
    Novelty,
    Readout,
    Scorer,
)
from perdure.learners.closed_form.scatter import TENSORS, Scatter
from perdure.learners.closed_form.sums import (
    BLOCK_ROWS,
    MAX_WIDTH,
    ClosedForm,
    Memo,
    SummingLearner,
    blocks,
    is_encoded,
    pooled,
)
from perdure.learners.closed_form.tables import TABLE_WIDTH, TableLayer
from perdure.learners.scaling import NARROW

FEATURE_MAPS = ("square", "relu", "table")
READOUTS = ("cosine", "ridge")
MAX_RANDOM_WEIGHTS = 1 << 28
NARROWED_FROM = 1_024
"""From this length of φ on, an embedding's large tensors are stored as float32."""
_NARROWED = (
    "scatter",
    "class_sums",
    "weight",
    "pull",
    "names",
    "pool.pull",
    "novelty.whitener",
    "novelty.means",
)
_MAX_PILOT_WEIGHTS = 1 << 23
"""A pilot fit for more classes than that allows is solved anew, and not kept to be updated."""
_QUICK_SOLVE = 1 << 28
"""Rows² times features, up to which a solve takes no longer than a few corrections."""
_SOLVER = ThreadPoolExecutor(1, "perdure-solver")


@dataclass(frozen=True)
class Exact(ClosedForm):
    """`exact`: a linear readout of fixed random features.

    Attributes:
        width: the number of random units. By default it follows the input's width.
        stepped_ridge: whether the ridge is rounded to a power of two, so that a small lesson is a
            low-rank update. It is for every model, and not for experiments.
        feature_map: `relu`; `table`, which suits columns of any kind and scale; or `square`, which
            suits embeddings, and is `table` for any other row. An experiment has `relu`.
        readout: `ridge`, or `cosine`, which applies to embeddings with one label each. A model has
            `cosine`, and an experiment `ridge`.
    """

    for_learning: ClassVar[frozenset[str]] = TENSORS | {
        "class_sums",
        "names",
        "pool.pull",
        "pool.mean",
    }
    width: int | None = None
    stepped_ridge: bool = False
    feature_map: str | None = None
    readout: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width is not None:
            object.__setattr__(self, "width", whole_number("width", self.width, 1, MAX_WIDTH))
        if self.feature_map not in (None, *FEATURE_MAPS):
            raise unknown("feature map", self.feature_map, FEATURE_MAPS)
        if self.readout not in (None, *READOUTS):
            raise unknown("readout", self.readout, READOUTS)

    def learner(self, problem: Problem) -> Learner:
        if (self.width or 0) > (most := MAX_RANDOM_WEIGHTS // problem.n_features):
            raise PerdureError(
                f"With {problem.n_features:,} features, width can be at most {most:,}."
            )
        return ExactLearner(self, problem)

    def for_new_model(self, problem: Problem) -> Self:
        width, kinds = default_width(problem.n_features), {block.kind for block in problem.blocks}
        is_wide = problem.n_features >= NARROW and kinds <= {"numbers"}
        feature_map = "relu" if is_encoded(problem) else "table"
        if (is_encoded(problem) or is_wide) and not problem.multi_label:
            feature_map = "square"
        feature_map = self.feature_map or feature_map
        if feature_map == "square":
            width = min(width, SQUARE_WIDTH)
        elif feature_map == "table" and not (is_wide or "embedding" in kinds):
            width = TABLE_WIDTH
        return replace(
            self._scaled_for(problem),
            width=self.width or width,
            stepped_ridge=True,
            feature_map=feature_map,
            readout=self.readout or "cosine",
        )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Format 1 predicts from its stored weights, and takes the steps with its next lesson."""
        return super().from_stored({"stepped_ridge": True, "feature_map": "relu", **stored})


class _Stale(Exception):
    """A penalty has not been solved for."""


class ExactLearner(SummingLearner):
    """Keeps the scatter of φ beside the class sums, and no example.

    The penalty, the weights and the calibration are functions of those sums and the priors alone.
    So for a given scaling, any lessons in any order give the model that one lesson would.
    """

    settings: Exact
    scatter: Scatter

    def __init__(self, settings: Exact, problem: Problem) -> None:
        super().__init__(settings, problem)
        self.priors = Priors()
        self._probed: np.ndarray | None = None
        self._warm, self._stays_ready = ridge.WarmStart(), False
        self._renewal: tuple[Future[ExactLearner], tuple[ridge.RowUpdate, ...]] | None = None

    @cached_property
    def layer(self) -> RandomLayer | TableLayer:
        """It is first needed once the scaling is settled, and forks share it."""
        width = self.settings.width or default_width(self.problem.n_features)
        kind = self.settings.feature_map
        if kind in ("square", "table") and not self._is_on_sphere:
            return TableLayer(self.scaling, width, self.problem.seeds[0])
        levelled = kind == "table" or (kind == "square" and not is_encoded(self.problem))
        return RandomLayer(self.scaling, width, self.problem.seeds[0], kind == "square", levelled)

    @property
    def _is_on_sphere(self) -> bool:
        """Whether a row is one vector under LWN, as an embedding is."""
        scaling = self.scaling
        by_rows = not scaling.by_column if scaling.settled else scaling.kind == "rows"
        return bool(by_rows and scaling.numbers.all())

    @property
    def reads_names(self) -> bool:
        is_single = not self.problem.multi_label
        return self.settings.readout != "ridge" and is_single and self._is_on_sphere

    @property
    def _is_cosine(self) -> bool:
        return self.settings.readout == "cosine" and self.reads_names

    @property
    def size(self) -> int:
        return self.layer.size

    def _terms(self) -> dict[str, Any]:
        own = {"feature map": self.settings.feature_map, "width": self.settings.width}
        return super()._terms() | own | {"seed": self.problem.seeds[0]}

    def retained(self) -> list[str]:
        said = self._retained("and the sum of products of features over all")
        if self.priors.names is not None:
            said.append("The features of the classes' names or descriptions.")
        if self.priors.pool_mean is not None:
            said.append("No row of the pool, only its mean and what it added to the weights.")
        return said

    def modernise(self) -> None:
        if self.settings.readout is None:
            self.settings, self._derived = replace(self.settings, readout="cosine"), Memo()

    # The sums

    def _begin(self) -> None:
        self.scatter = Scatter.zeros(self.size)

    def _grow(self, outputs: int) -> None:
        super()._grow(outputs)
        self.priors = self.priors.grown(outputs)

    def _take(self, lesson: Iterable[Examples], sign: float) -> None:
        super()._take(lesson, sign)
        if not self.class_sums.shape[1]:
            return
        if self.scatter.rows == 0 and not self.counts.any():  # Only rounding is left.
            self._begin()
            self._start_afresh()
        elif not (self._stays_ready and self._warm.solutions):
            self.scatter = self.scatter.compact()

    def _add(self, phi: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        before, sign = self.scatter, float(np.sign(weight[0]))
        self.scatter, rows = before.plus(phi, weight)
        if len(self.scatter.recent) > self.size:
            self.scatter = self.scatter.compact()
        if not self._warm.takes(len(phi)) or min(before.total, self.scatter.total) < 1e-9:
            return self._start_afresh()
        if self._probed is not None:
            probed = rows[:, self.layer.probe]
            self._probed = self._probed + np.dot(sign * probed.T, probed)
        targets = before.centred(self._targets(y), self.counts / before.total, weight)
        moved = np.sqrt(abs(weight) / before.total / self.scatter.total)
        return self._note(ridge.RowUpdate(rows, targets, moved, sign))

    def relabel(self, examples: Examples, to: np.ndarray) -> None:
        """The scatter stays as it is."""
        self._unshare()
        self._grow(examples.n_classes)
        for rows in blocks(len(to), BLOCK_ROWS):
            phi, weight = self.features(examples.x[rows]), examples.weights[rows]
            was = examples.y[rows]
            self._count(phi, to[rows], weight)
            self._count(phi, was, -weight)
            if self._warm.takes(len(phi)):
                targets = (self._targets(to[rows]) - self._targets(was)) * weight[:, None]
                self._note(ridge.RowUpdate(phi - self.scatter.mean, targets, 0 * weight, 0.0))
            else:
                self._start_afresh()

    def _note(self, change: ridge.RowUpdate) -> None:
        self._warm = self._warm.plus(change)
        if self._renewal:
            self._renewal = self._renewal[0], (*self._renewal[1], change)

    def _start_afresh(self) -> None:
        self._warm, self._renewal, self._probed = ridge.WarmStart(), None, None

    def _targets(self, y: np.ndarray) -> np.ndarray:
        if y.ndim == 1:
            return np.asarray(y[:, None] == np.arange(len(self.counts)), float)
        return ridge.padded(y.T.astype(float), len(self.counts)).T

    def _absorb(self, other: Self, outputs: np.ndarray) -> None:
        if other.scatter.total > 0:
            self.scatter += other.scatter
        self._start_afresh()
        theirs = other.priors.moved(outputs, other.counts, len(self.counts))
        self.priors = self.priors.joined(theirs)

    def regroup(self, outputs: np.ndarray) -> None:
        self.priors = self.priors.moved(outputs, self.counts, outputs.max(initial=-1) + 1)
        super().regroup(outputs)
        self._warm, self._renewal = self._warm.regrouped(partial(pooled, outputs)), None

    # Names and the pool

    @property
    def _known(self) -> np.ndarray:
        names = self.priors.names
        return (self.counts > 0) | (names is not None and names.any(1))

    def _before_priors(self, x: np.ndarray, outputs: int) -> None:
        if not self.reads_names:
            raise PerdureError(
                "Names and a pool need rows that are one text or picture, with one label each."
            )
        self.modernise()
        self._unshare()
        self.scaling = self.scaling if self.scaling.settled else self.scaling.adapted(x)
        self._grow(outputs)

    def describe(self, outputs: np.ndarray, x: np.ndarray, n_classes: int) -> None:
        self._before_priors(x := np.nan_to_num(x), n_classes)
        known = self.priors.names
        names = np.zeros((len(self.counts), x.shape[1])) if known is None else known.copy()
        names[outputs] = x
        self.priors = replace(self.priors, names=names if names.any() else None)

    def learn_pool(self, x: np.ndarray) -> None:
        self.priors, self._derived = Priors(self.priors.names), Memo()
        if not len(x):
            return
        self._before_priors(x, 0)
        if len(self.counts) > cosine.MAX_COMPARED:
            raise PerdureError(f"A pool can serve at most {cosine.MAX_COMPARED:,} classes.")
        if self._known.sum() < 2:  # There is nothing to decide.
            return
        weight = pool.familiarity(self.novelty(x))
        phi = np.empty((len(x), self.size), np.float32)
        for some in blocks(len(x), BLOCK_ROWS):
            phi[some] = self.features(x[some])
        total = weight.astype(np.float32) @ phi + pool.FEW * self._cosine.centre
        mean = total / (weight.sum() + pool.FEW)
        self.priors, self._derived = replace(self.priors, pool_mean=mean), Memo()
        pull = pool.pull(self.fit, self.priors.names is not None, self.layer.probe, phi, weight)
        self.priors, self._derived = replace(self.priors, pull=pull), Memo()

    # The solution

    @property
    def fit(self) -> ridge.Fit:
        """The ridge regression on all that has been taught."""
        return self._once("fit", self._fit)

    def _fit(self) -> ridge.Fit:
        self._renew()
        warm, outputs, pilots = self._warm, len(self.counts), []
        is_dear = min(self.scatter.rows, self.size) ** 2 * self.size > _QUICK_SOLVE
        defers = self._stays_ready and is_dear and bool(warm.solutions)
        may_be_stale = defers and (self.scatter.is_crowded or bool(self._renewal))

        def fitting(penalty: np.ndarray) -> ridge.Fit:
            if found := warm.find(penalty):
                found = warm.updated(found, outputs)
                found = found if defers else replace(found, inverse=found.inverse.compact())
            elif defers:
                raise _Stale
            else:
                found = ridge.solve(self.scatter, self.class_sums, self.counts, penalty)
            if found.weight.size <= _MAX_PILOT_WEIGHTS:
                pilots.append(found)
            return ridge.Fit(found, self.scatter, self.class_sums, self.counts)

        stepped = self.settings.stepped_ridge
        try:
            if self._is_cosine:
                assert isinstance(self.layer, RandomLayer)
                classes = int((self.counts > 0).sum())
                fit = cosine.fitted(self.scatter, classes, self.layer.variance, fitting)
            else:
                fit = self.layer.fitted(self.scatter, fitting, ridge.on_grid if stepped else float)
        except _Stale:
            fit, may_be_stale = fitting(warm.solutions[-1].penalty), True
        solution = fit.solution.solving(self.priors.given(self.features), self.scatter.mean)
        # A ridge that moves with every row is never met again.
        kept = [pilot for pilot in pilots if pilot is not fit.solution]
        self._warm = ridge.WarmStart((*kept, solution) if stepped else ())
        is_crowded = defers and solution.inverse.is_crowded
        if (may_be_stale or is_crowded) and not self._renewal:
            self._renewal = _SOLVER.submit(self._patient()._solved), ()
        self._derived.until = self._renewal[0] if self._renewal else None
        return replace(fit, solution=solution)

    def stay_ready(self) -> None:
        if self.class_sums.size and self._known.any():
            self._solved()
        self._stays_ready = True

    def _patient(self) -> Self:
        """A fork that waits for its solves."""
        fork = self.fork()
        fork._stays_ready, fork._renewal, fork._derived = False, None, Memo()
        return fork

    def _solved(self) -> Self:
        self.scatter = self.scatter.compact()
        self._once("fit", self._fit)
        return self

    def _renew(self) -> None:
        """It solved an earlier state, so the changes since then are made again on top of it."""
        if not (renewal := self._renewal) or not renewal[0].done():
            return
        if self._derived.until:
            self._derived = Memo()
        if renewal[0].exception():  # The next answer solves, and says what is wrong.
            self._start_afresh()
            return
        solved, since = renewal[0].result(), renewal[1]
        recent = solved.scatter.recent
        for change in ridge.by_sign(since, len(self.counts)):
            recent = recent.plus(change.rows, change.sign) if change.sign else recent
        self.scatter = replace(self.scatter, packed=solved.scatter.packed, recent=recent)
        self._warm = replace(solved._warm, changes=since)
        self._renewal = None

    @property
    def _cosine(self) -> CosineReadout:
        named, probe = self.priors.names is not None, self.layer.probe
        return self._once("cosine", lambda: CosineReadout.of(self.fit, named, probe))

    def _solve(self) -> Scorer:
        known, outputs = self._known, len(self.counts)
        if not self.problem.multi_label and known.sum() < 2:
            return Readout.uncalibrated(np.zeros((outputs, self.size)), np.where(known, 1.0, NEVER))
        fit, scale, shift = self.fit, np.ones(outputs), np.zeros(outputs)
        if self._is_cosine:
            weight, bias = self._cosine.linear()
            sharpness, odds = self._sharpness()
            pull = self.priors.remaining_pull(fit.solution, self.scatter.mean, fit.examples)
            return Readout(weight, bias + odds, sharpness * scale, shift, RELATIVE, *pull)
        if self.problem.multi_label:
            scale, shift = calibration.log_odds(fit)
        else:
            scale[known] = calibration.logit_scales(fit, known, self.layer.boost)
        rule = DAMPED if self.settings.readout and not self.problem.multi_label else PLAIN
        return Readout(fit.weight, np.where(known, fit.bias, NEVER), scale, shift, rule)

    def _sharpness(self) -> tuple[float, np.ndarray]:
        """The factor from the cosine's margins to logits, and what class sizes add to those."""
        support, has_pool = self._cosine.support, self.priors.pool_mean is not None
        classes = int((support > 0).sum())
        trusted = (support - self.counts).sum() / cosine.NAME_WEIGHT / classes
        sharpness = calibration.sharpness(self.fit, classes, trusted, has_pool)
        return sharpness, calibration.log_priors(support) / sharpness

    def _fit_novelty(self) -> Novelty:
        columns, measured, scatter = self.layer.probe, self.layer.measured, self.scatter
        if len(measured) > MAX_WHITENED:
            spread = scatter.diagonal[columns]
        else:
            spread = scatter.square(columns) if self._probed is None else self._probed
            self._probed = spread
        if self.problem.multi_label:  # Its labels overlap, so all rows count as one class.
            mean = scatter.mean[None, columns]
            return Novelty.fitted(mean, np.array([scatter.total]), spread, measured)
        if self._is_cosine:
            return self._cosine_novelty(spread)
        novelty = Novelty.of_sums(self.class_sums[:, columns], self.counts, spread, measured)
        if len(novelty.means) < 2 or not self.counts.all():
            return novelty
        fit = self.fit
        unseen = fit.residual.sum() * fit.examples / fit.spare**2
        return novelty.with_margins(calibration.signal_and_noise(fit)[0], unseen)

    def _cosine_novelty(self, spread: np.ndarray) -> Novelty:
        """A class without examples counts as one row at its description."""
        columns, known, given = self.layer.probe, self._known, self.priors.given(self.features)
        counts = np.where(self.counts > 0, self.counts, 1)
        means = self.class_sums[:, columns] / counts[:, None]
        if given is not None and (bare := known & (self.counts <= 0)).any():
            means[bare] = given[1:][np.flatnonzero(bare), columns]
            mean = counts[known] @ means[known] / counts[known].sum()
            moved = np.sqrt(self.scatter.total) * (self.scatter.mean[columns] - mean)
            added = np.vstack([means[bare] - mean, moved])
            spread = spread + (added.T @ added if spread.ndim == 2 else (added**2).sum(0))
        novelty = Novelty.fitted(means[known], counts[known], spread, self.layer.measured, True)
        if known.sum() < 2:
            return novelty
        signal = max(calibration.signal_and_noise(self.fit)[0], 0)
        signal *= self.scatter.total > known.sum()
        readout, solved = self._scorer, self._cosine
        assert isinstance(readout, Readout)
        peaks = cosine.dots(readout.weight, solved.prototypes) + readout.weight @ solved.centre
        peaks = np.maximum(peaks + readout.bias, 0.1)
        return novelty.with_margins(signal, 0.03 + 0.45 * (1 - signal) ** 2, peaks)

    # Leaving rows out

    def _without(self, examples: Examples, x: np.ndarray | None) -> Iterator[np.ndarray]:
        """Margins [examples, outputs] as each example is left out: its own, or each row's of `x`.

        The penalty stays, and a pool has no say. A row of weight 2 is left out whole.
        """
        fit, phi, weight = self.fit, self.features(examples.x), examples.weights
        queries = [phi] if x is None else list(self.features(x)[:, None])
        inverse = fit.solution.inverse
        if self._is_cosine:
            odds = self._sharpness()[1]
            for found in self._cosine.without(
                inverse, self.means, phi, examples.y, weight, queries
            ):
                yield found + odds
            return
        solved = inverse.times(centred := phi - self.scatter.mean)
        leverage = weight * (1 / fit.examples + cosine.dots(solved, centred))
        errors = self._targets(examples.y) - phi @ fit.weight.T - fit.bias
        errors *= (weight / np.maximum(1 - leverage, 1e-12))[:, None]
        for query in queries:
            likeness = 1 / fit.examples + cosine.dots(solved, query - self.scatter.mean)
            found = query @ fit.weight.T + fit.bias - likeness[:, None] * errors
            yield np.where(self.counts > 0, found, NEVER)

    def left_out(self, examples: Examples) -> np.ndarray:
        return next(self._without(examples, None))

    def influence(
        self, x: np.ndarray, answers: np.ndarray, rivals: np.ndarray, examples: Examples
    ) -> np.ndarray:
        weight, bias = self.fit.weight, self.fit.bias
        if self._is_cosine:
            weight, bias = self._cosine.linear()
            bias = bias + self._sharpness()[1]
        margins, lost = self.features(x) @ weight.T + bias, np.empty((len(x), len(examples.x)))
        for row, without in enumerate(self._without(examples, x)):
            # A class that goes with its only row has no evidence left, for or against.
            change = margins[row] - np.where(without > NEVER / 2, without, 0)
            lost[row] = change[:, answers[row]] - (rivals[row] >= 0) * change[:, rivals[row]]
        return lost

    # The state

    def state(self) -> dict[str, np.ndarray]:
        if self._stays_ready and ("scorer" not in self._derived or self._derived.until):
            return self._patient().state()
        state = super().state()
        is_new = self.settings.readout and "weight" in state
        if is_new and self.size >= NARROWED_FROM and self._is_on_sphere:
            state |= {name: state[name].astype(np.float32) for name in _NARROWED if name in state}
            noise = 1e-7 * self.scatter.diagonal.max()
            state["scatter.rounding"] = np.array(max(self.scatter.rounding, noise))
        return state

    def _own_state(self) -> dict[str, np.ndarray]:
        return self.scatter.state() | self.priors.state()

    def load_state(self, state: Tensors) -> None:
        state = dict(state)
        for name in _NARROWED:
            if name in state and state[name].dtype == np.float32:
                state[name] = state[name].astype(np.float64)
        super().load_state(state)

    def _load_sums(self, state: Tensors) -> None:
        self.scatter = Scatter.loaded(state, self.size)
        if self.counts.any() and not self.scatter.total > 0:
            raise PerdureError("its counts are not those of a model")
        self.priors = Priors.loaded(state, len(self.counts), self.problem.n_features, self.size)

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
