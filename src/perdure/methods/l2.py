"""The plainest penalty, against which importance-weighted ones are measured."""

from dataclasses import dataclass

from perdure.methods.base import Method
from perdure.network import Network
from perdure.task import Task


@dataclass(frozen=True)
class L2(Method):
    """Adds λ Σᵢ (θᵢ − θ*ᵢ)² to the loss, for the weights θ* that the last task left.

    Attributes:
        strength: λ.
    """

    strength: float = 0.1

    title = "L2"
    rehearses = False
    needs_boundaries = True

    def __post_init__(self) -> None:
        self._require_at_least(strength=0)

    def stacks_unevenly(self, rows: int) -> bool:
        return True

    def begin(self, network: Network, task: Task) -> None:
        if network.task:
            for name, weights in network.parameters.items():
                network.penalise(name, self.strength, weights.clone())
