"""The rows of a result folder's tables, and the CSV files that hold them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from perdure.bench.metrics import METRIC_NAMES, Interval
from perdure.bench.results import Result, ResultFolder
from perdure.errors import PerdureError
from perdure.formats.results import Group, Section
from perdure.methods import Method, make_method
from perdure.storage import require_replaceable, write_atomically

SUMMARY = "summary.csv"
DIAGNOSTICS = "diagnostics.csv"
CLASSES = "classes.csv"
ALL_ROWS, UNKNOWN = "all", "?"
SHOWN_SETTINGS = ("scenario", "protocol", "task_id", "tasks", "classes_per_task", "noise", "lr")
NOT_SETTINGS = (
    "state_bytes",
    "notes",
    "data_fingerprint",
    "memory",
    "method_settings",
    "code",
    "revision",
)
"""The entries of `Row.about` that are no setting, or that the method's name already stands for."""
DECIMALS = 4
_OPENING = b"section,benchmark,head,method,"


@dataclass(frozen=True)
class Row:
    """One setting's figures by seed, with what a table says about it.

    Attributes:
        by_seed: for each metric that is known, a value for each of `seeds`. NaN is a diverged seed.
        about: further columns: every setting that changes a figure, `state_bytes` and `notes`.
        baseline: the row that it is paired with.
        result: the accuracy matrices, if the row comes from a result folder.
        tuned: the values that a search chose for it, by setting.
        kept: the examples that it keeps, as a number, or `all`, or `?` if they were not measured.
        name: what its study calls its method.
        at_edge: whether a chosen value lies at the end of its grid.
        is_outdated: whether its method or head has been run with other code since.
    """

    section: str
    benchmark: str
    head: str
    method: str
    seeds: tuple[int, ...]
    by_seed: dict[str, np.ndarray]
    published: dict[str, float] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)
    baseline: "Row | None" = None
    result: Result | None = None
    tuned: dict[str, Any] = field(default_factory=dict)
    kept: str = "0"
    name: str | None = None
    at_edge: bool = False
    is_outdated: bool = False

    @property
    def method_name(self) -> str:
        return self.method.partition(":")[0]

    @property
    def pinned(self) -> dict[str, str]:
        """The method's settings that are off their defaults, less its budget and what was tuned."""
        given = dict(re.findall(r"(\w+)=([^,]*)", self.method))
        if given.get("policy") == "task-balanced":  # This is how a study gives rows in all.
            del given["policy"]
        return {name: text for name, text in given.items() if name not in ("memory", *self.tuned)}

    def is_comparable_with(self, other: "Row") -> bool:
        """Whether a lead would be fair: as many examples kept, the same seeds, and today's code."""
        is_known = self.kept != UNKNOWN or self.method == other.method
        is_current = not (self.is_outdated or other.is_outdated)
        return is_known and is_current and (self.kept, self.seeds) == (other.kept, other.seeds)

    @property
    def diverged(self) -> int:
        return int(np.isnan(self.by_seed["acc"]).sum()) if "acc" in self.by_seed else 0

    def values(self, metric: str) -> np.ndarray:
        return self.by_seed.get(metric, np.full(len(self.seeds), np.nan))

    def interval(self, metric: str) -> Interval:
        return Interval.of(self.values(metric))

    def lead_over(self, other: "Row", metric: str = "acc") -> Interval:
        return Interval.paired(self.seeds, self.values(metric), other.seeds, other.values(metric))

    def label(self, among: Sequence["Row"]) -> str:
        """The head, with as much else as tells it from the other rows."""
        parts = [self.head]
        if self.method and len({row.method for row in among if row.method}) > 1:
            parts.append(self.method)
        if self.about.get("lr") and len({row.about.get("lr") for row in among} - {None}) > 1:
            parts.append(f"lr {self.about['lr']:g}")
        return ", ".join(parts)


@lru_cache(256)
def known_method(method: str) -> Method | None:
    try:
        return make_method(method, imports=False) if method else None
    except PerdureError:  # A user's own, whose code may not be here.
        return None


def _latest_code(folder: ResultFolder) -> dict[str, set[str]]:
    """For each own method or head, its hashes in the latest command that ran it."""
    latest: dict[str, tuple[float, set[str]]] = {}
    for group in (group for section in folder.sections() for group in section.groups):
        for key in group.keys:
            for run in folder.runs(key).values():
                for name, code in run.sources.items():
                    time, codes = latest.get(name, (-1.0, set()))
                    if group.time >= time:
                        latest[name] = group.time, {code} | (codes if group.time == time else set())
    return {name: codes for name, (_, codes) in latest.items()}


