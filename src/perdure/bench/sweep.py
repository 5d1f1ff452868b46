"""Running experiments: only what is missing, on any number of cores or machines."""

import tempfile
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from perdure.bench.dataset import Dataset
from perdure.bench.experiment import Experiment
from perdure.bench.loading import load_dataset
from perdure.bench.results import Group, Result, ResultFolder, Run, Section
from perdure.bench.runner import Job
from perdure.bench.summary import rows_of, write_summary
from perdure.bench.workers import all_cores, run_locally
from perdure.errors import PerdureError, PerdureWarning
from perdure.inputs.devices import resolve_device
from perdure.progress import Progress, silent

RUN_SECTION = "run"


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


def run(
    experiment: Experiment,
    out: str | Path | None = None,
    *,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    progress: Progress = silent,
) -> list[Result]:
    """Run an experiment, and return a result for each of its settings.

    With `out`, the folder keeps every run, `summary.csv` and `task1.png`, and a later call does
    only what is missing or changed. The other arguments are those of `Resources`.
    """
    from perdure.bench.report.figures import save_figure, task_1_curves

    resources = Resources(jobs, device, scheduler)
    with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as path:
        folder = ResultFolder(path)
        dataset = experiment.data
        if not isinstance(dataset, Dataset):
            encoding = (experiment.encoder, experiment.image_size, resources.local_device)
            dataset = load_dataset(dataset, *encoding, progress)
        (group,) = complete(folder, [(experiment, dataset)], resources, progress, "Training")
        results = folder.results(group)
        if out is not None:
            section = Section(RUN_SECTION, group.title, [group])
            folder.save_section(section)
            write_summary(folder)
            save_figure(task_1_curves(rows_of(folder, section)), folder.path / "task1.png")
    return results


def complete(
    folder: ResultFolder,
    experiments: Sequence[tuple[Experiment, Dataset]],
    resources: Resources,
    progress: Progress,
    activity: str,
) -> list[Group]:
    """Do the runs that the folder lacks, and return each experiment's group of settings."""
    groups, jobs = [], {}
    for experiment, dataset in experiments:
        settings, seeds = experiment.settings(dataset), experiment.seed_list
        keys = [setting.key for setting in settings]
        data = settings[0].dataset.name
        title = f"{experiment.scenario.capitalize()} {data}"
        groups.append(Group(title, data, keys, seeds, experiment.baseline))
        if dataset.image_shape:
            _ = settings[0].dataset.pixel_statistics  # Found once here, not in every job.
        for setting in settings:
            done = folder.runs(setting.key, experiment.evaluate)
            for stack in setting.stacks([seed for seed in seeds if seed not in done]):
                work = (stack, experiment.evaluate, resources.device)
                jobs[setting.key, work] = Job(setting, setting.key, setting.description, *work)

    folder.path.mkdir(parents=True, exist_ok=True)
    total, finished = sum(len(job.seeds) for job in jobs.values()), 0

    def within(job: Job, share: float) -> None:
        progress(activity, finished + share * len(job.seeds), total)

    if jobs:
        progress(activity, 0, total)
        with closing(_dispatch(list(jobs.values()), resources, within)) as runs:
            for one in runs:
                folder.save(one)
                finished += len(one.seeds)
                progress(activity, finished, total)
    results = [result for group in groups for result in folder.results(group)]
    for message in sorted({message for result in results for message in result.warnings}):
        warnings.warn(message, PerdureWarning, stacklevel=1)
    return groups


def _dispatch(
    jobs: list[Job], resources: Resources, within: Callable[[Job, float], None]
) -> Generator[Run, None, None]:
    if resources.scheduler:
        from perdure.bench.cluster import run_on_cluster

        yield from run_on_cluster(jobs, resources.scheduler)
    else:
        usual = all_cores() if resolve_device(resources.device) == "cpu" else 1
        yield from run_locally(jobs, resources.jobs or usual, within)
