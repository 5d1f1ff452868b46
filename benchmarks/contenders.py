"""One contender of compare.py, in a process of its own. It prints its figures as JSON."""

import json
import re
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import seconds
from plain import PlainHead, train
from torch import nn

BATCH, RATE, MEMORY, SEEDS, STRENGTH, EVALUATION_ROWS = 10, 0.01, 50, 10, 3.0, 1000
Figures = dict[str, float]


def run_perdure(method: str, data: str, tasks: str) -> Figures:
    import perdure
    from perdure.bench.sequence import TaskSequence

    methods = {"replay": f"er:memory={MEMORY},average=pooled", "gem": f"gem:memory={MEMORY}"}
    experiment = perdure.Experiment(
        "permuted", data=data, tasks=int(tasks), heads="mlp", methods=methods.get(method, method)
    )
    (setting,) = experiment.settings(perdure.load_dataset(data))
    _ = setting.dataset.pixel_statistics
    training, testing, accuracy, n = 0.0, 0.0, [], int(tasks)
    for stack in setting.stacks(range(SEEDS)):
        sequence = TaskSequence(setting.scenario, setting.dataset, stack)
        learner = setting.learner(sequence, stack, "cpu")
        started = time.process_time()
        for task in range(n):
            learner.learn(sequence.task(task))
        trained = time.process_time()
        accuracy += [sequence.accuracy(learner, task, n) for task in range(n)]
        training, testing = training + trained - started, testing + time.process_time() - trained
    steps = n * (setting.scenario.examples or 0) / BATCH
    return {
        "acc": float(np.mean([by_seed[0] for by_seed in accuracy[:n]])),
        "step": training / SEEDS / steps,
        "example": testing / SEEDS / n / len(setting.dataset.y_test),
    }


def run_other(prepare: Callable[..., Any], method: str, path: str) -> Figures:
    """`prepare` gives the functions that learn and test a task. Only those calls are timed."""
    saved = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    model = PlainHead("mlp", 784, 10, 100)
    for n, parameter in enumerate(model.parameters()):
        parameter.data.copy_(saved[f"arr_{n}"])
    torch.empty(31 << 20, dtype=torch.uint8)  # The same help with memory that perdure gives itself.
    torch.optim.SGD(model.parameters(), RATE).step()  # Its first use spends seconds on imports.
    tests = [(saved["x_test"][:, columns], saved["y_test"]) for columns in saved["columns"]]
    learn, test = prepare(model, method, list(zip(saved["x"], saved["y"], strict=True)), tests)
    accuracy: list[float] = []
    training = seconds(lambda: [learn(task) for task in range(len(tests))])
    testing = seconds(lambda: accuracy.extend(test(task) for task in range(len(tests))))
    return {
        "acc": 100 * float(np.mean(accuracy)),
        "step": training / saved["y"].numel() * BATCH,
        "example": testing / len(tests) / len(saved["y_test"]),
    }


def prepare_plain(model: nn.Module, method: str, tasks: list[Any], tests: list[Any]) -> Any:
    def learn(task: int) -> None:
        train(model, zip(*(part.split(BATCH) for part in tasks[task]), strict=True), RATE)

    @torch.no_grad()
    def test(task: int) -> float:
        x, y = tests[task]
        answers = torch.cat([model(rows).argmax(1) for rows in x.split(EVALUATION_ROWS)])
        return float((answers == y).float().mean())

    return learn, test


def prepare_avalanche(model: nn.Module, method: str, tasks: list[Any], tests: list[Any]) -> Any:
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.training import EWC, GEM, Naive, Replay
    from avalanche.training.plugins import EvaluationPlugin

    warnings.showwarning = lambda *_, **__: None  # It warns of its own deprecated calls.
    benchmark = benchmark_from_datasets(
        train=[dataset(*task, task_labels=0) for task in tasks],
        test=[dataset(*task, task_labels=0) for task in tests],
    )
    kind, settings = {
        "naive": (Naive, {}),
        "replay": (Replay, {"mem_size": MEMORY * len(tasks)}),
        "ewc": (EWC, {"ewc_lambda": STRENGTH}),
        "gem": (GEM, {"patterns_per_exp": MEMORY, "memory_strength": 0.5}),
    }[method]
    strategy = kind(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH,
        eval_mb_size=EVALUATION_ROWS,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
        **settings,
    )

    def test(task: int) -> float:
        (accuracy,) = strategy.eval(benchmark.test_stream[task]).values()
        return float(accuracy)

    return lambda task: strategy.train(benchmark.train_stream[task], shuffle=False), test


def peak_megabytes() -> float:
    """Linux only. getrusage would also count the process that started this one."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else "")
    return int(found[1]) / 1000 if found else float("nan")


if __name__ == "__main__":
    torch.set_num_threads(1)
    runners: dict[str, Callable[..., Figures]] = {
        "perdure": run_perdure,
        "plain": partial(run_other, prepare_plain),
        "avalanche": partial(run_other, prepare_avalanche),
    }
    print(json.dumps(runners[sys.argv[1]](*sys.argv[2:]) | {"megabytes": peak_megabytes()}))
