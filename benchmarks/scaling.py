"""How a sweep's time grows with its tasks and falls with its jobs, and what stacking saves.

python benchmarks/scaling.py [--data mnist] [--only PART]

Run it on an idle machine.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial

from measuring import seconds

import perdure


def by_tasks(experiment: perdure.Experiment) -> None:
    for method in ("naive", "joint", "ewc", "er", "hat:freeze=0.5"):
        few, many = (replace(experiment, heads="mlp", methods=method, tasks=n) for n in (5, 50))
        before, long, after = (seconds(partial(perdure.run, e, jobs=1)) for e in (few, many, few))
        ratio = 2 * long / (before + after)
        print(f"{method}: 50 tasks take {long:.1f} s, {ratio:.1f} times as long as 5", flush=True)


def ratio_of(one: perdure.Experiment, other: perdure.Experiment) -> str:
    """The first's time over the second's, in three alternating rounds."""
    ratios = [
        seconds(partial(perdure.run, one, jobs=1)) / seconds(partial(perdure.run, other, jobs=1))
        for _ in range(3)
    ]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def by_class_order(experiment: perdure.Experiment) -> None:
    shuffled = perdure.Experiment("split", data=experiment.data, heads="mlp")
    ratio = ratio_of(shuffled, replace(shuffled, class_order="sorted"))
    print(f"The shuffled split, whose seeds' tasks differ in size, over the sorted one: {ratio}")


def by_rates(experiment: perdure.Experiment) -> None:
    one = replace(experiment, heads="mlp", seeds=2)
    ratio = ratio_of(replace(one, lr=[0.001, 0.003, 0.01, 0.02, 0.03]), one)
    print(f"Five learning rates over one, with two seeds each: {ratio}")


def by_jobs(experiment: perdure.Experiment) -> None:
    """By the clock, with the workers' start counted."""
    sweep, took = replace(experiment, heads=["hcn+lwn", "mlp"], lr=[0.003, 0.01, 0.03]), []
    for jobs in (1, 2):
        started = time.perf_counter()
        perdure.run(sweep, jobs=jobs)
        took.append(time.perf_counter() - started)
    print(f"One job takes {took[0]:.0f} s. Two give {took[0] / took[1]:.2f} times its throughput.")


if __name__ == "__main__":
    parts = {"tasks": by_tasks, "order": by_class_order, "rates": by_rates, "jobs": by_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    permuted = perdure.Experiment("permuted", data=perdure.load_dataset(options.data))
    perdure.run(replace(permuted, tasks=1, seeds=1), jobs=1)  # Imports, and the data's statistics.
    for name in [options.only] if options.only else parts:
        parts[name](permuted)
