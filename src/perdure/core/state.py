"""A learner with names for its outputs, and every change that can be made to one."""

import difflib
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from perdure.core.calibration import Calibration
from perdure.core.history import History, Tally, as_count
from perdure.core.labelling import Labelling
from perdure.core.rows import Rows, as_float64, numbered
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.limits import check_classes, check_features
from perdure.data.notices import listed
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import Learner, LearnerSettings, Problem
from perdure.store.schema import Label

FEW_EXAMPLES = 5
OUTNUMBERED = 100
_WHOLE_NUMBER = re.compile("0|-?[1-9][0-9]{0,17}")


def problem_of(description: InputDescription, seed: int, device: str, classes: int = 0) -> Problem:
    return Problem(
        description.n_features,
        classes,
        (seed,),
        device,
        blocks=description.blocks,
        multi_label=description.multi_label,
    )


@dataclass(frozen=True, eq=False)
class State:
    """Everything that has been learnt. A change gives a new one, so a failed change costs nothing.

    Attributes:
        description: how rows of data become the learner's features.
        labels: the label of each output. Two labels are one class if `label_text` spells them
            alike.
        counts: the examples of each output, or their total weight, by its name.
        examples: the same for all rows.
        dropped: the classes that are still in the learner but are no longer predicted.
        history, subtractions: the lessons that it holds, and the rows that were taken out.
        calibration: what `calibrate` found on held-out rows.
        labelling: how far the teaching page has come.
        stored_bytes: the size of the learner's state, if only what predicting needs was read.
    """

    learner: Learner
    description: InputDescription
    labels: tuple[Label, ...] = ()
    counts: Mapping[str, float] = field(default_factory=dict)
    examples: float = 0
    dropped: frozenset[str] = frozenset()
    history: History = field(default_factory=History)
    subtractions: History = field(default_factory=History)
    calibration: Calibration = field(default_factory=Calibration)
    labelling: Labelling = field(default_factory=Labelling)
    stored_bytes: int | None = None

    @classmethod
    def empty(
        cls, settings: LearnerSettings, description: InputDescription, seed: int, device: str
    ) -> "State":
        check_features(description.n_features)
        problem = problem_of(description, seed, device)
        return cls(settings.for_new_model(problem).learner(problem), description)

    def __str__(self) -> str:
        classes = f"{len(self.predicted):,} class{'es' * (len(self.predicted) != 1)}"
        return f"{classes} from {self.examples:,} examples of {self.description}"

    def blank(self) -> "State":
        """State of nothing, which reads its inputs as this does."""
        return State(self.learner.blank(), self.description)

    @property
    def settings(self) -> LearnerSettings:
        return self.learner.settings

    @property
    def seed(self) -> int:
        return self.learner.problem.seeds[0]

    @property
    def multi_label(self) -> bool:
        return self.learner.problem.multi_label

    @cached_property
    def names(self) -> list[str]:
        return list(self.counts)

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

    def logits(self, features: np.ndarray) -> np.ndarray:
        """float64 [rows, classes], in the order of `classes`."""
        return self.calibration.scaled(self.learner.logits(as_float64(features))[:, self.predicted])

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(self.log_probabilities(features)))

    def log_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Of each class among all, or in a multi-label model of each label on its own."""
        logits = self.logits(features)
        if self.multi_label:
            return np.asarray(-np.logaddexp(0, -logits))
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        return logits

    def margins(self, features: np.ndarray) -> np.ndarray:
        """Uncalibrated scores [rows, classes], in the order of `classes`."""
        return self.learner.margins(as_float64(features))[:, self.predicted]

    def left_out(self, rows: Rows) -> np.ndarray:
        """The `margins` that each of these taught rows would get, had it alone not been taught."""
        self.require_whole()
        outputs = {name: output for output, name in enumerate(self.names)}
        (examples,) = numbered([rows], outputs, Tally())
        return self.learner.left_out(examples)[:, self.predicted]

    def novelty(self, features: np.ndarray) -> np.ndarray:
        return self.learner.novelty(as_float64(features))

    def taught(
        self, lesson: Iterable[Rows], name: str, given: Iterable[Label] = ()
    ) -> tuple["State", dict[str, float]]:
        """The state after a lesson, and the lesson's examples per class.

        `given` holds the labels as the caller wrote them, where that was not as plain text.
        """
        learner, tally = self._fork(), Tally()
        outputs = {name: output for output, name in enumerate(self.names)}
        learner.teach(numbered(lesson, outputs, tally))
        if not outputs:
            raise PerdureError(f"No row of {name} has a label.")
        written = {label_text(label): label for label in given}
        added = [written.get(name, name) for name in list(outputs)[len(self.labels) :]]
        after = replace(
            self,
            learner=learner,
            labels=self._alike([*self.labels, *added]) if added else self.labels,
            counts=_summed(outputs, self.counts, tally.counts),
            examples=as_count(self.examples + tally.examples),
            dropped=self.dropped.difference(tally.counts),
            history=self.history.with_lesson(tally.lesson(name)),
        )
        return after, tally.counts

    def repeats(self, earlier: "State") -> str | None:
        """Words for the lesson of `earlier` that has the rows of this one's latest."""
        return earlier.history.mention(self.history.lessons[-1])

    def warn_of_changes(self, before: "State") -> None:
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
    ) -> tuple["State", dict[str, float]]:
        """The state without a lesson, and the lesson's examples per class.

        Without its only lesson, it has no class.
        """
        learner, tally, old = self._fork(), Tally(), len(self.labels)
        # Which class a label means depends on which lesson this is, and that is known only at
        # its end. Until then its rows are subtracted from spare outputs.
        spare: dict[str, int] = {}
        learner.subtract(numbered(lesson, spare, tally, first=old))
        rows = tally.lesson(name)
        found = self.history.find(rows)
        if not self.history.mention(rows) and (earlier := self.subtractions.mention(rows)):
            raise PerdureError(
                f"The rows of {name} were already subtracted ({earlier}), and subtracting them "
                "twice would spoil the model. If a later lesson brought them back, undo that one."
            )
        if not found and not force:
            raise PerdureError(
                f"No lesson on the model's list has exactly the rows and labels of {name}, and "
                "subtracting rows that were never taught would spoil it. If each of them was "
                "taught, for instance as part of a larger lesson, force the undo (--force)."
            )
        renamed = found.renamed if found else {}
        owners = [self._output(renamed.get(label, label)) for label in spare]
        learner.regroup(np.array([*range(old), *owners]))
        before = np.array(list(self.counts.values()), float)
        left = before - np.bincount(owners, [tally.counts[label] for label in spare], old)
        left[np.abs(left) < 1e-9 * before] = 0  # Weights round.
        if wrong := sorted({*learner.overdrawn(), *np.flatnonzero(left < 0).tolist()}):
            names = _quoted([self.names[output] for output in wrong])
            raise PerdureError(f"{name} has rows that were never taught for {names}.")
        subtractions = self.subtractions.with_lesson(rows)
        if not (kept := left > 0).any():
            return replace(
                self.blank(), subtractions=subtractions, labelling=self.labelling
            ), tally.counts
        if not kept.all():
            learner.regroup(np.where(kept, kept.cumsum() - 1, -1))
        counts = {one: as_count(n) for one, n in zip(self.names, left.tolist(), strict=True) if n}
        after = replace(
            self,
            learner=learner,
            labels=tuple(label for label, keep in zip(self.labels, kept, strict=True) if keep),
            counts=counts,
            examples=as_count(max(self.examples - tally.examples, 0)),
            dropped=self.dropped.intersection(counts),
            history=self.history.without(rows),
            subtractions=subtractions,
        )
        # Fails now, and not at the next prediction, if the sums are spoilt.
        learner.logits(np.zeros((1, self.description.n_features)))
        return after, tally.counts

    def merged(self, other: "State", force: bool = False) -> "State":
        """What one model would know that had been taught the lessons of both."""
        learner = self._fork()
        other.require_whole()
        if why := self.description.difference(other.description):
            raise PerdureError(f"These models cannot be merged: {why}.")
        labels = dict(zip(self.names, self.labels, strict=True))
        for name, label in zip(other.names, other.labels, strict=True):
            labels.setdefault(name, label)
        check_classes(len(labels), "The merged model")
        outputs = {name: output for output, name in enumerate(labels)}
        learner.absorb(other.learner, np.array([outputs[name] for name in other.names]))
        if (shared := self.history.shared_with(other.history)) and not force:
            raise PerdureError(
                f"Both models were taught {listed(shared)}, which would count double. Undo that in "
                "one of them first, or force the merge (--force)."
            )
        predicted = {*self.names} - self.dropped | {*other.names} - other.dropped
        return replace(
            self,
            learner=learner,
            labels=self._alike(list(labels.values())),
            counts=_summed(labels, self.counts, other.counts),
            examples=as_count(self.examples + other.examples),
            dropped=frozenset(labels.keys() - predicted),
            history=self.history + other.history,
            subtractions=self.subtractions + other.subtractions,
        )

    def renamed(self, old: Label, new: Label, pool: bool = False) -> "State":
        """With class `old` called `new`. If `new` is a class already, `pool` makes the two one."""
        output, names, name = self._output(old), [*self.names], label_text(new, "The renamed class")
        was, labels, learner = names[output], list(self.labels), self.learner
        dropped = self.dropped - {was} | ({name} if was in self.dropped else set())
        if name == was or name not in names:
            labels[output], names[output] = new, name
        elif not pool:
            raise PerdureError(
                f"There is a class {name!r} already. To add {was!r} to it, pool them (--pool)."
            )
        elif self.multi_label:
            raise PerdureError(
                "A multi-label model cannot pool two labels, since its sums do not tell which "
                "rows had both. Drop one, or undo its lessons and teach them again."
            )
        else:
            del labels[output], names[output]
            places = {one: place for place, one in enumerate(names)}
            learner = self._fork()
            learner.regroup(np.array([places.get(one, places[name]) for one in self.names]))
            dropped = dropped if {was, name} <= self.dropped else dropped - {name}
        others = {one: count for one, count in self.counts.items() if one != was}
        after = replace(
            self,
            learner=learner,
            labels=self._alike(labels),
            counts=_summed(names, others, {name: self.counts[was]}),
            dropped=dropped,
            history=self.history.after_renaming(was, name),
            labelling=self.labelling.after_renaming(was, name),
        )
        calibration = self.calibration.after_renaming(self.class_names, after.class_names)
        return replace(after, calibration=calibration)

    def without_class(self, label: Label) -> "State":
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

    def require_whole(self) -> None:
        if self.stored_bytes is not None:
            raise PerdureError("This model was loaded only to predict. Load it whole to change it.")

    def _fork(self) -> Learner:
        self.require_whole()
        return self.learner.fork()

    def _alike(self, labels: Sequence[Label]) -> tuple[Label, ...]:
        """One array cannot hold both numbers and text, so a mixture becomes one or the other."""
        if are_alike(labels):
            return tuple(labels)
        if self.labels and not isinstance(self.labels[0], str):
            if all(_WHOLE_NUMBER.fullmatch(label_text(label)) for label in labels):
                return tuple(map(int, labels))
            _warn("The labels are now of more than one type, so all are given back as text.")
        return tuple(label if isinstance(label, str) else label_text(label) for label in labels)


def are_alike(labels: Iterable[Label]) -> bool:
    """Whether all are text, all are numbers, or all are truth values."""
    return len({(isinstance(label, str), isinstance(label, bool)) for label in labels}) == 1


def _summed(names: Iterable[str], *counts: Mapping[str, float]) -> dict[str, float]:
    return {name: as_count(sum(part.get(name, 0) for part in counts)) for name in names}


def _quoted(names: Sequence[str], shown: int = 5) -> str:
    return listed([repr(name) for name in names], shown=shown)


def _warn(message: str) -> None:
    warnings.warn(message, PerdureWarning, stacklevel=4)
