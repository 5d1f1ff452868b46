"""The learner that trains a network, in experiments and in lessons alike."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from perdure.devices import resolve_device
from perdure.errors import PerdureError
from perdure.heads import HeadSpec
from perdure.learners.base import Examples, Learner, Problem, Tensors
from perdure.learners.neural import lessons, stored
from perdure.learners.neural.engine import Engine, EngineSetup
from perdure.learners.neural.fast import head_engine
from perdure.learners.neural.loop import Observer, train
from perdure.learners.neural.modules import ModuleEngine, build_module
from perdure.learners.scaling import Scaling
from perdure.streams import stream
from perdure.task import Task

if TYPE_CHECKING:
    from perdure.learners.neural.settings import NetworkSettings


class NetworkLearner(Learner):
    """Trains a network by gradient steps, for a stack of seeds at once.

    `learn` and `scores` take rows as they are. `teach` and `logits` scale them first.
    """

    settings: "NetworkSettings"

    def __init__(
        self,
        settings: "NetworkSettings",
        problem: Problem,
        rates: Sequence[float] = (),
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> None:
        """`rates` gives each seed its own learning rate, and `device` replaces the problem's."""
        super().__init__(settings, problem)
        self.method = settings.built_method
        if self.method.needs_task_id and not problem.task_ids:
            raise PerdureError(
                f"{self.method.title} needs the task's id to predict, and none is given here. "
                "Without task ids, use the method er or the learner exact."
            )
        if settings.augment and problem.image_shape is None:
            raise PerdureError("augment needs pictures, but the data holds features.")
        self._setup = EngineSetup(
            problem.seeds,
            problem.n_features,
            tuple(rates) or (settings.rate,) * len(problem.seeds),
            settings.built_optimizer,
            problem.task_ids,
            device or torch.device(resolve_device(problem.device)),
            dtype,
            problem.image_shape,
            settings.augment,
        )
        self.scaling = Scaling.of(problem, settings.scaling)
        self._predictor: nn.Module | None = None

    @cached_property
    def network(self) -> Engine:
        """The network, which is built on first use."""
        settings, setup, n_classes = self.settings, self._setup, self.problem.n_classes
        with self._ordinary_mode():
            if head := settings.bare_head:
                return head_engine(head, setup, settings.fast)(head, setup, n_classes)
            return ModuleEngine(partial(build_module, settings, self.problem), setup, n_classes)

    @contextmanager
    def _ordinary_mode(self) -> Iterator[None]:
        """Gradients and full precision, whatever mode the caller is in."""
        # A module's own autocast inherits `cache_enabled`. Its cache of cast weights is emptied
        # only when the outermost block ends, so every step would use the weights of the first.
        no_autocast = torch.autocast(self._setup.device.type, enabled=False, cache_enabled=False)
        with torch.inference_mode(False), torch.enable_grad(), no_autocast:
            yield

    # For experiments

    def learn(self, task: Task, observer: Observer | None = None) -> None:
        self._learn(self.settings, task, observer)

    def _learn(self, settings: "NetworkSettings", task: Task, observer: Observer | None) -> None:
        network, self._predictor = self.network, None
        with self._ordinary_mode():
            train(network, settings, task, observer)
        if settings.optimizer_state == "reset":
            network.moments.clear()

    def take_logged(self) -> dict[str, np.ndarray]:
        """The mean [seeds] of each quantity that was logged since the last call."""
        return self.network.take_logged()

    def scores(self, x: Tensor, task: int | None = None) -> Tensor:
        return self._scores(x, None, task)

    def permuted_scores(self, x: Tensor, columns: Tensor, task: int | None = None) -> Tensor:
        return self._scores(x, columns.to(self.network.device), task)

    def _scores(self, x: Tensor, columns: Tensor | None, task: int | None) -> Tensor:
        network, method = self.network, self.method
        x, masks = x.to(network.device, network.dtype), method.masks(network, task)
        with self._ordinary_mode():
            if not method.overrides("predict"):
                return network.predict(x, masks, columns)
            return network.in_pieces(
                lambda rows: method.predict(network, network.features(rows, masks)), x, columns
            )

    def grow(self, n_classes: int) -> None:
        """Append outputs until there are `n_classes`, leaving the old scores as they are."""
        if n_classes <= self.problem.n_classes:
            return
        if "network" in vars(self):
            if not isinstance(self.settings.spec, HeadSpec):
                raise PerdureError("A module of your own cannot be given more outputs.")
            with self._ordinary_mode():
                self.network.grow(n_classes)
                self.method.grow(self.network, n_classes)
        self.problem, self._predictor = replace(self.problem, n_classes=n_classes), None

    def trained_module(self, position: int = 0) -> nn.Module:
        """An ordinary copy of the network for the seed at `position`, ready to predict."""
        return self.network.plain(position).eval()

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in stored.tensors_of(self.network).values())

    # For lessons

    def teach(self, lesson: Iterable[Examples]) -> None:
        settings = self.settings
        with lessons.as_task(lesson, self.scaling) as (task, n_classes, self.scaling):
            self.grow(n_classes)
            epochs = settings.epochs or lessons.epochs_for(task.size, settings.batch_size)
            outputs = lessons.class_mask(self.method, task.y, self.problem.n_classes)
            if task.size < settings.batch_size:  # So that a few rows take steps of the usual size.
                settings = replace(settings, batch_size=task.size)
            self._learn(settings, replace(task, outputs=outputs, epochs=epochs), None)
        if not all(tensor.isfinite().all() for tensor in stored.tensors_of(self.network).values()):
            is_changed = str(self.method) != self.method.name
            other = f", or milder settings than {self.method}" if is_changed else ""
            raise PerdureError(
                f"Training diverged, so the lesson was not kept. Use a smaller lr{other}."
            )

    def module(self) -> nn.Module:
        if self._predictor is None:
            with self._ordinary_mode():
                self._predictor = lessons.Predictor(self.scaling, self.network, self.method)
        return self._predictor

    def logits(self, x: np.ndarray) -> np.ndarray:
        with self._ordinary_mode(), torch.no_grad():
            return np.asarray(self.module()(torch.tensor(x)))

    def fork(self) -> "NetworkLearner":
        with self._ordinary_mode():
            return super().fork()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_predictor": None}

    def blank(self) -> "NetworkLearner":
        blank = NetworkLearner(self.settings, replace(self.problem, n_classes=0))
        blank.scaling = self.scaling.blank()
        return blank

    def chosen(self) -> dict[str, str]:
        return {"scaling": self.scaling.chosen}

    def stored_examples(self) -> int:
        return self.method.stored_examples(self.network) if self.problem.n_classes else 0

    def retained(self) -> list[str]:
        said = ["No example, only the network's weights."]
        if kept := self.stored_examples():
            said = [f"The network's weights, and the features and labels of {kept:,} examples."]
        if self.scaling.chosen == "columns":
            said.append("Each column's median and spread in the first lesson.")
        return said

    # Its state

    def state(self) -> dict[str, np.ndarray]:
        tensors = stored.tensors_of(self.network) if self.problem.n_classes else {}
        arrays = {name: t.detach().cpu().contiguous().numpy() for name, t in tensors.items()}
        return self.scaling.state() | arrays

    def load_state(self, state: Tensors) -> None:
        self.scaling = self.scaling.loaded(state)
        problem, self._predictor = self.problem, None
        if not problem.n_classes:
            return
        if isinstance(spec := self.settings.spec, HeadSpec) and not self.settings.backbone:
            # So that a small file cannot have a huge network built.
            widths = problem.n_features + (spec.depth - 1) * spec.hidden + problem.n_classes
            stored.require(sum(array.size for array in state.values()) >= spec.hidden * widths)
        with self._ordinary_mode():
            tensors = {name: torch.tensor(array) for name, array in state.items()}
            stored.load_into(self.network, self.method, tensors, self._state_after)

    def _state_after(self, tasks: int) -> Mapping[str, Any]:
        """The method's state after so many tasks of made-up rows."""
        setup, problem = self._setup, self.problem
        twin = NetworkLearner(self.settings, problem, setup.rates, setup.dtype, setup.device)
        y = torch.arange(2 * problem.n_classes) % problem.n_classes
        x = torch.from_numpy(stream(0, "made-up rows").random((len(y), problem.n_features)))
        with warnings.catch_warnings(action="ignore"):
            for _ in range(tasks):
                twin.learn(Task.of(x, y))
        return twin.network.state
