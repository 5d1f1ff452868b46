"""The one table for a paper: by default, methods by data sets and sizes of memory."""

import re
from collections.abc import Sequence

from perdure.bench.report.markup import PrintedTable
from perdure.bench.report.naming import Names, differing, general_settings, listed, title_of
from perdure.bench.report.summary import ALL_ROWS, Row
from perdure.bench.report.tables import METRIC_TITLES, PERCENTAGES, figure, leaders, remarks
from perdure.bench.results import stream_of
from perdure.errors import PerdureError, unknown

FACETS = ("method", "head", "data", "memory")
"""What a table can be laid out by, beside any setting."""
_ACRONYMS = re.compile(r"\b(k?mnist|cifar100?|cub200)\b")
_IN_FULL = {
    "acc": "Final accuracy",
    "pooled_acc": "Final accuracy over all test rows",
    "avg_acc": "Average incremental accuracy",
    "avg_pooled_acc": "Average incremental accuracy over all test rows",
    "anytime_acc": "Anytime accuracy",
}


def data_titles(rows: Sequence[Row]) -> list[str]:
    """Each row's benchmark, with what tells its stream from another of the same title."""
    streams = [stream_of(row.result.settings) if row.result else {} for row in rows]
    titles = []
    for row, stream in zip(rows, streams, strict=True):
        alike = (one for one, r in zip(streams, rows, strict=True) if r.benchmark == row.benchmark)
        varied = differing({k: str(one.get(k)) for k in {*one, *stream}} for one in alike)
        said = general_settings(row) | {"data_fingerprint": stream.get("data_fingerprint", "")[:6]}
        detail = listed({name: said[name] for name in said if name in varied})
        title = _ACRONYMS.sub(lambda found: found[0].upper(), row.benchmark)
        title = re.sub(r"\b(CIFAR|CUB)(?=\d)", r"\1-", title.replace("fashion-MN", "Fashion-MN"))
        titles.append(f"{title} ({detail})" if detail else title)
    return titles


def memory_order(kept: str) -> tuple[bool, int, str]:
    return not kept.isdecimal(), len(kept), kept


def paper_table(
    rows: Sequence[Row], down: Sequence[str], across: Sequence[str], metric: str, sd: bool = False
) -> PrintedTable:
    """One `metric`, with the facets `down` as the table's rows and `across` as its columns.

    Every row has its cell: whatever else tells two rows apart goes into their names.
    """
    if metric not in (known := dict.fromkeys(one for row in rows for one in row.by_seed)):
        raise unknown("metric", metric, known)
    if twice := set(down) & set(across):
        raise PerdureError(f"{min(twice)} cannot be both the rows and the columns.")
    values = _facet_values(rows, [*down, *across])
    down = down if "method" in across or "method" in down else _with_names(values, down)

    def keys(facets: Sequence[str]) -> list[tuple[str, ...]]:
        return [tuple(values[facet][at] for facet in facets) for at in range(len(rows))]

    def in_order(facets: Sequence[str]) -> list[tuple[str, ...]]:
        def rank(key: tuple[str, ...]) -> list[object]:
            return [
                memory_order(value) if facet == "memory" else values[facet].index(value)
                for facet, value in zip(facets, key, strict=True)
            ]

        return sorted(set(keys(facets)), key=rank)

    lines, columns = in_order(down), in_order(across)
    lines.sort(key=lambda line: any("(older code)" in name for name in line))
    cells = [[*line, *[""] * len(columns)] for line in lines]
    places = [
        (lines.index(line), len(down) + columns.index(column))
        for line, column in zip(keys(down), keys(across), strict=True)
    ]
    for row, (line, column) in zip(rows, places, strict=True):
        cells[line][column] = figure(row, metric, sd, rows)
    best = frozenset(places[at] for at in leaders(rows, metric))
    title = _IN_FULL.get(metric) or METRIC_TITLES.get(metric, f"Mean {metric}")
    said = [list(map(_as_title, across, column)) or [title] for column in columns]
    header = [*map(title_of, down), *(one[-1] for one in said)]
    above = [""] * len(down) + [", ".join(one[:-1]) for one in said]

    shared = [*{general_settings(row).get("protocol", "") for row in rows}]
    shared = shared if len(shared) == 1 else []
    shared += (
        values["data"][:1] if "data" not in (*down, *across) and len({*values["data"]}) == 1 else []
    )
    caption = [", ".join([title + " (%)" * (metric in PERCENTAGES), *filter(None, shared)]) + "."]
    caption += ["Memory is the examples kept in all."] * any(row.kept != "0" for row in rows)
    caption += remarks(rows, sd, bool(best))
    label = "tab:" + "-".join(re.findall(r"[a-z0-9]+", metric.lower()))
    return PrintedTable(header, cells, len(down), " ".join(caption), best, above, label)


def _facet_values(rows: Sequence[Row], facets: Sequence[str]) -> dict[str, list[str]]:
    names = Names(rows)
    settings = [general | own for general, own in zip(names.general, names.own, strict=True)]
    values = {"data": data_titles(rows), "memory": [row.kept for row in rows]}
    values["head"] = [row.head for row in rows]
    valid = dict.fromkeys([*FACETS, *(name for one in settings for name in one)])
    for facet in facets:
        if facet not in valid:
            raise unknown("setting to lay the table out by", facet, valid)
        if facet not in FACETS:
            values[facet] = [one.get(facet, "") for one in settings]
    names.names_heads &= "head" not in facets
    places = [[values[f][at] for f in facets if f != "method"] for at in range(len(rows))]
    values["method"] = names.labels(facets, [*map(tuple, places)])
    return values


def _with_names(values: dict[str, list[str]], down: Sequence[str]) -> Sequence[str]:
    return [*down, "method"] if len(set(values["method"])) > 1 or not down else down


def _as_title(facet: str, value: str) -> str:
    if facet == "memory":
        return {"0": "No memory", ALL_ROWS: "All rows"}.get(value, f"Memory {value}")
    return value if facet in FACETS else f"{title_of(facet)} {value or 'none'}"
