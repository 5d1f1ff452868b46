"""One benchmark's rows as a table with a line for each, and the figures and marks of any table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from perdure.bench.metrics import Interval
from perdure.bench.report.markup import PrintedTable
from perdure.bench.report.naming import Names, differing, listed, title_of
from perdure.bench.report.summary import ALL_ROWS, UNKNOWN, Row, known_method

PERCENTAGES = {
    "online_acc": "Online accuracy",
    "acc": "ACC",
    "pooled_acc": "Pooled ACC",
    "avg_acc": "Average ACC",
    "avg_pooled_acc": "Average pooled ACC",
    "anytime_acc": "Anytime ACC",
    "fa1": "FA1",
    "bwt": "BWT",
    "fwt": "FWT",
    "forgetting": "Forgetting",
    "dead_units": "Dead units",
}
METRIC_TITLES = PERCENTAGES | {
    "effective_rank": "Effective rank",
    "weight_norm": "Weight norm",
    "loss": "Mean loss",
    "gradient_e3": "Mean gradient × 1,000",
    "diff_act": "Diff_act",
    "diff_act_per_unit": "Diff_act per unit",
}
_SMALL = ("loss", "gradient_e3", "diff_act_per_unit")
_BETTER = dict.fromkeys(PERCENTAGES, 1) | {"forgetting": -1, "dead_units": -1}
MARKS = {
    "†": "some seeds diverged, and are left out",
    "‡": "a chosen value lies at the edge of its grid",
    "°": "not tuned",
}


def table_of(rows: Sequence[Row], sd: bool = False) -> PrintedTable:
    """A line for each row. What is the same for all of them is said once, in the caption.

    With `sd`, ± is the standard deviation over seeds.
    """
    names, places = Names(rows), range(len(rows))
    columns = {"Head": [row.head for row in rows]} if names.names_heads else {}
    if names.methods_differ or not columns or any(row.name or row.is_outdated for row in rows):
        columns["Method"] = names.titles
    if any("acc" in row.by_seed for row in rows):
        columns["Kept"] = [row.kept for row in rows]
    for setting in differing(names.general):
        columns[title_of(setting)] = [one.get(setting, "") for one in names.general]
    if any(own := [listed(names.own_differences(at)) for at in places]):
        columns["Settings"] = own
    if any(row.tuned for row in rows):
        columns["Tuned"] = [", ".join(row.tuned) or "no" for row in rows]
    words, best, metrics = len(columns), set(), _metrics(rows)
    for metric in metrics:
        title = METRIC_TITLES.get(metric, metric)
        title += " (logged)" * (title in columns)
        best |= {(at, len(columns)) for at in leaders(rows, metric)}
        columns[title] = [figure(row, metric, sd, rows) for row in rows]
        if any(metric in row.published for row in rows):
            published = (row.published.get(metric, np.nan) for row in rows)
            columns[f"Published {title}"] = [f"{Interval(one, np.nan)}" for one in published]
        if metric == main_metric(rows) and any(row.baseline for row in rows):
            columns[f"Paired lead over {_baselines(names)}"] = [
                f"{row.lead_over(other, metric):+.1f}{marks([row, other], rows)}" if other else ""
                for row in rows
                for other in [row.baseline]
            ]
    if any(row.about.get("state_bytes") for row in rows):
        columns["State"] = [size_text(row.about["state_bytes"]) for row in rows]
    if any(row.diverged for row in rows):
        columns["Diverged"] = [f"{r.diverged} of {len(r.seeds)}" * bool(r.diverged) for r in rows]
    cells = [list(line) for line in zip(*columns.values(), strict=True)]
    caption = [names.shared(), *_on_leads_and_code(rows, sd), *remarks(rows, sd, bool(best))]
    return PrintedTable(list(columns), cells, words, " ".join(caption), frozenset(best))


def main_metric(rows: Sequence[Row]) -> str:
    """What the rows are judged by."""
    is_plastic = all(row.about.get("scenario") == "plasticity" for row in rows)
    return "online_acc" if is_plastic else "acc"


def _metrics(rows: Sequence[Row]) -> list[str]:
    known = dict.fromkeys(m for row in rows for m in row.by_seed if _means_something(row, m))
    for pooled in ("pooled_acc", "avg_pooled_acc"):  # On tasks of one size they add nothing.
        plain = pooled.replace("pooled_", "")
        if not any(
            pooled in row.published
            or row.about.get("class_order") == "pilot"
            or abs(row.interval(pooled).mean - row.interval(plain).mean) >= 0.5
            for row in rows
        ):
            known.pop(pooled, None)
    order = [*METRIC_TITLES, *known]
    return sorted(known, key=order.index)


def _means_something(row: Row, metric: str) -> bool:
    if metric == "fwt":  # Before its task, a class that is new or has its own output is a guess.
        return row.about.get("protocol") == "domain" and not row.about.get("classes_per_task")
    method = known_method(row.method)
    return metric not in ("bwt", "forgetting") or not (method and method.starts_anew)


def number_format(metric: str) -> str:
    """How a metric's figures are written. A method's own quantity can be of any size."""
    return ".3f" if metric in _SMALL else ".1f" if metric in METRIC_TITLES else ".3g"


def figure(row: Row, metric: str, sd: bool, among: Sequence[Row]) -> str:
    """A row's mean and spread, with its marks."""
    if metric not in row.by_seed or not _means_something(row, metric):
        return "†" * (row.diverged == len(row.seeds))
    interval, values = row.interval(metric), row.values(metric)
    if sd and not np.isnan(interval.half_width):
        interval = replace(interval, half_width=float(np.nanstd(values, ddof=1)))
    return f"{interval:{number_format(metric)}}{marks([row], among)}"


