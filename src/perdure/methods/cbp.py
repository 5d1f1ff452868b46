"""Continual backpropagation (Dohare et al. 2024)."""

from dataclasses import dataclass

import torch

from perdure.errors import PerdureError
from perdure.methods.base import Method
from perdure.network import Batch, Gradient, Network
from perdure.task import Task


@dataclass(frozen=True)
class CBP(Method):
    """Keeps renewing a small share of the hidden units: those that contribute least.

    A unit's utility is the running mean u ← η u + (1 − η) |h| |w|, for its output h and its
    outgoing weights w, over 1 − ηᵃ at the age a. A renewed unit gets fresh incoming weights and
    zero outgoing ones, and is spared until it is mature again.

    Attributes:
        rate: the share of each layer's mature units that is renewed in a step. Fractions add up.
        decay: η.
        maturity: the steps for which a new unit is spared.
    """

    rate: float = 1e-4
    decay: float = 0.99
    maturity: int = 100

    title = "Continual backprop"
    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(rate=0, decay=0, maturity=0)
        self._require_at_most(rate=1)
        if self.decay >= 1:
            raise PerdureError(f"cbp: decay must be below 1, not {self.decay}.")

    def stacks_unevenly(self, rows: int) -> bool:
        return True

    def begin(self, network: Network, task: Task) -> None:
        for name, shape in self._layout(network).items():
            network.state.setdefault(name, network.rate.new_zeros(shape))

    def after_step(self, network: Network, batch: Batch, gradient: Gradient) -> None:
        utility, age, due = (network.state[name] for name in ("utility", "age", "due"))
        layers = zip(network.activations[:-1], network.outgoing(), strict=True)
        contributions = [h.abs().mean(1) * weight.abs().mean(1) for h, weight in layers]
        utility.lerp_(torch.stack(contributions, 1), 1 - self.decay)
        is_mature = age.add_(1) > self.maturity
        if due.add_(is_mature.sum(2), alpha=self.rate).max() < 1:
            return
        unbiased = torch.where(is_mature, utility / (1 - self.decay**age), torch.inf)
        rank, count = unbiased.argsort(dim=2, stable=True).argsort(2), due.floor()
        network.renew(renewed := is_mature & (rank < count.unsqueeze(2)))
        due -= count
        utility[renewed] = age[renewed] = 0

    def check(self, network: Network) -> None:
        for name, shape in self._layout(network).items():
            network.require(name, shape)

    def _layout(self, network: Network) -> dict[str, tuple[int, ...]]:
        units = (len(network.seeds), *network.mask_shape())
        return {"utility": units, "age": units, "due": units[:2]}
