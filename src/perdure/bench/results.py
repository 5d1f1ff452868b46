"""Result folders: what runs leave behind, and all that tables and plots read."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import count, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perdure.bench.metrics import (
    EVALUATIONS,
    METRIC_NAMES,
    METRICS,
    POOLED,
    Interval,
    pooled_accuracy,
    seen_accuracy,
)
from perdure.bench.scenarios.scenario import Scenario
from perdure.errors import PerdureError, PerdureWarning, import_extra, unknown
from perdure.formats.results import Group, Run, Section, key_of, read, write

if TYPE_CHECKING:
    from torch import nn


def stream_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide what a learner is shown and tested on: its data and scenario."""
    names = ("data_fingerprint", *(one.name for one in fields(Scenario)))
    return {name: settings[name] for name in names if name in settings}


@dataclass(frozen=True, eq=False)
class Result:
    """One setting's outcome over its seeds.

    Attributes:
        settings: the full settings, with `head`, `method`, `lr`, `protocol` and `task_id`.
        accuracy: the accuracy matrices in percent, [seeds, tasks + 1, tasks]. A cell that was not
            evaluated is NaN, and so is every cell of a seed that diverged.
        state_bytes: what one seed's learner holds after the last task.
        anytime: the accuracy on all that had been seen at each of `anytime_rows`, [seeds, points].
        class_order: for each seed, the labels in the order in which it met them. That is also the
            order of its outputs.
        modules: each seed's trained module, if `run` was asked to keep them.
        predictions: if `run` was asked to keep them, the last answer to every test row of every
            task, as the columns `seed`, `task`, `row`, `label`, `predicted` and `correct`.
        kept: the examples that a seed held at the end, measured from its buffer.
        class_accuracy: each label's final accuracy in percent, [seeds].
        logged: each quantity that the method or the scenario logged, as its mean over each task,
            [seeds, tasks].
        test_rows: each task's number of test rows, [seeds, tasks].
        shown: the training rows in all, if the anytime curve has a last point there.
        sources: a hash of the code of each own method or head, by its name.
    """

    settings: dict[str, Any]
    seeds: tuple[int, ...]
    accuracy: np.ndarray
    state_bytes: int
    warnings: tuple[str, ...] = ()
    anytime: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    class_order: tuple[tuple[int | str, ...], ...] = ()
    modules: tuple[nn.Module, ...] = ()
    predictions: dict[str, np.ndarray] = field(default_factory=dict)
    kept: int | None = None
    class_accuracy: dict[str, np.ndarray] = field(default_factory=dict)
    logged: dict[str, np.ndarray] = field(default_factory=dict)
    test_rows: np.ndarray | None = None
    shown: int | None = None
    sources: dict[str, str] = field(default_factory=dict)

    @property
    def diverged(self) -> int:
        """How many seeds ended with scores that are not finite. Intervals leave them out."""
        return int(np.isnan(self.by_seed("acc")).sum())

    @property
    def seen_accuracy(self) -> np.ndarray:
        """After each task, the mean accuracy on all tasks so far, [seeds, tasks]."""
        return seen_accuracy(self.accuracy)

    @property
    def anytime_rows(self) -> np.ndarray:
        """How many training rows had been shown at each point of `anytime`."""
        every: int = self.settings.get("eval_rows", 0)
        rows = every * np.arange(1, self.anytime.shape[1] + 1)
        return np.append(rows[:-1], self.shown) if self.shown else rows

    @property
    def metrics(self) -> list[str]:
        """The names that `by_seed` takes."""
        return list(dict.fromkeys([*METRIC_NAMES, *self.logged]))

    def by_seed(self, metric: str = "acc") -> np.ndarray:
        """One of `metrics`, such as `acc`, `bwt` or `avg_acc`, for each seed.

        A logged quantity gives its mean over the tasks.
        """
        if metric not in self.metrics:
            raise unknown("metric", metric, self.metrics)
        if metric in METRICS:
            return METRICS[metric](self.accuracy)
        if metric in POOLED and self.test_rows is not None:
            pooled = pooled_accuracy(self.accuracy, self.test_rows)
            return pooled[:, -1] if metric == "pooled_acc" else np.asarray(pooled.mean(1))
        curve = self.anytime if metric == "anytime_acc" else self.logged.get(metric)
        if curve is None or not curve.size:
            return np.full(len(self.seeds), np.nan)
        return np.asarray(np.ma.masked_invalid(curve).mean(1).filled(np.nan))

    def interval(self, metric: str = "acc") -> Interval:
        """The metric's mean over the seeds, with its 95% interval."""
        return Interval.of(self.by_seed(metric))

    def lead_over(self, other: Result, metric: str = "acc") -> Interval:
        """The paired difference from `other`, over the seeds that both have."""
        return Interval.paired(self.seeds, self.by_seed(metric), other.seeds, other.by_seed(metric))

    def records(self) -> list[dict[str, Any]]:
        """A flat dictionary for each seed, with the settings and every metric."""
        flat: dict[str, Any] = {}
        for name, value in self.settings.items():
            parts = value if isinstance(value, dict) else {"": value}
            flat |= {f"{name}.{part}".rstrip("."): one for part, one in parts.items()}
        metrics = {metric: self.by_seed(metric).tolist() for metric in self.metrics}
        return [
            flat | {"seed": seed} | {metric: values[n] for metric, values in metrics.items()}
            for n, seed in enumerate(self.seeds)
        ]


