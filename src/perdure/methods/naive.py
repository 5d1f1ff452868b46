"""The two bounds: no protection at all, and no sequence at all."""

from dataclasses import dataclass

from perdure.methods.base import Method


@dataclass(frozen=True)
class Naive(Method):
    """Plain SGD on each task in turn."""

    looks_ahead = True


@dataclass(frozen=True)
class Joint(Method):
    """The upper bound: the same rows and number of steps, with all tasks shuffled together."""

    looks_ahead = True
    sees_all_tasks = True
