"""Choosing each method's settings on validation rows, and testing only the winners."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from perdure.bench.data.dataset import Dataset
from perdure.bench.metrics import METRIC_NAMES
from perdure.bench.results import Result, ResultFolder
from perdure.bench.running.experiment import (
    LEARNER_KEYS,
    Experiment,
    Variant,
    as_list,
    settings_of,
    with_settings,
)
from perdure.bench.running.keys import as_attributes, check_keys, read_keys
from perdure.bench.running.sweep import Resources, complete, opened, publish
from perdure.errors import PerdureError, PerdureWarning, unknown
from perdure.formats.results import Group
from perdure.progress import Progress, silent

SEARCH: dict[str, Any] = {"validation": 0.1, "seeds": 3}
SEARCH_KEYS = (*SEARCH, "metric", "first_seed", "tasks", "examples", "first_examples")
METRICS_TO_RAISE = tuple(name for name in (*METRIC_NAMES, "online_acc") if name.endswith("acc"))
FIRST_SEARCH_SEED = 1000
MOST_POINTS = 1000


@dataclass(frozen=True)
class Contender:
    """One row of the table to come: a head and a method, with the values to try for them."""

    experiment: Experiment
    grid: dict[str, tuple[Any, ...]]
    variant: Variant

    def __str__(self) -> str:
        """It tells the row from every other, also where a setting is pinned at its default."""
        described = self.experiment.learners()[0].description()
        if not described["method"]:
            return str(described["head"])
        method = self.variant.method
        unspelled = sorted(name for name in self.variant.pinned if f"{name}=" not in str(method))
        pins = [f"{name}={getattr(method, name)}" for name in unspelled if name != "memory"]
        return ", ".join([described["head"], str(method), *pins])

    def choices(self) -> list[dict[str, Any]]:
        return [dict(zip(self.grid, one, strict=True)) for one in product(*self.grid.values())]

    def at(self, choice: Mapping[str, Any]) -> Experiment:
        """The experiment with one value for each setting of the grid."""
        method = self.variant.method
        own = {name: value for name, value in choice.items() if name in settings_of(method)}
        shared = {name: value for name, value in choice.items() if name not in own}
        check_keys(Experiment, shared)
        return replace(self.experiment, methods=[with_settings(method, own)], **shared)


@dataclass(frozen=True)
class Study:
    """An experiment whose settings are first to be chosen, for each head under each method.

    Attributes:
        experiment: the final run. Its `lr` lists the rates to try for a method that has none.
        grid: by a method's name, the values to try for any of its settings, for `lr`, or for
            another of a learner's settings, such as `batch_size`. A value that a method is
            given, as in `der:alpha=0`, stays as it is.
        memory: in place of the experiment's.
        search: how the search runs. `validation` is its share of the training rows (0.1), `seeds`
            and `first_seed` are its own (3 from 1,000), and `metric` is what it raises (`acc`, or
            another accuracy such as `avg_acc`). Fewer `tasks` or `examples` make it cheaper.
    """

    experiment: Experiment
    grid: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    memory: Sequence[int] = ()
    search: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tables = [self.search, self.grid]
        tables += self.grid.values() if isinstance(self.grid, Mapping) else []
        if not all(isinstance(table, Mapping) for table in tables):
            raise PerdureError("search must be a table, and grid a table for each method's name.")
        if self.experiment.validation is not None:
            raise PerdureError("A study ends on the test rows. Set validation in its search.")
        if as_list(self.memory):
            object.__setattr__(self, "experiment", replace(self.experiment, memory=self.memory))
        names = [variant.method.name for variant in self.experiment.variants()]
        for name in self.grid:
            if name not in names:
                raise unknown("method of this study", name, dict.fromkeys(names))
        if set(self.searching(self.experiment).seed_list) & set(self.experiment.seed_list):
            raise PerdureError("The search needs seeds of its own. Move its first_seed.")
        list(self.entries())  # This checks every point of every grid.

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> "Study":
        """Read an experiment's file that also has `[search]` or `[grid.NAME]`."""
        keys = read_keys(Path(path)) | overrides
        own = {name: keys.pop(name) for name in ("grid", "search") if name in keys}
        return cls(Experiment.from_keys_of(Path(path), keys), **own)

    @property
    def metric(self) -> str:
        usual = "online_acc" if self.experiment.scenario == "plasticity" else "acc"
        return str(self.search.get("metric", usual))

    def searching(self, experiment: Experiment) -> Experiment:
        """`experiment` as the search runs it."""
        first_seed = max(FIRST_SEARCH_SEED, experiment.first_seed + experiment.seeds)
        keys: dict[str, Any] = SEARCH | {"first_seed": first_seed} | as_attributes(self.search)
        for name in keys:
            if name not in SEARCH_KEYS:
                raise unknown("key of search", name, SEARCH_KEYS)
        if keys.pop("metric", self.metric) not in METRICS_TO_RAISE:
            raise unknown("metric", self.metric, METRICS_TO_RAISE)
        check_keys(Experiment, keys)
        if self.metric == "online_acc" and experiment.scenario != "plasticity":
            raise PerdureError("Only the scenario plasticity measures online_acc.")
        if self.metric != "anytime_acc":
            keys["eval_every"] = None
        elif experiment.has_boundaries and not experiment.eval_every:
            raise PerdureError("To choose by anytime_acc, set eval_every.")
        return replace(
            experiment, evaluate="seen" if self.metric.startswith("avg") else "final", **keys
        )

    def entries(self) -> Iterator[Contender]:
        made = set()
        for variant, head in product(self.experiment.variants(), self.experiment.heads):
            methods = [variant.method]
            one = replace(self.experiment, heads=[head], methods=methods, memory=(), baseline=None)
            entry = Contender(one, self._grid_of(variant), variant)
            learners = [entry.at(choice).learners()[0] for choice in entry.choices()]
            if all(learner == learners[0] for learner in learners[1:]):
                fixed = entry.at(entry.choices()[0])
                entry = Contender(fixed, {}, replace(variant, method=fixed.variants()[0].method))
            if (row := (str(entry), id(head))) not in made:  # A closed form takes no method.
                made.add(row)
                yield entry

    def _grid_of(self, variant: Variant) -> dict[str, tuple[Any, ...]]:
        method = variant.method
        given = as_attributes(self.grid.get(method.name, {}))
        grid = {name: as_list(values) for name, values in given.items()}
        valid = ["lr", *settings_of(method), *LEARNER_KEYS]
        for name, values in grid.items():
            if name not in valid:
                raise unknown(f"setting of {method.name}", name, valid)
            if not values:
                raise PerdureError(f"The grid of {method.name} has no value for {name}.")
            alike = [one for one in self.experiment.variants() if one.method.name == method.name]
            if all(name in one.pinned for one in alike):
                raise PerdureError(
                    f"Every {method.name} is given its {name}, so its grid has nothing to choose."
                )
        grid = {"lr": tuple(self.experiment.lr)} | grid
        fixed = variant.pinned | ({"lr"} if method.lr is not None else set())
        grid = {name: values for name, values in grid.items() if name not in fixed}
        if (points := math.prod(map(len, grid.values()))) > MOST_POINTS:
            raise PerdureError(
                f"The grid of {method.name} has {points:,} points. The limit is {MOST_POINTS:,}."
            )
        return grid


