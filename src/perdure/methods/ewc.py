"""Elastic weight consolidation (Kirkpatrick et al. 2017)."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from perdure.methods.base import Regulariser
from perdure.network import Batch, Network, dense
from perdure.task import Task

ESTIMATORS = ("batch", "per-example", "sampled", "predicted")
BATCH_FORM_ROWS = 10


@dataclass(frozen=True)
class EWC(Regulariser):
    """Adds λ Σₜ Σᵢ Fₜᵢ (θᵢ − θₜᵢ)² to the loss, for each past task t and its final weights θₜ.

    Up to a constant that is one quadratic, with importance Σ Fₜ and the importance-weighted mean
    of the θₜ as its anchor. A step therefore costs the same however many tasks have passed.

    Attributes:
        strength: λ.
        fisher: how F is estimated. `batch` is the papers' form, the square of the mean gradient
            over a task's first ten examples. `per-example` is the mean over the whole task of each
            example's squared gradient. `sampled` is the same with labels drawn from the
            network's own predictions, as in the Fisher's definition, and `predicted` with its
            most likely labels.
        decay: γ of online EWC (Schwarz et al. 2018), which keeps F ← γ F + Fₜ and only the latest
            weights as its anchor. None is the original method.
    """

    strength: float = 3.0
    fisher: str = "batch"
    _: KW_ONLY
    decay: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("fisher", ESTIMATORS)
        if self.decay is not None:
            self._require_at_least(decay=0)
            self._require_at_most(decay=1)

    @property
    def title(self) -> str:  # type: ignore[override]
        return "EWC" if self.decay is None else "Online EWC"

    def stacks_unevenly(self, rows: int) -> bool:
        return self.fisher == "batch" and rows >= BATCH_FORM_ROWS

    def end(self, network: Network, task: Task) -> None:
        with network.evaluating():
            fishers = self._fisher(network, task)
        for name, weights in network.parameters.items():
            earlier = network.state.get(f"importance/{name}", 0)
            if self.decay is None:
                importance = fishers[name] + earlier
                newest_share = torch.where(importance > 0, fishers[name] / importance, 1)
                anchor = network.state.get(f"anchor/{name}", weights).lerp(weights, newest_share)
            else:
                importance, anchor = fishers[name] + self.decay * earlier, weights.clone()
            network.state |= {f"importance/{name}": importance, f"anchor/{name}": anchor}

    def check(self, network: Network) -> None:
        super().check(network)
        for name, weights in network.parameters.items():
            network.require(f"anchor/{name}", weights.shape)

    def _fisher(self, network: Network, task: Task) -> dict[str, Tensor]:
        if self.fisher == "batch":
            gradient = network.gradient(network.loss(network.sample(task, BATCH_FORM_ROWS)))
            return {name: dense(part).square() for name, part in gradient.items()}
        fisher = {name: torch.zeros_like(weights) for name, weights in network.parameters.items()}
        for batch in network.pieces(task):
            if self.fisher != "per-example":
                batch = replace(batch, y=self._own_labels(network, batch))
            for name, squares in network.row_gradients(batch, 2).items():
                fisher[name] += squares / task.size
        return fisher

    @torch.no_grad()
    def _own_labels(self, network: Network, batch: Batch) -> Tensor:
        scores = network.scores(batch)
        if self.fisher == "sampled":
            # The largest score after Gumbel noise is a draw from the softmax.
            randoms = network.random("fisher labels")
            scores = scores + network.stacked(
                [one.gumbel(size=scores.shape[1:]) for one in randoms]
            )
        return scores.argmax(-1)
