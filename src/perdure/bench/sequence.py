"""A scenario's tasks and tests as tensors, for a stack of seeds."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from perdure.bench.dataset import Dataset
from perdure.bench.scenario import Scenario
from perdure.learners.base import Learner
from perdure.streams import stream
from perdure.task import Task

TEST_ROWS_AT_ONCE = 1024


class TaskSequence:
    """Builds each task on demand. Only row numbers are kept; the data is never copied whole.

    Task t's classes get the outputs that follow task t − 1's, whichever classes a seed drew, so
    that all seeds of a stack share their masks.
    """

    def __init__(
        self, scenario: Scenario, dataset: Dataset, seeds: Sequence[int], device: str = "cpu"
    ) -> None:
        self.scenario = scenario = scenario.resolved(dataset)
        self.n_tasks = scenario.tasks or 0
        self._dataset, self._seeds, self._device = dataset, seeds, device
        self._each = scenario.classes_per_task or dataset.n_classes
        self.n_outputs = self._each * (1 if scenario.protocol == "domain" else self.n_tasks)
        if scenario.scenario == "split":
            self.n_outputs = min(self.n_outputs, dataset.n_classes)
        self._x_train = torch.as_tensor(dataset.x_train, device=device)
        self._x_test = torch.as_tensor(dataset.x_test, device=device)

        # [tasks, seeds, features] orders of the features, or [tasks, seeds] angles in radians.
        self.views = torch.zeros(self.n_tasks, len(seeds), device=device)
        if scenario.scenario != "split":
            views = [[self._view(seed, task) for seed in seeds] for task in range(self.n_tasks)]
            self.views = torch.as_tensor(np.array(views), device=device)

    def _view(self, seed: int, task: int) -> np.ndarray | float:
        random, width = stream(seed, self.scenario.scenario, task), self._dataset.n_features
        if self.scenario.scenario == "permuted":
            return random.permutation(width) if task else np.arange(width)
        return random.uniform(0, np.pi) if task else 0.0

    def _outputs(self, task: int) -> slice:
        start = 0 if self.scenario.protocol == "domain" else task * self._each
        return slice(start, start + self._each)

    def _labelled_rows(self, task: int, part: str) -> tuple[Tensor, Tensor]:
        """Row numbers and their outputs, each [seeds, rows], for the part `train` or `test`."""
        rows, outputs = [], []
        for seed in self._seeds:
            plan = self.scenario.rows(self._dataset, seed, task)
            output_of = np.zeros(self._dataset.n_classes, np.int64)
            output_of[plan.classes] = np.arange(len(plan.classes)) + self._outputs(task).start
            rows.append(getattr(plan, part))
            outputs.append(output_of[getattr(self._dataset, f"y_{part}")[rows[-1]]])
        both = torch.as_tensor(np.array([rows, outputs]), device=self._device)
        return both[0], both[1]

    def _scaled(self, x: Tensor) -> Tensor:
        """Scale a copy of some rows in place."""
        if self._dataset.image_shape is None or self.scenario.pixels == "unit":
            return x
        mean, deviation = self._dataset.pixel_statistics
        return x.sub_(mean).div_(deviation)

    def _shown(self, source: Tensor, rows: Tensor, views: Tensor) -> Tensor:
        """Features [seeds, n, features] for `rows` [seeds, n], under `views` [seeds, 1 or n]."""
        x = source.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if self.scenario.scenario == "permuted":
            x = x.gather(2, views.expand_as(x))
        if self.scenario.scenario == "rotated" and self._dataset.image_shape:
            x = _rotated(x, views, self._dataset.image_shape)
        return self._scaled(x)

    def _competing(self, task: int) -> Tensor | None:
        if self.scenario.protocol == "domain" or not self.scenario.masking:
            return None
        competing = torch.zeros(self.n_outputs, dtype=torch.bool, device=self._device)
        competing[self._outputs(task)] = True
        return competing

    def _epochs(self, task: int) -> int:
        return self.scenario.epochs if task else self.scenario.first_epochs or 1

    def task(self, task: int) -> Task:
        """The training task with this id, which counts from 0."""
        rows, y = self._labelled_rows(task, "train")
        views = self.views[task].unsqueeze(1)

        def inputs(positions: Tensor) -> Tensor:
            return self._shown(self._x_train, rows.gather(1, positions), views)

        return Task(y, inputs, self._competing(task), self._epochs(task), self.scenario.noise)

    def all_tasks_as_one(self) -> Task:
        """Every task's rows in one epoch, each as often as the sequence would show it."""
        showings = [task for task in range(self.n_tasks) for _ in range(self._epochs(task))]
        parts = [self._labelled_rows(task, "train") for task in showings]
        rows, y = (torch.cat(column, 1) for column in zip(*parts, strict=True))
        sizes = [part.shape[1] for part, _ in parts]
        tasks = torch.as_tensor(np.repeat(showings, sizes), device=self._device)
        seeds = torch.arange(len(rows), device=self._device).unsqueeze(1)

        def inputs(positions: Tensor) -> Tensor:
            views = self.views[tasks[positions], seeds]
            return self._shown(self._x_train, rows.gather(1, positions), views)

        masks = [
            mask for task in range(self.n_tasks) if (mask := self._competing(task)) is not None
        ]
        competing = torch.stack(masks)[tasks] if masks else None
        return Task(y, inputs, competing, noise=self.scenario.noise)

    @cached_property
    def _scaled_test(self) -> Tensor:
        return self._scaled(self._x_test.clone())

    def accuracy(self, learner: Learner, task: int, learnt: int) -> np.ndarray:
        """Each seed's test accuracy on a task in percent, or NaN where the scores are broken.

        Under `class` the outputs of the `learnt` tasks compete, and those up to the tested one.
        """
        rows, y = self._labelled_rows(task, "test")
        outputs = self._outputs(task)
        if self.scenario.protocol == "class":
            outputs = slice(0, self._each * max(learnt, task + 1))
        if self.scenario.scenario == "permuted":
            pieces = self._scaled_test.split(10 * TEST_ROWS_AT_ONCE)
            scores = (learner.permuted_scores(x, self.views[task], task) for x in pieces)
        else:
            views = self.views[task].unsqueeze(1)
            shown = (self._shown(self._x_test, r, views) for r in rows.split(TEST_ROWS_AT_ONCE, 1))
            scores = (learner.scores(x, task) for x in shown)
        tops = [piece[..., outputs].max(-1) for piece in scores]
        right = torch.cat([top.indices for top in tops], 1) + outputs.start == y
        is_sound = (torch.cat([top.values for top in tops], 1) < torch.inf).all(1)
        percent = right.sum(1).double() * 100 / y.shape[1]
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
