"""Learning without forgetting (Li and Hoiem 2017)."""

from dataclasses import dataclass
from functools import partial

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
            network.scratch.update(teacher=network.frozen(), old=old, wanted=[])

    def term(self, network: Network, batch: Batch) -> partial[Tensor] | None:
        if not network.task:
            return None
        old, wanted = network.scratch["old"], network.scratch["wanted"]
        if not wanted:  # The teacher scores the next steps' rows in one product.
            logits = network.scratch["teacher"].logits(torch.cat([b.x for b in network.coming], 1))
            wanted += self._softened(old, logits).split([b.size for b in network.coming], 1)
        return partial(self._divergence, old, wanted.pop(0), batch.weight)

    def _softened(self, old: Tensor, logits: Tensor) -> Tensor:
        """Log-probabilities [seeds, rows, softmaxes, classes]."""
        return torch.where(old, logits.unsqueeze(2) / self.temperature, LEFT_OUT).log_softmax(-1)

    def _divergence(self, old: Tensor, wanted: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
        by_row = (wanted.exp() * (wanted - self._softened(old, logits))).sum((2, 3))
        return self.strength * self.temperature**2 * (by_row * weight).sum(1)

    def end(self, network: Network, task: Task) -> None:
        network.state["taught"] = classes_in(
            task.y.to(network.device), network.n_classes
        ) | network.state.get("taught", False)

    def grow(self, network: Network, n_classes: int) -> None:
        if (taught := network.state.get("taught")) is not None:
            network.state["taught"] = functional.pad(taught, (0, n_classes - taught.shape[1]))

    def check(self, network: Network) -> None:
        network.require("taught", (len(network.seeds), network.n_classes), torch.bool)
