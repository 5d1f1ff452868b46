"""The picture of a confusion matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from perdure.analysis.plot_files import save_plot

MOST_CLASSES = 100
MOST_UNTAUGHT = 10
MOST_WITH_COUNTS = 25
_LABEL_CHARACTERS = 32


def plot_confusion(
    path: Path, classes: Sequence[str], confusion: Mapping[str, Mapping[str, int]], accuracy: float
) -> None:
    """A row for each label in the data, shaded by the share that went to each class."""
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
    axes.set(title=f"Accuracy {accuracy:.1%}{part}", xlabel="Predicted", ylabel="Label")
    width = figure.get_figwidth()
    bar = figure.add_axes((1 + 0.15 / width, 0, 0.15 / width, 1))
    figure.colorbar(image, bar, format=PercentFormatter(1), label="Share of the label's examples")
    save_plot(figure, path)


def _short(label: str) -> str:
    label = "".join(c if c.isprintable() else " " for c in label)
    half = _LABEL_CHARACTERS // 2
    return label if len(label) <= _LABEL_CHARACTERS else f"{label[:half]}…{label[1 - half :]}"
