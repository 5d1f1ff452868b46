"""What has been done on the teaching page. The model keeps it, so the two never disagree."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Step:
    """One action on items of a pool.

    Attributes:
        key: the request's key, by which a retry is recognised.
        items: a hash of each item's content.
        label: the present name of the class that they were given, or None for a skip.
        was_guessed: whether the model had guessed that class. None if it had no guess.
        name: the class's name, if that was taught as one more example.
    """

    key: str
    items: tuple[str, ...]
    label: str | None = None
    was_guessed: bool | None = None
    name: str | None = None


@dataclass(frozen=True)
class Labelling:
    """The page's progress.

    Attributes:
        steps: oldest first.
        held_out: a hash of the held-out data that `accuracy` was measured on.
        accuracy: pairs of the examples taught and the share of held-out rows that was right.
    """

    steps: tuple[Step, ...] = ()
    held_out: str = ""
    accuracy: tuple[tuple[int, float], ...] = ()

    def after_renaming(self, old: str, new: str) -> "Labelling":
        steps = (replace(step, label=new) if step.label == old else step for step in self.steps)
        return replace(self, steps=tuple(steps))

    def retained(self) -> list[str]:
        """Sentences on what it keeps of the data."""
        count = sum(len(step.items) for step in self.steps)
        said = f"A hash and the label of the items labelled or skipped on the page ({count:,})."
        return [said] if count else []
