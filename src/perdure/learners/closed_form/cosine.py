"""The cosine readout: a row's likeness to each class's prototype, under the scatter within classes.

With K = (W + λI)⁻¹ for that scatter W, and prototypes p about their own centre, a class's margin is
p K (φ - centre) / √(p K p), in units of the prototypes' usual length. The ridge shrinks a class by
how few examples it has and how many lookalikes, and this does not. A prototype is its class's mean,
drawn towards its name.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perdure.learners.closed_form import lapack
from perdure.learners.closed_form.readout import NEVER
from perdure.learners.closed_form.ridge import Fit, Fitting, evidence_step, on_grid
from perdure.learners.closed_form.scatter import Inverse, Scatter, cholesky

MAX_COMPARED = 1_024
"""With more classes than this, the whole scatter stands in for that within classes."""
NAME_WEIGHT = 3.0
"""The examples that a trusted name counts as."""
TELLING = 2.5
"""By so many deviations a telling name is more like its own class's mean than like others."""
NAME_SCALE = 0.6
"""The part of a name's difference from the other names that its class's mean shares."""
NAME_REACH = 1.4
"""A name lies farther from its class's rows than their mean does, so it alone is scored up."""
ORIGIN_WEIGHT = 20.0
"""The classes that `Basis.origin` counts as, while none has an example."""


def fitted(scatter: Scatter, classes: int, variance: float, fitting: Fitting) -> Fit:
    """The fit at the penalty that suits the sums. `variance` is that of unrelated rows.

    Many classes need fine distinctions, and so a small penalty. MacKay's evidence rule then raises
    it if the labels are noisy. While the rows are too few to pin the weights down, one step of that
    rule falls far short, so it is taken several times over.
    """
    size, rows = len(scatter.mean), scatter.total
    spread = (scatter.diagonal.sum() + variance) / max(rows, 1)
    penalty = on_grid(spread * min(0.5, 1.1 / np.sqrt(max(classes, 1))))
    fit = fitting(np.full(size, penalty))
    if classes < 2 or rows < 2 * classes:
        return fit
    clean = np.clip(0.5 + 0.14 * np.log(classes), 0.75, 1.1)  # The step that clean labels give.
    step = np.log(max(evidence_step(fit) / clean, 1)) * (1 + 5 / (1 + (rows / size) ** 2))
    rung = min(round(step / np.log(4)), 2)
    return fitting(np.full(size, penalty * 4**rung)) if rung else fit


def _noise(fit: Fit, between: np.ndarray) -> float:
    """About r K r, for the distance r of an unseen row from its class's true mean.

    That is the leverage within classes of a row that is left out. `between` is K - (S + λI)⁻¹ as
    rows. One more row with most of the whole spread stands in until classes have second rows.
    """
    penalty, spare = fit.solution.penalty[0], max(fit.examples - (fit.counts > 0).sum(), 0)
    used = np.clip(fit.freedom - penalty * np.vdot(between, between), 0, spare)
    whole = max(fit.scatter.diagonal.sum(), 0) / max(fit.examples - 1, 1) / penalty
    seen = min(used / max(spare - used, 1e-6), whole)  # Light rows leave too little spare.
    # Few rows understate a class's breadth.
    return float((1.1 + 0.3 / (1 + spare / 30)) * (spare * seen + 0.7 * whole) / (spare + 1))


class Basis(NamedTuple):
    """What prototypes are made of, or each of those times (S + λI)⁻¹.

    Attributes:
        sums: Σ weight (φ - `mean`) for each output.
        origin: where the rows are expected to lie before any is taught.
        names: [outputs, φ], with zeros for an output without a name. None if none has one.
    """

    sums: np.ndarray
    mean: np.ndarray
    origin: np.ndarray
    names: np.ndarray | None


