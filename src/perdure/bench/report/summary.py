"""The rows of a result folder's tables, and the CSV files that hold them."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from perdure.bench.metrics import METRIC_NAMES, Interval
from perdure.bench.results import Group, Result, ResultFolder, Section
from perdure.storage import require_replaceable, write_atomically

SUMMARY = "summary.csv"
DIAGNOSTICS = "diagnostics.csv"
SHOWN_SETTINGS = ("scenario", "protocol", "task_id", "tasks", "classes_per_task", "noise", "lr")
NOT_SETTINGS = ("state_bytes", "notes", "data_fingerprint", "memory", "method_settings")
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


def rows_of(folder: ResultFolder, section: Section) -> list[Row]:
    """A row for each of a section's settings, or for each head of its diagnostic."""
    tables: dict[str, list[Row]] = {}
    baselines = {group.title: group.baseline for group in section.groups if group.baseline}
    for group in section.groups:
        pairs = zip(group.keys, folder.results(group), strict=True)
        tables.setdefault(group.title, []).extend(_row(section, group, *pair) for pair in pairs)
    rows = [row for title, alike in tables.items() for row in paired(alike, baselines.get(title))]
    for trace in section.traces:
        by_seed = {name: np.array(values, float) for name, values in trace.by_seed.items()}
        seeds = tuple(range(len(next(iter(by_seed.values())))))
        about = {"notes": " ".join(section.notes)}
        named = (section.name, section.title, trace.head, "")
        rows.append(Row(*named, seeds, by_seed, trace.published, about))
    return rows


def _row(section: Section, group: Group, key: str, result: Result) -> Row:
    settings = result.settings
    measured = {metric: result.by_seed(metric) for metric in METRIC_NAMES}
    by_seed = {m: v for m, v in measured.items() if m == "acc" or not np.isnan(v).all()}
    about = {name: settings[name] for name in ("data", *SHOWN_SETTINGS)} | {"data": group.data}
    about |= {"state_bytes": result.state_bytes, "notes": " ".join(group.notes)}
    about |= {name: value for name, value in _flat(settings).items() if name not in about}
    named = (section.name, group.title, settings["head"], settings["method"])
    published, tuned = group.published.get(key, {}), group.tuned.get(key, {})
    return Row(*named, result.seeds, by_seed, published, about, None, result, tuned)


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
    """Give each row its baseline: the most alike row with the head or the method `baseline`.

    The default is the first row's head. Where all rows have that, the baseline is the first row.
    """

    def name_of(row: Row) -> str:
        return row.method.partition(":")[0]

    def likeness(one: Row, other: Row) -> tuple[int, ...]:
        same = {name for name, value in one.about.items() if other.about.get(name) == value}
        names = (one.method == other.method, name_of(one) == name_of(other), one.head == other.head)
        # Across methods an equal rate means nothing, and must not pick among sizes of memory.
        is_akin = names[1] or one.about.get("memory") == other.about.get("memory")
        closeness = ("lr" in same, len(same)) if is_akin else (False, 0)
        return one is other, *names, "memory" in same, *closeness

    readings = (lambda row: row.head, name_of, lambda row: row.method)
    named = ([row for row in rows if read(row) == baseline] for read in readings)
    candidates = next(filter(None, named), [row for row in rows if row.head == rows[0].head])
    if len(candidates) == len(rows):
        candidates = candidates[:1]
    nearest = [max(candidates, key=partial(likeness, row)) for row in rows]
    pairs = zip(rows, nearest, strict=True)
    return [replace(row, baseline=None if other is row else other) for row, other in pairs]


def by_benchmark(rows: Iterable[Row]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {}
    for row in rows:
        tables.setdefault(row.benchmark, []).append(row)
    return tables


def require_own_summaries(folder: ResultFolder) -> None:
    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING

    for name in (SUMMARY, DIAGNOSTICS):
        require_replaceable(folder.path / name, "a summary of perdure's", is_ours)


def write_summary(folder: ResultFolder) -> dict[str, list[Row]]:
    """Write `summary.csv`, and `diagnostics.csv` if there are any. Give each section's rows."""
    require_own_summaries(folder)
    by_section = {section.name: rows_of(folder, section) for section in folder.sections()}
    rows = [row for listed in by_section.values() for row in listed]
    for name, are_runs in ((SUMMARY, True), (DIAGNOSTICS, False)):
        if chosen := [row for row in rows if (row.result is not None) == are_runs]:
            _write_csv(folder.path / name, chosen)
    return by_section


def _write_csv(path: Path, rows: Sequence[Row]) -> None:
    metrics = list(dict.fromkeys(metric for row in rows for metric in row.by_seed))
    published = list(dict.fromkeys(metric for row in rows for metric in row.published))
    records = [_record(row, METRIC_NAMES if row.result else metrics, published) for row in rows]
    columns = dict.fromkeys(name for one in records for name in one if name != "by_seed")
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "by_seed"], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in one.items()} for one in records)
    write_atomically(path, text.getvalue().encode())


def _record(row: Row, metrics: Sequence[str], published: Sequence[str]) -> dict[str, object]:
    record: dict[str, object] = {"section": row.section, "benchmark": row.benchmark}
    record |= {"head": row.head, "method": row.method, "seeds": len(row.seeds)}
    for metric in metrics:
        interval = row.interval(metric)
        record |= {metric: interval.mean, f"{metric}_ci": interval.half_width}
    record |= {f"published_{metric}": row.published.get(metric) for metric in published}
    if row.result:
        other = row.baseline
        lead = row.lead_over(other) if other else Interval(np.nan, np.nan)
        record |= {"baseline": other.label([row, other]) if other else None}
        record |= {"acc_diff": lead.mean, "acc_diff_ci": lead.half_width, "diverged": row.diverged}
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
            k: record.get(k) for k in ("data", "protocol", "scenario", "notes")
        }
        about["task_id"] = record.get("task_id") == "True"
        for name, kind in (("lr", float), ("tasks", int), ("state_bytes", int)):
            about[name] = kind(record[name]) if record.get(name) else None
        arrays = {metric: np.array(values, float) for metric, values in by_seed.items()}
        named = [record[name] for name in ("section", "benchmark", "head", "method")]
        rows.append(Row(named[0], named[1], named[2], named[3], seeds, arrays, published, about))
    return rows
