"""Counting what was skipped or cut, to say it once."""

import warnings
from collections.abc import Sequence

from perdure.errors import PerdureWarning

SHOWN = 5


def listed(names: Sequence[object], total: int | None = None, shown: int = SHOWN) -> str:
    """The first few of `total` names, and how many more there are."""
    more = (len(names) if total is None else total) - min(len(names), shown)
    return ", ".join(map(str, names[:shown])) + (f" and {more:,} more" if more else "")


class Notices:
    """Counts events by kind, and keeps only the first few examples of each.

    Attributes:
        is_held: whether `warn` is put off, since more of the same data is still to come.
    """

    def __init__(self, shown: int = SHOWN) -> None:
        self._shown = shown
        self._counts: dict[str, int] = {}
        self._examples: dict[str, list[str]] = {}
        self._said: set[str] = set()
        self.is_held = False

    def add(self, kind: str, example: object) -> None:
        self._counts[kind] = self._counts.get(kind, 0) + 1
        if self._counts[kind] <= self._shown:
            self._examples.setdefault(kind, []).append(str(example))

    def __str__(self) -> str:
        return " ".join(self._sentences())

    def _sentences(self) -> list[str]:
        return [
            f"{kind} ({count:,}): {listed(self._examples[kind], count, self._shown)}."
            for kind, count in self._counts.items()
        ]

    def clear(self) -> None:
        self._counts, self._examples = {}, {}

    def warn(self) -> None:
        """Give one warning for each kind, and count anew. A second reading repeats none."""
        if self.is_held:
            return
        sentences = [sentence for sentence in self._sentences() if sentence not in self._said]
        self._said.update(sentences)
        self.clear()
        for sentence in sentences:
            warnings.warn(sentence, PerdureWarning, stacklevel=2)
