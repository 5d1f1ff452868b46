"""One benchmark's rows as tables: a line for each setting, and methods by memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from perdure.bench.metrics import Interval
from perdure.bench.report.markup import Table
from perdure.bench.report.naming import Names, differing, listed, method_of, title_of
from perdure.bench.report.summary import Row

__all__ = ["METRIC_TITLES", "SMALL_METRICS", "Table", "size_text", "table_of", "tables_of"]

METRIC_TITLES = {
    "acc": "ACC",
    "avg_acc": "Average ACC",
    "anytime_acc": "Anytime ACC",
    "fa1": "FA1",
    "bwt": "BWT",
    "fwt": "FWT",
    "forgetting": "Forgetting",
    "loss": "Mean loss",
    "gradient_e3": "Mean gradient × 1,000",
    "diff_act": "Diff_act",
    "diff_act_per_unit": "Diff_act per unit",
}
SMALL_METRICS = ("loss", "gradient_e3", "diff_act_per_unit")
_BETTER = dict.fromkeys(["acc", "avg_acc", "anytime_acc", "fa1", "bwt", "fwt"], 1)
_BETTER["forgetting"] = -1


def tables_of(rows: Sequence[Row], sd: bool = False) -> list[Table]:
    """The methods by memory, if one of them ran at several sizes, and then the full table."""
    names = Names(rows)
    sized = {(names.family(at), size) for at, size in enumerate(names.memories) if size}
    has_sizes = len(sized) > len({family for family, _ in sized})
    return [_by_memory(names, sd)] * has_sizes + [table_of(rows, sd)]


def table_of(rows: Sequence[Row], sd: bool = False) -> Table:
    """A line for each row. What is the same for all of them is said once, in the caption.

    With `sd`, ± is the standard deviation over seeds.
    """
    names, places = Names(rows), range(len(rows))
    columns = {"Head": [row.head for row in rows]} if names.names_heads else {}
    if names.methods_differ or not columns:
        columns["Method"] = names.titles
    if len(set(names.memories) - {""}) > 1:
        columns["Memory"] = names.memories
    for setting in differing(names.general):
        columns[title_of(setting)] = [one.get(setting, "") for one in names.general]
    if any(own := [listed(names.own_differences(at)) for at in places]):
        columns["Settings"] = own
    words, best = len(columns), set()
    for metric in _metrics(rows):
        best |= {(at, len(columns)) for at in _best(rows, metric)}
        columns[METRIC_TITLES.get(metric, metric)] = [_figure(row, metric, sd) for row in rows]
        if any(metric in row.published for row in rows):
            published = (row.published.get(metric, np.nan) for row in rows)
            title = f"Published {METRIC_TITLES.get(metric, metric)}"
            columns[title] = [f"{Interval(one, np.nan)}" for one in published]
        if metric == "acc" and any(row.baseline for row in rows):
            columns[f"Paired lead over {_baselines(names)}"] = [
                f"{row.lead_over(row.baseline):+.1f}" if row.baseline else "" for row in rows
            ]
    if any(row.about.get("state_bytes") for row in rows):
        columns["State"] = [size_text(row.about["state_bytes"]) for row in rows]
    if any(row.diverged for row in rows):
        columns["Diverged"] = [f"{r.diverged} of {len(r.seeds)}" * bool(r.diverged) for r in rows]
    cells = [list(line) for line in zip(*columns.values(), strict=True)]
    caption = " ".join([names.shared(), *_remarks(rows, sd, bool(best), has_leads=True)])
    return Table(list(columns), cells, words, caption, frozenset(best))


def _by_memory(names: Names, sd: bool) -> Table:
    rows, labels = names.rows, names.labels(without="memory")
    lines = list(dict.fromkeys(labels))
    sizes = sorted(set(names.memories), key=lambda size: (" " in size, len(size), size))
    cells, best = [[label] + [""] * len(sizes) for label in lines], set()
    for column, size in enumerate(sizes, 1):
        alike = [at for at, memory in enumerate(names.memories) if memory == size]
        for at in alike:
            cells[lines.index(labels[at])][column] = _figure(rows[at], "acc", sd)
        leaders = _best([rows[at] for at in alike], "acc")
        best |= {(lines.index(labels[alike[n]]), column) for n in leaders}
    unsaid = [
        f"{label}{f' at {size}' * bool(size)}: {listed(own)}"
        for at, (label, size) in enumerate(zip(labels, names.memories, strict=True))
        if (own := {k: v for k, v in names.particular(at).items() if listed({k: v}) not in label})
    ]
    caption = ["ACC in percent, by the rows in memory.", names.shared()]
    caption += [f"By cell, {'; '.join(unsaid)}."] * bool(unsaid)
    caption += _remarks(rows, sd, bool(best), has_leads=False)
    if diverged := sum(row.diverged for row in rows):
        caption.append(f"Runs that diverged are left out: {diverged}.")
    header = ["Method", *(f"Memory {size}" if size else "No memory" for size in sizes)]
    return Table(header, cells, 1, " ".join(caption), frozenset(best))


def _metrics(rows: Sequence[Row]) -> list[str]:
    known = dict.fromkeys(m for row in rows for m in row.by_seed if _means_something(row, m))
    order = [*METRIC_TITLES, *known]
    return sorted(known, key=order.index)


def _means_something(row: Row, metric: str) -> bool:
    if metric == "fwt":  # Before its task, a class that is new or has its own output is a guess.
        return row.about.get("protocol") == "domain" and not row.about.get("classes_per_task")
    method = method_of(row)
    return metric not in ("bwt", "forgetting") or not (method and method.starts_anew)


def _figure(row: Row, metric: str, sd: bool) -> str:
    if not _means_something(row, metric):
        return ""
    interval, values = row.interval(metric), row.values(metric)
    if sd and not np.isnan(interval.half_width):
        interval = replace(interval, half_width=float(np.nanstd(values, ddof=1)))
    return f"{interval:.{3 if metric in SMALL_METRICS else 1}f}"


def _is_bound(row: Row) -> bool:
    method = method_of(row)
    return bool(method and method.sees_all_tasks)


def _best(rows: Sequence[Row], metric: str) -> list[int]:
    """The positions of the best figure as it is shown. An upper bound does not compete."""
    merits = {
        at: round(_BETTER[metric] * mean, 1)
        for at, row in enumerate(rows)
        if metric in _BETTER
        and _means_something(row, metric)
        and not (_is_bound(row) or row.diverged or np.isnan(mean := row.interval(metric).mean))
    }
    return [at for at, merit in merits.items() if len(merits) > 1 and merit == max(merits.values())]


def _baselines(names: Names) -> str:
    rows = names.rows
    used = [row.baseline for row in rows if row.baseline]
    places = [at for at, row in enumerate(rows) if any(row.by_seed is one.by_seed for one in used)]
    heads = {one.head for one in used}
    if len(heads) == 1 and all(bool(row.baseline) != (row.head in heads) for row in rows):
        return used[0].head
    if len(places) == 1:
        return names.labels()[places[0]]
    return " or ".join(dict.fromkeys(names.titles[at] or rows[at].head for at in places))


def _remarks(rows: Sequence[Row], sd: bool, has_best: bool, has_leads: bool) -> Iterator[str]:
    if tuned := dict.fromkeys(name for row in rows for name in row.tuned):
        yield f"Chosen for each row on validation rows and other seeds: {', '.join(tuned)}."
    if any(len(row.seeds) > 1 for row in rows):
        leads = ", and for a paired lead the 95% t-interval" * (sd and has_leads)
        yield f"± is the {'standard deviation' if sd else '95% t-interval'} over seeds{leads}."
    sizes = [row.baseline.about.get("memory") for row in rows if row.baseline]
    odd = {
        row.baseline.about.get("memory")
        for row in rows
        if row.baseline and not row.about.get("memory")
    }
    if has_leads and len(set(sizes) - {None}) > 1:
        otherwise = "".join(f", or without one to memory {size}" for size in odd if size)
        yield f"A lead compares rows of the same memory{otherwise}."
    if has_best:
        yield f"The best is in bold{', apart from the upper bound' * any(map(_is_bound, rows))}."


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
