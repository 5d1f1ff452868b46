"""What each part of the fast path gains: a step's time without it, over its time with it.

    python benchmarks/tricks.py

It trains mlp at batch 10, on one thread, with and without each part in turn.
"""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from measuring import processor, seconds

from perdure.learners.gradient import GradientLearner
from perdure.learners.neural.engine import Engine
from perdure.learners.neural.fast import kernels
from perdure.learners.neural.fast.engine import FastEngine
from perdure.network import Network
from perdure.task import Task

CLASSES, ROUNDS = 10, 5
SIZES = {(784, 100): 500, (2048, 400): 100}
"""(features, hidden), and the rows of a timed task."""


def reverting(name: str, base: type = Engine) -> Callable[[], AbstractContextManager[object]]:
    return partial(patch.object, FastEngine, name, getattr(base, name))


@dataclass(frozen=True)
class Trick:
    """`without` switches it off, or else the settings `other` do."""

    without: Callable[[], AbstractContextManager[object]] = nullcontext
    settings: dict[str, Any] = field(default_factory=dict)
    other: dict[str, Any] = field(default_factory=dict)
    earlier_tasks: int = 1


TRICKS = {
    "the whole fast path": Trick(other={"fast": False}),
    "held updates": Trick(reverting("look_ahead")),
    "recording": Trick(reverting("step")),
    "a penalty in one pass": Trick(reverting("descend"), {"method": "l2"}),
    "fused Adam": Trick(reverting("descend"), {"optimizer": "adam", "lr": 1e-4}),
    "pinned rows": Trick(reverting("pin", Network), {"method": "gem:memory=50"}, earlier_tasks=8),
}
if kernels.USES_ONEDNN:
    TRICKS["oneDNN"] = Trick(partial(patch.object, kernels, "USES_ONEDNN", False))


def random_task(seeds: int, features: int, rows: int) -> Task:
    x, y = torch.randn(rows, features), torch.randint(CLASSES, (seeds, rows))
    return Task(y, partial(torch.nn.functional.embedding, weight=x))


def gain(trick: Trick, features: int, hidden: int, seeds: int) -> float:
    settings = {"hidden": hidden, "lr": 0.001} | trick.settings
    build = partial(GradientLearner, "mlp", features, CLASSES)
    one = build(**settings)
    seeds = min(seeds, one.settings.seeds_per_stack(one.problem))
    learners = [build(seeds=range(seeds), **settings | other) for other in ({}, trick.other)]
    task = random_task(seeds, features, SIZES[features, hidden])
    for learner in learners:
        for _ in range(trick.earlier_tasks):
            learner.learn(replace(random_task(seeds, features, 50), steps=1))
        learner.learn(replace(task, steps=10))
    if trick.earlier_tasks > 1:
        task = replace(task, steps=10)
    ratios = []
    for _ in range(ROUNDS):
        with trick.without():
            slower = seconds(partial(learners[1].learn, task))
        ratios.append(slower / seconds(partial(learners[0].learn, task)))
    return statistics.median(ratios)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{processor()}. For each size: one seed, and a full stack.")
    print(f"{'':<24}" + "".join(f"{f'{features} × {hidden}':>14}" for features, hidden in SIZES))
    for name, trick in TRICKS.items():
        gains = [gain(trick, *size, seeds) for size in SIZES for seeds in (1, 10)]
        print(f"{name:<24}" + "".join(f"{one:7.2f}" for one in gains), flush=True)
