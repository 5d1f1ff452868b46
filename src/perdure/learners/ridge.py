"""Ridge regression from features to one-hot labels, from running sums alone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.errors import PerdureError
from perdure.learners.gram import PANEL, Gram


@dataclass(frozen=True)
class Fit:
    """A solution, and what the sums tell about it.

    Attributes:
        weight, bias: [classes, φ] and [classes].
        freedom: the effective number of weights per class, tr G (G + λI)⁻¹.
        explained: Σ over examples of their own class's score, less its share of the examples.
        residual: Σ |scores - one-hot label|² over the examples.
        variation: the residual that always answering with the classes' shares would leave.
    """

    weight: Tensor
    bias: Tensor
    ridge: float
    examples: int
    freedom: float
    explained: float
    residual: float
    variation: float

    @property
    def spare(self) -> float:
        """The examples' degrees of freedom that the weights and the bias leave unused."""
        return max(self.examples - 1 - self.freedom, 1e-9)


def _trace_of_inverse(factor: Tensor) -> float:
    """tr (L Lᵀ)⁻¹ = |L⁻¹|², by overwriting L with its inverse in panels that skip the zeros."""
    size = len(factor)
    for start in range(0, size, PANEL):
        rows = factor[start : start + PANEL]
        diagonal = rows[:, start : start + PANEL]
        identity = torch.eye(len(rows), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(diagonal, identity, upper=False)
        left = -inverse @ rows[:, :start]
        for first in range(0, start, PANEL):
            columns = slice(first, first + PANEL)
            rows[:, columns] = left[:, first:] @ factor[first:start, columns]
        diagonal.copy_(inverse)
    return float(torch.linalg.vector_norm(factor)) ** 2


def solve(gram: Gram, class_sums: Tensor, counts: Tensor, ridge: float) -> Fit:
    """Minimise Σ |W φ + b - one-hot|² + ridge |W|², over as many φ as `class_sums` has."""
    size = class_sums.shape[1]
    examples = int(counts.sum())
    shares = counts.double() / examples
    mean = class_sums.sum(0) / examples
    targets = class_sums - counts[:, None] * mean  # Centring both sides leaves the bias free.
    factor = gram.lower(size).addr_(mean, mean, alpha=-examples)
    factor.diagonal().add_(ridge)
    # LAPACK reads columns first, so it can factorise the transposed view where it lies.
    failed = torch.empty((), dtype=torch.int32, device=factor.device)
    torch.linalg.cholesky_ex(factor.mT, upper=True, out=(factor.mT, failed))
    if failed:
        raise PerdureError(
            "The model's sums no longer describe any set of examples. This happens when rows "
            "are undone that were never taught."
        )
    half = torch.linalg.solve_triangular(factor, targets.T, upper=False)
    weight = torch.linalg.solve_triangular(factor.mT, half, upper=True).T.contiguous()
    explained = float(half.square().sum())
    variation = examples * (1 - float(shares.square().sum()))
    return Fit(
        weight=weight,
        bias=shares - weight @ mean,
        ridge=ridge,
        examples=examples,
        freedom=max(size - ridge * _trace_of_inverse(factor), 0.0),
        explained=explained,
        residual=max(variation - explained - ridge * float(weight.square().sum()), 0.0),
        variation=variation,
    )


def usual_ridge(gram: Gram, class_sums: Tensor, counts: Tensor) -> float:
    """4 / √examples times the mean eigenvalue of the centred G, which suits encoder features."""
    examples = int(counts.sum())
    trace = float(gram.diagonal()[: class_sums.shape[1]].sum())
    centred = trace - float(class_sums.sum(0).square().sum()) / examples
    # Identical examples leave only rounding in the centred trace.
    return 4 / math.sqrt(examples) * max(centred, 1e-6 * trace, 1e-8) / class_sums.shape[1]


def fitted_ridge(gram: Gram, class_sums: Tensor, counts: Tensor) -> float:
    """The usual ridge, moved towards noise over weight variance, as in MacKay's evidence rule.

    The pilot fit takes half of the features, so it costs an eighth of a solve. One plain step
    falls well short, so the step is taken twice over.
    """
    half = (len(gram) + 1) // 2
    fewer = gram, class_sums[:, :half], counts
    pilot = solve(*fewer, usual_ridge(*fewer) * half / len(gram))
    penalty = pilot.ridge * float(pilot.weight.square().sum())
    step = pilot.residual / pilot.spare * pilot.freedom / max(penalty, 1e-30)
    return usual_ridge(gram, class_sums, counts) * min(max(step**2, 1 / 30), 30)
