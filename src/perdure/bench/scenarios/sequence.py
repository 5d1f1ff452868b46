"""A scenario's tasks and tests as tensors, for a stack of seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perdure.bench.data.dataset import PARTS, Dataset
from perdure.bench.data.on_disk import RowsOnDisk
from perdure.bench.scenarios.scenario import Scenario
from perdure.learners.base import Learner
from perdure.streams import stream
from perdure.task import Task

TEST_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class _StackRows:
    """Each seed's rows, padded to the longest by repeating them.

    Attributes:
        numbers, outputs, tasks: each row's place in the data, its output and its task, [seeds, n].
        sizes: each seed's own number of rows.
    """

    numbers: Tensor
    outputs: Tensor
    tasks: Tensor
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, by_seed: Sequence[np.ndarray], device: str) -> "_StackRows":
        """From each seed's numbers, outputs and tasks as one array [3, rows]."""
        sizes = tuple(one.shape[1] for one in by_seed)
        padded = [one.take(np.arange(max(sizes)), 1, mode="wrap") for one in by_seed]
        numbers, outputs, tasks = torch.as_tensor(np.stack(padded, 1), device=device)
        return cls(numbers, outputs, tasks, sizes)

    @cached_property
    def is_own(self) -> Tensor:
        """False for the padding, [seeds, n]."""
        places = torch.arange(max(self.sizes), device=self.numbers.device)
        return places < places.new_tensor(self.sizes).unsqueeze(1)


