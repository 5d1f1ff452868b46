"""Learning without forgetting (Li and Hoiem 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from perdure.methods.base import Method
from perdure.network import Batch, Network, classes_in
from perdure.task import Task

LEFT_OUT = -1e9
"""A logit of no probability. With −∞ the divergence would be NaN."""


@dataclass(frozen=True)
class LwF(Method):
    """Adds α T² KL(teacher ‖ network) on the new rows, over the outputs of earlier classes.

    The teacher is the network as the last task left it, in evaluation mode. With task ids, each
    earlier task's outputs have a softmax and a term of their own.

    Attributes:
        strength: α.
        temperature: T, which divides both networks' logits.
    """

    strength: float = 1.0
    temperature: float = 2.0

    title = "LwF"
    rehearses = False
    looks_ahead = True

    def __post_init__(self) -> None:
        self._require_at_least(strength=0, temperature=0.01)

    def begin(self, network: Network, task: Task) -> None:
        if network.task:
            old = network.state["taught"][:, None, None]  # [seeds, 1, softmaxes, classes]
            old = old & network.outputs[:-1] if network.task_ids else old
            network.scratch.update(teacher=network.frozen(), old=old)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        logits = network.logits(batch.x)
        loss = batch.loss(batch.masked(logits))
        if not network.task:
            return loss
        wanted, given = (
            torch.where(
                network.scratch["old"], one.unsqueeze(2) / self.temperature, LEFT_OUT
            ).log_softmax(-1)
            for one in (network.scratch["teacher"].logits(batch.x), logits)
        )
        divergence = functional.kl_div(given, wanted, reduction="none", log_target=True)
        mean = (divergence.sum((2, 3)) * batch.weight).sum(1)
        return loss + self.strength * self.temperature**2 * mean

    def end(self, network: Network, task: Task) -> None:
        network.state["taught"] = classes_in(
            task.y.to(network.device), network.n_classes
        ) | network.state.get("taught", False)

    def grow(self, network: Network, n_classes: int) -> None:
        if (taught := network.state.get("taught")) is not None:
            network.state["taught"] = functional.pad(taught, (0, n_classes - taught.shape[1]))

    def check(self, network: Network) -> None:
        network.require("taught", (len(network.seeds), network.n_classes), torch.bool)
