"""Maximally interfered retrieval (Aljundi et al. 2019)."""

from dataclasses import dataclass, replace

import torch

from perdure.methods.base import Replay
from perdure.network import Batch, Network
from perdure.task import Task


@dataclass(frozen=True)
class MIR(Replay):
    """Online replay of the rows whose loss a step on the new rows alone would raise most.

    That step is plain SGD, and is undone. It touches neither the optimiser nor batch statistics.
    As in the authors' code, only earlier tasks' rows are candidates, so the first task replays
    nothing. In an ordered stream, which has no tasks, all rows are.

    Attributes:
        memory, replay, policy: as in `Replay`.
        candidates: the rows drawn in each step, from which those to replay are chosen.
    """

    candidates: int = 50

    title = "MIR"
    revision = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(candidates=self.replay)

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fills_within(rows)

    def begin(self, network: Network, task: Task) -> None:
        network.scratch["replayed tasks"] = network.task or int(task.ordered)

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer, both = self.buffer(network), batch
        if buffer and (tasks := network.scratch["replayed tasks"]):
            is_earlier = buffer.column("tasks") < tasks
            positions = buffer.positions(self.candidates, among=is_earlier)
            drawn, counts = buffer.batch(positions), is_earlier.gather(1, positions)
            with network.keeping_statistics():
                _, gradient = network.loss_and_gradient(batch, detached=True)
            before, after = map(drawn.masked, network.logits_around(gradient, drawn.x))
            rise = torch.where(counts, drawn.losses(after) - drawn.losses(before), -torch.inf)
            worst = rise.argsort(dim=1, descending=True, stable=True)[:, : self.replay]
            # A seed that is left with few earlier rows takes the mean over those.
            weight = counts.gather(1, worst).to(network.dtype)
            weight /= weight.sum(1, keepdim=True).clamp(min=1)
            both = batch.joined(replace(drawn.at(worst), weight=weight))
        buffer.add(batch)
        return both