def to_frame(results: Result | Sequence[Result]) -> Any:
    """A pandas data frame with a row for each setting and seed, as in `Result.records`."""
    listed = [results] if isinstance(results, Result) else results
    records = [record for result in listed for record in result.records()]
    return import_extra("pandas", "frames").DataFrame(records)


class ResultFolder:
    """`runs/` holds a file per stack of seeds, and `sections/` says which belong together."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints: Path | None = self.path / "checkpoints"
        if self.path.exists() and not self.path.is_dir():
            raise PerdureError(f"{self.path} is a file, but results need a folder.")

    def save(self, run: Run) -> None:
        name = f"{run.key}-{run.evaluation}-{run.seeds[0]}-{key_of(run.seeds)[:6]}.json"
        write(self.path / "runs" / name, run)

    def runs(self, key: str, evaluation: str = EVALUATIONS[0]) -> dict[int, Run]:
        """For each seed, its fullest sound run that has at least the cells of `evaluation`."""
        by_seed: dict[int, Run] = {}
        for level in EVALUATIONS[EVALUATIONS.index(evaluation) :]:
            for path in sorted((self.path / "runs").glob(f"{key}-{level}-*.json")):
                if (run := read(path, Run)) and (run.key, run.evaluation) == (key, level):
                    by_seed |= dict.fromkeys(run.seeds, run)
        return by_seed

    def result(self, key: str, seeds: Sequence[int]) -> Result:
        runs = self.runs(key)
        if missing := [seed for seed in seeds if seed not in runs]:
            raise PerdureError(
                f"{self.path} lacks the result {key} for seed {missing[0]}, or it is damaged. "
                "Repeat the command that made the folder; it does only what is missing."
            )
        places = [(runs[seed], runs[seed].seeds.index(seed)) for seed in seeds]
        first = places[0][0]

        def stacked(by_run: Callable[[Run], Sequence[Any] | None]) -> np.ndarray:
            """Each seed's entry. A seed with fewer points, or none, is filled up with NaN."""
            own = [np.array(all_[n] if (all_ := by_run(run)) else [], float) for run, n in places]
            lines = zip_longest(*map(np.ravel, own), fillvalue=np.nan)
            return np.array(list(lines)).reshape(-1, len(places)).T

        def have(name: str) -> bool:
            return all(getattr(run, name) for run, _ in places)

        anytime, shown = stacked(lambda run: run.anytime), None
        ends = [run.shown[n] for run, n in places] if have("anytime_end") else []
        if any(rows % first.settings["eval_rows"] for rows in ends):
            anytime, shown = np.hstack([anytime, stacked(lambda run: run.anytime_end)]), max(ends)
        labels = dict.fromkeys(label for run, _ in places for label in run.class_accuracy)
        names = dict.fromkeys(name for run, _ in places for name in run.logged)
        return Result(
            first.settings,
            tuple(seeds),
            np.array([run.accuracy[n] for run, n in places], float),
            max(run.state_bytes for run, _ in places),
            tuple(sorted({warning for run, _ in places for warning in run.warnings})),
            anytime,
            tuple(tuple(run.class_order[n]) for run, n in places if have("class_order")),
            kept=max((run.kept for run, _ in places if run.kept is not None), default=None),
            class_accuracy={
                label: np.array(
                    [run.class_accuracy.get(label, [None] * (n + 1))[n] for run, n in places], float
                )
                for label in labels
            },
            logged={name: stacked(lambda run, k=name: run.logged.get(k)) for name in names},  # type: ignore[misc]
            test_rows=stacked(lambda run: run.test_rows) if have("test_rows") else None,
            shown=shown,
            sources=first.sources,
        )

    def results(self, group: Group) -> list[Result]:
        return [self.result(key, group.seeds) for key in group.keys]

    def save_section(self, section: Section) -> None:
        write(self.path / "sections" / f"{section.name}.json", section)

    def sections(self) -> list[Section]:
        """Every sound section, in the order of the presets."""
        found = (read(path, Section) for path in sorted((self.path / "sections").glob("*.json")))
        return sorted(filter(None, found), key=lambda one: (one.position, len(one.name), one.name))


