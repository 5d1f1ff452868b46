"""Replay with an asymmetric cross-entropy (Caccia et al. 2022)."""

from dataclasses import dataclass

from perdure.methods.labels import classes_in
from perdure.methods.replay import Replay
from perdure.network import Batch, Network


@dataclass(frozen=True)
class ERACE(Replay):
    """Online replay in which new rows compete only among the classes of their own batch.

    New classes then do not push old ones down, and the replayed rows, which compete among all
    classes, teach the difference. Until the buffer holds a row, the loss is the usual one.
    """

    name = "er-ace"
    title = "ER-ACE"
    looks_ahead = True

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fills_within(rows)

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer, both = self.buffer(network), batch
        if buffer:
            in_batch = classes_in(batch.y, network.n_classes).unsqueeze(1)
            both = batch.among(in_batch).joined(buffer.draw(self.replay))
        buffer.add(batch)
        return both
