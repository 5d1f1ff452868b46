"""How a data set is cut into a sequence of tasks."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from perdure.bench.data.dataset import Dataset
from perdure.data.labels import label_text
from perdure.errors import PerdureError, unknown
from perdure.streams import stream

CHOICES = {
    "scenario": ("permuted", "rotated", "split", "blurry", "domains", "plasticity"),
    "protocol": ("task", "domain", "class"),
    "pixels": ("standard", "unit"),
    "shuffle": ("features", "labels"),
}
COUNTS = ("tasks", "examples", "first_examples", "epochs", "first_epochs", "steps", "eval_every")
CLASS_ORDERS = ("shuffled", "sorted", "pilot")
ONLY_IF_SET = ("blur", "steps", "pad", "eval_every", "first_task", "shuffle")
"""What a description leaves out at its default, so that results without it keep their keys."""
USUAL_BLUR = 0.25
MOST_PADDING = 32
PILOT_SEED = 1993
USUAL_TASKS_AND_EXAMPLES = {
    "permuted": (20, 1000),
    "rotated": (20, 1000),
    "plasticity": (100, 10_000),
}


@dataclass(frozen=True)
class TaskRows:
    """One seed's part in one task: its classes in the order of their outputs, and its rows."""

    classes: np.ndarray
    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Scenario:
    """A sequence of tasks, as data. It knows nothing of training.

    Attributes:
        scenario: `permuted` shuffles the features and `rotated` turns the pictures, in a new way
            for each task after the first. `split` gives each task its own classes. `blurry` is
            `split` as one stream, in which the tasks fade into each other. `domains` makes a
            task of each of several data sets. `plasticity` shuffles the same rows for hundreds of
            tasks, and measures how well each is learnt.
        protocol: `task` gives each task its own outputs, and its id selects them at test. Under
            `domain` all tasks share the same outputs. Under `class` each task has its own, and
            all compete at test. The default is `task` for `split`, `class` for `blurry`, and
            otherwise `domain`.
        tasks: how many. The default is 20 for `permuted` and `rotated`, 100 for `plasticity`,
            and otherwise all there are.
        examples: training rows per task. The default is 1,000 for `permuted` and `rotated`,
            10,000 for `plasticity`, and otherwise all.
        first_examples: training rows in task 1 alone.
        classes_per_task: one number, or one for each task, such as 4,2,2,2. The default is a fifth
            of the classes, or all of them shared among `tasks`.
        epochs: passes over each task.
        first_epochs: passes over task 1 alone.
        noise: the share of feature positions that is shuffled anew for each training batch.
        masking: the class mask in training. If true only a task's own outputs compete, if false
            all, and with `seen` those of all tasks so far. The default is `seen` under the class
            protocol, false for `blurry`, and otherwise true.
        pixels: `standard` scales pixels to mean 0 and deviation 1; `unit` leaves them in 0 to 1.
        class_order: `shuffled` by seed, `sorted`, `pilot` for the PILOT toolbox's, or the labels
            to use, such as 3,1,4,0.
        blur: for `blurry`, the share of a task's rows that arrive outside its own stretch. The
            default is 0.25.
        steps: training steps per task, in place of epochs.
        pad: black pixels added on each side of a picture, before it is scaled.
        eval_every: test on all that has been seen after every so many batches.
        first_task: the classes of task 1 alone.
        shuffle: for `plasticity`, whether each task shuffles the `features` or the rows' `labels`.
    """

    scenario: str
    protocol: str | None = None
    tasks: int | None = None
    examples: int | None = None
    first_examples: int | None = None
    classes_per_task: int | str | Sequence[int] | None = None
    epochs: int = 1
    first_epochs: int | None = None
    noise: float = 0.0
    masking: bool | str | None = None
    pixels: str = "standard"
    class_order: str | Sequence[int | str] = "shuffled"
    blur: float | None = None
    steps: int | None = None
    pad: int = 0
    eval_every: int | None = None
    first_task: int | None = None
    shuffle: str = "features"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (*choices, None):
                raise unknown(name, getattr(self, name), choices)
        for name in (*COUNTS, "first_task"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise PerdureError(f"{name} must be at least 1, not {count}.")
        for name, share in (("noise", self.noise), ("blur", self.blur or 0)):
            if not 0 <= share <= 1:
                raise PerdureError(f"{name} is a share from 0 to 1, such as 0.1, not {share}.")
        if not 0 <= self.pad <= MOST_PADDING:
            raise PerdureError(f"pad must be from 0 to {MOST_PADDING} pixels, not {self.pad}.")
        if self.masking not in (None, True, False, "seen"):
            raise unknown("masking", self.masking, ("true", "false", "seen"))
        if self.steps and (self.epochs > 1 or self.first_epochs not in (None, 1)):
            raise PerdureError("Give either steps or epochs, not both.")
        object.__setattr__(self, "class_order", _read_class_order(self.class_order))
        object.__setattr__(self, "classes_per_task", _read_counts(self.classes_per_task))
        if self.first_task and isinstance(self.classes_per_task, tuple):
            raise PerdureError("Give either first_task or the classes of every task, not both.")
        for name, is_given, owners in (
            ("classes_per_task", self.classes_per_task, ("split", "blurry")),
            ("first_task", self.first_task, ("split", "blurry")),
            ("A class order", self.class_order not in CLASS_ORDERS[:2], ("split", "blurry")),
            ("blur", self.blur is not None, ("blurry",)),
            ("shuffle", self.shuffle != "features", ("plasticity",)),
        ):
            if is_given and self.scenario not in owners:
                raise PerdureError(
                    f"{name} belongs to {' and '.join(owners)}, not to {self.scenario}."
                )
        if not self.has_boundaries:
            self._check_single_pass()
        if self.scenario == "plasticity" and (
            self.eval_every
            or self.first_examples not in (None, self.examples)
            or self.protocol not in (None, "domain")
        ):
            raise PerdureError(
                "plasticity gives every task the same rows and outputs, and never looks back. "
                "Leave out protocol, first_examples and eval_every."
            )

    def _check_single_pass(self) -> None:
        for name, needs_tasks in (
            (f"the protocol {self.protocol}", self.protocol not in (None, "class")),
            ("masking", self.masking),
            ("epochs", max(self.epochs, self.first_epochs or 1) > 1),
            ("steps", self.steps),
        ):
            if needs_tasks:
                raise PerdureError(f"blurry is one pass with no tasks, so it cannot take {name}.")

    @property
    def splits_classes(self) -> bool:
        return self.scenario in ("split", "blurry")

    @property
    def has_boundaries(self) -> bool:
        """Whether the learner is told where one task ends and the next begins."""
        return self.scenario != "blurry"

    def description(self) -> dict[str, Any]:
        """The resolved scenario as plain data, as results store it."""
        plain = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        described = {k: v for k, v in plain.items() if k not in ONLY_IF_SET}
        unset = Scenario(self.scenario)
        return described | {k: v for k in ONLY_IF_SET if (v := vars(self)[k]) != vars(unset)[k]}

    def resolved(self, dataset: Dataset) -> "Scenario":
        """The scenario alone, checked against the data, with every default filled in."""
        plain = Scenario(**{field.name: getattr(self, field.name) for field in fields(Scenario)})
        if self.splits_classes:
            plain = plain._as_split(dataset)
        elif self.scenario == "domains":
            plain = plain._as_domains(dataset)
        else:
            plain = plain._as_views(dataset)
        usual_masking = "seen" if plain.protocol == "class" else True
        return replace(
            plain,
            first_examples=self.first_examples or plain.examples,
            first_epochs=self.first_epochs or self.epochs,
            masking=usual_masking if plain.masking is None else plain.masking,
        )

    def _as_views(self, dataset: Dataset) -> "Scenario":
        if self.scenario == "rotated" and dataset.image_shape is None:
            raise PerdureError(f"rotated needs pictures, but {dataset.name} holds features.")
        rows = len(dataset.y_train)
        if (asked := max(self.examples or 0, self.first_examples or 0)) > rows:
            raise PerdureError(
                f"A task cannot have {asked:,} examples: {dataset.name} has {rows:,} to train on."
            )
        tasks, examples = USUAL_TASKS_AND_EXAMPLES[self.scenario]
        return replace(
            self,
            protocol=self.protocol or "domain",
            tasks=self.tasks or tasks,
            examples=self.examples or min(examples, rows),
        )

    def _as_domains(self, dataset: Dataset) -> "Scenario":
        if len(dataset.domains) < (needed := self.tasks or 2):
            raise PerdureError(f"domains needs a data set for each task, and at least {needed}.")
        tasks = self.tasks or len(dataset.domains)
        return replace(self, protocol=self.protocol or "domain", tasks=tasks)

    def _as_split(self, dataset: Dataset) -> "Scenario":
        classes = len(self.ordered_classes(dataset, 0))
        counts = self._planned_counts(classes)
        if sum(counts) > classes or min(counts) < 1 or len(counts) < (self.tasks or 0):
            raise PerdureError(
                f"{dataset.name} gives {classes} classes, too few for these tasks. Lower tasks, "
                "first_task or classes_per_task."
            )
        counts = counts[: self.tasks]
        is_even = counts == _cut(classes, counts[0])[: len(counts)]
        each = counts[0] if is_even else counts
        split = replace(self, tasks=len(counts), classes_per_task=each, first_task=None)
        if self.has_boundaries:
            return replace(split, protocol=self.protocol or "task")
        blur = USUAL_BLUR if self.blur is None else float(self.blur)
        return replace(split, protocol="class", masking=False, blur=blur)

    def _planned_counts(self, classes: int) -> tuple[int, ...]:
        if isinstance(each := self.classes_per_task, tuple):
            return each
        first = (self.first_task,) if self.first_task else ()
        rest, tasks = classes - sum(first), (self.tasks or 5) - len(first)
        if isinstance(each, int):
            return first + (_cut(rest, each) if first or each <= rest else (each,))
        if self.tasks and tasks and rest >= 2 * tasks:
            return first + tuple(map(len, np.array_split(range(rest), tasks)))
        return first + _cut(rest, max(2, rest // max(tasks, 1)))

    def class_ranges(self, dataset: Dataset) -> list[range]:
        """Each task's places in `ordered_classes`. The scenario must be resolved."""
        if not self.splits_classes:
            return [range(dataset.n_classes)] * (self.tasks or 0)
        counts = self._planned_counts(len(self.ordered_classes(dataset, 0)))[: self.tasks]
        return [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def ordered_classes(self, dataset: Dataset, seed: int) -> np.ndarray:
        """The places in `dataset.classes`, in the order in which a seed meets them."""
        if not isinstance(self.class_order, str):
            labels = [str(label) for label in dataset.classes]
            if absent := [label for label in self.class_order if label not in labels]:
                raise unknown("class", absent[0], labels)
            return np.array([labels.index(str(label)) for label in self.class_order])
        classes = np.arange(dataset.n_classes)
        if self.class_order == "pilot":
            return np.random.RandomState(PILOT_SEED).permutation(classes)
        is_shuffled = self.splits_classes and self.class_order == "shuffled"
        return stream(seed, "classes").permutation(classes) if is_shuffled else classes

    def rows(self, dataset: Dataset, seed: int, task: int) -> TaskRows:
        """Which classes and rows make up a task. The scenario must be resolved."""
        classes = self.ordered_classes(dataset, seed)
        if self.splits_classes:
            classes = classes[self.class_ranges(dataset)[task]]
            is_in = np.isin(np.arange(dataset.n_classes), classes)
            train, test = (np.flatnonzero(is_in[y]) for y in (dataset.y_train, dataset.y_test))
        elif self.scenario == "domains":
            train, test = dataset.span("train", task), dataset.span("test", task)
        else:
            train, test = np.arange(len(dataset.y_train)), np.arange(len(dataset.y_test))
        if not len(test):
            raise PerdureError(f"{dataset.name} has no test rows for task {task + 1}'s classes.")
        examples = self.examples if task else self.first_examples
        if examples and examples < len(train):
            draw = 0 if self.scenario == "plasticity" else task
            train = stream(seed, "examples", draw).choice(train, examples, replace=False)
        return TaskRows(classes, train, test)

    def sizes(self, dataset: Dataset, seed: int) -> tuple[int, ...]:
        """Each task's number of training rows."""
        if self.scenario == "plasticity":
            return (self.examples or 0,) * (self.tasks or 0)
        return tuple(len(self.rows(dataset, seed, task).train) for task in range(self.tasks or 0))

    def arrival_order(self, tasks: np.ndarray, seed: int) -> np.ndarray:
        """The order in which a blurry stream shows rows that belong to `tasks` [rows].

        Task t's rows are spread evenly over the times t to t + 1, and each is then moved by up to
        ± `reach`. That makes a linear fade, and moves the share `blur` out of the task's stretch.
        """
        random, blur, end = stream(seed, "blur"), self.blur or 0.0, self.tasks or 1
        if blur == 1:
            return random.permutation(len(tasks))
        reach = 2 * blur if blur <= 0.5 else 1 / (2 * (1 - blur))
        times = tasks + random.random(len(tasks)) + random.uniform(-reach, reach, len(tasks))
        return np.argsort(-abs(times % (2 * end) - end))  # Reflected at the stream's two ends.


def _cut(classes: int, each: int) -> tuple[int, ...]:
    return tuple(min(each, classes - start) for start in range(0, classes, each))


def _read_counts(given: int | str | Sequence[int] | None) -> int | tuple[int, ...] | None:
    if given is None:
        return None
    texts = ",".join(map(str, np.atleast_1d(given))).split(",")
    if not all(text.strip().isdecimal() and int(text) for text in texts):
        raise PerdureError(f"classes_per_task must be whole numbers of at least 1, not {given}.")
    return tuple(map(int, texts)) if texts[1:] else int(texts[0])


def _read_class_order(given: str | Sequence[int | str]) -> str | tuple[str, ...]:
    if isinstance(given, list) and len(given) == 1:  # As a flag gives it.
        given = str(given[0])
    if isinstance(given, str):
        if given in CLASS_ORDERS:
            return given
        if "," not in given:
            raise unknown("class_order", given, (*CLASS_ORDERS, "labels such as 3,1,4,0"))
        given = given.split(",")
    labels = tuple(label_text(label, "A place in the class order") for label in given)
    if not labels or len(set(labels)) < len(labels):
        raise PerdureError(f"A class order names each of its classes once, unlike {list(labels)}.")
    return labels
