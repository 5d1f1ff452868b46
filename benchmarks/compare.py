"""Perdure, Avalanche and a plain PyTorch loop on the same streams of MNIST, on one thread each.

    python benchmarks/compare.py [--data mnist] [--avalanche PYTHON] [--method NAME ...]

Without --avalanche, Avalanche is installed into build/avalanche first. The contenders take turns
over several rounds. In round n the rivals train seed n, from perdure's own initial weights and on
its rows in its order, and perdure trains that seed alone and then ten seeds together. Times are
medians over the rounds, and per seed. Accuracies are means over the seeds that all have trained.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contenders import BATCH
from measuring import Peaks, peak_megabytes, seconds, step_operations
from their_forms import THEIR_FORMS

import perdure
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.learners.base import LearnerSettings, Problem
from perdure.learners.gradient import GradientLearner
from perdure.learners.registry import learner_settings

HERE = Path(__file__).parent
SEEDS, TEST_ROWS = 10, 2500
Figures = dict[str, float]
STREAMS = {
    "permuted-20": Scenario("permuted", tasks=20),
    "permuted-5": Scenario("permuted", tasks=5),
    "split": Scenario("split", "class", examples=1000, masking=False, class_order="sorted"),
}


@dataclass(frozen=True)
class Case:
    """A method as perdure names it, and Avalanche's strategy with the same settings."""

    stream: str
    method: str | perdure.Method
    strategy: str
    settings: dict[str, Any] = field(default_factory=dict)
    optimizer: str = "sgd"
    lr: float = 0.01


MEMORY = {"mem_size": 500, "batch_size_mem": 10}
CASES = {
    "naive": Case("permuted-20", "naive", "Naive"),
    "naive-adam": Case("permuted-5", "naive", "Naive", optimizer="adam", lr=0.001),
    "er": Case(
        "permuted-20",
        "er:memory=1000,policy=task-balanced,average=pooled",
        "Replay",
        {"mem_size": 1000},
    ),
    "ewc": Case("permuted-20", "ewc:strength=3", "EWC", {"ewc_lambda": 3}),
    "gem": Case(
        "permuted-20", "gem:memory=50", "GEM", {"patterns_per_exp": 50, "memory_strength": 0.5}
    ),
    "online-ewc": Case(
        "permuted-5",
        "ewc:strength=3,decay=0.9",
        "EWC",
        {"ewc_lambda": 3, "mode": "online", "decay_factor": 0.9},
    ),
    "agem": Case(
        "permuted-5",
        "agem:memory=100,replay=60,policy=per-task",
        "AGEM",
        {"patterns_per_exp": 100, "sample_size": 60},
    ),
    # Avalanche halves SI's penalty, and leaves T² out of LwF's.
    "si": Case(
        "permuted-5", "si:strength=0.05", "SynapticIntelligence", {"si_lambda": 0.1, "eps": 0.1}
    ),
    "mas": Case("permuted-5", "mas:strength=0.01", "MAS", {"lambda_reg": 0.01}),
    "lwf": Case("permuted-5", "lwf:strength=0.25", "LwF", {"alpha": 1, "temperature": 2}),
    "der": Case("split", "der", "DER", MEMORY | {"alpha": 0.5, "beta": 0.5}),
    "er-ace": Case("split", "er-ace", "ER_ACE", MEMORY),
    "mir": Case("split", "mir:candidates=50", "MIR", MEMORY | {"subsample": 50}),
    "gdumb": Case("split", "gdumb:epochs=5", "GDumb", {"mem_size": 500, "train_epochs": 5}),
    "icarl": Case(
        "split",
        "icarl",
        "ICaRL",
        {"memory_size": 500, "buffer_transform": None, "fixed_memory": True},
    ),
}