def add_to_table(folder: ResultFolder, groups: Sequence[Group]) -> Section:
    """Save one command's groups in the section of their stream, in place of what they supersede.

    That is the same row of a study, or an untuned row of the same settings, also under code that
    has been edited since. The caller holds the folder's lock.
    """
    family, title = "search" if groups[0].is_search else "run", groups[0].title
    described = [result.settings for group in groups for result in folder.results(group)]
    is_tuned = [bool(group.tuned.get(key)) for group in groups for key in group.keys]
    superseded = [_without_code(one) for one, n in zip(described, is_tuned, strict=True) if not n]
    asked = {one for group in groups for one in group.asked.values()}

    def is_superseded(old: Group, key: str, settings: dict[str, Any]) -> bool:
        if not old.time and "short_batch" in described[0]:  # Formats 1 and 2 had no such setting.
            settings = {"short_batch": described[0]["short_batch"]} | settings
        is_same = not old.tuned.get(key) and _without_code(settings) in superseded
        return is_same or old.asked.get(key) in asked

    sections = [one for one in folder.sections() if one.name.partition("-")[0] == family]
    home = None
    for section in sections:
        earlier = _stored_settings(folder, section)
        stream = stream_of(described[0])
        is_home = not home and all(stream_of(one) == stream for one in earlier.values())
        kept = []
        for old in section.groups:
            keys = [key for key in old.keys if key in earlier]
            if is_home:
                keys = [key for key in keys if not is_superseded(old, key, earlier[key])]
            gone = tuple(f"{one}: " for key, one in old.asked.items() if key not in keys)
            notes = [note for note in old.notes if not note.startswith(gone)]
            kept += [replace(old, keys=keys, notes=notes)] if keys else []
        if is_home:
            home = replace(section, groups=kept)
        elif kept != section.groups:
            folder.save_section(replace(section, groups=kept))
    names = (family if n == 1 else f"{family}-{n}" for n in count(1))
    name = home.name if home else next(n for n in names if all(n != s.name for s in sections))
    now = time.time()
    older = [replace(old, title=title) for old in home.groups] if home else []
    section = Section(name, title, [*older, *(replace(new, time=now) for new in groups)])
    folder.save_section(section)
    return section


def _stored_settings(folder: ResultFolder, section: Section) -> dict[str, dict[str, Any]]:
    """By key. A row whose files are gone or damaged is left out, so that it blocks no other."""
    found = {}
    for group in section.groups:
        for key in group.keys:
            try:
                found[key] = folder.result(key, group.seeds).settings
            except PerdureError as error:
                message = f"A row of {section.title} is left out of its table. {error}"
                warnings.warn(message, PerdureWarning, stacklevel=1)
    return found


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in settings.items() if name not in ("data", "code", "revision")}
