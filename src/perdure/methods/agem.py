"""Averaged gradient episodic memory (Chaudhry et al. 2019)."""

from dataclasses import dataclass, replace

from perdure.methods.base import Method
from perdure.network import Buffer, Gradient, Network
from perdure.network.buffer import POLICIES
from perdure.network.gradient import inner, scaled, summed
from perdure.task import Task


@dataclass(frozen=True)
class AGEM(Method):
    """Where the gradient g opposes r, that of some kept rows, it steps along g − (g·r / r·r) r.

    Attributes:
        memory: the rows kept in all, or from each task under `per-task`.
        replay: the rows drawn for r in each step.
        policy: the buffer's. It is filled at each task's end.
    """

    memory: int = 500
    replay: int = 128
    policy: str = "task-balanced"

    title = "A-GEM"

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, replay=1)
        self._require_choice("policy", POLICIES)

    def stacks_unevenly(self, rows: int) -> bool:
        return self.policy == "per-task" and self.memory <= rows

    def correct(self, network: Network, gradient: Gradient) -> None:
        if not (buffer := Buffer(network, self.memory, self.policy)):
            return
        kept = buffer.draw(self.replay)
        _, past = network.loss_and_gradient(replace(kept, x=network.augmented(kept.x)))
        agreement = inner(gradient, past)
        # A seed that agrees adds none of r, so that it rounds alike whatever its neighbours do.
        share = (-agreement.clamp(max=0) / inner(past, past)).nan_to_num(0, 0)
        for name, part in past.items():
            gradient[name] = summed(gradient[name], scaled(part, share))

    def end(self, network: Network, task: Task) -> None:
        Buffer(network, self.memory, self.policy).add_task(task)

    def check(self, network: Network) -> None:
        Buffer(network, self.memory, self.policy).check(network.n_features)
