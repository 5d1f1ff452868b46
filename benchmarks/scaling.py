"""How a sweep's time grows with its tasks and falls with its jobs. Run it on an idle machine.

python benchmarks/scaling.py [--data mnist]
"""

import argparse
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


def by_jobs(experiment: perdure.Experiment) -> None:
    """By the clock, with the workers' start counted."""
    sweep, took = replace(experiment, heads=["hcn+lwn", "mlp"], lr=[0.003, 0.01, 0.03]), []
    for jobs in (1, 2):
        started = time.perf_counter()
        perdure.run(sweep, jobs=jobs)
        took.append(time.perf_counter() - started)
    print(f"One job takes {took[0]:.0f} s. Two give {took[0] / took[1]:.2f} times its throughput.")


if __name__ == "__main__":
    parts = {"tasks": by_tasks, "jobs": by_jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    permuted = perdure.Experiment("permuted", data=perdure.load_dataset(options.data))
    perdure.run(replace(permuted, tasks=1, seeds=1), jobs=1)  # Imports, and the data's statistics.
    for name in [options.only] if options.only else parts:
        parts[name](permuted)
