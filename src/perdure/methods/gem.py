"""Gradient episodic memory (Lopez-Paz and Ranzato 2017)."""

from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

from perdure.methods.base import Method
from perdure.network import Buffer, Gradient, Network, dense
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
    gradients_held = 20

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

    def correct(self, network: Network, gradient: Gradient) -> None:
        if not network.task:
            return
        by_task = network.gradients_by_group(network.scratch["memory"], network.scratch["runs"])
        past = [part.flatten(2) for part in by_task.values()]  # Each [seeds, tasks, weights].
        own = [dense(gradient[name]).flatten(1).unsqueeze(1) for name in by_task]
        agreement = _products(own, past)  # [seeds, 1, tasks]
        is_opposed = (agreement < 0).any(-1, keepdim=True)
        step = own
        if is_opposed.any():
            # Often the least v that is allowed is enough, and then GGᵀ is not needed.
            step = _turned(own, is_opposed * torch.full_like(agreement, self.margin), past)
            if (_products(step, past) < 0).any():
                grams, dots = _products(past, past).cpu().numpy(), agreement[:, 0].cpu().numpy()
                v = [dual_solution(grams[n], dots[n], self.margin) for n in range(len(dots))]
                step = _turned(own, network.stacked(v).unsqueeze(1), past)
        for name, part in zip(by_task, step, strict=True):
            gradient[name] = part.view_as(network.parameters[name])

    def end(self, network: Network, task: Task) -> None:
        Buffer(network, self.memory, self.policy).add_task(task)

    def check(self, network: Network) -> None:
        Buffer(network, self.memory, self.policy).check(network.n_features)


def _products(left: list[Tensor], right: list[Tensor]) -> Tensor:
    """The inner products of gradients that are held as one piece per parameter."""
    return torch.stack([a @ b.mT for a, b in zip(left, right, strict=True)]).sum(0)


def _turned(own: list[Tensor], v: Tensor, past: list[Tensor]) -> list[Tensor]:
    return [torch.baddbmm(g, v, rows) for g, rows in zip(own, past, strict=True)]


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
