"""A learner's way through a sequence of tasks: what is taught, and when it is tested."""

import json
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from torch import Tensor

from perdure.bench.metrics import METRIC_NAMES, cells
from perdure.bench.scenarios.plasticity import unit_health
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.base import Learner
from perdure.learners.neural.learner import NetworkLearner
from perdure.storage import write_atomically
from perdure.task import Task

LEAST_SECONDS = 1.0
WORK_PER_SAVE = 10
_FIGURES = "(figures)"


@dataclass
class Figures:
    """What a job has measured.

    Attributes:
        accuracy: [seeds, tasks + 1, tasks], filled up to row `learnt`.
        anytime: [seeds, points so far].
        shown: the training rows of the tasks that are finished.
        tally: each class's right answers and test rows at the end, [seeds, 2, classes].
        anytime_end: the anytime accuracy of the final model, [seeds], or nothing.
        logged: by name, a value for each seed at each point so far.
    """

    accuracy: np.ndarray
    anytime: np.ndarray
    learnt: int = 0
    shown: int = 0
    warnings: list[str] = field(default_factory=list)
    tally: np.ndarray = field(default_factory=lambda: np.empty(0))
    anytime_end: np.ndarray = field(default_factory=lambda: np.empty(0))
    logged: dict[str, list[list[float]]] = field(default_factory=dict)
    points_logged: int = 0


class Checkpoint:
    """One file with a learner's state and its `Figures`. With no `path`, nothing is kept."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._due = time.monotonic() + LEAST_SECONDS

    def restore(self, learner: Learner) -> Figures | None:
        """Put the saved state into `learner`, unless there is none or it is damaged."""
        if self._path is None or not self._path.is_file():
            return None
        try:
            # From bytes, since Windows cannot replace a file that is mapped into memory.
            state = safetensors.numpy.load(self._path.read_bytes())
            plain = json.loads(state.pop(_FIGURES).tobytes())
            figures = Figures(**plain | {k: np.array(plain[k]) for k in ("accuracy", "anytime")})
            learner.fork().load_state(state)  # A state that is refused must leave no trace.
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            return None
        learner.load_state(state)
        return figures

    def save_if_due(self, learner: Learner, figures: Figures) -> None:
        """Save, unless the work since the last time was too short to be worth it."""
        if self._path is None or (started := time.monotonic()) < self._due:
            return
        so_far = {k: v for k, v in vars(figures).items() if k not in ("tally", "anytime_end")}
        text = json.dumps(so_far, default=np.ndarray.tolist)
        state = {name: np.asarray(one, order="C") for name, one in learner.state().items()}
        state[_FIGURES] = np.frombuffer(text.encode(), np.uint8)
        write_atomically(self._path, safetensors.numpy.save(state))
        now = time.monotonic()
        self._due = now + max(LEAST_SECONDS, WORK_PER_SAVE * (now - started))


@dataclass(frozen=True)
class Event:
    """One figure of one seed, as the callback of `run` gets it.

    Attributes:
        name: `loss` after each step, `anytime` for a point of that curve, or `accuracy` for a
            cell of the accuracy matrix.
        value: the loss, or the accuracy in percent.
        rows: the training rows that had been shown.
        label: a short name of the setting, such as `mlp, er, lr 0.1`.
        settings: the full settings, as in `Result`.
        task: for `accuracy`, the task that was tested, counted from 0.
    """

    name: str
    value: float
    rows: int
    label: str
    settings: dict[str, Any]
    seed: int
    task: int | None = None


Callback = Callable[[Event], object]
Report = Callable[[str, Sequence[float], int, int | None], None]
"""Called with an event's name, its value for each seed, its rows and its task."""


