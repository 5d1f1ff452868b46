"""A learner with names for its outputs, and every change that can be made to one."""

import difflib
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from perdure.errors import PerdureError, PerdureWarning
from perdure.inputs.description import InputDescription
from perdure.inputs.devices import resolve_device
from perdure.inputs.labels import label_text
from perdure.inputs.limits import check_classes, check_features
from perdure.inputs.notices import listed
from perdure.learners.closed_form import ClosedFormLearner
from perdure.teaching.history import History, Lesson, Tally
from perdure.teaching.network import NetworkLearner
from perdure.teaching.settings import AnyLearner, Settings

Label = str | int | float | bool

FEW_EXAMPLES = 5
OUTNUMBERED = 100
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Rows:
    """Part of a lesson.

    Attributes:
        features: finite floats [rows, features].
        labels: each row's label, as `label_text` spells it.
        contents: what identifies each row, where its features could round differently next time.
    """

    features: np.ndarray
    labels: Sequence[str]
    contents: Sequence[bytes] | None = None


@dataclass(frozen=True)
class Knowledge:
    """Everything that has been learnt. A change gives a new one, so a failed change costs nothing.

    Attributes:
        labels: the label of each output. Two labels are one class if `label_text` spells them
            alike.
        dropped: the classes that are still in the learner but are no longer predicted.
    """

    settings: Settings
    n_features: int
    learner: AnyLearner
    labels: tuple[Label, ...] = ()
    dropped: frozenset[str] = frozenset()
    history: History = History()  # noqa: RUF009 (It is frozen.)

    @classmethod
    def empty(cls, settings: Settings, n_features: int, device: str) -> "Knowledge":
        check_features(n_features)
        settings = settings.resolved(n_features)
        return cls(settings, n_features, settings.learner(n_features, 0, resolve_device(device)))

    def blank(self, device: str) -> "Knowledge":
        """Knowledge of nothing, which scales its inputs as this does."""
        blank = self.empty(self.settings, self.n_features, device)
        blank.learner.scaling.load_state(self.learner.scaling.state())
        return blank

    @cached_property
    def names(self) -> list[str]:
        return [label_text(label) for label in self.labels]

    @property
    def counts(self) -> dict[str, int]:
        """Examples per class, dropped ones included."""
        return dict(zip(self.names, self.learner.counts.tolist(), strict=True))

    @cached_property
    def predicted(self) -> list[int]:
        """The outputs that compete, in the order of their sorted labels."""
        kept = [output for output, name in enumerate(self.names) if name not in self.dropped]
        return sorted(kept, key=self.labels.__getitem__)

    @property
    def classes(self) -> list[Label]:
        return [self.labels[output] for output in self.predicted]

    @property
    def class_names(self) -> list[str]:
        return [self.names[output] for output in self.predicted]

    def logits(self, features: np.ndarray) -> Tensor:
        """float64 [rows, classes], in the order of `classes`."""
        scores = self.learner.scores(_tensor(features))
        return scores[0, :, self.predicted].cpu()

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return self.logits(features).softmax(1).numpy()

    def taught(
        self, lesson: Iterable[Rows], name: str, given: Iterable[Label] = ()
    ) -> tuple["Knowledge", dict[str, int]]:
        """The knowledge after a lesson, and the lesson's examples per class.

        `given` holds the labels as the caller wrote them, where that was not as plain text.
        """
        learner, tally = self.learner.fork(), Tally()
        outputs = {name: output for output, name in enumerate(self.names)}
        blocks = _numbered(lesson, outputs, tally)
        if isinstance(learner, NetworkLearner):
            learner.learn(blocks)
        else:
            for x, y in blocks:
                learner.grow(len(outputs))
                learner.add(x, y)
        written = {label_text(label): label for label in given}
        added = [written.get(name, name) for name in list(outputs)[len(self.labels) :]]
        after = replace(
            self,
            learner=learner,
            labels=self._alike([*self.labels, *added]),
            dropped=self.dropped.difference(tally.counts),
            history=self.history + History((tally.lesson(name),), 1),
        )
        return after, tally.counts

    def warn_of_changes(self, before: "Knowledge") -> None:
        """Point out what the latest lesson did that its teacher may not expect."""
        if back := sorted(before.dropped - self.dropped):
            _warn(f"Dropped classes are predicted again, with their old examples: {_quoted(back)}.")
        if rare := sorted(self._outnumbered() - before._outnumbered()):
            _warn(
                f"Classes with under {FEW_EXAMPLES} examples, beside one {OUTNUMBERED} times as "
                f"large, may seldom be predicted: {_quoted(rare)}. Teach more examples of them."
            )

    def _outnumbered(self) -> set[str]:
        counts = self.counts
        least = min(FEW_EXAMPLES, max(counts.values(), default=0) / OUTNUMBERED)
        return {name for name, count in counts.items() if count < least} - self.dropped

    def untaught(
        self, lesson: Iterable[Rows], name: str, force: bool = False
    ) -> tuple["Knowledge", dict[str, int]]:
        """The knowledge without a lesson, and the lesson's examples per class."""
        learner, tally, old = self._sums("undo a lesson").fork(), Tally(), len(self.labels)
        # Which class a label means depends on which lesson this is, and that is known only at
        # its end. Until then its rows are subtracted from spare outputs.
        spare: dict[str, int] = {}
        for x, y in _numbered(lesson, spare, tally):
            learner.grow(old + len(spare))
            learner.add(x, old + y, sign=-1)
        found = self.history.find(tally.lesson(name))
        if not found and not force:
            raise PerdureError(
                f"No lesson on the model's list has exactly the rows and labels of {name}, and "
                "subtracting rows that were never taught would spoil it. If each of them was "
                "taught, for instance as part of a larger lesson, force the undo (--force)."
            )
        renamed = found.renamed if found else {}
        owners = [self._output(renamed.get(label, label)) for label in spare]
        learner.regroup(torch.tensor([*range(old), *owners]))
        if wrong := [self.names[output] for output in learner.overdrawn()]:
            raise PerdureError(f"{name} has rows that were never taught for {_quoted(wrong)}.")
        history = self.history.without(found) if found else self.history
        after = self._without_empty(learner, history)
        learner.solution()  # Fails now, and not at the next prediction, if the sums are spoilt.
        return after, tally.counts

    def _without_empty(self, learner: ClosedFormLearner, history: History) -> "Knowledge":
        kept = (learner.counts > 0).cpu()
        labels = tuple(label for label, keep in zip(self.labels, kept, strict=True) if keep)
        names = {label_text(label) for label in labels}
        if names <= self.dropped:
            raise PerdureError("That would leave no class to predict. Start a new model instead.")
        learner.regroup(torch.where(kept, kept.cumsum(0) - 1, -1))
        return replace(
            self, learner=learner, labels=labels, dropped=self.dropped & names, history=history
        )

    def merged(self, other: "Knowledge", force: bool = False) -> "Knowledge":
        """What one model would know that had been taught the lessons of both."""
        learner, theirs = self._sums("be merged").fork(), other._sums("be merged")
        if why := _summing(self.settings).difference(_summing(other.settings)):
            raise PerdureError(f"These models cannot be merged: the first has {why}.")
        shared = [lesson.name for lesson in other.history.lessons if self.history.find(lesson)]
        if shared and not force:
            raise PerdureError(
                f"Both models were taught {listed(shared)}, which would count double. Undo that in "
                "one of them first, or force the merge (--force)."
            )
        labels = dict(zip(self.names, self.labels, strict=True))
        for name, label in zip(other.names, other.labels, strict=True):
            labels.setdefault(name, label)
        check_classes(len(labels), "The merged model")
        outputs = {name: output for output, name in enumerate(labels)}
        learner.grow(len(labels))
        learner.absorb(theirs, torch.tensor([outputs[name] for name in other.names]))
        predicted = {*self.names} - self.dropped | {*other.names} - other.dropped
        return replace(
            self,
            learner=learner,
            labels=self._alike(list(labels.values())),
            dropped=frozenset(labels.keys() - predicted),
            history=self.history + other.history,
        )

    def renamed(self, old: Label, new: Label, pool: bool = False) -> "Knowledge":
        """With class `old` called `new`. If `new` is a class already, `pool` makes the two one."""
        output, names, name = self._output(old), [*self.names], label_text(new, "The renamed class")
        was, labels, learner = names[output], list(self.labels), self.learner
        dropped = self.dropped - {was} | ({name} if was in self.dropped else set())
        if name == was or name not in names:
            labels[output] = new
        elif not pool:
            raise PerdureError(
                f"There is a class {name!r} already. To add {was!r} to it, pool them (--pool)."
            )
        else:
            del labels[output], names[output]
            places = [names.index(name if one == was else one) for one in self.names]
            learner = self._sums("pool classes").fork()
            learner.regroup(torch.tensor(places))
            dropped = dropped if {was, name} <= self.dropped else dropped - {name}
        history = self.history.after_renaming(was, name)
        return replace(
            self, learner=learner, labels=self._alike(labels), dropped=dropped, history=history
        )

    def without_class(self, label: Label) -> "Knowledge":
        name = self.names[self._output(label)]
        if name in self.dropped:
            raise PerdureError(f"The class {name!r} has been dropped already.")
        if len(self.predicted) == 1:
            raise PerdureError(f"{name!r} is the only class left, so it cannot be dropped.")
        return replace(self, dropped=self.dropped | {name})

    def _output(self, label: Label) -> int:
        name, names = label_text(label, "The class"), self.names
        if name not in names:
            nearest = difflib.get_close_matches(name, names, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise PerdureError(
                f"The model has no class {name!r}.{hint} It has {_quoted(sorted(names), 12)}."
            )
        return names.index(name)

    def _sums(self, action: str) -> ClosedFormLearner:
        if isinstance(self.learner, NetworkLearner):
            raise PerdureError(
                f"Only exact and ncm keep sums, so only they can {action}. This model is the "
                f"network {self.settings.head}."
            )
        return self.learner

    def _alike(self, labels: Sequence[Label]) -> tuple[Label, ...]:
        """One array cannot hold both numbers and text, so a mixture becomes one or the other."""
        if are_alike(labels):
            return tuple(labels)
        if self.labels and not isinstance(self.labels[0], str):
            if all(_WHOLE_NUMBER.fullmatch(label_text(label)) for label in labels):
                return tuple(map(int, labels))
            _warn("The labels are now of more than one type, so all are given back as text.")
        return tuple(label if isinstance(label, str) else label_text(label) for label in labels)

    def repeats(self, earlier: "Knowledge") -> Lesson | None:
        """The lesson of `earlier` that has the rows of this one's latest."""
        return earlier.history.find(self.history.lessons[-1])


def are_alike(labels: Iterable[Label]) -> bool:
    """Whether all are text, all are numbers, or all are truth values."""
    return len({(isinstance(label, str), isinstance(label, bool)) for label in labels}) == 1


def check_same_input(mine: InputDescription, theirs: InputDescription) -> None:
    if why := mine.difference(theirs):
        raise PerdureError(f"These models cannot be merged: {why}.")


def _summing(settings: Settings) -> Settings:
    """The settings on which sums depend. The scaling is compared by what it came to."""
    if settings.head == "ncm":
        return Settings("ncm")
    return Settings(settings.head, width=settings.width, seed=settings.seed)


def _numbered(
    lesson: Iterable[Rows], outputs: dict[str, int], tally: Tally
) -> Iterator[tuple[Tensor, Tensor]]:
    """Features with output numbers. Labels that `outputs` lacks are appended to it."""
    for rows in lesson:
        if not rows.labels:
            continue
        for name in sorted(set(rows.labels).difference(outputs)):
            outputs[name] = len(outputs)
        check_classes(len(outputs), "With this lesson the model")
        x = _tensor(rows.features)
        tally.add(rows.labels, rows.contents or (row.tobytes() for row in x.numpy()))
        yield x, torch.tensor([outputs[name] for name in rows.labels])


def _tensor(features: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(features, np.float64, order="C"))


def _quoted(names: Sequence[str], shown: int = 5) -> str:
    return listed([repr(name) for name in names], shown=shown)


def _warn(message: str) -> None:
    warnings.warn(message, PerdureWarning, stacklevel=4)