class TaskSequence:
    """Builds each task on demand. Only row numbers are kept; the data is never copied whole.

    Task t's classes get the outputs that follow task t − 1's, whichever classes a seed drew, so
    that all seeds of a stack share their masks.
    """

    def __init__(
        self, scenario: Scenario, dataset: Dataset, seeds: Sequence[int], device: str = "cpu"
    ) -> None:
        self.scenario = scenario = scenario.resolved(dataset)
        self.n_tasks, self.n_classes = scenario.tasks or 0, dataset.n_classes
        self._dataset, self._seeds, self._device = dataset, seeds, device
        self._classes = scenario.class_ranges(dataset)
        counts = [len(one) for one in self._classes]
        self._outputs = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        if scenario.protocol == "domain":
            self._outputs = [slice(0, max(counts))] * self.n_tasks
        self.n_outputs: int = self._outputs[-1].stop
        self._is_plastic = scenario.scenario == "plasticity"
        self._shuffles_labels = scenario.shuffle == "labels"
        self._permutes = scenario.scenario == "permuted" or (
            self._is_plastic and not self._shuffles_labels
        )
        self._x = {
            part: x if isinstance(x, RowsOnDisk) else torch.as_tensor(x, device=device)
            for part in PARTS
            for x in [dataset.stored(part)]
        }
        self._tests: dict[int, _StackRows] = {}

        # [tasks, seeds, features] orders of the features, or [tasks, seeds] angles in radians.
        self.views = torch.zeros(self.n_tasks, len(seeds), device=device)
        if self._permutes or scenario.scenario == "rotated":
            views = [[self._view(seed, task) for seed in seeds] for task in range(self.n_tasks)]
            self.views = torch.as_tensor(np.array(views), device=device)

    def _view(self, seed: int, task: int) -> np.ndarray | float:
        random, width = stream(seed, self.scenario.scenario, task), self._dataset.n_features
        if self._permutes:
            return random.permutation(width) if task else np.arange(width)
        return random.uniform(0, np.pi) if task else 0.0

    def _source(self, part: str) -> str:
        """Shuffled labels can only be memorised, so they are tested on the training rows."""
        return "train" if self._shuffles_labels else part

    def _labelled(self, seed: int, task: int, part: str) -> np.ndarray:
        """Row numbers, outputs and the task, [3, rows], for the part `train` or `test`."""
        plan = self.scenario.rows(self._dataset, seed, task)
        output_of = np.zeros(self._dataset.n_classes, np.int64)
        output_of[plan.classes] = np.arange(len(plan.classes)) + self._outputs[task].start
        part = self._source(part)
        rows = getattr(plan, part)
        y = getattr(self._dataset, f"y_{part}")[rows]
        if self._shuffles_labels:
            y = stream(seed, "labels", task).permutation(y)
        return np.stack([rows, output_of[y], np.full_like(rows, task)])

    def _rows(self, tasks: Sequence[int], part: str) -> _StackRows:
        by_seed = [np.hstack([self._labelled(s, t, part) for t in tasks]) for s in self._seeds]
        return _StackRows.of(by_seed, self._device)

    def _scaled(self, x: Tensor) -> Tensor:
        """Scale a copy of some rows, in place if they are floats already."""
        x = _as_floats(x)
        if self._dataset.image_shape is None or self.scenario.pixels == "unit":
            return x
        mean, deviation = self._dataset.pixel_statistics
        return x.sub_(mean).div_(deviation)

    def _shown(self, part: str, rows: Tensor, views: Tensor) -> Tensor:
        """Features [seeds, n, features] for `rows` [seeds, n], under `views` [seeds, 1 or n]."""
        x = _selected(self._x[self._source(part)], rows)
        if self._permutes:
            x = x.gather(2, views.expand_as(x))
        if self.scenario.scenario == "rotated" and self._dataset.image_shape:
            x = _rotated(_as_floats(x), views, self._dataset.image_shape)
        return self._scaled(x)

    # Training

    def _class_mask(self, task: int) -> Tensor | None:
        if self.scenario.protocol == "domain" or not self.scenario.masking:
            return None
        own = self._outputs[task]
        mask = torch.zeros(self.n_outputs, dtype=torch.bool, device=self._device)
        mask[0 if self.scenario.masking == "seen" else own.start : own.stop] = True
        return mask

    def epochs(self, task: int) -> int:
        return self.scenario.epochs if task else self.scenario.first_epochs or 1

    def _task_of(self, rows: _StackRows, views: Tensor | None = None) -> Task:
        """`views` [seeds, 1] holds for all rows. Without it each row has its own task's."""
        seeds = torch.arange(len(self._seeds), device=self._device).unsqueeze(1)

        def inputs(positions: Tensor) -> Tensor:
            own = self.views[rows.tasks.gather(1, positions), seeds] if views is None else views
            return self._shown("train", rows.numbers.gather(1, positions), own)

        sizes = rows.sizes if len(set(rows.sizes)) > 1 else None
        return Task(rows.outputs, inputs, noise=self.scenario.noise, sizes=sizes)

    def task(self, task: int) -> Task:
        """The training task with this id, which counts from 0."""
        rows = self._rows([task], "train")
        built = self._task_of(rows, self.views[task].unsqueeze(1))
        built = replace(built, outputs=self._class_mask(task), online=self._is_plastic)
        return replace(built, epochs=self.epochs(task), steps=self.scenario.steps)

    def all_tasks_as_one(self) -> Task:
        """Every task's rows in one epoch, each as often as the sequence would show it."""
        tasks, steps = range(self.n_tasks), self.scenario.steps
        rows = self._rows([task for task in tasks for _ in range(self.epochs(task))], "train")
        masks = [mask for task in tasks if (mask := self._class_mask(task)) is not None]
        has_own = masks and self.scenario.masking != "seen"
        by_row = torch.stack(masks)[rows.tasks] if has_own else None
        return replace(self._task_of(rows), outputs=by_row, steps=steps and steps * self.n_tasks)

    @cached_property
    def _blurred(self) -> _StackRows:
        by_seed = []
        for seed in self._seeds:
            rows = np.hstack([self._labelled(seed, task, "train") for task in range(self.n_tasks)])
            by_seed.append(rows[:, self.scenario.arrival_order(rows[2], seed)])
        return _StackRows.of(by_seed, self._device)

    def blurry_stream(self) -> Task:
        """All rows in their order of arrival, as one task that holds no trace of a boundary."""
        return replace(self._task_of(self._blurred), ordered=True)

    # Testing

    @cached_property
    def _scaled_test(self) -> Tensor:
        return self._scaled(torch.tensor(self._dataset.stored("test")[:], device=self._device))

    def _tested(self, rows: Tensor, task: int) -> Tensor:
        if len(rows) == 1 or self.scenario.scenario in ("rotated", "plasticity"):
            return self._shown("test", rows, self.views[task].unsqueeze(1))
        return _selected(self._scaled_test, rows)  # A stack's seeds share the work of scaling.

    def _answers(
        self, learner: Learner, task: int, learnt: int, has_met: Tensor | None = None
    ) -> tuple[_StackRows, Tensor, Tensor]:
        """A task's test rows, the chosen outputs [seeds, n], and whose scores are sound [seeds].

        Under `class` the outputs of the `learnt` tasks compete, and those up to the tested one.
        `has_met`, bool [seeds, outputs], narrows them further.
        """
        rows = self._tests.get(task) or self._rows([task], "test")
        if self.scenario.splits_classes:  # Otherwise each task has all rows, too many to keep.
            self._tests[task] = rows
        outputs = self._outputs[task]
        if self.scenario.protocol == "class":
            outputs = slice(0, self._outputs[max(learnt - 1, task)].stop)
        given = task if learner.settings.needs_task_id else None
        if self.scenario.scenario == "permuted":
            pieces = self._scaled_test.split(5 * TEST_ROWS_AT_ONCE)
            scores = (learner.permuted_scores(x, self.views[task], given) for x in pieces)
        else:
            at_once = max(TEST_ROWS_AT_ONCE // len(self._seeds), 256)
            runs = rows.numbers.split(min(at_once, self._dataset.rows_at_once), 1)
            scores = (learner.scores(self._tested(run, task), given) for run in runs)
        if has_met is not None:
            scores = (piece.masked_fill(~has_met.unsqueeze(1), -torch.inf) for piece in scores)
        tops = [piece[..., outputs].max(-1) for piece in scores]
        is_sound = (torch.cat([top.values for top in tops], 1) < torch.inf).all(1)
        return rows, torch.cat([top.indices for top in tops], 1) + outputs.start, is_sound

    def accuracy(
        self, learner: Learner, task: int, learnt: int, tally: np.ndarray | None = None
    ) -> np.ndarray:
        """Each seed's test accuracy on a task in percent, or NaN where the scores are broken.

        Each class's right answers and test rows are added to `tally`, [seeds, 2, classes].
        """
        rows, chosen, is_sound = self._answers(learner, task, learnt)
        right = (chosen == rows.outputs) & rows.is_own
        if tally is not None and not self._shuffles_labels:
            classes = self._dataset.y_test[rows.numbers.cpu().numpy()]
            counted = torch.stack([right, rows.is_own], 1).cpu().numpy()
            for at in np.ndindex(tally.shape[:2]):
                tally[at] += np.bincount(classes[at[0]], counted[at], tally.shape[2])
        return _percent(right, rows.is_own, is_sound)

    def test_sizes(self, seed: int) -> list[int]:
        """Each task's number of test rows."""
        return [len(self.scenario.rows(self._dataset, seed, task).test) for task in self.tested]

    @property
    def tested(self) -> range:
        """The tasks of the accuracy matrix. Under `plasticity` that is only the last one."""
        return range(self.n_tasks)[-1:] if self._is_plastic else range(self.n_tasks)

    def accuracy_so_far(self, learner: Learner, task: int, shown: int) -> np.ndarray:
        """The accuracy on all that has been seen, once `shown` rows of `task` have been.

        It is the mean over the tasks up to that one. A blurry stream has a single task, and there
        it is taken over the test rows of the classes that have come, which alone compete.
        """
        if self.scenario.has_boundaries:
            each = [self.accuracy(learner, one, task + 1) for one in range(task + 1)]
            return np.asarray(np.mean(each, 0))
        came = self._blurred.outputs[:, :shown]
        has_met = came.new_zeros(len(came), self.n_outputs, dtype=torch.bool).scatter_(1, came, 1)
        right, counted, is_sound = [], [], []
        for one in range(sum(own.start <= came.max().item() for own in self._outputs)):
            rows, chosen, sound = self._answers(learner, one, self.n_tasks, has_met)
            right.append(chosen == rows.outputs)
            counted.append(rows.is_own & has_met.gather(1, rows.outputs))
            is_sound.append(sound)
        return _percent(torch.cat(right, 1), torch.cat(counted, 1), torch.stack(is_sound).all(0))

    def class_order(self, seed: int) -> list[int | str]:
        """The labels that a seed meets, in their order."""
        places = self.scenario.ordered_classes(self._dataset, seed)[: self._classes[-1].stop]
        return [self._dataset.classes[place] for place in places]

    def predictions(self, learner: Learner) -> list[dict[str, np.ndarray]]:
        """For each seed, the columns of `Result.predictions`."""
        by_seed: list[list[tuple[np.ndarray, ...]]] = [[] for _ in self._seeds]
        for task in self.tested:
            rows, chosen, _ = self._answers(learner, task, self.n_tasks)
            # The domain protocol gives every task's classes the first outputs.
            first = self._classes[task].start - self._outputs[task].start
            for n, (seed, size) in enumerate(zip(self._seeds, rows.sizes, strict=True)):
                columns = (rows.numbers, rows.outputs, chosen)
                numbers, true, said = (column[n, :size].cpu().numpy() for column in columns)
                labels = np.array(self.class_order(seed)).take(
                    first + np.stack([true, said]), mode="wrap"
                )
                where = np.full(size, seed), np.full(size, task), numbers
                by_seed[n].append((*where, *labels, true == said))
        names = ("seed", "task", "row", "label", "predicted", "correct")
        return [
            dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
            for parts in by_seed
        ]


def _selected(x: Tensor | RowsOnDisk, rows: Tensor) -> Tensor:
    """A copy of `rows` [seeds, n] of `x`, as [seeds, n, features]."""
    if isinstance(x, RowsOnDisk):
        return torch.from_numpy(x[rows.cpu().numpy()]).to(rows.device)
    return x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:])


