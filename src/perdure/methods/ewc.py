"""Elastic weight consolidation (Kirkpatrick et al. 2017)."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from perdure.methods.base import Method
from perdure.network import Batch, Network, Spring, dense
from perdure.task import Task

ESTIMATORS = ("batch", "per-example", "sampled")
BATCH_FORM_ROWS = 10
ROWS_AT_ONCE = 500


@dataclass(frozen=True)
class EWC(Method):
    """Adds λ Σₜ Σᵢ Fₜᵢ (θᵢ − θₜᵢ)² to the loss, for each past task t and its final weights θₜ.

    Up to a constant that is one quadratic, with importance Σ Fₜ and the importance-weighted mean
    of the θₜ as its anchor. A step therefore costs the same however many tasks have passed.

    Attributes:
        strength: λ.
        fisher: how F is estimated. `batch` is the papers' form, the square of the mean gradient
            over a task's first ten examples. `per-example` is the mean over the whole task of each
            example's squared gradient. `sampled` is the same with labels drawn from the
            network's own predictions, as in the Fisher's definition.
    """

    strength: float = 3.0
    fisher: str = "batch"

    def __post_init__(self) -> None:
        self._require_at_least(strength=0)
        self._require_choice("fisher", ESTIMATORS)

    def begin(self, network: Network, task: Task) -> None:
        if network.task:
            for name in network.parameters:
                stiffness = 2 * self.strength * network.state[f"importance/{name}"]
                network.tether(name, Spring(stiffness, network.state[f"anchor/{name}"]))

    def end(self, network: Network, task: Task) -> None:
        with network.evaluating():
            fishers = self._fisher(network, task)
        for name, weights in network.parameters.items():
            importance = fishers[name] + network.state.get(f"importance/{name}", 0)
            anchor = network.state.get(f"anchor/{name}", weights)
            newest_share = torch.where(importance > 0, fishers[name] / importance, 1)
            network.state[f"importance/{name}"] = importance
            network.state[f"anchor/{name}"] = anchor.lerp(weights, newest_share)

    def _fisher(self, network: Network, task: Task) -> dict[str, Tensor]:
        if self.fisher == "batch":
            gradient = network.gradient(network.loss(network.sample(task, BATCH_FORM_ROWS)))
            return {name: dense(part).square() for name, part in gradient.items()}
        fisher = {name: torch.zeros_like(weights) for name, weights in network.parameters.items()}
        for positions in task.positions().split(ROWS_AT_ONCE, 1):
            batch = network.batch(task, positions)
            if self.fisher == "sampled":
                batch = _with_sampled_labels(network, batch)
            for name, squares in network.squared_gradients(batch).items():
                fisher[name] += squares / task.size
        return fisher


@torch.no_grad()
def _with_sampled_labels(network: Network, batch: Batch) -> Batch:
    scores = network.scores(batch)
    # The largest score after Gumbel noise is a draw from the softmax.
    noise = [random.gumbel(size=scores.shape[1:]) for random in network.random("fisher labels")]
    return replace(batch, y=(scores + network.stacked(noise)).argmax(-1))