def rows_of(folder: ResultFolder, section: Section) -> list[Row]:
    """A row for each of a section's settings, or for each head of its diagnostic."""
    tables: dict[str, list[Row]] = {}
    baselines = {group.title: group.baseline for group in section.groups if group.baseline}
    latest = cache(partial(_latest_code, folder))
    for group in section.groups:
        for key, result in zip(group.keys, folder.results(group), strict=True):
            row = _row(section, group, key, result)
            if any(code not in latest().get(name, {code}) for name, code in result.sources.items()):
                row = replace(row, is_outdated=True)
            tables.setdefault(group.title, []).append(row)
    rows = [
        row
        for title, alike in tables.items()
        for row in paired(sorted(alike, key=lambda row: row.is_outdated), baselines.get(title))
    ]
    for trace in section.traces:
        by_seed = {name: np.array(values, float) for name, values in trace.by_seed.items()}
        seeds = tuple(range(len(next(iter(by_seed.values())))))
        about = {"notes": " ".join(section.notes)}
        named = (section.name, section.title, trace.head, "")
        rows.append(Row(*named, seeds, by_seed, trace.published, about))
    return rows


def _row(section: Section, group: Group, key: str, result: Result) -> Row:
    settings = result.settings
    is_plastic = settings["scenario"] == "plasticity"  # Its matrix has the last task alone.
    metrics = ["acc", *result.logged] if is_plastic else result.metrics
    measured = {metric: result.by_seed(metric) for metric in metrics}
    by_seed = {m: v for m, v in measured.items() if m == "acc" or not np.isnan(v).all()}
    about = {name: settings[name] for name in ("data", *SHOWN_SETTINGS)} | {"data": group.data}
    about |= {"state_bytes": result.state_bytes, "notes": " ".join(group.notes)}
    about |= {name: value for name, value in _flat(settings).items() if name not in about}
    named = (section.name, group.title, settings["head"], settings["method"])
    published, tuned = group.published.get(key, {}), group.tuned.get(key, {})
    row = Row(*named, result.seeds, by_seed, published, about, None, result, tuned)
    method, edge = known_method(settings["method"]), f"{group.asked.get(key)}: "
    kept = UNKNOWN if result.kept is None else str(result.kept)
    return replace(
        row,
        kept=ALL_ROWS if method and method.sees_all_tasks else kept,
        name=group.names.get(key),
        at_edge=any(note.startswith(edge) for note in group.notes),
        is_outdated=settings.get("revision", 0) < getattr(method, "revision", 0),
    )


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """A result's settings as columns, less what the head's name spells."""
    flat = {name: value for name, value in settings.items() if name not in ("head", "method")}
    of_head, of_method = flat.pop("head_settings", None), flat.pop("method_settings", {})
    if isinstance(of_head, dict):
        flat |= {k: v for k, v in of_head.items() if k not in ("body", "share", "options")}
    if of_method:
        spelled = (f"{name}={text}".replace("'", "") for name, text in of_method.items())
        flat |= {"memory": of_method.get("memory"), "method_settings": ",".join(spelled)}
    return flat


def paired(rows: Sequence[Row], baseline: str | None = None) -> list[Row]:
    """Give each row its baseline: the most alike comparable row of the name, head or method.

    The default is the first row's head. Where all rows have that, it is the first comparable row.
    """

    def likeness(one: Row, other: Row) -> tuple[int, ...]:
        same = {name for name, value in one.about.items() if other.about.get(name) == value}
        methods = (one.method == other.method, one.method_name == other.method_name)
        return one is other, *methods, one.head == other.head, "lr" in same, len(same)

    def as_asked(row: Row) -> str:
        return f"{row.method_name}:{','.join(map('='.join, row.pinned.items()))}".rstrip(":")

    readings: list[Callable[[Row], object]] = [attrgetter("name"), attrgetter("head"), as_asked]
    readings += [attrgetter("method_name"), attrgetter("method")]
    named = ([row for row in rows if baseline and read(row) == baseline] for read in readings)
    candidates = next(filter(None, named), [row for row in rows if row.head == rows[0].head])
    found = []
    for row in rows:
        fair = [one for one in candidates if one.is_comparable_with(row)]
        fair = fair[:1] if len(candidates) == len(rows) else fair
        nearest = max(fair, key=partial(likeness, row), default=row)
        found.append(replace(row, baseline=None if nearest is row else nearest))
    return found


