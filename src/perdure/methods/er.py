"""Experience replay (Chaudhry et al. 2019)."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from perdure.methods.base import Method
from perdure.network import Batch, Network
from perdure.task import Task

POLICIES = ("per-task", "reservoir")
AVERAGES = ("separate", "pooled")
KEPT = ("x", "y", "tasks")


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

    def begin(self, network: Network, task: Task) -> None:
        if network.task:
            network.scratch["memory"] = network.replayed(*(network.state[key] for key in KEPT))

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        if not network.task:
            return batch
        memory: Batch = network.scratch["memory"]
        rows = min(self.replay, memory.size)
        drawn = [one.choice(memory.size, rows, replace=False) for one in network.random("replay")]
        both = batch.joined(memory.at(network.stacked(drawn)))
        if self.average == "pooled":
            return replace(both, weight=torch.full_like(both.weight, 1 / both.size))
        return both

    def end(self, network: Network, task: Task) -> None:
        state = network.state
        held = state["y"].shape[1] if network.task else 0
        room = self.memory if self.policy == "per-task" else self.memory - held
        if room:
            new = network.sample(task, room)
            parts = (new.x, new.y, torch.full_like(new.y, network.task))
            for key, part in zip(KEPT, parts, strict=True):
                state[key] = torch.cat([state[key], part], 1) if held else part
        if self.policy == "reservoir":
            seen = int(state.get("seen", 0))
            state["seen"] = torch.tensor(seen + task.size)
            if task.size > room:
                self._displace(network, task, seen + room, network.order(task)[:, room:])

    def _displace(self, network: Network, task: Task, seen: int, positions: torch.Tensor) -> None:
        """Vitter's reservoir: the nth row of the stream takes a slot with chance memory / n."""
        rows = np.arange(positions.shape[1])
        winners = []
        for random in network.random("reservoir"):
            slots = random.integers(seen + rows + 1)
            winner = np.full(self.memory, -1)
            np.maximum.at(winner, slots[slots < self.memory], rows[slots < self.memory])
            winners.append(winner)
        chosen = network.stacked(winners)  # [seeds, memory]: a slot's last taker, or −1
        new, taken = network.batch(task, positions.gather(1, chosen.clamp(min=0))), chosen >= 0
        state = network.state
        state["x"] = torch.where(taken.unsqueeze(-1), new.x, state["x"])
        state["y"] = torch.where(taken, new.y, state["y"])
        state["tasks"] = torch.where(taken, network.task, state["tasks"])
