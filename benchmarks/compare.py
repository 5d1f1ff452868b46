"""Perdure, Avalanche and a plain PyTorch loop on the same Permuted MNIST, on one thread each.

    python benchmarks/compare.py [--data mnist] [--avalanche PYTHON]

Without --avalanche, Avalanche is installed into build/avalanche first. The other two train seed
0, from perdure's own initial weights and on its rows in its order. Perdure trains ten seeds, and
its times are per seed. All three evaluate the final row of the accuracy matrix.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import torch
from measuring import Peaks, step_operations

import perdure
from perdure.bench.scenario import Scenario
from perdure.bench.sequence import TaskSequence
from perdure.learners.gradient import GradientLearner

HERE = Path(__file__).parent
METHODS = ("naive", "replay", "ewc", "gem")


def avalanche_python() -> str:
    folder = HERE.parent / "build" / "avalanche"
    python = str(folder / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not folder.exists():
        venv.create(folder, with_pip=True)
    wanted = ["avalanche-lib==0.6.0", "quadprog", f"torch=={torch.__version__.partition('+')[0]}"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
    return python


def save_seed_0(data: str, tasks: int, path: Path) -> None:
    dataset = perdure.load_dataset(data)
    sequence = TaskSequence(Scenario("permuted", tasks=tasks), dataset, [0])
    network = GradientLearner("mlp", dataset.n_features, dataset.n_classes).network
    batches = []
    for network.task in range(tasks):
        task = sequence.task(network.task)
        batches.append(network.sample(task, task.size))
    mean, deviation = dataset.pixel_statistics
    np.savez(
        path,
        *(weights[0] for weights in network.parameters.values()),
        x=torch.cat([batch.x for batch in batches]),
        y=torch.cat([batch.y for batch in batches]),
        x_test=(dataset.x_test - mean) / deviation,
        y_test=dataset.y_test,
        columns=sequence.views[:, 0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--tasks", type=int, default=20)
    parser.add_argument("--avalanche", help="a Python that has avalanche-lib and quadprog")
    parser.add_argument("--method", action="append", choices=METHODS)
    options = parser.parse_args()
    pythons = {"avalanche": options.avalanche or avalanche_python()}
    torch.set_num_threads(1)
    peaks = Peaks()
    print("method  contender  ACC, seed 0  µs/step  µs/example  peak MB  perdure's lead")
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "seed0.npz"
        save_seed_0(options.data, options.tasks, saved)
        for method in options.method or METHODS:
            ours: dict[str, float] = {}
            for name in ("perdure", "avalanche", *["plain"] * (method == "naive")):
                given = [options.data, str(options.tasks)] if name == "perdure" else [str(saved)]
                script = str(HERE / "contenders.py")
                answer = subprocess.run(
                    [pythons.get(name, sys.executable), script, name, method, *given],
                    env=os.environ | {"OMP_NUM_THREADS": "1"},
                    stdout=subprocess.PIPE,
                    check=True,
                )
                found = json.loads(answer.stdout.splitlines()[-1])
                ours = ours or found
                leads = [found[time] / ours[time] for time in ("step", "example")]
                remark = "{:.1f} in training, {:.1f} in evaluation".format(*leads)
                if name == "perdure":
                    rate = step_operations(784, 100, 100, 10, 10) / found["step"]
                    remark = f"({peaks.shares(rate)})" * (method == "naive")
                print(
                    f"{method:<8}{name:<10}{found['acc']:12.1f}{found['step'] * 1e6:9.0f}"
                    f"{found['example'] * 1e6:12.1f}{found['megabytes']:9.0f}  {remark}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
