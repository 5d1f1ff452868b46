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


def matrix_product_peak(multiply: Callable[..., object] = torch.bmm) -> float:
    """The best float32 rate of large products on one thread, in operations per second."""
    a, b = torch.randn(2, 1, 1024, 1024)
    return 2 * 1024**3 / min(seconds(lambda: multiply(a, b.mT)) for _ in range(15))


class Peaks:
    """The peak of PyTorch's own product, and of perdure's, which may go through oneDNN."""

    def __init__(self) -> None:
        from perdure.learners.neural.fast.products import (
            product,
        )  # Avalanche's environment has no perdure.

        self.rates = matrix_product_peak(), matrix_product_peak(product)
        print(
            f"On one thread, matrix products peak at {self.rates[0] / 1e9:.0f} GFLOP/s by "
            f"torch.bmm, and at {self.rates[1] / 1e9:.0f} by perdure's route."
        )

    def shares(self, rate: float) -> str:
        return " and ".join(f"{rate / peak:.0%}" for peak in self.rates) + " of the peaks"


def step_operations(features: int, hidden: int, entry: int, classes: int, rows: int) -> int:
    """The products that an SGD step needs: two for the entry layer, and three for each other."""
    return 2 * rows * (2 * features * entry + 3 * hidden * (hidden + classes))