def trust(names: np.ndarray, means: np.ndarray) -> np.ndarray:
    """For each class, the probability that its name says something about its examples.

    A name is telling, or it is bare and like no class, or it is misplaced and like another. The
    share of telling names is estimated too, so that they vouch for each other.
    """
    if (count := len(names)) < 2:
        return np.ones(count)
    names, means = (part - part.mean(0) for part in (names, means))
    names, means = (
        part / (np.linalg.norm(part, axis=1)[:, None] + 1e-9) for part in (names, means)
    )
    some = np.arange(0, count, 1 + count // MAX_COMPARED)
    own, others = (names * means).sum(1), names @ means[some].T
    is_other = np.arange(count)[:, None] != some
    # Centring alone makes a name unlike the other classes, by its own likeness shared among them.
    others = (others + own[:, None] / (count - 1)) * is_other
    deviation = np.sqrt(((others**2).sum() + 10 * 0.1**2) / (len(some) * (count - 2) + 10))

    def likelihood(cosines: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(np.clip(TELLING * cosines / deviation - TELLING**2 / 2, -30, 30)))

    misplaced = (likelihood(others) * is_other).sum(1) / is_other.sum(1)
    odds, share = likelihood(own) / (0.6 + 0.4 * misplaced), 0.5
    for _ in range(20):
        telling = share * odds / (share * odds + 1 - share)
        share = (telling.sum() + 0.5) / (count + 1)
    return np.asarray(telling)


@dataclass(frozen=True, eq=False)
class CosineReadout:
    """The solved readout. Arrays have a row for each output, and zeros where none is `known`.

    Attributes:
        support: the examples behind each prototype, with those that its name counts as.
        prototypes, whitened: p and p K, about `centre`.
        lengths: p K p.
        shared: the part of p K `centre` that is only the prototypes' own sampling noise.
        between: the rows V for which K = (S + λI)⁻¹ + Vᵀ V.
    """

    counts: np.ndarray
    support: np.ndarray
    centre: np.ndarray
    prototypes: np.ndarray
    whitened: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray
    between: np.ndarray | None

    @classmethod
    def of(cls, fit: Fit, named: bool, probe: slice) -> "CosineReadout":
        """From a fit whose solution has `Priors.given`. Names are judged in the columns `probe`."""
        counts, mean, solution = fit.counts, fit.scatter.mean, fit.solution
        raw = Basis(fit.class_sums - counts[:, None] * mean, mean, mean, None)
        solved = Basis(solution.weight, mean, mean, None)
        given, times = solution.given, solution.solved
        if named and given is not None and times is not None:
            raw = Basis(raw.sums, mean, given[0], given[1 : 1 + len(counts)])
            solved = Basis(solution.weight, times[0], times[1], times[2 : 2 + len(counts)])
        taught, divisor = counts > 0, np.where(counts > 0, counts, np.inf)[:, None]
        believed = np.zeros(len(counts))
        if raw.names is not None:
            believed = raw.names.any(1).astype(float)
            both = (believed > 0) & taught
            believed[both] = trust(raw.names[both, probe], raw.sums[both, probe] / divisor[both])
        support = counts + NAME_WEIGHT * believed
        known = support > 0
        expected = ORIGIN_WEIGHT * (1 - taught.sum() / known.sum())
        drawn = (NAME_WEIGHT * believed / np.where(known, support, 1))[:, None]

        def mixed(basis: Basis) -> tuple[np.ndarray, np.ndarray]:
            means = basis.sums / divisor
            if basis.names is not None:
                # Names differ from rows as a whole, by an offset that the taught classes show.
                names = NAME_SCALE * (basis.names - believed @ basis.names / believed.sum())
                offset = taught @ means - (believed * taught) @ names
                offset += expected * (basis.origin - basis.mean)
                names += offset / (taught.sum() + expected)
                names -= means
                names *= drawn
                means += names
            centre = known @ means / known.sum()
            means -= centre
            means[~known] = 0
            return means, centre + basis.mean

        (prototypes, centre), whitened, between = mixed(raw), mixed(solved)[0], None
        weights = solved.sums if taught.all() else solved.sums * taught[:, None]
        shared = np.zeros(len(counts))
        if len(counts) <= MAX_COMPARED:  # W = S - Σ sums sumsᵀ / counts, so Woodbury gives K.
            within = np.diag(np.where(taught, counts, 1)) - taught[:, None] * (raw.sums @ weights.T)
            lapack.invert_factor(factor := cholesky(np.asfortranarray(within)))
            between = np.triu(factor).T @ weights
            whitened += prototypes @ between.T @ between
            # Independent errors, mixed as the means and names are, show what the centre shares.
            # Left in, that would count against the classes with the fewest examples.
            errors, zeros = np.eye(2 * len(counts)), np.zeros(2 * len(counts))
            of_means = errors[::2] * np.sqrt(taught * counts * _noise(fit, between))[:, None]
            of_names = None
            if raw.names is not None and solved.names is not None:
                one, other = (v - believed @ v / believed.sum() for v in (raw.names, solved.names))
                of_names = errors[1::2] * np.sqrt(abs(dots(one, other)))[:, None]
            shared = np.dot(*mixed(Basis(of_means, zeros, zeros, of_names)))
        lengths = dots(whitened, prototypes)
        return cls(counts, support, centre, prototypes, whitened, lengths, shared, between)

    @property
    def known(self) -> np.ndarray:
        return self.support > 0

    def _factors(self, lengths: np.ndarray, known: np.ndarray) -> np.ndarray:
        """What p K (φ - centre) is multiplied by, along the last axis."""
        usual = (lengths * known).sum(-1, keepdims=True) / np.maximum(
            known.sum(-1, keepdims=True), 1
        )
        reach = np.where((self.counts > 0) | (not self.counts.any()), 1, NAME_REACH)
        return np.asarray(reach / np.sqrt(np.maximum(lengths * usual, 0) + 1e-18))

    @property
    def _lift(self) -> np.ndarray:
        """What is added to the margins.

        A long prototype's own rows score high, so it can ask for more. That does not hold where
        its length is the noise of fewer examples than the others have.
        """
        known = self.known
        excess = np.clip(self.lengths / (self.lengths[known].mean() + 1e-18), 0.5, 1.7) - 1
        settled = np.minimum(self.counts / (self.counts[known].mean() + 1), 1)
        return np.asarray(self.shared * self._factors(self.lengths, known) - 0.1 * excess * settled)

    def linear(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight and the bias of the margins."""
        weight = self.whitened * self._factors(self.lengths, self.known)[:, None]
        return weight, np.where(self.known, self._lift - weight @ self.centre, NEVER)

    def without(
        self,
        inverse: Inverse,
        means: np.ndarray,
        phi: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        queries: list[np.ndarray],
    ) -> Iterator[np.ndarray]:
        """For each of `queries`, its margins [rows, outputs] as each row of `phi` is left out.

        A query has one row, or one for each row of `phi`. What the sums say of all classes
        stays: the trust in names, their offset, and the lift.
        """
        rows, classes = np.arange(len(y)), self.known.sum()
        support = self.support[y] - weight
        remains = support > 1e-9 * weight
        known = np.tile(self.known, (len(y), 1))
        known[rows, y] = remains
        # The row's prototype moves by `shift`, and the centre by its share of that. A class that
        # goes with the row moves the centre as if its prototype lay among the others.
        away = self.prototypes[y] + self.centre - phi
        shift = np.where(
            remains[:, None],
            away * (weight / np.where(remains, support, 1))[:, None],
            self.prototypes[y] * (-classes / max(classes - 1, 1)),
        )
        shares = np.full(known.shape, -1 / classes)
        shares[rows, y] += 1
        # W loses a multiple of r rᵀ, so K gains one of K r (K r)ᵀ, as Sherman and Morrison found.
        residual, among = phi - means[y], self.counts[y]
        if self.between is None:
            among = np.full(len(y), self.counts.sum())
            residual = phi - self.counts @ means / self.counts.sum()
        k_residual, k_shift = (self._times(inverse, part) for part in (residual, shift))
        lost = weight * among / np.where(among - weight > 1e-9 * weight, among - weight, np.inf)
        gain = lost / np.maximum(1 - lost * dots(k_residual, residual), 1e-12)
        along = residual @ self.whitened.T + shares * dots(k_residual, shift)[:, None]
        crossed, own = shift @ self.whitened.T, dots(k_shift, shift)[:, None]
        lengths = self.lengths + shares * (2 * crossed + shares * own) + gain[:, None] * along**2
        factors = self._factors(lengths, known)
        lift = self._lift
        for query in queries:
            centred = query - self.centre
            products = centred @ self.whitened.T - crossed / classes
            products += shares * (dots(k_shift, centred)[:, None] - own / classes)
            reached = dots(k_residual, centred) - dots(k_residual, shift) / classes
            products += (gain * reached)[:, None] * along
            yield np.where(known, products * factors + lift, NEVER)

    def _times(self, inverse: Inverse, rows: np.ndarray) -> np.ndarray:
        """`rows` K."""
        product = inverse.times(rows)
        if self.between is not None:
            product += rows @ self.between.T @ self.between
        return product


def dots(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each row's product with its own row of `others`, or with the only one."""
    return np.asarray(rows @ others[0] if len(others) == 1 else np.einsum("ij,ij->i", rows, others))
