"""The pictures of an evaluation, and where they may be saved."""

import io
import warnings
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from perdure.errors import PerdureError, naming_extras
from perdure.storage import PathLike, replacing, require_replaceable

with naming_extras():
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

if TYPE_CHECKING:
    from perdure.analysis.evaluate import Evaluation

FORMATS = (".png", ".pdf", ".svg")
MOST_CLASSES = 100
MOST_UNTAUGHT = 10
MOST_WITH_COUNTS = 25
_LABEL_CHARACTERS = 32


def check_format(path: Path) -> None:
    """Refuse another ending, and a photograph or a document that has the name already."""
    if path.suffix.lower() not in FORMATS:
        raise PerdureError(f"The plot's name must end in {', '.join(FORMATS)}, unlike {path}.")
    require_replaceable(path, "a plot", lambda old: b"matplotlib.org" in old.read_bytes())


def save(figure: Figure, path: PathLike) -> None:
    check_format(path := Path(path).expanduser())
    with replacing(path) as scratch:
        _write(figure, scratch, path.suffix[1:].lower(), dpi=130)


def as_png(figure: Figure) -> bytes:
    _write(figure, file := io.BytesIO(), "png", dpi=80)
    return file.getvalue()


def _write(figure: Figure, file: Path | IO[bytes], kind: str, dpi: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, format=kind, dpi=dpi, bbox_inches="tight")


def confusion(evaluation: "Evaluation") -> Figure:
    """A row for each label in the data, shaded by the share that went to each class."""
    classes, confusion = list(evaluation.classes), evaluation.confusion
    mistakes = dict.fromkeys(classes, 0)
    for label, answers in confusion.items():
        for answer, count in answers.items():
            if answer != label and label in mistakes:
                mistakes[label] += count
                mistakes[answer] += count
    worst = set(sorted(classes, key=lambda c: (-mistakes[c], c not in confusion))[:MOST_CLASSES])
    columns = [name for name in classes if name in worst]
    untaught = [label for label in confusion if label not in mistakes][:MOST_UNTAUGHT]
    rows = [name for name in columns if name in confusion] + untaught
    counts = np.array([[confusion[row].get(column, 0) for column in columns] for row in rows])
    shares = counts / np.array([[sum(confusion[row].values())] for row in rows])

    is_small = max(counts.shape) <= MOST_WITH_COUNTS
    cell, font = (0.42, 9) if is_small else (0.13, 7)
    figure = Figure((max(cell * len(columns), 2.5), max(cell * len(rows), 2.5)))
    axes = figure.add_axes((0, 0, 1, 1))
    # A root scale keeps the rare mistakes visible beside the diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), aspect="auto")
    plain: dict[str, Any] = {"fontsize": font, "parse_math": False}
    axes.set_xticks(range(len(columns)), map(_short, columns), rotation=90, **plain)
    row_names = [_short(row) + " (untaught)" * (row in untaught) for row in rows]
    axes.set_yticks(range(len(rows)), row_names, **plain)
    if untaught:
        axes.axhline(len(rows) - len(untaught) - 0.5, color="black", linewidth=0.8)
    for row, column in np.argwhere(counts) if is_small else ():
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", c=colour, size=8)
    part = f", the {MOST_CLASSES} most confused classes" * (len(classes) > MOST_CLASSES)
    title = f"Accuracy {evaluation.accuracy:.1%}{' on taught rows' * evaluation.all_taught}{part}"
    axes.set(title=title, xlabel="Predicted", ylabel="Label")
    width = figure.get_figwidth()
    bar = figure.add_axes((1 + 0.15 / width, 0, 0.15 / width, 1))
    figure.colorbar(image, bar, format=PercentFormatter(1), label="Share of the label's examples")
    return figure


def _short(label: str) -> str:
    label = "".join(c if c.isprintable() else " " for c in label)
    half = _LABEL_CHARACTERS // 2
    return label if len(label) <= _LABEL_CHARACTERS else f"{label[:half]}…{label[1 - half :]}"


def reliability(evaluation: "Evaluation") -> Figure:
    """Accuracy against confidence, and precision against coverage."""
    bins, error = evaluation.reliability, evaluation.calibration_error
    cuts, stored = evaluation.cuts, evaluation.stored_cut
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
        right.plot(*star, "*", markersize=13, clip_on=False, label="The thresholds in force")
        right.legend(loc="lower left")
    right.set(title="Precision against coverage", xlabel="Coverage", ylabel="Precision")
    right.set_ylim(top=1)
    for axes in (left, right):
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    return figure
