"""Jobs on a Dask cluster. The workers need perdure installed, but no shared disk."""

import pickle
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from perdure.bench.dataset import Dataset
from perdure.bench.results import Run
from perdure.bench.runner import Job
from perdure.errors import PerdureError, import_extra

distributed = import_extra("distributed", "cluster")
cloudpickle = import_extra("cloudpickle", "cluster")

CONNECTION_SECONDS = 15


class _Datasets(distributed.WorkerPlugin):  # type: ignore[misc, name-defined]
    """The scheduler gives a plugin to each worker once, also to one that joins or restarts later.

    Scattered data, by contrast, is lost with the last worker that holds it.
    """

    def __init__(self, by_fingerprint: dict[str, Dataset]) -> None:
        self.by_fingerprint = by_fingerprint


def run_on_cluster(jobs: Sequence[Job], address: str) -> Iterator[Run]:
    """Yield each job's run as it ends. Dask repeats the jobs of a worker that dies."""
    try:
        client = distributed.Client(address, timeout=CONNECTION_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PerdureError(f"No Dask scheduler answers at {address}: {error}") from error
    plugin = f"perdure-{uuid.uuid4().hex}"
    datasets = {job.setting.dataset.fingerprint: job.setting.dataset for job in jobs}
    with client:
        client.register_plugin(_Datasets(datasets), name=plugin)
        try:
            futures = [client.submit(_run, *_without_data(job), plugin, pure=False) for job in jobs]
            for future in distributed.as_completed(futures, loop=client.loop):
                yield future.result()
        except distributed.KilledWorker as error:
            raise PerdureError(
                "One job killed every worker that tried it, which usually means too little "
                "memory. Finished runs are saved."
            ) from error
        finally:
            client.unregister_worker_plugin(plugin)


def _without_data(job: Job) -> tuple[bytes, str]:
    setting, nothing = job.setting, np.empty(0)
    hollow = replace(setting, dataset=Dataset("", nothing, nothing, nothing, nothing))
    # As bytes, since Dask would look inside a dataclass for tasks to run.
    packed = cloudpickle.dumps(replace(job, setting=hollow))
    return packed, setting.dataset.fingerprint


def _run(packed: bytes, fingerprint: str, plugin: str) -> Run:
    job: Job = pickle.loads(packed)
    dataset = distributed.get_worker().plugins[plugin].by_fingerprint[fingerprint]
    return replace(job, setting=replace(job.setting, dataset=dataset)).run()