class Training:
    """Teaches and tests a stack. With `eval_rows` or `report`, its seeds' tasks match in size."""

    def __init__(
        self,
        learner: Learner,
        sequence: TaskSequence,
        evaluation: str,
        eval_rows: int | None = None,
        report: Report | None = None,
    ) -> None:
        self._learner, self._sequence, self._report = learner, sequence, report
        as_one = learner.settings.sees_all_tasks
        self._in_turn = sequence.scenario.has_boundaries and not as_one
        self._eval_rows = None if as_one else eval_rows
        tasks, seeds = len(sequence.tested), len(learner.problem.seeds)
        self._watches_units = sequence.scenario.scenario == "plasticity"
        has_matrix = self._in_turn and not self._watches_units
        self._wanted = cells(evaluation if has_matrix else "final", tasks)
        self._figures = Figures(np.full((seeds, tasks + 1, tasks), np.nan), np.empty((seeds, 0)))

    def run(self, checkpoint: Checkpoint, on_progress: Callable[[float], None]) -> Figures:
        """Go on from `checkpoint` to the end. A seed that diverged has no figures."""
        figures = self._figures = checkpoint.restore(self._learner) or self._figures
        tasks = self._sequence.n_tasks
        if not figures.learnt:
            self._test()
        while figures.learnt < tasks:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PerdureWarning)
                self._learn(task := self._next_task(), on_progress)
                self._collect_logged(task)
                figures.learnt += 1 if self._in_turn else tasks
                self._test()
            figures.warnings = sorted({*figures.warnings, *(str(one.message) for one in caught)})
            if figures.learnt < tasks:
                checkpoint.save_if_due(self._learner, figures)
                on_progress(figures.learnt / tasks)
        if self._eval_rows:
            last = tasks - 1 if self._in_turn else 0
            figures.anytime_end = self._sequence.accuracy_so_far(self._learner, last, figures.shown)
            if self._report and figures.shown % self._eval_rows:
                self._report("anytime", figures.anytime_end.tolist(), figures.shown, None)
        diverged = np.isnan(np.hstack([figures.accuracy[:, self._wanted], figures.anytime])).any(1)
        figures.accuracy[diverged] = figures.anytime[diverged] = np.nan
        figures.tally[diverged] = np.nan
        if self._eval_rows:
            figures.anytime_end[diverged] = np.nan
        for points in figures.logged.values():
            points[:] = np.where(diverged, np.nan, points).tolist()
        return figures

    def _next_task(self) -> Task:
        if self._in_turn:
            return self._sequence.task(self._figures.learnt)
        if self._learner.settings.sees_all_tasks:
            return self._sequence.all_tasks_as_one()
        return self._sequence.blurry_stream()

    def _learn(self, task: Task, on_progress: Callable[[float], None]) -> None:
        if not (self._eval_rows or self._report):
            self._learner.learn(task)
            return
        figures, every = self._figures, self._eval_rows
        before = figures.shown

        def after_step(rows: int, loss: Tensor | None) -> None:
            figures.shown = before + rows
            if self._report and loss is not None:
                self._report("loss", loss.tolist(), figures.shown, None)
            while every and (figures.anytime.shape[1] + 1) * every <= figures.shown:
                self._test_all_seen(rows)
                if not self._in_turn:
                    self._collect_logged(task)
                    on_progress(rows / task.size)

        pauses = range(every - before % every, task.size, every) if every else ()
        self._learner.learn(replace(task, after_step=after_step, pauses=tuple(pauses)))
        if figures.shown == before:  # A learner that overrides `learn` may report no step.
            after_step(task.size, None)

    def _test_all_seen(self, rows_of_task: int) -> None:
        figures = self._figures
        point = self._sequence.accuracy_so_far(self._learner, figures.learnt, rows_of_task)
        figures.anytime = np.column_stack([figures.anytime, point])
        if self._report:
            self._report("anytime", point.tolist(), figures.shown, None)

    def _collect_logged(self, task: Task) -> None:
        """Add a point to each quantity's curve: one for each task, or along a blurry stream."""
        learner, figures = self._learner, self._figures
        if not isinstance(learner, NetworkLearner):
            return
        found = learner.take_logged() | (unit_health(learner, task) if self._watches_units else {})
        if not (found or self._in_turn):
            return
        unknown = [np.nan] * len(learner.problem.seeds)
        for name in dict.fromkeys([*figures.logged, *found]):
            if name in METRIC_NAMES:
                raise PerdureError(f"{name} is a metric already. Log it under another name.")
            points = figures.logged.setdefault(name, [unknown] * figures.points_logged)
            points.append(found[name].tolist() if name in found else unknown)
        figures.points_logged += 1

    def _test(self) -> None:
        figures, sequence = self._figures, self._sequence
        if (row := figures.learnt - sequence.tested.start) < 0:
            return
        tally = None
        if figures.learnt == sequence.n_tasks:
            tally = figures.tally = np.zeros((len(figures.accuracy), 2, sequence.n_classes))
        for column in np.flatnonzero(self._wanted[row]).tolist():
            task = sequence.tested[column]
            cell = sequence.accuracy(self._learner, task, figures.learnt, tally)
            figures.accuracy[:, row, column] = cell
            if self._report:
                self._report("accuracy", cell.tolist(), figures.shown, task)
