"""A bounded record of lessons, by which a repeated one or one to undo is recognised."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

LESSONS_LISTED = 1_000
_DIGEST_BYTES = 16


@dataclass(frozen=True)
class Lesson:
    """What is remembered of one lesson.

    Attributes:
        name: the file's or folder's name.
        examples, classes: how many of each it held.
        time: when it was taught, in ISO 8601.
        digest: a hash of its labelled rows that does not depend on their order.
        renamed: the present name of each label that has been renamed since.
    """

    name: str
    examples: int
    classes: int
    time: str
    digest: str
    renamed: dict[str, str] = field(default_factory=dict)

    def after_renaming(self, old: str, new: str) -> "Lesson":
        moved = {label: new if now == old else now for label, now in self.renamed.items()}
        return replace(self, renamed={old: new} | moved)


class Tally:
    """Counts and hashes a lesson's rows as they pass."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._sum = 0

    def add(self, labels: Sequence[str], contents: Iterable[bytes]) -> None:
        for label, content in zip(labels, contents, strict=True):
            self.counts[label] = self.counts.get(label, 0) + 1
            row = hashlib.blake2b(label.encode() + b"\0" + content, digest_size=_DIGEST_BYTES)
            self._sum += int.from_bytes(row.digest())

    def lesson(self, name: str) -> Lesson:
        digest = (self._sum % 256**_DIGEST_BYTES).to_bytes(_DIGEST_BYTES).hex()
        now = datetime.now(UTC).isoformat(timespec="seconds")
        return Lesson(name, sum(self.counts.values()), len(self.counts), now, digest)


@dataclass(frozen=True)
class History:
    """The latest lessons, oldest first, and the number of all that the model holds."""

    lessons: tuple[Lesson, ...] = ()
    total: int = 0

    def find(self, lesson: Lesson) -> Lesson | None:
        """The latest lesson with the same rows."""
        return next((old for old in reversed(self.lessons) if old.digest == lesson.digest), None)

    def __add__(self, other: "History") -> "History":
        return History((self.lessons + other.lessons)[-LESSONS_LISTED:], self.total + other.total)

    def without(self, lesson: Lesson) -> "History":
        return History(tuple(old for old in self.lessons if old is not lesson), self.total - 1)

    def after_renaming(self, old: str, new: str) -> "History":
        return History(tuple(one.after_renaming(old, new) for one in self.lessons), self.total)
