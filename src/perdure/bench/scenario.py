"""How a data set is cut into a sequence of tasks."""

from dataclasses import dataclass, fields, replace

import numpy as np

from perdure.bench.dataset import Dataset
from perdure.errors import PerdureError, unknown
from perdure.streams import stream

CHOICES = {
    "scenario": ("permuted", "rotated", "split"),
    "protocol": ("task", "domain", "class"),
    "pixels": ("standard", "unit"),
    "class_order": ("shuffled", "sorted"),
}
COUNTS = ("tasks", "examples", "first_examples", "classes_per_task", "epochs", "first_epochs")
PAPERS_TASKS = 20
PAPERS_EXAMPLES = 1000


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
            for each task after the first. `split` gives each task its own classes.
        protocol: under `task` each task has its own outputs, and its id selects them at test.
            Under `domain` all tasks share the same outputs. Under `class` each task has its own,
            and all compete at test. The default is `task` for `split`, and otherwise `domain`.
        tasks: how many. The default is 20, or for `split` as many as the classes fill.
        examples: training rows per task. The default is 1,000, or for `split` all there are.
        first_examples, first_epochs: the same as `examples` and `epochs`, for task 1 alone.
        classes_per_task: for `split`. The default makes five tasks.
        noise: the share of feature positions that is shuffled anew for each training batch.
        masking: whether only a task's own outputs compete while it is trained.
        pixels: `standard` scales pixels to mean 0 and deviation 1; `unit` leaves them in [0, 1].
        class_order: `shuffled` by seed, or `sorted`, for `split`.
    """

    scenario: str
    protocol: str | None = None
    tasks: int | None = None
    examples: int | None = None
    first_examples: int | None = None
    classes_per_task: int | None = None
    epochs: int = 1
    first_epochs: int | None = None
    noise: float = 0.0
    masking: bool = True
    pixels: str = "standard"
    class_order: str = "shuffled"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (*choices, None):
                raise unknown(name, getattr(self, name), choices)
        for name in COUNTS:
            if (count := getattr(self, name)) is not None and count < 1:
                raise PerdureError(f"{name} must be at least 1, not {count}.")
        if not 0 <= self.noise <= 1:
            raise PerdureError(f"noise is a share from 0 to 1, such as 0.1, not {self.noise}.")
        if self.classes_per_task and self.scenario != "split":
            raise PerdureError(f"classes_per_task belongs to split, not to {self.scenario}.")

    def resolved(self, dataset: Dataset) -> "Scenario":
        """The scenario alone, checked against the data, with every default filled in."""
        plain = Scenario(**{field.name: getattr(self, field.name) for field in fields(Scenario)})
        plain = plain._as_split(dataset) if self.scenario == "split" else plain._as_views(dataset)
        return replace(
            plain,
            first_examples=self.first_examples or plain.examples,
            first_epochs=self.first_epochs or self.epochs,
        )

    def _as_views(self, dataset: Dataset) -> "Scenario":
        if self.scenario == "rotated" and dataset.image_shape is None:
            raise PerdureError(f"rotated needs pictures, but {dataset.name} holds features.")
        rows = len(dataset.y_train)
        if (asked := max(self.examples or 0, self.first_examples or 0)) > rows:
            raise PerdureError(
                f"A task cannot have {asked:,} examples: {dataset.name} has {rows:,} to train on."
            )
        return replace(
            self,
            protocol=self.protocol or "domain",
            tasks=self.tasks or PAPERS_TASKS,
            examples=self.examples or min(PAPERS_EXAMPLES, rows),
        )

    def _as_split(self, dataset: Dataset) -> "Scenario":
        classes = dataset.n_classes
        each = self.classes_per_task or max(2, classes // (self.tasks or 5))
        most = -(-classes // each)
        if each > classes or (self.tasks or 0) > most:
            raise PerdureError(
                f"{dataset.name} has {classes} classes, too few for {self.tasks or 1} task(s) of "
                f"{each}. Lower tasks or classes_per_task."
            )
        protocol = self.protocol or "task"
        return replace(self, protocol=protocol, tasks=self.tasks or most, classes_per_task=each)

    def rows(self, dataset: Dataset, seed: int, task: int) -> TaskRows:
        """Which classes and rows make up a task. The scenario must be resolved."""
        classes = np.arange(dataset.n_classes)
        train, test = np.arange(len(dataset.y_train)), np.arange(len(dataset.y_test))
        if each := self.classes_per_task:
            if self.class_order == "shuffled":
                classes = stream(seed, "classes").permutation(classes)
            classes = classes[task * each : (task + 1) * each]
            train = np.flatnonzero(np.isin(dataset.y_train, classes))
            test = np.flatnonzero(np.isin(dataset.y_test, classes))
        if not len(test):
            raise PerdureError(f"{dataset.name} has no test rows for task {task + 1}'s classes.")
        examples = self.examples if task else self.first_examples
        if examples and examples < len(train):
            train = stream(seed, "examples", task).choice(train, examples, replace=False)
        return TaskRows(classes, train, test)

    def sizes(self, dataset: Dataset, seed: int) -> tuple[tuple[int, int], ...]:
        """Seeds can share a stack only if this is the same for them."""
        if self.scenario != "split":
            return ()
        tasks = (self.rows(dataset, seed, task) for task in range(self.tasks or 0))
        return tuple((len(rows.train), len(rows.test)) for rows in tasks)
