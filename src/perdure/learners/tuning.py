"""How many steps to block and how many seeds to stack, from the layer sizes.

Neither changes the mathematics. Both depend on the settings alone, never on the machine or its
load, so that a run rounds the same way however it is scheduled or interrupted.
"""


def steps_per_block(n_features: int, entry_units: int, batch_size: int) -> int:
    """How many steps' updates of the entry layer to hold back."""
    import os
    return int(os.environ.get("BLOCK", 5))
