"""Settings, and the jobs that train a stack of their seeds."""

import platform
import re
import secrets
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from perdure.bench.data.dataset import Dataset
from perdure.bench.results import Result
from perdure.bench.running.features import FrozenBackbone, width_of
from perdure.bench.running.fingerprint import NoFingerprint, fingerprint
from perdure.bench.running.training import Callback, Checkpoint, Event, Training
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.devices import resolve_device
from perdure.errors import PerdureError, PerdureWarning
from perdure.formats.results import Run, key_of
from perdure.learners.base import Learner, LearnerSettings, Problem
from perdure.network import UnstackableError

ALGORITHM_VERSION = 1
"""Part of every result's key. Raise it with any change that moves results beyond rounding."""
_LIBRARIES = ("perdure", "torch", "abc", "builtins")
_REAL = r"(?!0\.0$)\d+[.e][\d+e-]+"


@dataclass(frozen=True, eq=False)
class Setting:
    """All that decides a result, but for the seed.

    Attributes:
        scenario: a resolved one.
        eval_rows: the training rows between two points of the anytime curve, if there is one.
        name: what tables call its method. It is no part of the key.
        frozen: the backbone whose features the learner reads in place of the pictures.
    """

    dataset: Dataset
    scenario: Scenario
    learner_settings: LearnerSettings
    eval_rows: int | None = None
    name: str | None = None
    frozen: FrozenBackbone | None = None

    @property
    def task_id(self) -> bool:
        """Whether the task's id is given at test."""
        return self.scenario.protocol == "task" or self.learner_settings.needs_task_id

    @cached_property
    def description(self) -> dict[str, Any]:
        """The setting as plain data, as results store it. A worker is sent it, and derives none."""
        described: dict[str, Any] = {"data": self.dataset.name}
        described["data_fingerprint"] = self.dataset.fingerprint
        described |= self.scenario.description() | {"task_id": self.task_id}
        added = {"eval_rows": self.eval_rows, "code": self._code_fingerprint()}
        described |= self.learner_settings.description() | {k: v for k, v in added.items() if v}
        described |= self.frozen.description() if self.frozen else {}
        if "short_batch" in described and self._fills_its_batches(described["batch_size"]):
            del described["short_batch"]  # It changes no figure then.
        return described

    def _fills_its_batches(self, batch_size: int) -> bool:
        """Whether no task of any seed ends in a short batch."""
        scenario, dataset = self.scenario, self.dataset
        if scenario.steps:
            return True
        if scenario.class_order != "shuffled" or not scenario.splits_classes:
            return not any(size % batch_size for size in scenario.sizes(dataset, 0))
        counts = np.sort(np.bincount(dataset.y_train))
        for task, classes in enumerate(scenario.class_ranges(dataset)):
            least, most = counts[: len(classes)].sum(), counts[-len(classes) :].sum()
            cap = (scenario.examples if task else scenario.first_examples) or most
            sizes = (
                [min(cap, least)] if cap <= least or least == most else [min(cap, most), *counts]
            )
            if any(size % batch_size for size in sizes):
                return False
        return True

    @cached_property
    def sources(self) -> dict[str, str]:
        """A hash of the code alone of each own method and head, the same for all its settings."""
        found = {}
        for thing in self.learner_settings.own_code():
            bases = thing.__mro__ if isinstance(thing, type) else [thing]
            for one in bases:
                is_own = one is thing or one.__module__.partition(".")[0] not in _LIBRARIES
                if is_own and isinstance(one, type | FunctionType):
                    with suppress(NoFingerprint):
                        found[str(getattr(one, "name", one.__name__))] = fingerprint(one)
        return found

    def _code_fingerprint(self) -> str | None:
        settings = self.learner_settings
        if not (own := settings.own_code()):
            return None
        # Objects among the settings, such as a function that a method is given, count as code.
        values = (getattr(settings, one.name) for one in fields(settings))
        own = [*own, *(value for value in values if not isinstance(value, int | float | str))]
        if any(
            not isinstance(one, type) or issubclass(one, nn.Module) for one in settings.own_code()
        ):
            own.append(self._untaught().state())  # A module's weights may come from a file.
        try:
            return fingerprint(own)
        except NoFingerprint as reason:
            warnings.warn(
                f"{label_of(settings.description())} is trained again each time. An "
                f"edit to its code could go unnoticed, since {reason}.",
                PerdureWarning,
                stacklevel=1,
            )
            return f"unknown-{secrets.token_hex(8)}"

    @cached_property
    def key(self) -> str:
        # The data counts by its content, so renaming or moving it repeats nothing.
        return key_of(self.description | {"data": None, "algorithm": ALGORITHM_VERSION})

    def check(self) -> None:
        """Raise now what training would raise at its start."""
        settings = self.learner_settings
        described = settings.description()
        name = described["method"] or described["head"]
        if settings.needs_boundaries and not self.scenario.has_boundaries:
            raise PerdureError(
                f"{name} must be told where each task ends, and blurry has no boundaries. Choose "
                "the scenario split, or an online method: der, er-ace, mir, or "
                "er:policy=reservoir,update=step."
            )
        if settings.needs_task_id and self.scenario.protocol == "class":
            raise PerdureError(
                f"{name} needs the task's id to predict, and the class protocol withholds it. "
                "Choose the protocol task or domain, or another method."
            )
        if self.scenario.scenario == "plasticity" and (
            settings.sees_all_tasks or not described["lr"]
        ):
            raise PerdureError(f"plasticity follows a network from task to task, unlike {name}.")
        learner = self._untaught()
        if settings.needs_task_id or "backbone" in described:
            learner.scores(torch.zeros(1, learner.problem.n_features), task=0)

    def _untaught(self) -> Learner:
        return self.learner(TaskSequence(self.scenario, self.dataset, [0]), [0], "cpu")

    def problem(
        self, seeds: Sequence[int] = (0,), outputs: int = 0, device: str = "cpu"
    ) -> Problem:
        width, pictures = self.dataset.n_features, self.dataset.image_shape
        if self.frozen:
            width, pictures = width_of(self.frozen, pictures), None
        return Problem(width, outputs, tuple(seeds), device, self.task_id, image_shape=pictures)

    def learner(
        self,
        sequence: TaskSequence,
        seeds: Sequence[int],
        device: str,
        each: Sequence["Setting"] = (),
    ) -> Learner:
        """An untaught learner. `each` gives every seed its own setting, from those that stack."""
        problem = self.problem(seeds, sequence.n_outputs, device)
        settings = [one.learner_settings for one in each or [self] * len(seeds)]
        return self.learner_settings.stacked_learner(problem, settings)


