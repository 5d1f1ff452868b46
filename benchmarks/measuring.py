"""What the speed benchmarks share. Times are the process's own, which other load disturbs less."""

import platform
import re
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


def _from_linux(file: str, pattern: str) -> str | None:
    found = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return found[1] if found else None


def peak_megabytes() -> float:
    """Linux only. getrusage would also count the process that started this one."""
    return float(_from_linux("/proc/self/status", r"VmHWM:\s*(\d+)") or "nan") / 1000


def processor() -> str:
    name = _from_linux("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def matrix_product_peak(multiply: Callable[..., object] = torch.bmm) -> float:
    """The best float32 rate of large products on one thread, in operations per second."""
    a, b = torch.randn(2, 1, 1024, 1024)
    return 2 * 1024**3 / min(seconds(lambda: multiply(a, b.mT)) for _ in range(15))


class Peaks:
    """The peak of PyTorch's own product, and of perdure's, which may go through oneDNN."""

    def __init__(self) -> None:
        from perdure.learners.neural.fast.kernels import (
            product,
        )  # Avalanche's environment has no perdure.

        self.rates = matrix_product_peak(), matrix_product_peak(product)
        print(
            f"{processor()}, PyTorch {torch.__version__}. On one thread, matrix products peak at "
            f"{self.rates[0] / 1e9:.0f} GFLOP/s by torch.bmm, and at {self.rates[1] / 1e9:.0f} by "
            "perdure's route."
        )

    def shares(self, rate: float) -> str:
        return " and ".join(f"{rate / peak:.0%}" for peak in self.rates) + " of the peaks"


def step_operations(features: int, hidden: int, entry: int, classes: int, rows: int) -> int:
    """The products that an SGD step needs: two for the entry layer, and three for each other."""
    return 2 * rows * (2 * features * entry + 3 * hidden * (hidden + classes))
