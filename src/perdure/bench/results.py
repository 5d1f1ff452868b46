"""Result folders: what runs leave behind, and all that tables and plots read."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from perdure.bench.metrics import EVALUATIONS, METRIC_NAMES, METRICS, Interval, seen_accuracy
from perdure.bench.scenarios.scenario import Scenario
from perdure.errors import PerdureError, PerdureWarning, import_extra, unknown
from perdure.formats.results import Group, Run, Section, Trace, key_of, read, write

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Group", "Result", "ResultFolder", "Run", "Section", "Trace", "key_of", "stream_of"]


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
        rows: int = self.settings.get("eval_rows", 0)
        return rows * np.arange(1, self.anytime.shape[1] + 1)

    def by_seed(self, metric: str = "acc") -> np.ndarray:
        """`acc`, `fa1`, `bwt`, `fwt`, `forgetting`, `avg_acc` or `anytime_acc`, for each seed."""
        if metric not in METRIC_NAMES:
            raise unknown("metric", metric, METRIC_NAMES)
        if metric in METRICS:
            return METRICS[metric](self.accuracy)
        if not self.anytime.size:
            return np.full(len(self.seeds), np.nan)
        return np.asarray(np.ma.masked_invalid(self.anytime).mean(1).filled(np.nan))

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
        metrics = {metric: self.by_seed(metric).tolist() for metric in METRIC_NAMES}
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
        curves = [run.anytime[n] if run.anytime else [] for run, n in places]
        points = max(map(len, curves))  # A seed with fewer rows has fewer points.
        has_orders = all(run.class_order for run, _ in places)
        return Result(
            runs[seeds[0]].settings,
            tuple(seeds),
            np.array([run.accuracy[n] for run, n in places], float),
            max(run.state_bytes for run, _ in places),
            tuple(sorted({warning for run, _ in places for warning in run.warnings})),
            np.array([curve + [None] * (points - len(curve)) for curve in curves], float),
            tuple(tuple(run.class_order[n]) for run, n in places if has_orders),
        )

    def results(self, group: Group) -> list[Result]:
        return [self.result(key, group.seeds) for key in group.keys]

    def save_section(self, section: Section) -> None:
        write(self.path / "sections" / f"{section.name}.json", section)

    def sections(self) -> list[Section]:
        """Every sound section, in the order of the presets."""
        found = (read(path, Section) for path in sorted((self.path / "sections").glob("*.json")))
        return sorted(filter(None, found), key=lambda section: section.position)


def add_to_table(folder: ResultFolder, group: Group) -> Section:
    """Save `group` in the section of its stream, in place of the rows that it supersedes.

    Those are the same settings, also under code that has been edited since, and earlier winners of
    the same search. The caller holds the folder's lock.
    """
    family = "search" if group.is_search else "run"
    described = [result.settings for result in folder.results(group)]
    superseded = [_without_code(one) for one in described]
    sections = [one for one in folder.sections() if one.name.partition("-")[0] == family]
    home = None
    for section in sections:
        earlier = _stored_settings(folder, section)
        kept = set(earlier)
        if not home and all(stream_of(one) == stream_of(described[0]) for one in earlier.values()):
            kept -= {key for key, one in earlier.items() if _without_code(one) in superseded}
            for old in section.groups:
                kept -= {key for key, asked in old.asked.items() if asked in group.asked.values()}
            home = _with_only(section, kept)
        elif (whole := _with_only(section, kept)) != section:
            folder.save_section(whole)
    names = (family if n == 1 else f"{family}-{n}" for n in count(1))
    name = home.name if home else next(n for n in names if all(n != s.name for s in sections))
    groups = [replace(old, title=group.title) for old in home.groups] if home else []
    section = Section(name, group.title, [*groups, group])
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
    plain: dict[str, Any] = settings | {"data": None, "code": None}
    # Format 1 kept the hash of a user's code in these two places.
    if not isinstance(plain.get("head_settings"), dict):
        plain["head_settings"] = None
    return plain | {"method_settings": plain.get("method_settings", {}) | {"(code)": None}}


def _with_only(section: Section, kept: set[str]) -> Section:
    groups = []
    for group in section.groups:
        gone = tuple(f"{asked}: " for key, asked in group.asked.items() if key not in kept)
        notes = [note for note in group.notes if not note.startswith(gone)]
        if keys := [key for key in group.keys if key in kept]:
            groups.append(replace(group, keys=keys, notes=notes))
    return replace(section, groups=groups)
