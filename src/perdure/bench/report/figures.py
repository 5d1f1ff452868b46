"""Plots of saved results. They need no display, and leave Matplotlib's global state alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from perdure.bench.metrics import Interval
from perdure.bench.report.tables import METRIC_TITLES
from perdure.bench.results import Trace
from perdure.bench.summary import Row
from perdure.storage import replacing

DOTS_PER_INCH = 110
LINE_STYLES = ("-", "--", ":", "-.")
MAPS_PER_LINE = 5
SMOOTHING_STEPS = 15


def save_figure(figure: Figure, path: Path) -> None:
    """Save as the kind of file that `path` ends in."""
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:], dpi=DOTS_PER_INCH)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib would read a user's $…$ as mathematics.


def _canvas(title: str, width: float = 8, height: float = 4) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(_literal(title), fontsize=11, wrap=True)
    return figure


def _draw_bands(axes: Axes, x: np.ndarray, rows: Sequence[Row], values: list[np.ndarray]) -> None:
    """A line with its 95% band for each row, from its `values` [seeds, len(x)]."""
    heads = list(dict.fromkeys(row.head for row in rows))
    variants = list(dict.fromkeys((row.method, row.about.get("lr")) for row in rows))
    for row, by_seed in zip(rows, values, strict=True):
        intervals = [Interval.of(column) for column in by_seed.T]
        mean, half = np.array([(one.mean, one.half_width) for one in intervals]).T
        known = ~np.isnan(mean)
        head, variant = heads.index(row.head), variants.index((row.method, row.about.get("lr")))
        hue, dashes = (head, variant) if len(variants) <= len(LINE_STYLES) else (variant, head)
        colour = f"C{hue + dashes if len(heads) == 1 else hue}"
        style, label = LINE_STYLES[dashes % len(LINE_STYLES)], _literal(row.label(rows))
        axes.plot(x[known], mean[known], style, color=colour, marker=".", label=f" {label}")
        axes.fill_between(x, mean - half, mean + half, color=colour, alpha=0.15, linewidth=0)
    axes.grid(alpha=0.25)


def _by_task(title: str, rows: Sequence[Row], values: list[np.ndarray], x_label: str) -> Figure:
    figure = _canvas(title, height=max(4, 0.22 * len(rows)))
    axes = figure.subplots()
    _draw_bands(axes, np.arange(values[0].shape[1]) + 1, rows, values)
    axes.set(xlabel=x_label, ylabel="Accuracy (%), with its 95% interval")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, handlelength=4)
    return figure


def _matrices(rows: Sequence[Row]) -> list[np.ndarray]:
    return [row.result.accuracy for row in rows if row.result]


def task_1_curves(rows: Sequence[Row]) -> Figure:
    values = [matrix[:, 1:, 0] for matrix in _matrices(rows)]
    return _by_task(f"Task 1 over time: {rows[0].benchmark}", rows, values, "Tasks learnt")


def final_curves(rows: Sequence[Row]) -> Figure:
    values = [matrix[:, -1] for matrix in _matrices(rows)]
    return _by_task(f"Every task at the end: {rows[0].benchmark}", rows, values, "Task")


def heat_maps(rows: Sequence[Row]) -> Figure:
    """The mean accuracy matrices. Cells that were not evaluated are grey."""
    means = [np.ma.masked_invalid(matrix).mean(0)[1:] for matrix in _matrices(rows)]
    across = -(-len(rows) // (lines := -(-len(rows) // MAPS_PER_LINE)))
    title = f"Accuracy matrices: {rows[0].benchmark}"
    figure = _canvas(title, max(5, 1.2 + 2 * across), 0.8 + 2.1 * lines)
    grid = figure.subplots(lines, across, squeeze=False, sharex=True, sharey=True).flatten()
    known = np.concatenate([mean.compressed() for mean in means] + [np.empty(0)])
    low, high = (known.min(), known.max()) if len(known) else (0, 100)
    colours = colormaps["viridis"].with_extremes(bad="0.9")
    for axes, row, mean in zip(grid, rows, means, strict=False):
        edge = len(mean) + 0.5
        image = axes.imshow(mean, colours, vmin=low, vmax=high, extent=(0.5, edge, edge, 0.5))
        axes.set_title(_literal(row.label(rows)), fontsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    for axes in grid[len(rows) :]:
        axes.set_visible(False)
    figure.supxlabel("Task tested (grey: not evaluated)", fontsize=10)
    figure.supylabel("Tasks learnt", fontsize=10)
    figure.colorbar(image, ax=list(grid), label="Accuracy (%)")
    return figure


def beside_published(rows: Sequence[Row]) -> Figure:
    figure = _canvas(f"Measured and published: {rows[0].benchmark}", height=1.5 + 0.24 * len(rows))
    axes, places = figure.subplots(), np.arange(len(rows))
    mean, half = np.array([(i.mean, i.half_width) for i in (r.interval("acc") for r in rows)]).T
    axes.errorbar(mean, places, xerr=half, fmt="o", capsize=2, label="measured")
    axes.plot([row.published.get("acc", np.nan) for row in rows], places, "x", label="published")
    axes.set_yticks(places, [_literal(row.label(rows)) for row in rows], fontsize=9)
    axes.set(xlabel="ACC (%)", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(alpha=0.25)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def against_setting(title: str, rows: Sequence[Row], setting: str, label: str) -> Figure:
    """ACC and FA1 as `noise` or `lr` changes, with a line for each head."""
    figure = _canvas(title, width=9)
    for axes, metric in zip(figure.subplots(1, 2), ("acc", "fa1"), strict=True):
        for head in dict.fromkeys(row.head for row in rows):
            own = [row for row in rows if row.head == head and not row.diverged]
            mean, half = (
                [getattr(r.interval(metric), k) for r in own] for k in ("mean", "half_width")
            )
            x = [row.about[setting] for row in own]
            axes.errorbar(x, mean, half, marker="o", markersize=4, capsize=2, label=head)
        axes.set(xlabel=label, ylabel=f"{METRIC_TITLES[metric]} (%)")
        axes.set_xscale("log" if setting == "lr" else "linear")
        axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def switch_curves(title: str, traces: Sequence[Trace]) -> Figure:
    figure = _canvas(title, width=9)
    panels = {"loss": "Loss", "gradient_e3": "Layer 2's mean absolute gradient × 1,000"}
    for axes, (name, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for trace in traces:
            halves = np.array_split(np.array(trace.curves[name]), 2)
            axes.plot(np.concatenate([_smoothed(half) for half in halves]), label=trace.head)
        axes.axvline(len(halves[0]), color="0.5", linestyle=":", label="switch")
        axes.set(xlabel=f"Step (mean over seeds and {SMOOTHING_STEPS} steps)", ylabel=label)
        axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def _smoothed(series: np.ndarray) -> np.ndarray:
    reach = SMOOTHING_STEPS // 2
    return np.array([series[max(0, n - reach) : n + reach + 1].mean() for n in range(len(series))])


def drift_maps(title: str, traces: Sequence[Trace]) -> Figure:
    figure = _canvas(title, width=9)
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