def marks(rows: Sequence[Row], among: Sequence[Row]) -> str:
    """What must be said of a figure that comes from `rows`."""
    applies = (
        any(row.diverged for row in rows),
        any(row.at_edge for row in rows),
        any(row.tuned for row in among) and not all(row.tuned for row in rows),
    )
    return "".join(mark for mark, holds in zip(MARKS, applies, strict=True) if holds)


def leaders(rows: Sequence[Row], metric: str) -> list[int]:
    """The positions of the best figure, as it is shown, among each set of comparable rows."""
    merits = {
        at: round(_BETTER[metric] * mean, 1)
        for at, row in enumerate(rows)
        if metric in _BETTER
        and _means_something(row, metric)
        and not (row.diverged or np.isnan(mean := row.interval(metric).mean))
    }
    found = []
    for at, merit in merits.items():
        row = rows[at]
        rivals = [
            other
            for n, other in merits.items()
            if (rows[n].section, rows[n].benchmark) == (row.section, row.benchmark)
            and rows[n].is_comparable_with(row)
        ]
        found += [at] * (len(rivals) > 1 and merit == max(rivals))
    return found


def _baselines(names: Names) -> str:
    rows = names.rows
    used = [row.baseline for row in rows if row.baseline]
    places = [at for at, row in enumerate(rows) if any(row.by_seed is one.by_seed for one in used)]
    heads = {one.head for one in used}
    if len(heads) == 1 and all(bool(row.baseline) != (row.head in heads) for row in rows):
        return used[0].head
    labels = names.labels(["memory"], [row.kept for row in rows])
    if len(own := dict.fromkeys(labels[at] for at in places)) <= 2:
        return " or ".join(own)
    return " or ".join(dict.fromkeys(names.titles[at] or rows[at].head for at in places))


def _on_leads_and_code(rows: Sequence[Row], sd: bool) -> Iterator[str]:
    if any(row.tuned for row in rows):
        yield "What is under Tuned was chosen on validation rows and other seeds."
    if len({(row.kept, row.seeds) for row in rows}) > 1:
        yield "A lead is given only between rows that keep as many examples, on the same seeds."
    if sd and any(row.baseline for row in rows):
        yield "A lead has its 95% t-interval."
    codes = {
        f"{name} {code[:8]}{' (older)' * row.is_outdated}": None
        for row in rows
        for name, code in (row.result.sources if row.result else {}).items()
    }
    if codes:
        yield f"Own code: {', '.join(codes)}."


def remarks(rows: Sequence[Row], sd: bool, has_best: bool) -> Iterator[str]:
    """Sentences on the spread, the bold figures and the marks."""
    if (counts := sorted({len(row.seeds) for row in rows}))[-1] > 1:
        seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
        yield f"± is the {'standard deviation' if sd else '95% t-interval'} over {seeds} seeds."
    if has_best:
        yield f"The best{' at each memory' * (len({r.kept for r in rows}) > 1)} is in bold."
    if joint := [row for row in rows if row.kept == ALL_ROWS]:
        is_bound = all(
            row.interval("acc").mean >= other.interval("acc").mean
            for row in joint
            for other in rows
            if other.kept != ALL_ROWS and other.benchmark == row.benchmark
        )
        yield f"Joint sees all tasks at once{', and is the upper bound' * is_bound}."
    if any(row.kept == UNKNOWN for row in rows):
        yield f"{UNKNOWN}: its release did not measure the examples kept."
    used = "".join(marks([row], rows) for row in rows)
    yield from (
        f"{mark} {meaning.capitalize()}." for mark, meaning in MARKS.items() if mark in used
    )


def size_text(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
