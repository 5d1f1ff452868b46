"""The two bounds: no protection at all, and no sequence at all."""

from dataclasses import dataclass

from perdure.methods.base import Method


@dataclass(frozen=True)
class Naive(Method):
    """Plain training on each task in turn."""

    title = "Naive"
    rehearses = False
    looks_ahead = True

    def stacks_unevenly(self, rows: int) -> bool:
        return True


@dataclass(frozen=True)
class Joint(Method):
    """The upper bound: the same rows and number of steps, with all tasks shuffled together."""

    title = "Joint"
    looks_ahead = True
    sees_all_tasks = True

    def stacks_unevenly(self, rows: int) -> bool:
        return True