def avalanche_python() -> str:
    folder = HERE.parent / "build" / "avalanche"
    python = str(folder / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    wanted = ["avalanche-lib==0.6.0", "quadprog", f"torch=={torch.__version__.partition('+')[0]}"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
    return python


@contextmanager
def rival(name: str, python: str) -> Iterator[Callable[[dict[str, Any]], Figures]]:
    """Start a contender's process, and give the function that asks it for a run."""
    command = [python, str(HERE / "contenders.py"), name]
    pipe, one_thread = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=one_thread) as process:

        def ask(request: dict[str, Any]) -> Figures:
            assert process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            figures: Figures = json.loads(process.stdout.readline())
            return figures

        yield ask


def with_fewer_tests(data: perdure.Dataset) -> perdure.Dataset:
    """The pixels stay bytes, as in any run. Reading `x_train` would turn them into floats."""
    x_train, x_test = data.stored("train"), data.stored("test")[:TEST_ROWS]
    return replace(data, x_train=x_train, x_test=x_test, y_test=data.y_test[:TEST_ROWS])


def save_seed(scenario: Scenario, data: perdure.Dataset, seed: int, path: Path) -> None:
    sequence = TaskSequence(scenario, data, [seed])
    network = GradientLearner("mlp", data.n_features, data.n_classes, seeds=[seed]).network
    mean, deviation = data.pixel_statistics
    x_test, arrays = (data.x_test - mean) / deviation, {}
    for network.task in range(sequence.n_tasks):
        task, n = sequence.task(network.task), network.task
        rows, tested = network.sample(task, task.size), sequence.scenario.rows(data, seed, n).test
        columns = sequence.views[n, 0] if scenario.scenario == "permuted" else slice(None)
        arrays |= {f"x_train{n}": rows.x[0], f"y_train{n}": rows.y[0]}
        arrays |= {f"x_test{n}": x_test[tested][:, columns], f"y_test{n}": data.y_test[tested]}
    np.savez(path, *(weights[0] for weights in network.parameters.values()), **arrays)


def run_stack(settings: LearnerSettings, sequence: TaskSequence, problem: Problem) -> Figures:
    """Seconds in all for training and for testing, and the first seed's accuracy."""
    learner, tasks = settings.learner(problem), range(sequence.n_tasks)
    learner.scores(torch.zeros(1, problem.n_features))  # Nobody's time counts building a network.
    accuracy: list[np.ndarray] = []
    training = seconds(lambda: [learner.learn(sequence.task(n)) for n in tasks])
    testing = seconds(
        lambda: accuracy.extend(sequence.accuracy(learner, n, len(tasks)) for n in tasks)
    )
    return {"acc": float(np.mean(accuracy, 0)[0]), "training": training, "testing": testing}


def run_perdure(case: Case, data: perdure.Dataset, seeds: Sequence[int]) -> Figures:
    settings = learner_settings("mlp", method=case.method, optimizer=case.optimizer, lr=case.lr)
    problem, stream = Problem(data.n_features, data.n_classes), STREAMS[case.stream].resolved(data)
    size = settings.seeds_per_stack(problem)
    stacks = [tuple(seeds[start : start + size]) for start in range(0, len(seeds), size)]
    runs = [
        run_stack(settings, TaskSequence(stream, data, s), replace(problem, seeds=s))
        for s in stacks
    ]
    rows = [stream.rows(data, 0, task) for task in range(stream.tasks or 0)]
    trained, tested = sum(len(one.train) for one in rows), sum(len(one.test) for one in rows)
    return {
        "acc": runs[0]["acc"],
        "step": sum(run["training"] for run in runs) / len(seeds) / trained * BATCH,
        "example": sum(run["testing"] for run in runs) / len(seeds) / tested,
        "megabytes": peak_megabytes(),
    }


def report(name: str, rounds: list[dict[str, Figures]], peaks: Peaks) -> None:
    def lead(who: str, over: str, time: str) -> str:
        ratios = [one[over][time] / one[who][time] for one in rounds]
        return f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"

    print(f"\n{name}, on {CASES[name].stream}")
    for who in rounds[0]:
        step, example = (statistics.median(r[who][t] for r in rounds) for t in ("step", "example"))
        accuracy = [one[who]["acc"] for one in rounds]
        line = f"  {who:<10}{step * 1e6:7.0f} µs a step{example * 1e6:6.1f} µs an example"
        if who != "ten seeds":
            line += f"  ACC {np.mean(accuracy):.1f} ({min(accuracy):.1f} to {max(accuracy):.1f})"
        elif name == "naive":
            line += f"  {peaks.shares(step_operations(784, 100, 100, 10, BATCH) / step)}"
        print(line)
    for over in rounds[0].keys() & {"avalanche", "plain"}:
        for who in ("one seed", "ten seeds"):
            leads = (lead(who, over, time) for time in ("step", "example"))
            print("  {} over {}: training {}, evaluation {}".format(who, over, *leads), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avalanche", help="a Python that has avalanche-lib and quadprog")
    parser.add_argument("--method", action="append", choices=CASES)
    options = parser.parse_args()
    torch.set_num_threads(1)
    data, peaks = with_fewer_tests(perdure.load_dataset(options.data)), Peaks()
    with (
        rival("avalanche", options.avalanche or avalanche_python()) as avalanche,
        rival("plain", sys.executable) as plain,
        tempfile.TemporaryDirectory() as folder,
    ):
        most: Figures = {}
        for name in options.method or CASES:
            case, path, rounds = CASES[name], Path(folder) / "seed.npz", []
            for seed in range(options.rounds):
                save_seed(STREAMS[case.stream], data, seed, path)
                request = vars(case) | {"seed": seed, "path": str(path)}
                found = {
                    "one seed": run_perdure(case, data, [seed]),
                    "avalanche": avalanche(request),
                }
                found["ten seeds"] = run_perdure(case, data, range(SEEDS))
                rounds.append(found | ({"plain": plain(request)} if case.method == "naive" else {}))
            report(name, rounds, peaks)
            if name in THEIR_FORMS:
                theirs = replace(case, method=THEIR_FORMS[name])
                each = [run_perdure(theirs, data, [seed])["acc"] for seed in range(options.rounds)]
                print(
                    f"  perdure, changed to Avalanche's form: ACC {np.mean(each):.1f}", flush=True
                )
            most |= {who: figures["megabytes"] for who, figures in rounds[-1].items()}
    del most["one seed"]
    print("\nPeak memory:", ", ".join(f"{who} {size:.0f} MB" for who, size in most.items()))


if __name__ == "__main__":
    main()
