"""`State`: all that a model has learnt, as a value. `changes.apply` gives the next one."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Self

import msgspec
import numpy as np

from perdure.core.calibration import Calibration
from perdure.core.record import Record, names_of
from perdure.data.description import InputDescription
from perdure.data.labels import label_text
from perdure.data.limits import check_features
from perdure.data.rows import RowLabel
from perdure.errors import PerdureError, listed
from perdure.learners.base import Examples, Learner, LearnerSettings, Problem

Label = str | int | float | bool
Place = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Count = Annotated[int, msgspec.Meta(ge=0)] | Annotated[float, msgspec.Meta(ge=0, le=1e300)]

MAX_SEED = 2**32 - 1
MAX_SOURCE_CHARACTERS = 200


class HistoryEntry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What the history keeps of one change.

    Attributes:
        kind: the command that makes such a change, such as `learn`, `undo` or `rename`.
        name: what it was done to: the data's name, or words such as "'a' to 'b'".
        time: in ISO 8601.
        source: who or what asked for it. It is the name, if nobody said.
        version: the model's version after it, or 0 if it came with a merge.
        examples, classes: how many of each it taught or took out.
        by_model: whether a language model gave the labels, and not a person.
        extends: the earlier lessons that this one was, grown. Their rows were not taught again.
    """

    kind: str
    name: str
    time: str
    source: str = ""
    version: Place = 0
    examples: Count = 0
    classes: Place = 0
    by_model: bool = False
    extends: tuple[Place, ...] = ()

    @classmethod
    def now(cls, kind: str, name: str, source: str | None = None, by_model: bool = False) -> Self:
        if source and len(source) > MAX_SOURCE_CHARACTERS:
            raise PerdureError(f"A source may have {MAX_SOURCE_CHARACTERS} characters.")
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        # A file's name can hold bytes that are not UTF-8.
        name, source = (x.encode(errors="backslashreplace").decode() for x in (name, source or ""))
        return cls(kind, name, time, source, by_model=by_model)

    @property
    def origin(self) -> str:
        return self.source or self.name

    def __str__(self) -> str:
        size = f" ({self.examples:,} example{'s' * (self.examples != 1)})" if self.examples else ""
        return f"{self.kind} {self.name}{size}"


