"""Jobs on a Dask cluster. The workers need perdure installed, but no shared disk."""

import io
import pickle
import queue
import uuid
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from perdure.bench.data.dataset import Dataset
from perdure.bench.running import jobs as local
from perdure.bench.running.jobs import Job, Outcome
from perdure.errors import PerdureError, PerdureWarning, import_extra

distributed = import_extra("distributed", "cluster")
cloudpickle = import_extra("cloudpickle", "cluster")

CONNECTION_SECONDS = 15
PATIENCE_SECONDS = 3


class _Datasets(distributed.WorkerPlugin):  # type: ignore[misc, name-defined]
    """The scheduler gives a plugin to each worker once, also to one that joins or restarts later.

    Scattered data, by contrast, is lost with the last worker that holds it.
    """

    def __init__(self, by_fingerprint: dict[str, Dataset]) -> None:
        self.by_fingerprint = by_fingerprint


def run_on_cluster(jobs: Sequence[Job], address: str) -> Iterator[tuple[int, list[Outcome]]]:
    """Yield each job's number and outcomes as it ends. Dask repeats a dead worker's jobs."""
    try:
        client = distributed.Client(address, timeout=CONNECTION_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PerdureError(f"No Dask scheduler answers at {address}: {error}") from error
    plugin, algorithm = f"perdure-{uuid.uuid4().hex}", local.ALGORITHM_VERSION

    # Being nested, these two travel whole, and so run on a worker with any release or none.
    def require_same_algorithm() -> None:
        try:
            from perdure.bench.running.jobs import ALGORITHM_VERSION, Outcome  # noqa: F401
        except ImportError:
            raise ImportError("no perdure, or an older one") from None
        if algorithm != ALGORITHM_VERSION:
            raise ImportError(f"version {ALGORITHM_VERSION} of the algorithms, not {algorithm}")

    def checked(packed: bytes) -> bytes:
        require_same_algorithm()  # A worker can join at any time.
        from perdure.bench.running.cluster import run_packed

        return run_packed(packed, plugin)

    datasets = {one.dataset.fingerprint: one.dataset for job in jobs for one in job.settings}
    datasets = {key: dataset.in_memory() for key, dataset in datasets.items()}
    try:
        with client:
            client.run(require_same_algorithm)
            client.register_plugin(_Datasets(datasets), name=plugin)
            try:
                futures = [client.submit(checked, _packed(job), pure=False) for job in jobs]
                yield from _as_they_end(futures, client, address)
            finally:
                client.unregister_worker_plugin(plugin)
    except ImportError as error:
        raise PerdureError(
            f"A worker of {address} cannot do this work ({error}). Give every worker the perdure "
            "that is installed here, and any module of your own."
        ) from error
    except distributed.KilledWorker as error:
        raise PerdureError(
            "One job killed every worker that tried it, which usually means too little "
            "memory. Finished runs are saved."
        ) from error


def _as_they_end(
    futures: list[Any], client: Any, address: str
) -> Iterator[tuple[int, list[Outcome]]]:
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    waiting, had_workers = {future.key: number for number, future in enumerate(futures)}, True
    while waiting:
        try:
            future = ended.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            has_workers = bool(client.nthreads())
            if had_workers and not has_workers:
                message = f"The scheduler has no workers. Waiting for one: dask worker {address}"
                warnings.warn(message, PerdureWarning, stacklevel=1)
            had_workers = has_workers
        else:
            yield waiting.pop(future.key), pickle.loads(future.result())


def _packed(job: Job) -> bytes:
    """A job without its data. As bytes, since Dask would look inside a dataclass for tasks."""

    class WithoutData(cloudpickle.Pickler):  # type: ignore[misc, name-defined]
        def persistent_id(self, thing: object) -> str | None:
            return thing.fingerprint if isinstance(thing, Dataset) else None

    WithoutData(packed := io.BytesIO()).dump(job)
    return packed.getvalue()


def run_packed(packed: bytes, plugin: str) -> bytes:
    """On a worker, give a job its data back and run it."""

    class WithData(pickle.Unpickler):
        def persistent_load(self, fingerprint: str) -> Any:
            return distributed.get_worker().plugins[plugin].by_fingerprint[fingerprint]

    return bytes(cloudpickle.dumps(WithData(io.BytesIO(packed)).load().run()))
