"""The picture of accuracy against confidence, and of precision against coverage."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from perdure.analysis.plot_files import save_plot
from perdure.analysis.reliability import Bin, Cut


def plot_reliability(
    path: Path, bins: Sequence[Bin], error: float, cuts: Sequence[Cut], stored: Cut | None
) -> None:
    figure = Figure((8.4, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    most = max((one.answers for one in bins), default=1)
    points = [one.confidence for one in bins], [one.accuracy for one in bins]
    left.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1, label="Exactly calibrated")
    left.plot(*points, linewidth=1)
    areas = [8 + 220 * one.answers / most for one in bins]
    left.scatter(*points, areas, clip_on=False, label="Answers, in number by area")
    left.set(title=f"Calibration error {error:.3f}", xlabel="Confidence", ylabel="Accuracy")
    left.set_ylim(0, 1)
    left.legend(loc="upper left", markerscale=0.5)

    drawn = [(cut.coverage, cut.precision) for cut in cuts if cut.precision is not None]
    right.plot(*zip(*drawn, strict=True), marker=".", clip_on=False, label="By confidence alone")
    if stored and stored.precision is not None:
        star = stored.coverage, stored.precision
        right.plot(*star, "*", markersize=13, clip_on=False, label="The stored thresholds")
        right.legend(loc="lower left")
    right.set(title="Precision against coverage", xlabel="Coverage", ylabel="Precision")
    right.set_ylim(top=1)
    for axes in (left, right):
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    save_plot(figure, path)
