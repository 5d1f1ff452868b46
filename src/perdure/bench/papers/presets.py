"""One TOML preset for each table and figure, and the published figures that go with them."""

import csv
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

PUBLISHED_METRICS = ("acc", "fa1", "bwt")
_NOT_EXPERIMENTS_KEYS = ("benchmark", "search", "published", "deviation")


def read_packaged(name: str) -> str:
    return files("perdure.bench.papers").joinpath(name).read_text(encoding="utf-8")


@dataclass(frozen=True)
class PresetPart:
    """One experiment of a preset.

    Attributes:
        keys: its keys as an `Experiment`, except that `data` names one of the papers' data sets.
        benchmark: its name in `published.csv`.
        search: the keys that turn it into the search for each head's learning rate.
        published: its figures, if they come from neither paper.
        deviation: the published standard deviation of that ACC.
    """

    title: str
    keys: dict[str, Any]
    benchmark: str | None = None
    search: dict[str, Any] | None = None
    published: dict[str, float] = field(default_factory=dict)
    deviation: float | None = None


@dataclass(frozen=True)
class Preset:
    """A table or figure: `experiments`, or the `traces` of a diagnostic on two sets of `data`."""

    name: str
    title: str
    paper: int | None = None
    table: int | None = None
    figure: str | None = None
    experiments: list[dict[str, Any]] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    traces: list[dict[str, Any]] = field(default_factory=list)

    def parts(self) -> Iterator[PresetPart]:
        protocols = tomllib.loads(read_packaged("protocols.toml"))
        for entry in self.experiments:
            shared = protocols["every"] | protocols.get(entry.get("like", ""), {}) | entry
            shared.pop("like", None)
            changes = shared.pop("each", [{}])
            if isinstance(changes, dict):  # The values of one key, and not a list of tables.
                changes = [{key: one} for key in changes for one in changes[key]]
            for change in changes:
                keys = shared | change
                own = {k: keys.pop(k) for k in _NOT_EXPERIMENTS_KEYS if k in keys}
                yield PresetPart(keys.pop("title").format(**keys), keys, **own)

    def published(self, part: PresetPart, method: str, head: str) -> dict[str, float]:
        """The published figures for one of a part's settings, if there are any."""
        if self.paper is None:
            return part.published
        classes = str(part.keys.get("classes_per_task", ""))
        key = (str(self.paper), str(part.benchmark), classes, method.partition(":")[0], head)
        return published_rows().get(key, {})


@cache
def published_rows() -> dict[tuple[str, ...], dict[str, float]]:
    """By paper, benchmark, classes per task, method and head. Some recur in several tables."""
    key_columns = ("paper", "benchmark", "classes_per_task", "method", "head")
    return {
        tuple(row[name] for name in key_columns): {
            metric: float(row[metric]) for metric in PUBLISHED_METRICS if row[metric]
        }
        for row in csv.DictReader(read_packaged("published.csv").splitlines())
    }


def presets() -> dict[str, Preset]:
    """Every preset by name: each paper's tables, then its figures, and then the other studies."""
    found = {}
    for file in files("perdure.bench.papers").joinpath("presets").iterdir():
        name = file.name.removesuffix(".toml")
        found[name] = Preset(name, **tomllib.loads(file.read_text(encoding="utf-8")))

    def place(name: str) -> tuple[str, bool, int]:
        if numbered := re.fullmatch(r"(paper\d)-(table|figure)(\d+)", name):
            return numbered[1], numbered[2] == "figure", int(numbered[3])
        return f"study {name}", False, 0

    return {name: found[name] for name in sorted(found, key=place)}
