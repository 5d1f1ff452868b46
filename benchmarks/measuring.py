"""What the speed benchmarks share. Times are the process's own, which other load disturbs less."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

# The plain loop that is timed is the one that the tests hold the fast path to.
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def matrix_product_peak() -> float:
    """The best float32 rate of large products on one thread, in operations per second."""
    a, b, out = torch.randn(3, 1024, 1024)
    return 2 * 1024**3 / min(seconds(lambda: torch.mm(a, b, out=out)) for _ in range(15))


def step_operations(features: int, hidden: int, entry: int, classes: int, rows: int) -> int:
    """The products that an SGD step needs: two for the entry layer, and three for each other."""
    return 2 * rows * (2 * features * entry + 3 * hidden * (hidden + classes))