def label_of(settings: dict[str, Any]) -> str:
    """A short name for a description, such as `mlp, er:memory=20, lr 0.1`."""
    rate = settings["lr"] and f"lr {settings['lr']:g}"
    return ", ".join(filter(None, (settings["head"], settings["method"], rate)))


def divergence_of(result: Result) -> str:
    """A sentence on a result's diverged seeds, which names the settings that can cause that."""
    own = result.settings.get("method_settings", {})
    # Of a method's settings, the real numbers scale its step. Whole ones only count rows.
    weights = [f"{name} ({text})" for name, text in own.items() if re.fullmatch(_REAL, text)]
    others = f", or a change of {' or '.join(weights)}" if weights else ""
    return (
        f"{label_of(result.settings)} diverged for {result.diverged} of {len(result.seeds)} seeds, "
        f"which are left out of the figures. A lower lr may help{others}."
    )


@dataclass(frozen=True)
class Outcome:
    """One setting's part of a job, with what the job was asked to keep for each of its seeds."""

    run: Run
    modules: list[nn.Module] = field(default_factory=list)
    predictions: list[dict[str, np.ndarray]] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """A stack of seeds, each with its setting. It can be sent to another process.

    Attributes:
        keep: any of `modules` and `predictions`.
        checkpoints: the folder in which it can save its progress.
    """

    settings: tuple[Setting, ...]
    seeds: tuple[int, ...]
    evaluation: str
    device: str = "cpu"
    keep: frozenset[str] = frozenset()
    checkpoints: Path | None = None
    callback: Callback | None = None

    @property
    def checkpoint(self) -> Path | None:
        name = key_of([[one.key for one in self.settings], self.seeds, self.evaluation])
        return self.checkpoints and self.checkpoints / f"{name}.safetensors"

    def run(self, on_progress: Callable[[float], None] = lambda share: None) -> list[Outcome]:
        try:
            return self._run_stacked(on_progress)
        except UnstackableError:  # The method turned out to keep a module, which has one seed.
            pairs = zip(self.settings, self.seeds, strict=True)
            alone = (
                replace(self, settings=(one,), seeds=(seed,), checkpoints=None)
                for one, seed in pairs
            )
            return [outcome for job in alone for outcome in job._run_stacked(lambda share: None)]

    def _run_stacked(self, on_progress: Callable[[float], None]) -> list[Outcome]:
        started = time.process_time()
        device = resolve_device(self.device)  # Here, since `auto` depends on the worker.
        first = self.settings[0]
        with one_thread():
            dataset = first.dataset
            if first.frozen:
                dataset = first.frozen.features(
                    dataset, first.scenario, self.seeds[0], device, on_progress
                )
            sequence = TaskSequence(first.scenario, dataset, self.seeds, device)
            learner = first.learner(sequence, self.seeds, device, self.settings)
            report = self._report if self.callback else None
            training = Training(learner, sequence, self.evaluation, first.eval_rows, report)
            figures = training.run(Checkpoint(self.checkpoint), on_progress)
            predictions = sequence.predictions(learner) if "predictions" in self.keep else []
        seconds_each = (time.process_time() - started) / len(self.seeds)
        outcomes = []
        for setting in dict.fromkeys(self.settings):
            own = [n for n, one in enumerate(self.settings) if one is setting]
            seeds = [self.seeds[n] for n in own]
            right, rows = figures.tally[own].swapaxes(0, 1)
            by_class = 100 * right / np.where(rows, rows, np.nan)
            run = Run(
                setting.key,
                setting.description,
                seeds,
                self.evaluation,
                _plain(figures.accuracy[own]),
                learner.state_bytes() // len(self.seeds),
                figures.warnings,
                _provenance(device, seconds_each * len(own)),
                _plain(figures.anytime[own]),
                [sequence.class_order(seed) for seed in seeds],
                kept=learner.stored_examples(),
                sources=setting.sources,
                shown=[figures.shown] * len(figures.anytime_end[: len(own)]),
                anytime_end=_plain(figures.anytime_end[own]) if figures.anytime_end.size else [],
                test_rows=[sequence.test_sizes(seed) for seed in seeds],
                class_accuracy={
                    str(label): _plain(column)
                    for label, column in zip(first.dataset.classes, by_class.T, strict=True)
                    if not np.isnan(column).all()
                },
                logged={k: _plain(np.array(v).T[own]) for k, v in figures.logged.items()},
            )
            modules = [learner.trained_module(n) for n in own if "modules" in self.keep]
            outcomes.append(Outcome(run, modules, [predictions[n] for n in own if predictions]))
        return outcomes

    def _report(self, name: str, by_seed: Sequence[float], rows: int, task: int | None) -> None:
        for setting, seed, value in zip(self.settings, self.seeds, by_seed, strict=True):
            if self.callback:
                about = (label_of(setting.description), setting.description, seed, task)
                self.callback(Event(name, value, rows, *about))


