"""Learning from unlabelled rows: they are labelled, and a readout is fitted to them and the sums.

Only that readout's difference from the plain one is kept, so a pool adds little to the file.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from perdure.learners.closed_form.cosine import CosineReadout
from perdure.learners.closed_form.ridge import Fit, Solution
from perdure.learners.closed_form.scatter import Inverse
from perdure.learners.closed_form.sums import BLOCK_ROWS, blocks

POOL_WEIGHT = 0.5
"""What a familiar row of the pool counts as, beside a taught one."""
FEW = 30
"""A pool of so many familiar rows is believed by half."""
PENALTY = 0.4
"""For the fit with the pool, in units of the variance of φ."""
NEIGHBOURS = 7
ROUNDS = 5
OVERSHOOT = 1.25
"""The ridge shrinks what the pool shows, so its pull is taken a little further."""
SPREAD = 0.65
"""How much of a row's label comes from its neighbours'."""
FIRST, LATER = 1.2, 8.0
"""The weights in a row's logits of the model's own margins, standardised, and of the last fit's."""


def familiarity(novelty: np.ndarray) -> np.ndarray:
    """The weight of rows with this novelty, so that those of no known class count for little."""
    return np.asarray((1 - novelty) ** 2 + 1e-3)


def pull(fit: Fit, named: bool, probe: slice, phi: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """What the cosine readout's weights would gain if the float32 rows `phi` were taught too."""
    plain = CosineReadout.of(fit, named, probe)
    step = OVERSHOOT * weight.sum() / (weight.sum() + FEW)
    scatter, known, weight = fit.scatter, plain.known, POOL_WEIGHT * weight
    for rows in blocks(len(phi), phi.shape[1]):
        scatter = scatter.plus(phi[rows].astype(float), weight[rows])[0].compact()
    spread = scatter.diagonal.sum() / scatter.total
    penalty = np.maximum(fit.solution.penalty, PENALTY * spread)
    inverse = Inverse.of(scatter, penalty)
    solution = Solution(penalty, inverse, fit.weight).solving(fit.solution.given, scatter.mean)

    def refitted(labels: np.ndarray) -> CosineReadout:
        counts, sums = fit.counts.copy(), fit.class_sums.copy()
        counts[known] += weight @ labels
        sums[known] += (labels.T * weight).astype(np.float32) @ phi
        solved = inverse.times(sums - counts[:, None] * scatter.mean)
        return CosineReadout.of(
            Fit(replace(solution, weight=solved), scatter, sums, counts), named, probe
        )

    def margins(readout: CosineReadout) -> np.ndarray:
        weights, bias = readout.linear()
        return np.asarray(phi @ weights[known].T.astype(np.float32) + bias[known])

    labels = _labelled(phi[:, probe], margins(plain), weight, lambda q: margins(refitted(q)))
    return np.asarray(step * (refitted(labels).linear()[0] - plain.linear()[0]))


def _labelled(
    z: np.ndarray,
    margins: np.ndarray,
    weight: np.ndarray,
    refitted: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Soft labels [rows, classes] for rows with these scaled features and margins.

    Each round spreads the labels over the graph of nearest neighbours, and `refitted` gives the
    margins of a readout that was taught them. The model's own margins stay in every round, so the
    classes cannot drift.
    """
    graph = _neighbours(z)
    logits = anchor = FIRST * margins / (margins.std() + 1e-12)
    for _ in range(ROUNDS):
        own = _shares(np.exp(logits - logits.max(1, keepdims=True)))
        # A class that takes much of the pool is held back, though not until all are equal.
        labels = own = _shares(own / (weight @ own + 1))
        for _ in range(5):
            labels = SPREAD * (graph @ labels) + (1 - SPREAD) * own
        labels = _shares(labels**2.2)
        logits = anchor + LATER * refitted(labels)
    return labels


def _shares(values: np.ndarray) -> np.ndarray:
    return np.asarray(values / values.sum(1, keepdims=True))


def _neighbours(z: np.ndarray) -> Any:
    """A sparse matrix whose rows average each row's neighbours, the likest counting most."""
    from scipy import sparse

    z = z - z.mean(0)
    z /= np.linalg.norm(z, axis=1)[:, None] + 1e-9
    count, found, likeness = min(NEIGHBOURS, len(z) - 1), [], []
    for rows in blocks(len(z), BLOCK_ROWS):
        cosines = z[rows] @ z.T
        np.fill_diagonal(cosines[:, rows], -2)
        found.append(np.argpartition(cosines, -count - 1)[:, len(z) - count :].copy())
        likeness.append(np.maximum(np.take_along_axis(cosines, found[-1], 1), 0) ** 3)
    parts = np.concatenate(likeness).ravel(), np.concatenate(found).ravel()
    graph = sparse.csr_array((*parts, count * np.arange(len(z) + 1)), shape=(len(z), len(z)))
    graph = graph + graph.T + 1e-6 * sparse.eye_array(len(z))
    return sparse.diags_array(1 / graph.sum(1)) @ graph
