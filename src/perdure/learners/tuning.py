"""How many steps to block and how many seeds to stack, from the layer sizes.

Neither changes the mathematics. Both depend on the settings alone, never on the machine or its
load, so that a run rounds the same way however it is scheduled or interrupted.
"""

from perdure.heads import HeadSpec
from perdure.methods import GEM, Method


def steps_per_block(n_features: int, entry_units: int, batch_size: int) -> int:
    """How many steps' updates of the entry layer to hold back."""
    import os
    return int(os.environ.get("BLOCK", 5 if entry_units < 200 else 10))


def seeds_per_stack(n_features: int, head: HeadSpec, method: Method) -> int:
    if isinstance(method, GEM):
        return 1
    return 10 if n_features * head.hidden < 300_000 or method.looks_ahead else 1
