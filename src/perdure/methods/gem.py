"""Gradient episodic memory (Lopez-Paz and Ranzato 2017)."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

from perdure.methods.base import Method
from perdure.network import Buffer, Factored, Gradient, Network, dense
from perdure.network.gradient import inner_by_row, summed
from perdure.task import Task

MOST_MARGIN = 1e6
RIDGE = 1e-3
# The ridge stays within these multiples of a gradient's squared length. Below the first, float32
# rounding could leave the problem singular; above the second, it would outweigh the constraint.
RELATIVE_RIDGE = (1e-5, 1e-3)


@dataclass(frozen=True)
class GEM(Method):
    """Turns each gradient g until it no longer opposes any past task's gradient, the rows of G.

    The step is along g + Gᵀv, where v ≥ margin minimises ½ vᵀ(GGᵀ + 0.001 I)v + (Gg)ᵀv.

    Attributes:
        memory: the rows kept from each task, or in all under `task-balanced`.
        margin: the least weight of each past gradient in a turned step.
        policy: the buffer's, `per-task` or `task-balanced`.
    """

    memory: int = 250
    margin: float = 0.5
    _: KW_ONLY
    policy: str = "per-task"

    title = "GEM"
    looks_ahead = True
    gradients_held = 25

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, margin=0)
        self._require_at_most(margin=MOST_MARGIN)
        self._require_choice("policy", ("per-task", "task-balanced"))

    def stacks_unevenly(self, rows: int) -> bool:
        return self.policy == "per-task" and self.memory <= rows

    def begin(self, network: Network, task: Task) -> None:
        if not (buffer := Buffer(network, self.memory, self.policy)):
            return
        tasks, order = buffer.column("tasks").sort(stable=True)
        sizes = tasks[0].unique_consecutive(return_counts=True)[1].unsqueeze(1)
        # Every task gets a run of equal length, filled up with weightless repeats of its last row.
        slots = torch.arange(int(sizes.max()), device=sizes.device)
        positions = (sizes.cumsum(0) - sizes + torch.minimum(slots, sizes - 1)).flatten()
        weight = (slots < sizes).to(network.dtype) / sizes
        memory = replace(buffer.batch(order[:, positions]), weight=weight.flatten())
        network.scratch |= {"memory": memory, "runs": len(sizes)}
        network.pin(memory.x)

    def correct(self, network: Network, gradient: Gradient) -> None:
        if not network.task:
            return
        runs = network.scratch["runs"]
        past = network.gradients_by_group(network.scratch["memory"], runs)
        # Any part that is dense in G is needed dense in g, twice.
        gradient |= {n: dense(gradient[n]) for n, part in past.items() if isinstance(part, Tensor)}
        agreement = torch.stack([_dots(past[n], gradient[n], runs) for n in past]).sum(0)
        if not (agreement < 0).any():
            return
        grams = torch.stack([_gram(part, runs) for part in past.values()]).sum(0)
        pairs = zip(grams.cpu().numpy(), agreement.cpu().numpy(), strict=True)
        v = network.stacked([dual_solution(*pair, self.margin) for pair in pairs])
        for name, part in past.items():
            gradient[name] = summed(_combined(part, v), gradient[name])

    def end(self, network: Network, task: Task) -> None:
        Buffer(network, self.memory, self.policy).add_task(task)

    def check(self, network: Network) -> None:
        Buffer(network, self.memory, self.policy).check()


# One parameter's part of G is [seeds, runs, ...], or else the factors of all the runs' rows.


def _dots(past: Tensor | Factored, own: Tensor | Factored, runs: int) -> Tensor:
    """Gg, [seeds, runs]."""
    if isinstance(past, Tensor):
        return (dense(own).flatten(1).unsqueeze(1) @ past.flatten(2).mT)[:, 0]
    return inner_by_row(past, own).view(len(past.output_gradient), runs, -1).sum(2)


def _gram(past: Tensor | Factored, runs: int) -> Tensor:
    """GGᵀ, [seeds, runs, runs]. From factors, it is (δδᵀ) ∘ (xxᵀ) summed over each pair of runs."""
    if isinstance(past, Tensor):
        return past.flatten(2) @ past.flatten(2).mT
    assert past.overlaps is not None
    delta, (seeds, rows, _) = past.output_gradient, past.overlaps.shape
    lower, size = delta.new_zeros(seeds, runs, runs), rows // runs
    for run in range(runs):  # It is symmetric, so each run meets only those up to itself.
        own, stop = slice(run * size, (run + 1) * size), (run + 1) * size
        terms = (delta[:, own] @ delta[:, :stop].mT).mul_(past.overlaps[:, own, :stop])
        lower[:, run, : run + 1] = terms.sum(1).view(seeds, -1, size).sum(2)
    return lower + lower.tril(-1).mT


def _combined(past: Tensor | Factored, v: Tensor) -> Tensor | Factored:
    """Gᵀv, for `v` [seeds, runs]."""
    if isinstance(past, Tensor):
        return (v.unsqueeze(1) @ past.flatten(2)).view_as(past[:, 0])
    return past.times(
        v.repeat_interleave(past.output_gradient.shape[1] // v.shape[1], 1).unsqueeze(2)
    )


def dual_solution(gram: np.ndarray, agreement: np.ndarray, margin: float) -> np.ndarray:
    """v for one seed, in float64, from GGᵀ and Gg. It is zero if g opposes no row of G."""
    v = np.zeros(len(agreement))
    live = np.flatnonzero(gram.diagonal() > 0)
    is_finite = np.isfinite(gram).all() and np.isfinite(agreement).all()
    if not is_finite or not (agreement[live] < 0).any():
        return v
    gram, agreement = gram[np.ix_(live, live)].astype(np.float64), agreement[live]
    # With u = length (v − margin) the matrix has a unit diagonal, and the bound is u ≥ 0.
    length = np.sqrt(gram.diagonal())
    ridge = np.clip(RIDGE / length**2, *RELATIVE_RIDGE)
    quadratic = gram / np.outer(length, length) + np.diag(ridge)
    linear = agreement / length + margin * quadratic @ length
    factor = scipy.linalg.cholesky(quadratic, check_finite=False)
    target = scipy.linalg.solve_triangular(factor, -linear, trans="T", check_finite=False)
    scale = np.abs(target).max() or 1.0
    u = scipy.optimize.nnls(factor, target / scale, maxiter=100 * len(live))[0] * scale
    v[live] = u / length + margin
    return v
