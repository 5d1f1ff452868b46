"""What all figures share: their frame, their axes in percent, and one look for each setting."""

import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from perdure.bench.report.summary import Row
from perdure.storage import replacing

DOTS_PER_INCH = 110
_PAIRS = [to_hex(matplotlib.colormaps["tab20"](n)) for n in range(20)]
COLOURS = [*_PAIRS[::2], "#000000", "#393b79", "#8c6d31", "#00796b", "#ad1457", *_PAIRS[1::2]]
DASHES = ("-", "--", ":", "-.")
MARKERS = "os^Dv"
_CHARACTERS_PER_INCH_AT_10_PT = 11.5


def save_figure(figure: Figure, path: Path) -> None:
    """Save as the kind of file that `path` ends in. Publishers refuse the default, Type 3 fonts."""
    with replacing(path) as scratch, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(scratch, format=path.suffix[1:], dpi=DOTS_PER_INCH)


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib would read a user's $…$ as mathematics.


def wrapped(text: str, inches: float, points: float) -> str:
    """A user's text, in lines that fit a width."""
    return literal(textwrap.fill(text, int(inches * _CHARACTERS_PER_INCH_AT_10_PT * 10 / points)))


def canvas(title: str, width: float = 8, height: float = 4) -> Figure:
    figure = Figure((width, height), layout="constrained")
    figure.set_label(title)
    if title:
        figure.suptitle(wrapped(title, width, 11), fontsize=11)
    return figure


def keep_to_percent(axes: Axes, along: str = "y") -> None:
    """An interval over few seeds can reach past what an accuracy can be."""
    low, high = getattr(axes, f"get_{along}lim")()
    axes.set(**{f"{along}lim": (max(low, 0), min(high, 100))})
    axes.grid(alpha=0.25)


class Palette:
    """One look for each setting, in every figure of a result folder.

    A head under a method has a colour, and its sizes of memory or other settings differ in dashes.
    """

    def __init__(self, tables: Iterable[Sequence[Row]]) -> None:
        self._colours: dict[Hashable, str] = {}
        for rows in tables:
            families = dict.fromkeys(map(self._family, rows))
            here = Counter(self._colours[one] for one in families if one in self._colours)
            for family in families:
                if family not in self._colours:
                    self._colours[family] = colour = min(COLOURS, key=here.__getitem__)
                    here[colour] += 1

    def colour(self, row: Row) -> str:
        return self._colours[self._family(row)]

    def styles(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Keywords of `plot` for each row, so that no two of them look alike."""
        sizes = [row.kept if row.kept.isdecimal() and int(row.kept) else "" for row in rows]
        ranks = sorted(set(sizes) - {""}, key=lambda size: (len(size), size))
        taken: Counter[tuple[str, str]] = Counter()
        styles = []
        for row, size in zip(rows, sizes, strict=True):
            colour, rank = self.colour(row), ranks.index(size) if size else 0
            variant = taken[colour, size]
            taken[colour, size] += 1
            dashes = rank if len(ranks) > 1 else variant
            marker = MARKERS[(variant + rank // len(DASHES)) % len(MARKERS)]
            line = {"linestyle": DASHES[dashes % len(DASHES)], "marker": marker, "markersize": 3}
            styles.append({"color": colour, **line})
        return styles

    @staticmethod
    def _family(row: Row) -> Hashable:
        return row.head, row.name or row.method_name or "naive", row.is_outdated
