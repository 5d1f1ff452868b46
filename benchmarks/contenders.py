"""A rival of compare.py, in a process of its own. It answers each line of JSON with its figures.

It runs in Avalanche's environment too, so it imports nothing of perdure.
"""

import json
import random
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from measuring import peak_megabytes, seconds
from torch import Tensor, nn

BATCH, EVALUATION_ROWS = 10, 1000
Rows = list[tuple[Tensor, Tensor]]
Calls = tuple[Callable[[int], object], Callable[[int], float]]


def run(prepare: Callable[..., Calls], path: str, request: dict[str, Any]) -> dict[str, float]:
    """`prepare` gives the functions that learn and test a task. Only those calls are timed."""
    saved = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    tasks = sum(name.startswith("y_test") for name in saved)
    train, tests = (
        [(saved[f"x_{part}{n}"], saved[f"y_{part}{n}"]) for n in range(tasks)]
        for part in ("train", "test")
    )
    body = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU())
    model = nn.Sequential(OrderedDict(body=body, last=nn.Linear(100, 10)))
    for n, parameter in enumerate(model.parameters()):
        parameter.data.copy_(saved[f"arr_{n}"])
    for seed in (random.seed, torch.manual_seed):
        seed(request["seed"])
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[request["optimizer"]]
    learn, test = prepare(model, kind(model.parameters(), request["lr"]), train, tests, request)
    accuracy: list[float] = []
    training = seconds(lambda: [learn(task) for task in range(tasks)])
    testing = seconds(lambda: accuracy.extend(test(task) for task in range(tasks)))
    return {
        "acc": 100 * float(np.mean(accuracy)),
        "step": training / sum(len(y) for _, y in train) * BATCH,
        "example": testing / sum(len(y) for _, y in tests),
        "megabytes": peak_megabytes(),
    }


def plain(model: Any, optimizer: Any, train: Rows, tests: Rows, request: dict[str, Any]) -> Calls:
    def learn(task: int) -> None:
        for x, y in zip(*(part.split(BATCH) for part in train[task]), strict=True):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()

    @torch.no_grad()
    def test(task: int) -> float:
        x, y = tests[task]
        answers = torch.cat([model(rows).argmax(1) for rows in x.split(EVALUATION_ROWS)])
        return float((answers == y).float().mean())

    return learn, test


def avalanche(
    model: Any, optimizer: Any, train: Rows, tests: Rows, request: dict[str, Any]
) -> Calls:
    from avalanche import training
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset
    from avalanche.evaluation.metrics import accuracy_metrics

    warnings.showwarning = lambda *_, **__: None  # It warns of its own deprecated calls.
    benchmark = benchmark_from_datasets(
        train=[dataset(*task, task_labels=0) for task in train],
        test=[dataset(*task, task_labels=0) for task in tests],
    )
    taught, tested = list(benchmark.train_stream), list(benchmark.test_stream)
    network = {"model": model, "criterion": nn.CrossEntropyLoss()}
    if request["strategy"] == "ICaRL":
        network = {"feature_extractor": model.body, "classifier": model.last}
        benchmark.n_classes_per_exp, benchmark.classes_order = [2] * 5, list(range(10))
        for experience in taught + tested:  # It expects what Avalanche's own split streams have.
            experience.benchmark = benchmark
            experience.classes_in_this_experience = sorted(experience.dataset.targets.uniques)
    strategy = getattr(training, request["strategy"])(
        optimizer=optimizer,
        train_mb_size=BATCH,
        eval_mb_size=EVALUATION_ROWS,
        evaluator=training.plugins.EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
        **network,
        **request["settings"],
    )
    # These two mix old rows into the task. The others take its rows in perdure's order.
    shuffle = request["strategy"] in ("ICaRL", "GDumb")

    def test(task: int) -> float:
        (accuracy,) = strategy.eval(tested[task]).values()
        return float(accuracy)

    return lambda task: strategy.train(taught[task], shuffle=shuffle), test


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.empty(31 << 20, dtype=torch.uint8)  # The same help with memory that perdure gives itself.
    torch.optim.SGD([torch.zeros(1)]).step()  # Its first use spends seconds on imports.
    for request in map(json.loads, sys.stdin):
        with redirect_stdout(sys.stderr):
            figures = run(
                {"plain": plain, "avalanche": avalanche}[sys.argv[1]], request["path"], request
            )
        print(json.dumps(figures), flush=True)
