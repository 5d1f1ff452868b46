"""Running experiments: only what is missing, on any number of cores or machines."""

import random
import tempfile
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from perdure.bench.data.dataset import Dataset
from perdure.bench.report.overview import require_own_outputs, write_overview
from perdure.bench.report.summary import SUMMARY
from perdure.bench.results import Result, ResultFolder, add_to_table
from perdure.bench.running.experiment import Experiment
from perdure.bench.running.jobs import Job, Outcome, Setting, stacks
from perdure.bench.running.training import Callback
from perdure.bench.running.workers import all_cores, run_locally
from perdure.devices import resolve_device
from perdure.errors import PerdureError, PerdureWarning, unknown
from perdure.formats.results import Group
from perdure.progress import Progress, silent
from perdure.storage import locked

KEEPABLE = ("modules", "predictions")


@dataclass(frozen=True)
class Resources:
    """Where the work is done. On one kind of processor none of it changes a figure.

    Attributes:
        jobs: processes on this machine. The default is one per core, or one for a GPU.
        device: `cpu`, `cuda` or `auto`.
        scheduler: the address of a Dask scheduler, whose workers then do the training.
    """

    jobs: int | None = None
    device: str = "cpu"
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise PerdureError(f"jobs must be at least 1, not {self.jobs}.")
        resolve_device(self.local_device)

    @property
    def local_device(self) -> str:
        """The device for this machine's own work. With a cluster, `device` is the workers'."""
        return "auto" if self.scheduler and self.device.startswith("cuda") else self.device


@dataclass(frozen=True)
class Extras:
    """What a caller wants of training beside its figures, and the `outcomes` that hold it."""

    keep: frozenset[str] = frozenset()
    callback: Callback | None = None
    outcomes: list[Outcome] = field(default_factory=list)

    def added_to(self, result: Result, key: str) -> Result:
        own = [one for one in self.outcomes if one.run.key == key]
        order = np.argsort([seed for one in own for seed in one.run.seeds])
        if modules := [module for one in own for module in one.modules]:
            result = replace(result, modules=tuple(modules[n] for n in order))
        if tables := [table for one in own for table in one.predictions]:
            columns = {name: np.hstack([tables[n][name] for n in order]) for name in tables[0]}
            result = replace(result, predictions=columns)
        return result


def run(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    progress: Progress = silent,
    keep: str | Collection[str] = (),
    callback: Callback | None = None,
) -> list[Result]:
    """Run an experiment, and return a result for each of its settings.

    Args:
        out: a folder that keeps every run, `summary.csv` and the plots. A later call does only
            what is missing or changed, and adds its rows to the table of the same stream.
        jobs, device, scheduler: as in `Resources`.
        keep: `modules`, `predictions` or both, for the results to hold. A folder stores neither,
            so every setting is trained.
        callback: called with an `Event` for each loss and each evaluation of what is trained.
            Training then runs in this process.
    """
    extras = Extras(frozenset([keep] if isinstance(keep, str) else keep), callback)
    for name in extras.keep.difference(KEEPABLE):
        raise unknown("thing to keep", name, KEEPABLE)
    if callback and scheduler:
        raise PerdureError("A callback runs in this process, so it cannot go with a scheduler.")
    resources = Resources(1 if callback else jobs, device, scheduler)
    with opened(out) as folder:
        group = run_into(folder, experiment, resources, progress, extras)
        if out is not None:
            publish(folder, group)
        return [*map(extras.added_to, folder.results(group), group.keys)]


@contextmanager
def opened(out: str | Path | None) -> Iterator[ResultFolder]:
    """The folder `out`, checked for files that are not perdure's, or else a temporary one."""
    state = random.getstate()  # Libraries that a run uses draw from Python's generator.
    try:
        with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as path:
            require_own_outputs(folder := ResultFolder(path))
            if out is None:
                folder.checkpoints = None  # Nothing could go on from them.
            yield folder
    finally:
        random.setstate(state)


