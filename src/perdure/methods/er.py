"""Experience replay (Chaudhry et al. 2019)."""

from dataclasses import dataclass, replace

import torch

from perdure.methods.base import Method
from perdure.network import Batch, Network
from perdure.network.buffer import POLICIES, Buffer
from perdure.task import Task

AVERAGES = ("separate", "pooled")


@dataclass(frozen=True)
class ER(Method):
    """Trains each batch together with a few rows kept from earlier tasks.

    Attributes:
        memory: the rows kept from each task, or in all under `reservoir`.
        replay: the rows replayed in each step.
        policy: `per-task`, or `reservoir` for a bounded, uniform sample of all rows so far.
        average: `separate` adds the mean loss of the new rows to that of the replayed ones.
            `pooled` takes one mean over both, which halves the step.
    """

    memory: int = 50
    replay: int = 10
    policy: str = "per-task"
    average: str = "separate"

    looks_ahead = True

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, replay=1)
        self._require_choice("policy", POLICIES)
        self._require_choice("average", AVERAGES)

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer = Buffer(network, self.memory, self.policy)
        if not buffer:
            return batch
        both = batch.joined(buffer.draw(self.replay))
        if self.average == "pooled":
            return replace(both, weight=torch.full_like(both.weight, 1 / both.size))
        return both

    def end(self, network: Network, task: Task) -> None:
        Buffer(network, self.memory, self.policy).add_task(task)
