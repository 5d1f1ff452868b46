"""The record of lessons and subtractions, by which a repeat or a lesson to undo is recognised."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import repeat

import numpy as np

from perdure.store.schema import DIGEST_CHARACTERS, Lesson

LESSONS_LISTED = 1_000
_DIGEST_BYTES = DIGEST_CHARACTERS // 2

RowLabel = str | tuple[str, ...]
"""A row's class, or in a multi-label model all of its labels."""


class Tally:
    """Counts and hashes a lesson's rows as they pass. A weight of 2 counts as the row twice."""

    def __init__(self) -> None:
        self.counts: dict[str, float] = {}
        self.examples: float = 0
        self._sum = 0

    def add(
        self, labels: Sequence[RowLabel], contents: Iterable[bytes], weights: np.ndarray | None
    ) -> None:
        given = repeat(1, len(labels)) if weights is None else map(as_count, weights.tolist())
        for label, content, weight in zip(labels, contents, given, strict=True):
            names = [label] if isinstance(label, str) else sorted(set(label))
            for name in names:
                self.counts[name] = self.counts.get(name, 0) + weight
            self.examples += weight
            times, mark = (weight, "") if isinstance(weight, int) else (1, f"\2{weight!r}")
            row = ("\1".join(names) + mark).encode() + b"\0" + content
            digest = hashlib.blake2b(row, digest_size=_DIGEST_BYTES).digest()
            self._sum += times * int.from_bytes(digest)

    def lesson(self, name: str) -> Lesson:
        digest = (self._sum % 256**_DIGEST_BYTES).to_bytes(_DIGEST_BYTES).hex()
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return Lesson(name, as_count(self.examples), len(self.counts), now, digest)


def as_count(examples: float) -> float:
    """Rows add up to a whole number, and weights may not."""
    return int(examples) if examples == int(examples) else examples


@dataclass(frozen=True)
class History:
    """Lessons, oldest first.

    Attributes:
        lessons: the latest ones, in full.
        total: the number of all.
        older: the digests of those that are no longer listed, each followed by a space.
    """

    lessons: tuple[Lesson, ...] = ()
    total: int = 0
    older: str = ""

    def find(self, lesson: Lesson) -> Lesson | None:
        """The latest listed lesson with the same rows."""
        return next((old for old in reversed(self.lessons) if old.digest == lesson.digest), None)

    def mention(self, lesson: Lesson) -> str | None:
        """Words for an earlier lesson with the same rows, listed or not."""
        if found := self.find(lesson):
            return f"{found.name}, {found.time}"
        return f"over {LESSONS_LISTED:,} lessons ago" if lesson.digest in self.older else None

    def shared_with(self, other: "History") -> list[str]:
        """The names of `other`'s lessons that this one has too."""
        mine = {*self.older.split(), *(lesson.digest for lesson in self.lessons)}
        named = [lesson.name for lesson in other.lessons if lesson.digest in mine]
        return named if mine.isdisjoint(other.older.split()) else [*named, "an early lesson"]

    def __add__(self, other: "History") -> "History":
        both = self.lessons + other.lessons
        unlisted = "".join(f"{lesson.digest} " for lesson in both[:-LESSONS_LISTED])
        older = self.older + other.older + unlisted
        return History(both[-LESSONS_LISTED:], self.total + other.total, older)

    def with_lesson(self, lesson: Lesson) -> "History":
        return self + History((lesson,), 1)

    def without(self, lesson: Lesson) -> "History":
        """Less the latest lesson with these rows, if it has one."""
        if found := self.find(lesson):
            listed = tuple(old for old in self.lessons if old is not found)
            return History(listed, self.total - 1, self.older)
        older = self.older.replace(f"{lesson.digest} ", "", 1)
        return History(self.lessons, self.total - (older != self.older), older)

    def after_renaming(self, old: str, new: str) -> "History":
        def moved(lesson: Lesson) -> Lesson:
            now = {label: new if name == old else name for label, name in lesson.renamed.items()}
            return replace(lesson, renamed={old: new} | now)

        return replace(self, lessons=tuple(map(moved, self.lessons)))
