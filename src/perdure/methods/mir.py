"""Maximally interfered retrieval (Aljundi et al. 2019)."""

from dataclasses import dataclass

from perdure.methods.replay import Replay
from perdure.network import Batch, Network


@dataclass(frozen=True)
class MIR(Replay):
    """Online replay of the rows whose loss a step on the new rows alone would raise most.

    That step is plain SGD, and is undone. It touches neither the optimiser nor batch statistics.

    Attributes:
        memory, replay, policy: as in `Replay`.
        candidates: the rows drawn in each step, from which those to replay are chosen.
    """

    candidates: int = 50

    title = "MIR"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_at_least(candidates=self.replay)

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fills_within(rows)

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer, both = self.buffer(network), batch
        if buffer:
            drawn = buffer.draw(self.candidates)
            with network.keeping_statistics():
                gradient = network.gradient(network.loss(batch))
            before, after = map(drawn.masked, network.logits_around(gradient, drawn.x))
            rise = drawn.losses(after) - drawn.losses(before)
            worst = rise.argsort(dim=1, descending=True, stable=True)[:, : self.replay]
            both = batch.joined(drawn.at(worst))
        buffer.add(batch)
        return both