def run_into(
    folder: ResultFolder,
    experiment: Experiment,
    resources: Resources,
    progress: Progress,
    extras: Extras | None = None,
) -> Group:
    """Load an experiment's data, and `complete` it."""
    dataset = experiment.dataset(resources.local_device, progress)
    return complete(folder, [(experiment, dataset)], resources, progress, "Training", extras)[0]


def publish(folder: ResultFolder, *groups: Group) -> None:
    """Add groups to the folder's tables, and renew its summary and the last one's plots."""
    with locked(folder.path / SUMMARY):
        for _, alike in groupby(groups, lambda group: group.is_search):
            section = add_to_table(folder, list(alike))
        write_overview(folder, section)


def complete(
    folder: ResultFolder,
    experiments: Sequence[tuple[Experiment, Dataset]],
    resources: Resources,
    progress: Progress,
    activity: str,
    extras: Extras | None = None,
) -> list[Group]:
    """Do the runs that the folder lacks, and return each experiment's group of settings."""
    extras = extras or Extras()
    groups = []
    missing: dict[str, dict[tuple[str, int], tuple[Setting, int]]] = {}
    for experiment, dataset in experiments:
        settings, seeds = experiment.settings(dataset), experiment.seed_list
        keys, data = [setting.key for setting in settings], settings[0].dataset.name
        title, notes = f"{experiment.scenario.capitalize()} {data}", experiment.notes(settings)
        names = {setting.key: setting.name for setting in settings if setting.name}
        groups.append(
            Group(title, data, keys, seeds, experiment.baseline, notes=notes, names=names)
        )
        if dataset.image_shape and settings[0].scenario.pixels == "standard":
            _ = settings[0].dataset.pixel_statistics  # Found once here, not in every job.
        evaluation = experiment.evaluation(settings[0].scenario)
        for setting in settings:
            done = {} if extras.keep else folder.runs(setting.key, evaluation)
            work = {(setting.key, seed): (setting, seed) for seed in seeds if seed not in done}
            missing[evaluation] = missing.get(evaluation, {}) | work
    for note in dict.fromkeys(note for group in groups for note in group.notes):
        warnings.warn(note, PerdureWarning, stacklevel=1)

    checkpoints = None if resources.scheduler else folder.checkpoints
    jobs = []
    for evaluation, work in missing.items():
        how = (evaluation, resources.device, extras.keep, checkpoints, extras.callback)
        for stack in stacks(work.values(), is_watched=bool(extras.callback)):
            jobs.append(Job(tuple(one for one, _ in stack), tuple(seed for _, seed in stack), *how))
    folder.path.mkdir(parents=True, exist_ok=True)
    if jobs:
        _work_off(jobs, folder, resources, lambda *so_far: progress(activity, *so_far), extras)
    results = [result for group in groups for result in folder.results(group)]
    for message in sorted({message for result in results for message in result.warnings}):
        warnings.warn(message, PerdureWarning, stacklevel=1)
    return groups


def _work_off(
    jobs: list[Job],
    folder: ResultFolder,
    resources: Resources,
    progress: Callable[[float, float], None],
    extras: Extras,
) -> None:
    total, finished = sum(len(job.seeds) for job in jobs), 0

    def within(job: Job, share: float) -> None:
        progress(finished + share * len(job.seeds), total)

    progress(0, total)
    with closing(_dispatch(jobs, resources, within)) as ended:
        for number, outcomes in ended:
            for outcome in outcomes:
                folder.save(outcome.run)
            extras.outcomes.extend(outcomes if extras.keep else ())
            if checkpoint := jobs[number].checkpoint:
                checkpoint.unlink(missing_ok=True)
            finished += len(jobs[number].seeds)
            progress(finished, total)


def _dispatch(
    jobs: list[Job], resources: Resources, within: Callable[[Job, float], None]
) -> Generator[tuple[int, list[Outcome]], None, None]:
    if resources.scheduler:
        from perdure.bench.running.cluster import run_on_cluster

        yield from run_on_cluster(jobs, resources.scheduler)
    else:
        usual = all_cores() if resolve_device(resources.device) == "cpu" else 1
        yield from run_locally(jobs, resources.jobs or usual, within)
