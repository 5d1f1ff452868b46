"""Replay with an asymmetric cross-entropy (Caccia et al. 2022)."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from perdure.methods.base import Replay
from perdure.network import Batch, Network, classes_in
from perdure.task import Task


@dataclass(frozen=True)
class ERACE(Replay):
    """Online replay in which new rows do not compete with earlier classes that their batch lacks.

    New classes then do not push old ones down, and the replayed rows, which compete among all
    classes, teach the difference. As in the authors' code, classes that no row has shown yet stay
    in the new rows' softmax, as far as the run's class mask lets them.
    """

    name = "er-ace"
    title = "ER-ACE"
    revision = 1
    looks_ahead = True

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fills_within(rows)

    def begin(self, network: Network, task: Task) -> None:
        buffer = self.buffer(network)
        kept = buffer.column("y") if buffer else task.y[:, :0].to(network.device)
        met = network.state.get("met", classes_in(kept, network.n_classes))
        network.state["met"] = functional.pad(met, (0, network.n_classes - met.shape[1]))

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer, present = self.buffer(network), classes_in(batch.y, network.n_classes)
        rivals = (present | ~network.state["met"]).unsqueeze(1)
        network.state["met"] |= present
        both = batch.among(rivals if batch.offset is None else rivals & (batch.offset == 0))
        if buffer:
            both = both.joined(buffer.draw(self.replay))
        buffer.add(batch)
        return both

    def check(self, network: Network) -> None:
        super().check(network)
        if "met" in network.state:
            network.require("met", (len(network.seeds), None), torch.bool)
