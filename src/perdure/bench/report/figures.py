"""Plots of saved results. They need no display, and leave Matplotlib's global state alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from perdure.bench.metrics import Interval
from perdure.bench.report.canvas import Palette, canvas, keep_to_percent, literal, wrapped
from perdure.bench.report.naming import Names
from perdure.bench.report.paper import data_titles
from perdure.bench.report.summary import ALL_ROWS, Row
from perdure.bench.report.tables import METRIC_TITLES, PERCENTAGES, main_metric
from perdure.bench.results import Result
from perdure.formats.results import Trace

LINES_PER_PANEL = 10
MAPS_PER_LINE = 5
PANELS_PER_LINE = 3
SMOOTHING_STEPS = 15
LEAST_SEEDS_FOR_BANDS = 3
"""The interval of two seeds is so wide that it would hide every curve."""

Curve = Callable[[Result], tuple[np.ndarray, np.ndarray]]
"""Gives the positions [points], and the accuracies at them [seeds, points]."""


def _counted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(values.shape[1]) + 1, values


# A title, the horizontal axis, and the curve. Reports show them in this order.
CURVES: dict[str, tuple[str, str, Curve]] = {
    "seen": ("Accuracy on all tasks seen", "Tasks learnt", lambda r: _counted(r.seen_accuracy)),
    "anytime": ("Anytime accuracy", "Training rows shown", lambda r: (r.anytime_rows, r.anytime)),
    "task1": ("Task 1 over time", "Tasks learnt", lambda r: _counted(r.accuracy[:, 1:, 0])),
    "final": ("Every task at the end", "Task", lambda r: _counted(r.accuracy[:, -1])),
}


def has_curve(kind: str, row: Row) -> bool:
    """Whether more was measured than the last point, which every run has."""
    return bool(row.result and not np.isnan(CURVES[kind][2](row.result)[1][:, :-1]).all())


def curves(kind: str, rows: Sequence[Row], palette: Palette) -> Figure:
    """A line with its 95% band for each row. Many rows are spread over panels."""
    title, x_label, curve = CURVES[kind]
    names = Names(rows)
    labels, styles, panels = names.labels(), palette.styles(rows), _panels(names)
    heights = [max(3.6, 0.2 * len(places)) for places in panels]
    figure = canvas(f"{title}: {rows[0].benchmark}", 8.5, 0.4 + sum(heights))
    grid = figure.subplots(len(panels), squeeze=False, sharey=True, height_ratios=heights)[:, 0]
    for axes, places in zip(grid, panels, strict=True):
        for at in places:
            if (result := rows[at].result) and (drawn := curve(result))[1].size:
                _draw_band(axes, *drawn, wrapped(labels[at], 3, 9), styles[at], len(places))
        axes.set(xlabel=x_label, ylabel="Accuracy (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _legend(axes)
    for axes in grid:
        keep_to_percent(axes)
    return figure


def logged_curves(rows: Sequence[Row], palette: Palette) -> Figure:
    """A panel for each logged quantity. Under `plasticity` these are its four measures."""
    logged = [row.result.logged if row.result else {} for row in rows]
    names = dict.fromkeys(name for one in logged for name in one)
    across = min(len(names), 2)
    figure = canvas(rows[0].benchmark, 2.5 + 3.7 * across, 0.5 + 2.8 * -(-len(names) // across))
    labels, styles = Names(rows).labels(), palette.styles(rows)
    is_blurry = rows[0].about["scenario"] == "blurry"
    for axes, name in zip(_grid(figure, len(names), across), names, strict=True):
        for own, label, style in zip(logged, labels, styles, strict=True):
            if name in own:
                _draw_band(axes, *_counted(own[name]), wrapped(label, 2.2, 9), style, len(rows))
        title = METRIC_TITLES.get(name, name) + " (%)" * (name in PERCENTAGES)
        axes.set(xlabel="Point of the stream" if is_blurry else "Task", ylabel=literal(title))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
    _shared_legend(figure)
    return figure


def against_memory(rows: Sequence[Row], palette: Palette, metric: str) -> Figure:
    """A panel for each data set. What keeps no example, or all of them, is a level line."""
    data = data_titles(rows)
    places = [(title, row.kept) for title, row in zip(data, rows, strict=True)]
    labels = Names(rows).labels(["memory", "data"], places)
    looks = dict(zip(labels, rows, strict=True))
    styles = dict(
        zip(looks, palette.styles([replace(r, kept="0") for r in looks.values()]), strict=True)
    )
    across = min(len(panels := dict.fromkeys(data)), PANELS_PER_LINE)
    figure = canvas("", 2 + 3 * across, 2.9 * -(-len(panels) // across))
    figure.set_label("Accuracy against memory")
    for axes, panel in zip(_grid(figure, len(panels), across), panels, strict=True):
        sizes = set()
        for n, (label, style) in enumerate(styles.items()):
            own = [r for r, *key in zip(rows, data, labels, strict=True) if key == [panel, label]]
            line = sorted(
                (r for r in own if r.kept.isdecimal() and int(r.kept)), key=lambda r: int(r.kept)
            )
            shown = f" {wrapped(label, 1.8, 9)}"
            if line:
                sizes |= {*(x := np.array([int(row.kept) for row in line]))}
                mean, half = _means_and_halves([row.interval(metric) for row in line])
                bars = half if len(line[0].seeds) >= LEAST_SEEDS_FOR_BANDS else None
                aside = 1 + 0.012 * (
                    n - len(styles) / 2
                )  # So that the bars do not cover each other.
                axes.errorbar(x * aside, mean, bars, elinewidth=0.6, label=shown, **style)
            elif own:
                axes.axhline(
                    own[0].interval(metric).mean, color=style["color"], ls=":", label=shown
                )
        title = METRIC_TITLES.get(metric, metric) + " (%)" * (metric in PERCENTAGES)
        axes.set(xlabel="Examples kept", ylabel=literal(title), xscale="log" if sizes else "linear")
        axes.set_title(wrapped(panel, 3, 10), fontsize=10)
        axes.set_xticks(sorted(sizes), [f"{size:,}" for size in sorted(sizes)])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.25)
        if metric.endswith("acc"):
            keep_to_percent(axes)
    _shared_legend(figure)
    return figure


def _shared_legend(figure: Figure) -> None:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    named = {label: handle for one in pairs for handle, label in one}
    figure.legend(named.values(), named, loc="outside right center", frameon=False, fontsize=9)


def _panels(names: Names) -> list[list[int]]:
    """The rows' positions in few panels of few lines: by head, by memory, or else in turn."""
    places = range(len(names.rows))
    if len(places) > LINES_PER_PANEL:
        sizes = ["" if row.kept in ("0", ALL_ROWS) else row.kept for row in names.rows]
        for keys in ([row.head for row in names.rows], sizes, names.titles):
            # A row without a key, such as one with no memory, is a reference in every panel.
            panels = [
                [at for at in places if keys[at] in (key, "")] for key in dict.fromkeys(keys) if key
            ]
            if 1 < len(panels) <= 5 and max(map(len, panels)) <= LINES_PER_PANEL + 2:
                return panels
    return [part.tolist() for part in np.array_split(places, -(-len(places) // LINES_PER_PANEL))]


def _draw_band(
    axes: Axes,
    x: np.ndarray,
    by_seed: np.ndarray,
    label: str,
    style: dict[str, object],
    among: int,
) -> None:
    """A mean curve over its 95% band. The curves alone set the axes' range."""
    mean, half = _means_and_halves([Interval.of(column) for column in by_seed.T])
    known = ~np.isnan(mean)
    every = max(1, len(x) // 20)
    # A label that starts with an underscore would be left out of the legend.
    (line,) = axes.plot(x[known], mean[known], label=f" {label}", clip_on=False, markevery=every)
    line.set(**style)
    if len(x) > 50:
        line.set(marker="", linewidth=1)
    if len(by_seed) >= LEAST_SEEDS_FOR_BANDS:
        edges = np.r_[np.c_[x, mean - half], np.c_[x, mean + half][::-1]]
        shade = min(0.15, 0.4 / among)
        band = PolyCollection(
            [edges[~np.isnan(edges[:, 1])]], color=line.get_color(), alpha=shade, lw=0
        )
        axes.add_collection(band, autolim=False)


def _means_and_halves(intervals: Sequence[Interval]) -> np.ndarray:
    return np.array([(one.mean, one.half_width) for one in intervals]).reshape(-1, 2).T


def _legend(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, handlelength=3.5
        )


def _grid(figure: Figure, panels: int, across: int, shared: bool = False) -> list[Axes]:
    lines = -(-panels // across)
    grid = figure.subplots(lines, across, squeeze=False, sharex=shared, sharey=shared).flatten()
    for axes in grid[panels:]:
        axes.set_visible(False)
    return list(grid[:panels])


def heat_maps(rows: Sequence[Row]) -> Figure:
    """The mean accuracy matrices. Cells that were not evaluated are grey."""
    means = [np.ma.masked_invalid(r.result.accuracy).mean(0)[1:] for r in rows if r.result]
    labels = [wrapped(label, 1.7, 8) for label in Names(rows).labels()]
    across = -(-len(rows) // (lines := -(-len(rows) // MAPS_PER_LINE)))
    height = 1.9 + 0.15 * max(label.count("\n") + 1 for label in labels)
    title = f"Accuracy matrices: {rows[0].benchmark}"
    figure = canvas(title, max(5, 1.4 + 2 * across), 0.9 + height * lines)
    grid = _grid(figure, len(rows), across, shared=True)
    known = np.concatenate([mean.compressed() for mean in means] + [np.empty(0)])
    low, high = (known.min(), known.max()) if len(set(known)) > 1 else (0, 100)
    colours = colormaps["viridis"].with_extremes(bad="0.9")
    for axes, label, mean in zip(grid, labels, means, strict=True):
        edge = len(mean) + 0.5
        extent = (0.5, edge, edge, 0.5)
        image = axes.imshow(mean, colours, vmin=low, vmax=high, extent=extent, aspect="auto")
        axes.set_title(label, fontsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    figure.supxlabel("Task tested (grey: not evaluated)", fontsize=10)
    figure.supylabel("Tasks learnt", fontsize=10)
    figure.colorbar(image, ax=grid, label="Accuracy (%)", shrink=min(1, 2 / lines))
    return figure


def final_accuracies(rows: Sequence[Row], palette: Palette) -> Figure:
    """Each row's ACC with its interval, and beside it any published figure."""
    published = [row.published.get("acc", np.nan) for row in rows]
    title = "Final accuracy" if np.isnan(published).all() else "Measured and published"
    labels = [wrapped(label, 4, 9) for label in Names(rows).labels()]
    height = 0.1 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = canvas(f"{title}: {rows[0].benchmark}", 8.5, 1.3 + height * len(rows))
    axes, places = figure.subplots(), np.arange(len(rows))
    for at, row in enumerate(rows):
        acc, colour = row.interval("acc"), palette.colour(row)
        axes.errorbar(acc.mean, at, xerr=acc.half_width, fmt="o", capsize=2, color=colour)
    if not np.isnan(published).all():
        axes.plot(published, places, "kx", label="published")
        _legend(axes)
    axes.set_yticks(places, labels, fontsize=9)
    axes.set(xlabel="ACC (%), with its 95% interval", ylim=(len(rows) - 0.5, -0.5))
    keep_to_percent(axes, "x")
    return figure


def against_setting(
    title: str, rows: Sequence[Row], palette: Palette, setting: str, label: str
) -> Figure:
    """Accuracy as `noise` or `lr` changes: ACC for each method, or ACC and FA1 for a single one."""
    rows = [row for row in rows if row.about.get(setting) is not None]
    names = Names(rows)
    labels = names.labels([setting], [row.about[setting] for row in rows])
    panels = [(method, main_metric(rows)) for method in dict.fromkeys(names.titles)]
    panels += [(panels[0][0], "fa1")] * (len(panels) == 1 and "fa1" in rows[0].by_seed)
    across = min(len(panels), PANELS_PER_LINE)
    figure = canvas(title, 10, 0.5 + 3.8 * -(-len(panels) // across))
    for axes, (method, metric) in zip(_grid(figure, len(panels), across), panels, strict=True):
        lines: dict[str, list[Row]] = {}
        for row, name, own in zip(rows, labels, names.titles, strict=True):
            if own == method and not row.diverged:
                lines.setdefault(name, []).append(row)
        styles = palette.styles([line[0] for line in lines.values()])
        for (name, line), style in zip(lines.items(), styles, strict=True):
            line.sort(key=lambda row: row.about[setting])
            mean, half = _means_and_halves([row.interval(metric) for row in line])
            x, shown = [row.about[setting] for row in line], f" {wrapped(name, 8 / across, 8)}"
            bars = half if len(line[0].seeds) >= LEAST_SEEDS_FOR_BANDS else None
            style["markersize"] = 5
            axes.errorbar(x, mean, bars, capsize=2, label=shown, **style)
        axes.set(xlabel=label, ylabel=f"{METRIC_TITLES[metric]} (%)")
        if lines:
            axes.set_xscale("log" if setting == "lr" else "linear")
            tried = sorted({row.about[setting] for line in lines.values() for row in line})
            axes.set_xticks(tried, [f"{value:g}" for value in tried], fontsize=8)
            axes.set_xticks([], minor=True)
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), frameon=False, fontsize=8)
        keep_to_percent(axes)
    return figure


def switch_curves(title: str, traces: Sequence[Trace], colours: Sequence[str]) -> Figure:
    figure = canvas(title, width=9)
    panels = {"loss": "Loss", "gradient_e3": "Layer 2's mean absolute gradient × 1,000"}
    for axes, (name, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for trace, colour in zip(traces, colours, strict=True):
            halves = np.array_split(np.array(trace.curves[name]), 2)
            smooth = np.concatenate([_smoothed(half) for half in halves])
            axes.plot(smooth, color=colour, label=trace.head)
        axes.axvline(len(halves[0]), color="0.5", linestyle=":", label="switch")
        axes.set(xlabel=f"Step (mean over seeds and {SMOOTHING_STEPS} steps)", ylabel=label)
        axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def _smoothed(series: np.ndarray) -> np.ndarray:
    reach = SMOOTHING_STEPS // 2
    return np.array([series[max(0, n - reach) : n + reach + 1].mean() for n in range(len(series))])


def drift_maps(title: str, traces: Sequence[Trace]) -> Figure:
    figure = canvas(title, width=9)
    grid = figure.subplots(1, len(traces), squeeze=False)[0]
    # The few largest values would otherwise leave all the rest pale.
    top = np.quantile(np.concatenate([np.ravel(t.curves["first_seed"]) for t in traces]), 0.99)
    for axes, trace in zip(grid, traces, strict=True):
        drift = np.array(trace.curves["first_seed"])
        extent = (0, trace.curves["updates"][-1], len(drift), 0)
        image = axes.imshow(drift, "Reds", aspect="auto", vmin=0, vmax=top, extent=extent)
        axes.set(xlabel="Updates on the second data set", ylabel="Unit of layer 2")
        axes.set_title(f"{trace.head}: Diff_act {trace.by_seed['diff_act'][0]:.1f}", fontsize=10)
    figure.colorbar(image, ax=list(grid), label="Change in mean activation (seed 0)", extend="max")
    return figure
