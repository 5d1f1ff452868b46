"""How many rows to block and how many seeds to stack, from the layer sizes.

Neither changes the mathematics. Both depend on the settings alone, never on the machine or its
load, so that a run rounds the same way however it is scheduled or interrupted.
"""

from functools import cache

import torch

from perdure.heads import HeadSpec
from perdure.learners.neural.optimizers import Optimizer
from perdure.methods import Method

MOST_SEEDS = 10
# A stack's input weights, if every step passes over them, should stay in the last-level cache.
CACHED_WEIGHTS = 2_000_000
BLOCKED_WEIGHTS = 20_000_000


def rows_per_block(n_features: int, units: int) -> int:
    """How many rows' updates of the input layer to hold back.

    A block saves passes over the weight, but adds the products of its rows with each other,
    which cost rows / (2 units) of the layer's own arithmetic.
    """
    if n_features * units < 20_000:
        return 1
    return 50 if units <= 100 else 100


def seeds_per_stack(n_features: int, head: HeadSpec, method: Method, optimizer: Optimizer) -> int:
    """How many seeds to train at once. Stacking shares each step's overhead among them."""
    weights = n_features * head.hidden * (2 if head.is_gated else 1)
    room = BLOCKED_WEIGHTS if method.looks_ahead and optimizer.is_plain else CACHED_WEIGHTS
    return min(max(room // (weights * method.gradients_held), 1), MOST_SEEDS)


@cache
def keep_freed_memory() -> None:
    """Stop the C library from returning each step's large tensors to the system.

    glibc does so for blocks larger than any that it has freed before, up to 32 MiB, and faulting
    their pages in again can double a step's time. One untouched block of that size ends it.
    """
    torch.empty(31 << 20, dtype=torch.uint8)
