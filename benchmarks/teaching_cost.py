"""What `exact` costs apart from any encoder: intake, a full solve, and 1,000 corrections.

    OMP_NUM_THREADS=1 python benchmarks/teaching_cost.py

Times are CPU seconds of the answering thread. As in the service, fresh solves run in another. The
rows are made up, with Banking77's shape or a small table's.
"""

import time
from collections.abc import Callable

import numpy as np

from perdure.features import Block
from perdure.learners.base import Examples, Problem
from perdure.learners.registry import learner_settings

CORRECTIONS = 1_000
EMBEDDING = Problem(384, blocks=(Block("embedding", 384),))


def seconds(job: Callable[..., object], *arguments: object) -> float:
    start = time.thread_time()
    job(*arguments)
    return time.thread_time() - start


def measure(title: str, problem: Problem, classes: int, rows: int, spread: float) -> None:
    random = np.random.default_rng(0)
    y = random.integers(classes, size=rows + CORRECTIONS)
    centres = random.normal(size=(classes, problem.n_features))
    x = random.normal(centres[y], spread)
    learner = learner_settings("exact").for_new_model(problem).learner(problem)
    if learner.reads_names:
        learner.describe(np.arange(classes), random.normal(centres, spread), classes)
    intake = seconds(learner.teach, [Examples(x[:rows], y[:rows], classes)])
    solve = seconds(learner.logits, x[:1])
    learner.stay_ready()
    answer = np.median([seconds(learner.logits, x[[row]]) for row in range(100)])

    def correct(row: int) -> None:
        nonlocal learner
        learner = learner.fork()
        learner.teach([Examples(x[[row]], y[[row]], classes)])
        learner.logits(x[[row]])

    spent = 1e3 * np.array([seconds(correct, row) for row in range(rows, len(y))])
    print(
        f"{title}, {rows:,} rows: {rows / intake:,.0f} rows/s, a solve {solve:.2f} s, an answer "
        f"{1e3 * answer:.1f} ms. A correction and an answer: median {np.median(spent):.0f} ms, "
        f"mean {spent.mean():.0f}, worst {spent.max():.0f}.",
        flush=True,
    )


if __name__ == "__main__":
    measure("384 features, 77 classes", EMBEDDING, 77, 10_000, 2)
    measure("384 features, 77 classes", EMBEDDING, 77, 1_540, 2)
    measure("8 columns, 5 classes", Problem(8, blocks=(Block("numbers", 8),)), 5, 3_000, 1)
