"""Shrink and perturb (Ash and Adams 2020)."""

from dataclasses import dataclass

import torch

from perdure.methods.base import Method
from perdure.network import Batch, Gradient, Network
from perdure.task import Task


@dataclass(frozen=True)
class ShrinkPerturb(Method):
    """θ ← (1 − s) θ + σ ε, where ε is drawn as initial weights are.

    Attributes:
        shrink: s.
        perturb: σ.
        update: after each `step`, as the studies of plasticity do, or before each new `task`, as
            Ash and Adams do, which needs a far larger s.
    """

    shrink: float = 1e-4
    perturb: float = 1e-2
    update: str = "step"

    name = "shrink-perturb"
    title = "Shrink and perturb"
    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(shrink=0, perturb=0)
        self._require_at_most(shrink=1)
        self._require_choice("update", ("step", "task"))

    @property
    def needs_boundaries(self) -> bool:
        return self.update == "task"

    def stacks_unevenly(self, rows: int) -> bool:
        return True

    def begin(self, network: Network, task: Task) -> None:
        if self.update == "task" and network.task:
            self._shake(network)

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        if self.update == "step":
            self._shake(network)

    def _shake(self, network: Network) -> None:
        for name, weights in network.parameters.items():
            torch.add(
                network.fresh(name, self.perturb), weights, alpha=1 - self.shrink, out=weights
            )
