"""Averaged gradient episodic memory (Chaudhry et al. 2019)."""

from dataclasses import dataclass, replace

import torch

from perdure.methods.base import Replay
from perdure.network import Gradient, Network
from perdure.network.gradient import inner, scaled, summed
from perdure.task import Task


@dataclass(frozen=True)
class AGEM(Replay):
    """Where the gradient g opposes r, that of some kept rows, it steps along g − (g·r / r·r) r.

    Attributes:
        memory, policy: as in `Replay`. The buffer is filled at each task's end.
        replay: the rows drawn for r in each step.
    """

    replay: int = 128
    policy: str = "task-balanced"

    title = "A-GEM"

    def stacks_unevenly(self, rows: int) -> bool:
        return self.policy == "per-task" and self.memory <= rows

    def correct(self, network: Network, gradient: Gradient) -> None:
        if not (buffer := self.buffer(network)):
            return
        kept = buffer.draw(self.replay)
        kept = replace(kept, x=network.augmented(kept.x))
        _, past = network.loss_and_gradient(kept, detached=True)
        agreement = inner(gradient, past)
        if not len(turned := (agreement < 0).nonzero()[:, 0]):
            return
        opposed, share = {n: part[turned] for n, part in past.items()}, torch.zeros_like(agreement)
        share[turned] = (-agreement[turned] / inner(opposed, opposed)).nan_to_num(0, 0)
        for name, part in past.items():
            gradient[name] = summed(gradient[name], scaled(part, share))

    def end(self, network: Network, task: Task) -> None:
        self.buffer(network).add_task(task)
