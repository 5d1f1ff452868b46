"""Perdure's methods, changed where Avalanche 0.6.0 departs from the papers.

compare.py runs each beside the built-in form, to show whether those changes explain a gap.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.methods import MIR, Method, Replay, make_method
from perdure.network import Batch, Network, classes_in
from perdure.task import Task


@dataclass(frozen=True)
class LateDER(Replay):
    """Stores rows and logits once their task has ended, and takes one draw for both terms."""

    def loss(self, network: Network, batch: Batch) -> Tensor:
        if not (buffer := self.buffer(network)):
            return network.loss(batch)
        kept = buffer.batch(drawn := buffer.positions(self.replay))
        logits = network.logits(kept.x)
        distance = (logits - buffer.column("logits", drawn)).square().mean((1, 2))
        return network.loss(batch) + 0.5 * distance + 0.5 * kept.loss(logits)

    def end(self, network: Network, task: Task) -> None:
        self.buffer(network).add_task(task, logits=network.predict(task.inputs(task.positions())))


@dataclass(frozen=True)
class EarlyACE(Replay):
    """Fills the buffer before a task, replays from the second task on, and halves the loss."""

    def begin(self, network: Network, task: Task) -> None:
        self.buffer(network).add_task(task)

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        if not network.task:
            return batch
        new = batch.among(classes_in(batch.y, network.n_classes).unsqueeze(1))
        return new.joined(self.buffer(network).draw(self.replay)).scaled(0.5)


@dataclass(frozen=True)
class LaggingMIR(MIR):
    """Fills the buffer at a task's end, and never replays the task just before the current one."""

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        if network.task < 2:
            return batch
        buffer = self.buffer(network)
        is_last = buffer.column("tasks") == network.task - 1
        chances = network.stacked([one.random(len(buffer)) for one in network.random("replay")])
        drawn = buffer.batch((chances + is_last).argsort()[:, : self.candidates])
        gradient = network.gradient(network.loss(batch))
        with torch.no_grad():
            before = drawn.losses(network.scores(drawn))
            with network.stepped(gradient):
                rise = drawn.losses(network.scores(drawn)) - before
        return batch.joined(drawn.at(rise.topk(self.replay).indices))

    def end(self, network: Network, task: Task) -> None:
        self.buffer(network).add_task(task)


THEIR_FORMS: dict[str, Method] = {
    "der": LateDER(policy="class-balanced"),
    "er-ace": EarlyACE(policy="class-balanced"),
    "mir": LaggingMIR(policy="class-balanced"),
    # It averages its loss over the ten outputs, where the paper sums.
    "icarl": make_method("icarl:lr=0.001"),
}
