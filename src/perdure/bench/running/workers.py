"""Jobs on this machine's cores."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import joblib
from joblib.externals.loky import get_reusable_executor

from perdure.bench.running.jobs import Job, Outcome


def run_locally(
    jobs: Sequence[Job], processes: int, on_progress: Callable[[Job, float], None]
) -> Iterator[tuple[int, list[Outcome]]]:
    """Yield each job's number and outcomes as it ends. `on_progress` hears of its share done."""
    if min(processes, len(jobs)) <= 1:
        for number, job in enumerate(jobs):
            yield number, job.run(partial(on_progress, job))
        return
    if any("code" in job.settings[0].description for job in jobs):
        # An earlier sweep's workers may have imported a user's module before it was edited.
        get_reusable_executor().shutdown()
    # joblib writes each large array once, and every worker maps that one copy into its memory.
    with joblib.parallel_config("loky", inner_max_num_threads=1, mmap_mode="c"):
        parallel = joblib.Parallel(
            min(processes, len(jobs)), batch_size=1, return_as="generator_unordered"
        )
    work = joblib.delayed(_run_in_worker)
    yield from parallel(work(number, job, os.getpid()) for number, job in enumerate(jobs))


def all_cores() -> int:
    """The cores that this process may use, within any container's or scheduler's limit."""
    return int(joblib.cpu_count())


def _run_in_worker(number: int, job: Job, caller: int) -> tuple[int, list[Outcome]]:
    _exit_with(caller)
    return number, job.run()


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
