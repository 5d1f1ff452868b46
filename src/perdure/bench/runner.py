"""One setting, trained and tested for one stack of seeds."""

import hashlib
import inspect
import platform
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from perdure.bench.dataset import Dataset
from perdure.bench.metrics import cells
from perdure.bench.results import Run, key_of
from perdure.bench.scenario import Scenario
from perdure.bench.sequence import TaskSequence
from perdure.errors import PerdureError, PerdureWarning
from perdure.inputs.devices import resolve_device
from perdure.learners.base import Learner, LearnerSettings, Problem
from perdure.network.custom import OwnModule, build_module

ALGORITHM_VERSION = 1
"""Part of every result's key. Raise it with any change that moves results beyond rounding."""


@dataclass(frozen=True, eq=False)
class Setting:
    """All that decides a result, but for the seed.

    `scenario` is resolved.
    """

    dataset: Dataset
    scenario: Scenario
    learner_settings: LearnerSettings

    @property
    def task_id(self) -> bool:
        """Whether the task's id is given at test."""
        return self.scenario.protocol == "task" or self.learner_settings.needs_task_id

    @cached_property
    def description(self) -> dict[str, Any]:
        """The setting as plain data, as results store it."""
        data = {"data": self.dataset.name, "data_fingerprint": self.dataset.fingerprint}
        described = data | asdict(self.scenario) | {"task_id": self.task_id}
        described |= self.learner_settings.description()
        if own := self.learner_settings.own_code():
            described["code"] = [self._hash_of(part) for part in own]
        return described

    def _hash_of(self, code: Any) -> str:
        if isinstance(code, type) and not issubclass(code, torch.nn.Module):
            return _hash_of_code(*code.__mro__[:-1])
        return self._own_module_hash(code)

    def _own_module_hash(self, source: OwnModule) -> str:
        outputs = TaskSequence(self.scenario, self.dataset, [0]).n_outputs
        module = build_module(source, self.dataset.n_features, outputs, seed=0)
        plain = [(k, v) for k, v in vars(module).items() if isinstance(v, int | float | str)]
        digest = hashlib.sha256(f"{module!r}{plain}{_hash_of_code(type(module))}".encode())
        for tensor in module.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        digest.update(bytes(parameter.requires_grad for parameter in module.parameters()))
        return digest.hexdigest()[:16]

    @cached_property
    def key(self) -> str:
        # The data counts by its content, so renaming or moving it repeats nothing.
        return key_of(self.description | {"data": None, "algorithm": ALGORITHM_VERSION})

    def check(self) -> None:
        """Raise now what training would raise at its start."""
        needs_task_id = self.learner_settings.needs_task_id
        if needs_task_id and self.scenario.protocol == "class":
            raise PerdureError(
                f"{self.description['method']} needs the task's id to predict, and the class "
                "protocol withholds it. Choose the protocol task or domain, or another method."
            )
        if needs_task_id:
            learner = self.learner(TaskSequence(self.scenario, self.dataset, [0]), [0], "cpu")
            learner.scores(torch.zeros(1, self.dataset.n_features), task=0)

    def stacks(self, seeds: Sequence[int]) -> list[tuple[int, ...]]:
        """The seeds in groups that are trained together."""
        size = self.learner_settings.seeds_per_stack(Problem(self.dataset.n_features))
        alike: dict[object, list[int]] = {}
        for seed in seeds:
            alike.setdefault(self.scenario.sizes(self.dataset, seed), []).append(seed)
        return [
            tuple(group[start : start + size])
            for group in alike.values()
            for start in range(0, len(group), size)
        ]

    def learner(self, sequence: TaskSequence, seeds: Sequence[int], device: str) -> Learner:
        shape = (self.dataset.n_features, sequence.n_outputs)
        return self.learner_settings.learner(Problem(*shape, tuple(seeds), device, self.task_id))


def _hash_of_code(*classes: type) -> str:
    """So that editing a class of one's own counts as changing the setting."""
    digest = hashlib.sha256()
    for kind in classes:
        digest.update(kind.__qualname__.encode())
        for _, function in sorted(vars(kind).items()):
            if inspect.isfunction(function):
                code = function.__code__
                constants = [c for c in code.co_consts if isinstance(c, int | float | str)]
                digest.update(code.co_code + repr((constants, code.co_names)).encode())
                with suppress(OSError):  # Code typed at a prompt has no source.
                    digest.update(inspect.getsource(function).encode())
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Job:
    """A piece of work that can be sent to another process.

    It carries the setting's key and description, since a worker may not see the source of a
    user's classes and would derive others.
    """

    setting: Setting
    key: str
    description: dict[str, Any]
    seeds: tuple[int, ...]
    evaluation: str
    device: str = "cpu"

    def run(self, on_progress: Callable[[float], None] = lambda share: None) -> Run:
        started = time.process_time()
        device = resolve_device(self.device)  # Here, since `auto` depends on the worker.
        with one_thread(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PerdureWarning)
            accuracy, state_bytes = self._measure(device, on_progress)
        provenance = {
            "perdure": version("perdure"),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "machine": platform.machine(),
            "device": device,
            "cpu_seconds": round(time.process_time() - started, 2),
        }
        said = sorted({str(warning.message) for warning in caught})
        about = (self.key, self.description, list(self.seeds), self.evaluation)
        return Run(*about, accuracy, state_bytes, said, provenance)

    def _measure(self, device: str, on_progress: Callable[[float], None]) -> tuple[np.ndarray, int]:
        setting = self.setting
        sequence = TaskSequence(setting.scenario, setting.dataset, self.seeds, device)
        learner = setting.learner(sequence, self.seeds, device)
        tasks, at_once = sequence.n_tasks, setting.learner_settings.sees_all_tasks
        wanted = cells("final" if at_once else self.evaluation, tasks)
        accuracy = np.full((len(self.seeds), tasks + 1, tasks), np.nan)
        for learnt in range(tasks + 1):
            if at_once and learnt == tasks:
                learner.learn(sequence.all_tasks_as_one())
            elif learnt and not at_once:
                learner.learn(sequence.task(learnt - 1))
            for task in np.flatnonzero(wanted[learnt]).tolist():
                accuracy[:, learnt, task] = sequence.accuracy(learner, task, learnt)
            on_progress(learnt / (tasks + 1))
        accuracy[np.isnan(accuracy[:, wanted]).any(1)] = np.nan  # A diverged seed has no figures.
        return accuracy, learner.state_bytes() // len(self.seeds)


@contextmanager
def one_thread() -> Iterator[None]:
    """The products are too small to share, and sharing them would change their rounding."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
