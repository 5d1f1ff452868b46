"""Jobs on this machine's cores."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import joblib

from perdure.bench.results import Run
from perdure.bench.runner import Job


def run_locally(
    jobs: Sequence[Job], processes: int, on_progress: Callable[[Job, float], None]
) -> Iterator[Run]:
    """Yield each job's run as it ends. `on_progress` hears of the share done within a job."""
    if min(processes, len(jobs)) <= 1:
        for job in jobs:
            yield job.run(lambda share, job=job: on_progress(job, share))  # type: ignore[misc]
        return
    # joblib writes each large array once, and every worker maps that one copy into its memory.
    with joblib.parallel_config("loky", inner_max_num_threads=1, mmap_mode="c"):
        parallel = joblib.Parallel(
            min(processes, len(jobs)), batch_size=1, return_as="generator_unordered"
        )
    yield from parallel(joblib.delayed(_run_in_worker)(job, os.getpid()) for job in jobs)


def all_cores() -> int:
    """The cores that this process may use, within any container's or scheduler's limit."""
    return int(joblib.cpu_count())


def _run_in_worker(job: Job, caller: int) -> Run:
    _exit_with(caller)
    return job.run()


@cache
def _exit_with(caller: int) -> None:
    """A killed sweep cannot stop its workers, so each one watches for being orphaned."""

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(0.5)
        os._exit(1)

    # On Windows a launcher can stand in between, and inside another pool a job runs in place.
    if os.name == "posix" and os.getpid() != caller:
        threading.Thread(target=watch, daemon=True).start()