def _plain(figures: np.ndarray) -> Any:
    return np.where(np.isfinite(figures), figures, np.array(None)).tolist()


def _provenance(device: str, cpu_seconds: float) -> dict[str, Any]:
    return {
        "perdure": version("perdure"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device": device,
        "cpu_seconds": round(cpu_seconds, 2),
    }


@contextmanager
def one_thread() -> Iterator[None]:
    """The products are too small to share, and sharing them would change their rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


Stack = list[tuple[Setting, int]]


def stacks(work: Iterable[tuple[Setting, int]], is_watched: bool = False) -> list[Stack]:
    """Pairs of a setting and a seed, in stacks. `is_watched` says that each step is reported.

    The stacks that remain when some are done come out the same again, so checkpoints are found.
    """
    sizes_of = cache(Scenario.sizes)
    alike: dict[Hashable, list[Stack]] = {}
    for setting, seed in work:
        settings = setting.learner_settings
        sizes = sizes_of(setting.scenario, setting.dataset, seed)
        if not setting.scenario.has_boundaries:
            sizes = (sum(sizes),)
        if not (is_watched or setting.eval_rows) and settings.stacks_unevenly(min(sizes)):
            sizes = ()
        own_features = seed if setting.frozen and setting.frozen.adapt == "first" else None
        data = (setting.dataset, setting.frozen, own_features)
        found = alike.setdefault((data, setting.scenario, setting.eval_rows, sizes), [])
        room = settings.seeds_per_stack(setting.problem())
        for stack in found:
            if len(stack) < room and settings.stacks_with(stack[0][0].learner_settings):
                stack.append((setting, seed))
                break
        else:
            found.append([(setting, seed)])
    return [stack for found in alike.values() for stack in found]
