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

from perdure.bench.metrics import cells
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.errors import PerdureWarning
from perdure.learners.base import Learner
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
    """

    accuracy: np.ndarray
    anytime: np.ndarray
    learnt: int = 0
    shown: int = 0
    warnings: list[str] = field(default_factory=list)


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
        text = json.dumps(vars(figures), default=np.ndarray.tolist)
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
        tasks, seeds = sequence.n_tasks, len(learner.problem.seeds)
        self._wanted = cells(evaluation if self._in_turn else "final", tasks)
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
                self._learn(self._next_task(), on_progress)
                figures.learnt += 1 if self._in_turn else tasks
                self._test()
            figures.warnings = sorted({*figures.warnings, *(str(one.message) for one in caught)})
            if figures.learnt < tasks:
                checkpoint.save_if_due(self._learner, figures)
                on_progress(figures.learnt / tasks)
        diverged = np.isnan(np.hstack([figures.accuracy[:, self._wanted], figures.anytime])).any(1)
        figures.accuracy[diverged] = figures.anytime[diverged] = np.nan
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

    def _test(self) -> None:
        figures = self._figures
        for task in np.flatnonzero(self._wanted[figures.learnt]).tolist():
            cell = self._sequence.accuracy(self._learner, task, figures.learnt)
            figures.accuracy[:, figures.learnt, task] = cell
            if self._report:
                self._report("accuracy", cell.tolist(), figures.shown, task)
