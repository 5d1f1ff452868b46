"""A training step of hcn+lwn against a plain PyTorch loop, on one thread.

python benchmarks/steps.py
"""

import statistics
from functools import partial

import torch
from measuring import Peaks, seconds, step_operations
from plain import PlainHead, train

from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.task import Task

HEAD, CLASSES, BATCH, ROWS, ROUNDS = "hcn+lwn", 10, 10, 1000, 15


def compare(features: int, hidden: int, peaks: Peaks) -> None:
    x, y = torch.randn(ROWS, features), torch.randint(CLASSES, (ROWS,))
    batches = list(zip(x.split(BATCH), y.split(BATCH), strict=True))
    plain = PlainHead(HEAD, features, CLASSES, hidden)
    contenders = {0: partial(train, plain, batches, 0.01)}
    for seeds in (1, 10):
        spec = HeadSpec.parse(HEAD, hidden=hidden)
        learner = GradientLearner(spec, features, CLASSES, seeds=range(seeds))
        task = Task(y.expand(seeds, -1), partial(torch.nn.functional.embedding, weight=x))
        contenders[seeds] = partial(learner.learn, task)
    # Turn by turn, so that a change in the machine's speed meets all of them alike.
    rounds = [{seeds: seconds(work) for seeds, work in contenders.items()} for _ in range(ROUNDS)]
    operations = step_operations(features, hidden, 2 * hidden, CLASSES, BATCH)
    for seeds in contenders:
        step = statistics.median(one[seeds] for one in rounds) / max(seeds, 1) / len(batches)
        lead = statistics.median(one[0] / one[seeds] for one in rounds) * max(seeds, 1)
        name = {0: "plain loop", 1: "perdure, one seed", 10: "perdure, ten seeds"}[seeds]
        print(
            f"{features:>5} × {hidden}  {name:<20}{step * 1e6:6.0f} µs per step and seed"
            f"{lead:6.1f} times as fast  {peaks.shares(operations / step)}"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    peaks = Peaks()
    compare(784, 100, peaks)
    compare(2048, 400, peaks)