class OldLesson(msgspec.Struct, frozen=True):
    """A lesson from before models had a record of rows, of which only a digest is known.

    Attributes:
        digest: of its labelled rows, in any order.
        lesson: its place in the history.
        examples: 0 if that is no longer known.
        renamed: the present name of each of its labels that has been renamed since.
        was_undone: whether these rows were subtracted, and not taught.
    """

    digest: str
    lesson: Place = 0
    examples: Count = 0
    renamed: dict[str, str] = {}
    was_undone: bool = False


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
    """It never changes in place, so a failed change costs nothing and a reader never waits.

    Attributes:
        description: how rows of data become the learner's features.
        labels: the label of each output. Two labels are one class if `label_text` spells them
            alike.
        counts: the examples of each output, or their total weight, by its name.
        examples: the same for all rows.
        dropped: the classes that are still in the learner but are no longer predicted.
        aliases: the class that each name from before a rename means.
        descriptions: of the classes that were declared, which stay without an example.
        described: for each class, the text whose features the learner has as prior knowledge.
        uses_names: whether a class without a description is described by its name.
        pool: how many unlabelled rows it has learnt from.
        record: the rows that it was taught.
        old_lessons: those whose rows the record lacks.
        history: every change, oldest first.
        calibration: what `calibrate` found on held-out rows.
        stored_bytes: the size of the learner's state, if only what predicting needs was read.
    """

    learner: Learner
    description: InputDescription
    labels: tuple[Label, ...] = ()
    counts: Mapping[str, float] = field(default_factory=dict)
    examples: float = 0
    dropped: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    descriptions: Mapping[str, str] = field(default_factory=dict)
    described: Mapping[str, str] = field(default_factory=dict)
    uses_names: bool = True
    pool: int = 0
    record: Record = field(default_factory=Record)
    old_lessons: tuple[OldLesson, ...] = ()
    history: tuple[HistoryEntry, ...] = ()
    calibration: Calibration = field(default_factory=Calibration)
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
        """The state of a model that knows nothing, and reads its inputs as this one does."""
        return State(self.learner.blank(), self.description, uses_names=self.uses_names)

    @property
    def settings(self) -> LearnerSettings:
        return self.learner.settings

    @property
    def seed(self) -> int:
        return self.learner.problem.seeds[0]

    @property
    def multi_label(self) -> bool:
        return self.learner.problem.multi_label

    @property
    def version(self) -> int:
        """It rises with every change, going back included."""
        return self.history[-1].version if self.history else 0

    def as_version(self, version: int) -> "State":
        if version == self.version or not self.history:
            return self
        latest = msgspec.structs.replace(self.history[-1], version=version)
        return replace(self, history=(*self.history[:-1], latest))

    @property
    def unknown_examples(self) -> float:
        """The weight of the taught rows that the record lacks."""
        return as_count(round(max(self.examples - self.record.examples, 0), 6))

    def require_whole(self) -> None:
        if self.stored_bytes is not None:
            raise PerdureError("This model was loaded only to predict. Load it whole to change it.")

    def require_record(self) -> None:
        """For what would take every row for an untaught one. Only a bundle has no record."""

    # Classes

    @cached_property
    def names(self) -> list[str]:
        return list(self.counts)

    @cached_property
    def outputs(self) -> dict[str, int]:
        return {name: output for output, name in enumerate(self.names)}

    @cached_property
    def spellings(self) -> dict[str, str]:
        """The class that each name means, be it a present name or an old one."""
        return {**self.aliases, **{name: name for name in self.names}}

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

    def class_named(self, label: Label) -> str:
        name = label_text(label, "The class")
        if name not in self.spellings:
            nearest = difflib.get_close_matches(name, self.names, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise PerdureError(
                f"The model has no class {name!r}.{hint} It has {quoted(sorted(self.names), 12)}."
            )
        return self.spellings[name]

    # Scores, in the order of `classes`

    def logits(self, features: np.ndarray) -> np.ndarray:
        """float64 [rows, classes]."""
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
        """Uncalibrated scores [rows, classes]."""
        return self.learner.margins(as_float64(features))[:, self.predicted]

    def left_out(
        self, features: np.ndarray, labels: Sequence[RowLabel], weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The `margins` that each of these taught rows would get, had it alone not been taught."""
        self.require_whole()
        rows = examples_of(features, labels, weights, self.outputs, self.multi_label)
        return self.learner.left_out(rows)[:, self.predicted]

    def novelty(self, features: np.ndarray) -> np.ndarray:
        return self.learner.novelty(as_float64(features))

    # What rows were taught as

    def taught_as(self, keys: np.ndarray) -> Iterator[RowLabel | None]:
        """The present label of each row, or None for one that the record lacks."""
        for place in self.record.taught(keys).label.tolist():
            names = self.record.labels[place].now
            if not place:
                yield None
            else:
                yield names if self.multi_label else names[0]


def examples_of(
    features: np.ndarray,
    labels: Sequence[RowLabel],
    weights: np.ndarray | None,
    outputs: Mapping[str, int],
    multi_label: bool,
) -> Examples:
    """Rows as a learner takes them, with each class's output in place of its name."""
    by_row = [names_of(label) for label in labels]
    y = np.array([outputs[name] for names in by_row for name in names], np.int64)
    if multi_label:
        marked, y = y, np.zeros((len(by_row), len(outputs)), bool)
        y[np.repeat(np.arange(len(by_row)), [len(names) for names in by_row]), marked] = True
    is_plain = weights is None or (weights == 1).all()
    return Examples(as_float64(features), y, len(outputs), None if is_plain else weights)


def as_float64(features: np.ndarray) -> np.ndarray:
    return np.array(features, np.float64, order="C")


def as_count(examples: float) -> float:
    """Rows add up to a whole number, and weights may not."""
    return int(examples) if examples == int(examples) else float(examples)


def are_alike(labels: Iterable[Label]) -> bool:
    """Whether all are text, all are numbers, or all are truth values."""
    return len({(isinstance(label, str), isinstance(label, bool)) for label in labels}) <= 1


def quoted(names: Sequence[str], shown: int = 5) -> str:
    return listed([repr(name) for name in names], shown=shown)