def by_benchmark(rows: Iterable[Row]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(row.benchmark, []).append(row)
    return tables


def require_own_summaries(folder: ResultFolder) -> None:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING

    for name in (SUMMARY, DIAGNOSTICS, CLASSES):
        require_replaceable(folder.path / name, "a summary of perdure's", is_ours)


def write_summary(folder: ResultFolder) -> dict[str, list[Row]]:
    """Write the CSV files that there are figures for, and give each section's rows."""
    require_own_summaries(folder)
    by_section = {section.name: rows_of(folder, section) for section in folder.sections()}
    rows = [row for listed in by_section.values() for row in listed]
    published = list(dict.fromkeys(metric for row in rows for metric in row.published))
    runs, traces = ([row for row in rows if bool(row.result) == wanted] for wanted in (True, False))
    for name, chosen, usual in ((SUMMARY, runs, METRIC_NAMES), (DIAGNOSTICS, traces, ())):
        metrics = list(dict.fromkeys([*usual, *(one for row in chosen for one in row.by_seed)]))
        stated = [metric for metric in published if any(metric in row.published for row in chosen)]
        _write_csv(folder.path / name, [_record(row, metrics, stated) for row in chosen])
    _write_csv(folder.path / CLASSES, [one for row in runs for one in _class_records(row)])
    return by_section


def _write_csv(path: Path, records: Sequence[dict[str, object]]) -> None:
    if not records:
        return
    columns = dict.fromkeys(name for one in records for name in one)
    text = io.StringIO()
    writer = csv.DictWriter(text, sorted(columns, key="by_seed".__eq__), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in one.items()} for one in records)
    write_atomically(path, text.getvalue().encode())


def _opening(row: Row) -> dict[str, object]:
    named = {"section": row.section, "benchmark": row.benchmark}
    return {**named, "head": row.head, "method": row.method, "seeds": len(row.seeds)}


def _class_records(row: Row) -> Iterator[dict[str, object]]:
    for label, by_seed in row.result.class_accuracy.items() if row.result else ():
        interval = Interval.of(by_seed)
        figures = {"class": label, "acc": interval.mean, "acc_ci": interval.half_width}
        yield _opening(row) | {"name": row.name, "lr": row.about["lr"]} | figures


def _record(row: Row, metrics: Sequence[str], published: Sequence[str]) -> dict[str, object]:
    record = _opening(row)
    for metric in metrics:
        interval = row.interval(metric)
        column = metric if metric in METRIC_NAMES or not row.result else f"logged_{metric}"
        record |= {column: interval.mean, f"{column}_ci": interval.half_width}
    record |= {f"published_{metric}": row.published.get(metric) for metric in published}
    if row.result:
        other = row.baseline
        lead = row.lead_over(other) if other else Interval(np.nan, np.nan)
        record |= {"baseline": other.label([row, other]) if other else None}
        record |= {"acc_diff": lead.mean, "acc_diff_ci": lead.half_width, "diverged": row.diverged}
        record |= {"name": row.name, "kept": row.kept, "tuned": [*row.tuned]}
        record |= {"older_code": row.is_outdated}
    by_seed = {
        metric: [
            None if np.isnan(value) else round(value, DECIMALS) + 0 for value in values.tolist()
        ]
        for metric, values in row.by_seed.items()
    }
    compact = json.dumps({"seed": row.seeds} | by_seed, separators=(",", ":"))
    return record | row.about | {"by_seed": compact}


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:z.7g}"
    if isinstance(value, list):
        value = " ".join(map(str, value))
    # A spreadsheet would run a name such as =1+1 as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def read_summary(path: str | Path) -> list[Row]:
    """The rows of a `summary.csv` or a `diagnostics.csv`, without baselines or matrices."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    rows = []
    for record in records:
        by_seed = json.loads(record["by_seed"])
        seeds = tuple(by_seed.pop("seed"))
        published = {
            name.removeprefix("published_"): float(value)
            for name, value in record.items()
            if name.startswith("published_") and value
        }
        about: dict[str, Any] = {
            k: record.get(k) for k in ("data", "protocol", "scenario", "notes", "adapt")
        }
        about["task_id"] = record.get("task_id") == "True"
        for name, kind in (("lr", float), ("tasks", int), ("state_bytes", int)):
            about[name] = kind(record[name]) if record.get(name) else None
        arrays = {metric: np.array(values, float) for metric, values in by_seed.items()}
        named = [record[name] for name in ("section", "benchmark", "head", "method")]
        row = Row(named[0], named[1], named[2], named[3], seeds, arrays, published, about)
        is_outdated = record.get("older_code") == "True"
        rows.append(replace(row, kept=record.get("kept") or UNKNOWN, is_outdated=is_outdated))
    return rows
