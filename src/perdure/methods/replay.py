"""What the methods that replay rows from a buffer have in common."""

from dataclasses import dataclass

from perdure.methods.base import Method
from perdure.network import Buffer, Network
from perdure.network.buffer import POLICIES


@dataclass(frozen=True)
class Replay(Method):
    """The settings of a buffer, for a method to build on.

    Attributes:
        memory: the rows kept in all, or from each task under the policy `per-task`.
        replay: the rows replayed in each step.
        policy: which rows are kept, as in `Buffer`.
    """

    memory: int = 500
    replay: int = 10
    policy: str = "reservoir"

    # Lessons can be many, and a class of a few rows must not be crowded out by a large one.
    lesson_defaults = {"memory": 2000, "policy": "class-balanced"}  # noqa: RUF012

    def __post_init__(self) -> None:
        self._require_at_least(memory=1, replay=1)
        self._require_choice("policy", POLICIES)

    def buffer(self, network: Network) -> Buffer:
        """This method's rows."""
        return Buffer(network, self.memory, self.policy)

    def fills_within(self, rows: int) -> bool:
        """Whether a reservoir that takes each step's rows is full after so many."""
        return self.policy == "reservoir" and self.memory <= rows

    def check(self, network: Network) -> None:
        self.buffer(network).check()
