"""What `exact` costs: its intake against the machine's peak, and a small lesson against a Cholesky.

    OMP_NUM_THREADS=1 python benchmarks/teaching_cost.py [--million]

Times are the best of a few in CPU seconds. The million examples are 1,000 taught and merged with
themselves, which leaves the sums of a million; `--million` teaches them one by one instead.
"""

import argparse
import copy
import time
from collections.abc import Callable

import numpy as np
import torch

from perdure.estimator import ContinualClassifier
from perdure.learners.analytic.random_layer import carried, default_width

FEATURES, CLASSES = 384, 77
WIDTH = default_width(FEATURES)
SIZE = WIDTH + carried(FEATURES)
random = np.random.default_rng(0)
centres = random.normal(size=(CLASSES, FEATURES))


def examples(count: int) -> tuple[np.ndarray, np.ndarray]:
    y = random.integers(CLASSES, size=count)
    return (centres[y] + 2 * random.normal(size=(count, FEATURES))).astype(np.float32), y


def best_seconds(jobs: list[Callable[[], object]], repeats: int = 3) -> list[float]:
    """The jobs take turns, so that a busy spell of the machine falls on all of them."""
    seconds = np.zeros((repeats, len(jobs)))
    for repeat, position in np.ndindex(seconds.shape):
        start = time.process_time()
        jobs[position]()
        seconds[repeat, position] = time.process_time() - start
    return list(seconds.min(0))


def intake(rows: int = 4096, side: int = 3072) -> None:
    x, y = examples(rows)
    taught, single = ContinualClassifier().fit(*examples(10)), torch.ones(side, side)
    double = single.double()
    seconds, *products = best_seconds(
        [
            lambda: copy.copy(taught).partial_fit(x, y),
            lambda: single @ single,
            lambda: double @ double,
        ]
    )
    peak32, peak64 = (2 * side**3 / spent / 1e9 for spent in products)
    # The random layer, and the lower triangle of φφᵀ. Nothing above the diagonal is counted.
    rate = rows * (2 * FEATURES * WIDTH + SIZE * (SIZE + 1)) / seconds / 1e9
    print(f"Matrix products peak at {peak64:.1f} GFLOP/s in float64 and {peak32:.1f} in float32.")
    print(f"partial_fit takes in {rows / seconds:,.0f} examples/s: {rate:.1f} GFLOP/s in float64,")
    print(f"  {rate / peak64:.0%} of the float64 peak and {rate / peak32:.0%} of the float32 peak.")


def small_lesson(one_by_one: bool) -> None:
    thousand = ContinualClassifier().fit(*examples(1000))
    million = copy.copy(thousand)
    if one_by_one:
        for _ in range(100):
            million.partial_fit(*examples(9990))
    else:
        million.merge(*[thousand] * 999, force=True)
    x, y = examples(5)
    matrix = torch.eye(SIZE, dtype=torch.float64) + 1 / SIZE
    first, last, cholesky = best_seconds(
        [
            lambda: copy.copy(thousand).partial_fit(x, y).predict(x),
            lambda: copy.copy(million).partial_fit(x, y).predict(x),
            lambda: torch.linalg.cholesky(matrix),
        ]
    )
    print(f"One Cholesky factorisation of {SIZE:,} × {SIZE:,} takes {cholesky:.2f} s.")
    for classifier, seconds in ((thousand, first), (million, last)):
        print(
            f"Five examples and a prediction, after {classifier.class_count_.sum():,}: "
            f"{seconds:.2f} s, or {seconds / cholesky:.2f} factorisations."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--million", action="store_true")
    one_by_one = parser.parse_args().million
    intake()
    small_lesson(one_by_one)