def tune(
    study: Study | str | Path,
    out: str | Path | None = None,
    *,
    jobs: int | None = None,
    device: str = "cpu",
    scheduler: str | None = None,
    progress: Progress = silent,
) -> list[Result]:
    """Search a study's grids, and return the test result of each head and method at its best.

    The search sees neither the test rows nor the final run's seeds. `study` may be the path of a
    TOML file, and the other arguments are those of `run`.
    """
    study = study if isinstance(study, Study) else Study.from_toml(study)
    with opened(out) as folder:
        groups = tune_into(folder, study, Resources(jobs, device, scheduler), progress)
        if out is not None:
            publish(folder, *groups)
        return [one for group in groups if not group.is_search for one in folder.results(group)]


def tune_into(
    folder: ResultFolder, study: Study, resources: Resources, progress: Progress
) -> list[Group]:
    """The group of the search, if there was anything to choose, and then one for each winner."""
    dataset = study.experiment.dataset(resources.local_device, progress)
    entries = list(study.entries())
    winners, searched = _search(folder, study, entries, dataset, resources, progress)
    finals = [(entry.at(won), dataset) for entry, won in zip(entries, winners, strict=True)]
    groups = complete(folder, finals, resources, progress, "Testing the winners")
    table = []
    for entry, won, group in zip(entries, winners, groups, strict=True):
        (key,), notes = group.keys, list(_edges(entry, won))
        for note in notes:
            warnings.warn(note, PerdureWarning, stacklevel=1)
        name = entry.variant.name if folder.results(group)[0].settings["method"] else None
        table.append(
            replace(
                group,
                baseline=study.experiment.baseline,
                notes=group.notes + notes,
                tuned={key: {k: v for k, v in won.items() if entry.grid[k][1:]}},
                asked={key: str(entry)},
                names={key: name} if name else {},
            )
        )
    if not searched:
        return table
    keys = list(dict.fromkeys(key for group in searched for key in group.keys))
    title = f"{searched[0].title}: the search"
    names = {key: name for group in searched for key, name in group.names.items()}
    return [replace(searched[0], title=title, keys=keys, names=names, is_search=True), *table]


def _search(
    folder: ResultFolder,
    study: Study,
    entries: list[Contender],
    dataset: Dataset,
    resources: Resources,
    progress: Progress,
) -> tuple[list[dict[str, Any]], list[Group]]:
    """Each entry's best choice, and a group for each candidate."""
    held_out = dataset.for_validation(study.searching(study.experiment).validation or 0)
    candidates = [
        (n, choice, replace(study.searching(entry.at(choice)), validation=None))
        for n, entry in enumerate(entries)
        for choice in entry.choices()
        if entry.grid
    ]
    work = [(experiment, held_out) for _, _, experiment in candidates]
    groups = complete(folder, work, resources, progress, "Searching")
    winners, best = [entry.choices()[0] for entry in entries], [-1.0] * len(entries)
    for (n, choice, _), group in zip(candidates, groups, strict=True):
        (result,) = folder.results(group)
        if (merit := _merit_of(result, study.metric)) > best[n]:
            winners[n], best[n] = choice, merit
        if result.settings["method"] and (name := entries[n].variant.name):
            group.names[group.keys[0]] = name
    return winners, groups


def _merit_of(result: Result, metric: str = "acc") -> float:
    """The mean over the seeds, where a diverged one scores zero.

    A learner that takes all tasks as one has no other metric than ACC, and is judged by that.
    """
    by_seed = result.by_seed(metric)
    return float(np.nan_to_num(result.by_seed() if np.isnan(by_seed).all() else by_seed).mean())


def _edges(entry: Contender, won: Mapping[str, Any]) -> Iterator[str]:
    for name, values in entry.grid.items():
        if len(set(values)) > 1 and all(type(value) in (int, float) for value in values):
            for end, value in (("lowest", min(values)), ("highest", max(values))):
                if won[name] == value != 0:  # Nothing lies below zero.
                    yield f"{entry}: the best {name}, {value:g}, is the {end} of its grid."
