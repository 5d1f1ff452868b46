"""Result folders: what runs leave behind, and all that tables and plots read."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from perdure.bench.metrics import EVALUATIONS, METRICS, Interval
from perdure.errors import PerdureError, unknown
from perdure.storage import write_atomically

FORMAT_VERSION = 1


def key_of(content: object) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Run:
    """What one stack of seeds gave. It is saved whole or not at all."""

    key: str
    settings: dict[str, Any]
    seeds: list[int]
    evaluation: str
    accuracy: np.ndarray
    state_bytes: int
    warnings: list[str]
    provenance: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Result:
    """One setting's outcome over its seeds.

    Attributes:
        settings: the full settings, with `head`, `method`, `lr`, `protocol` and `task_id`.
        accuracy: the accuracy matrices in percent, [seeds, tasks + 1, tasks]. A cell that was not
            evaluated is NaN, and so is every cell of a seed that diverged.
        state_bytes: what one seed's learner holds after the last task.
    """

    settings: dict[str, Any]
    seeds: tuple[int, ...]
    accuracy: np.ndarray
    state_bytes: int
    warnings: tuple[str, ...] = ()

    @property
    def diverged(self) -> int:
        """How many seeds ended with scores that are not finite. Intervals leave them out."""
        return int(np.isnan(self.by_seed("acc")).sum())

    def by_seed(self, metric: str = "acc") -> np.ndarray:
        """`acc`, `fa1`, `bwt`, `fwt` or `forgetting`, for each seed."""
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        return METRICS[metric](self.accuracy)

    def interval(self, metric: str = "acc") -> Interval:
        return Interval.of(self.by_seed(metric))

    def lead_over(self, other: "Result", metric: str = "acc") -> Interval:
        """The paired difference from `other`, over the seeds that both have."""
        return Interval.paired(self.seeds, self.by_seed(metric), other.seeds, other.by_seed(metric))


@dataclass(frozen=True)
class Group:
    """The settings of one experiment, by key. Groups with the same title make one table.

    Attributes:
        baseline: the head that the others are paired with. The default is the first.
        published: the figures that others have published, by key and then by metric.
        notes: each substitution or shortcut that a reader must know of.
        is_search: whether it only served to choose a setting, and so was allowed to diverge.
    """

    title: str
    data: str
    keys: list[str]
    seeds: list[int]
    baseline: str | None = None
    published: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_search: bool = False


@dataclass(frozen=True)
class Trace:
    """What a diagnostic found for one head.

    Attributes:
        by_seed: its figures by name, each with a value for every seed from 0.
        curves: the arrays that its plot shows, by name.
        key: a hash of all that decides the outcome.
    """

    head: str
    by_seed: dict[str, list[float]]
    curves: dict[str, Any]
    published: dict[str, float]
    key: str


@dataclass(frozen=True)
class Section:
    """One table or figure: a `perdure run`, or one preset of `perdure reproduce`.

    Attributes:
        notes: what a reader must know, beside the groups' own notes.
        figure: the kind of figure that the section calls for, if any.
    """

    name: str
    title: str
    groups: list[Group] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    figure: str | None = None
    position: int = 0

    @property
    def all_notes(self) -> list[str]:
        of_groups = [note for group in self.groups for note in group.notes]
        return list(dict.fromkeys(of_groups + self.notes))


class ResultFolder:
    """`runs/` holds a file per stack of seeds, and `sections/` says which belong together."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        if self.path.exists() and not self.path.is_dir():
            raise PerdureError(f"{self.path} is a file, but results need a folder.")

    def save(self, run: Run) -> None:
        content = asdict(run)
        content["accuracy"] = np.where(np.isnan(run.accuracy), None, run.accuracy).tolist()  # type: ignore[call-overload]
        name = f"{run.key}-{run.evaluation}-{run.seeds[0]}-{key_of(run.seeds)[:6]}.json"
        _write(self.path / "runs" / name, content)

    def runs(self, key: str, evaluation: str = EVALUATIONS[0]) -> dict[int, Run]:
        """For each seed, its fullest sound run that has at least the cells of `evaluation`."""
        by_seed: dict[int, Run] = {}
        for level in EVALUATIONS[EVALUATIONS.index(evaluation) :]:
            for path in sorted((self.path / "runs").glob(f"{key}-{level}-*.json")):
                if content := _read(path):
                    content["accuracy"] = np.array(content["accuracy"], float)
                    run = Run(**content)
                    by_seed |= dict.fromkeys(run.seeds, run)
        return by_seed

    def result(self, key: str, seeds: Sequence[int]) -> Result:
        runs = self.runs(key)
        if missing := [seed for seed in seeds if seed not in runs]:
            raise PerdureError(
                f"{self.path} lacks the result {key} for seed {missing[0]}, or it is damaged. "
                "Repeat the command that made the folder; it does only what is missing."
            )
        accuracy = np.array([runs[seed].accuracy[runs[seed].seeds.index(seed)] for seed in seeds])
        state_bytes = max(runs[seed].state_bytes for seed in seeds)
        said = sorted({warning for seed in seeds for warning in runs[seed].warnings})
        return Result(runs[seeds[0]].settings, tuple(seeds), accuracy, state_bytes, tuple(said))

    def results(self, group: Group) -> list[Result]:
        return [self.result(key, group.seeds) for key in group.keys]

    def save_section(self, section: Section) -> None:
        _write(self.path / "sections" / f"{section.name}.json", asdict(section))

    def sections(self) -> list[Section]:
        """Every sound section, in the order of the presets."""
        found = filter(None, map(_read, sorted((self.path / "sections").glob("*.json"))))
        sections = []
        for one in found:
            one["groups"] = [Group(**group) for group in one["groups"]]
            one["traces"] = [Trace(**trace) for trace in one["traces"]]
            sections.append(Section(**one))
        return sorted(sections, key=lambda section: section.position)


def _write(path: Path, content: dict[str, Any]) -> None:
    document = {"format": FORMAT_VERSION, "checksum": key_of(content), "content": content}
    write_atomically(path, json.dumps(document, separators=(",", ":")).encode())


def _read(path: Path) -> dict[str, Any] | None:
    """The content of a file, or None if it is cut or damaged, so that it is made again."""
    try:
        document = json.loads(path.read_bytes())
        is_newer = document["format"] > FORMAT_VERSION
        is_sound = not is_newer and document["checksum"] == key_of(document["content"])
    except (ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise PerdureError(f"{path} was written by a newer perdure. Upgrade to open it.")
    return document["content"] if is_sound else None
