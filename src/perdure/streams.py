"""Random streams keyed by seed and purpose, so that nothing touches a global generator."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """The generator for one purpose, such as `stream(3, "order", task, epoch)`.

    It depends on its arguments alone. For one seed every head and method therefore meets the
    same tasks, and a learner that is saved and loaded needs no generator state.
    """
    key = (zlib.crc32(purpose.encode()), *counters)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
