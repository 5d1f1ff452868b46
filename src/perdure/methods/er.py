"""Experience replay (Chaudhry et al. 2019)."""

from dataclasses import KW_ONLY, dataclass

from perdure.methods.base import Replay
from perdure.network import Batch, Network
from perdure.task import Task

AVERAGES = ("separate", "pooled")
UPDATES = ("task", "step")


@dataclass(frozen=True)
class ER(Replay):
    """Trains each batch together with a few rows drawn from the buffer.

    The defaults are paper 2's. The online form is `policy=reservoir,update=step`.

    Attributes:
        memory, replay, policy: as in `Replay`.
        average: `separate` adds the mean loss of the new rows to that of the replayed ones.
            `pooled` takes one mean over both, which halves the step.
        update: whether the buffer takes rows at a `task`'s end, or after each `step`'s draw.
    """

    memory: int = 50
    policy: str = "per-task"
    average: str = "separate"
    _: KW_ONLY
    update: str = "task"

    title = "ER"
    looks_ahead = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("average", AVERAGES)
        self._require_choice("update", UPDATES)

    @property
    def needs_boundaries(self) -> bool:
        return self.update == "task" or self.policy in ("per-task", "task-balanced")

    def stacks_unevenly(self, rows: int) -> bool:
        if self.update == "step":
            return self.fills_within(rows)
        return self.policy == "per-task" and self.memory <= rows

    def rehearse(self, network: Network, batch: Batch) -> Batch:
        buffer, both = self.buffer(network), batch
        if buffer:
            old = buffer.draw(self.replay)
            if self.average == "pooled":
                share = old.size / (network.batch_size + old.size)
                both, old = batch.scaled(1 - share), old.scaled(share)
            both = both.joined(old)
        if self.update == "step":
            buffer.add(batch)
        return both

    def end(self, network: Network, task: Task) -> None:
        if self.update == "task":
            self.buffer(network).add_task(task)