def _as_floats(x: Tensor) -> Tensor:
    return x.float().div_(255) if x.dtype == torch.uint8 else x


def _percent(right: Tensor, counted: Tensor, is_sound: Tensor) -> np.ndarray:
    percent = (right & counted).sum(1).double() * 100 / counted.sum(1)
    return torch.where(is_sound, percent, torch.nan).cpu().numpy()


def _rotated(x: Tensor, angles: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    """Turn flat pictures [seeds, n, features] anticlockwise by `angles` [seeds, 1 or n]."""
    height, width = image_shape[:2]
    turns = angles.numel()
    # Pictures that turn by the same angle are sampled together, as channels of one picture.
    planes = x.reshape(turns, -1, height, width, x.shape[-1] // (height * width)).movedim(-1, 2)
    cos, sin = angles.flatten().cos(), angles.flatten().sin()
    rows = [cos, -sin * height / width, 0 * cos, sin * width / height, cos, 0 * cos]
    matrices = torch.stack(rows, 1).view(turns, 2, 3).to(x.dtype)
    grid = functional.affine_grid(matrices, [turns, 1, height, width], align_corners=False)
    turned = functional.grid_sample(planes.flatten(1, 2), grid, align_corners=False)
    return turned.view_as(planes).movedim(2, -1).reshape_as(x)
