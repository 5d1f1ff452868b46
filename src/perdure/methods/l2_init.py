"""Regenerative regularisation (Kumar et al. 2023)."""

from dataclasses import dataclass

from perdure.methods.base import Method
from perdure.network import Network
from perdure.task import Task


@dataclass(frozen=True)
class L2Init(Method):
    """Adds λ Σᵢ (θᵢ − θ⁰ᵢ)² to the loss, for the initial weights θ⁰.

    A weight that the loss no longer needs drifts back to where it could still learn.

    Attributes:
        strength: λ. The authors' code halves its sum, so this is half of its `l2_weight`.
    """

    strength: float = 0.005

    name = "l2-init"
    title = "L2 Init"
    rehearses = False

    def __post_init__(self) -> None:
        self._require_at_least(strength=0)

    def stacks_unevenly(self, rows: int) -> bool:
        return True

    def begin(self, network: Network, task: Task) -> None:
        for name, weights in network.initial().items():
            network.penalise(name, self.strength, weights)
