"""What has been done through the service. The model keeps it, so the two never disagree."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Step:
    """One action on items of a pool.

    Attributes:
        items: a hash of each item's content.
        labels: the present names of the classes that they were given, or None for a skip.
        was_guessed: whether the model had guessed so. None for a group, or if it had no guess.
        name: the class's name, if that was taught as one more example.
        taught_as: the names that `labels` had at the time, by which their lesson is found.
    """

    items: tuple[str, ...]
    labels: tuple[str, ...] | None = None
    was_guessed: bool | None = None
    name: str | None = None
    taught_as: tuple[str, ...] = ()

    def after_renaming(self, old: str, new: str) -> "Step":
        if old not in (self.labels or ()):
            return self
        labels = dict.fromkeys(new if label == old else label for label in self.labels or ())
        return replace(self, labels=tuple(labels))


@dataclass(frozen=True)
class Labelling:
    """The page's progress, and the requests that must not be carried out twice.

    Attributes:
        steps: oldest first.
        held_out: a hash of the held-out data that `accuracy` was measured on.
        accuracy: pairs of the examples taught and the share of held-out rows that was right.
        receipts: for the latest requests with a key, `KEY:CONTENT` as two hashes.
        in_journal: how many changes are in the journal, and not yet in the model file.
    """

    steps: tuple[Step, ...] = ()
    held_out: str = ""
    accuracy: tuple[tuple[int, float], ...] = ()
    receipts: tuple[str, ...] = ()
    in_journal: int = 0

    def after_renaming(self, old: str, new: str) -> "Labelling":
        return replace(self, steps=tuple(step.after_renaming(old, new) for step in self.steps))

    def retained(self) -> list[str]:
        """Sentences on what it keeps of the data."""
        counts = {
            "A hash and the label of each item that was labelled or skipped on the page": sum(
                len(step.items) for step in self.steps
            ),
            "A hash of each recent request that had a key": len(self.receipts),
            "In the journal beside the model, until it is folded in, each example's features and "
            "label from the latest changes": self.in_journal,
        }
        return [f"{what} ({count:,})." for what, count in counts.items() if count]
