"""What every network in training offers, whatever module it holds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perdure.errors import PerdureError
from perdure.network.batch import Batch
from perdure.network.gradient import Factored, Gradient, dense, descend
from perdure.streams import stream
from perdure.task import Task


@dataclass(frozen=True)
class Spring:
    """The penalty ½ Σ stiffness (θ − anchor)² on one parameter, applied in one pass per step."""

    stiffness: Tensor
    anchor: Tensor


class Network(ABC):
    """A module, its seeds, and the state that a method keeps for it.

    Attributes:
        parameters: the trained tensors by name, each [seeds, ...].
        state: the method's own tensors, saved with the model. One that requires a gradient is
            trained along with the weights. One named `ANYTHING/PARAMETER` is padded with zeros
            when that parameter grows.
        scratch: anything that the method derives for the current task. It is not saved.
        task: the number of tasks finished, which is also the current task's id.
        progress: how far the current step is through its epoch, from 0 to 1.
        outputs: bool [tasks, classes], the outputs that competed in each task. Without task ids
            it has one row, for all that have competed so far.
    """

    module: nn.Module
    parameters: dict[str, Tensor]

    def __init__(
        self,
        seeds: Sequence[int],
        n_classes: int,
        rate: float,
        task_ids: bool,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.seeds = tuple(seeds)
        self.task_ids = task_ids
        self.device = device
        self.dtype = dtype
        self.state: dict[str, Tensor] = {}
        self.scratch: dict[str, Any] = {}
        self.task = 0
        self.progress = 0.0
        self.outputs = torch.zeros(0, n_classes, dtype=torch.bool, device=device)
        self._rate = rate
        self._streams: dict[str, list[np.random.Generator]] = {}
        self._pulls: list[tuple[Tensor, Tensor, Tensor]] = []

    # Rows and random numbers

    def random(self, purpose: str) -> list[np.random.Generator]:
        """A generator for each seed, which starts afresh with each task."""
        if purpose not in self._streams:
            self._streams[purpose] = [stream(seed, purpose, self.task) for seed in self.seeds]
        return self._streams[purpose]

    def stacked(self, by_seed: Sequence[np.ndarray]) -> Tensor:
        """One array per seed as a tensor on the network's device."""
        tensor = torch.from_numpy(np.array(by_seed))
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def order(self, task: Task, epoch: int = 0) -> Tensor:
        """The shuffled positions [seeds, rows] in which an epoch shows the task's rows."""
        streams = (stream(seed, "order", self.task, epoch) for seed in self.seeds)
        return self.stacked([random.permutation(task.size) for random in streams])

    def batch(self, task: Task, positions: Tensor) -> Batch:
        """The task's rows at `positions` [seeds, n], weighted as a mean."""
        positions = positions.to(task.y.device)
        offset = None
        if task.outputs is not None:
            outputs = task.outputs if task.outputs.dim() == 1 else task.outputs[positions]
            offset = self._offset(outputs).expand(*positions.shape, -1)
        x = task.inputs(positions).to(self.device, self.dtype)
        return Batch.mean_of(x, task.y.gather(1, positions).to(self.device), offset)

    def sample(self, task: Task, rows: int) -> Batch:
        """The first `rows` rows that training showed, or all of them if the task has fewer."""
        return self.batch(task, self.order(task)[:, :rows])

    def replayed(self, x: Tensor, y: Tensor, tasks: Tensor) -> Batch:
        """Rows kept from earlier `tasks` [seeds, rows], weighted as a mean.

        With task ids each competes among its own task's outputs, and otherwise among all so far.
        """
        if self.outputs.all():
            return Batch.mean_of(x, y)
        outputs = self.outputs[tasks] if self.task_ids else self.outputs[0].expand(*y.shape, -1)
        return Batch.mean_of(x, y, self._offset(outputs))

    def _offset(self, outputs: Tensor) -> Tensor:
        return torch.where(outputs.to(self.device), 0.0, -torch.inf).to(self.dtype)

    # Scores, losses and gradients

    def scores(self, batch: Batch, masks: Sequence[Tensor] = ()) -> Tensor:
        """Differentiable scores [seeds, rows, classes], −∞ for outputs that do not compete."""
        return batch.competing(self._forward(batch, masks))

    def loss(self, batch: Batch, masks: Sequence[Tensor] = ()) -> Tensor:
        """The cross-entropy for each seed, [seeds]."""
        return batch.loss(self.scores(batch, masks))

    def gradient(self, loss: Tensor) -> Gradient:
        """The gradient of each seed's `loss` [seeds] for every tensor that is trained."""
        trained = {name: t for name, t in self.state.items() if t.requires_grad}
        return self._backward(loss, trained)

    def loss_and_gradient(self, batch: Batch) -> tuple[Tensor, Gradient]:
        """`loss` and its `gradient` by the fastest route. Both last only until the next call."""
        loss = self.loss(batch)
        return loss, self.gradient(loss)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Score rows independently of each other, leaving batch statistics as they are."""
        was_training = self.module.training
        self.module.eval()
        try:
            yield
        finally:
            self.module.train(was_training)

    def gradients_by_group(self, batch: Batch, groups: int) -> dict[str, Tensor]:
        """A gradient for each of `groups` equal runs of rows, [seeds, groups, ...]."""
        if self._is_factored:
            return {name: part.by_group(groups) for name, part in self._factors(batch).items()}
        each = list(self._separate_gradients(batch, batch.size // groups))
        return {name: torch.stack([one[name] for one in each], 1) for name in self.parameters}

    def squared_gradients(self, batch: Batch) -> dict[str, Tensor]:
        """The sum over rows of the square of each row's own gradient."""
        batch = replace(batch, weight=torch.ones_like(batch.weight))
        if self._is_factored:
            return {name: part.squared_by_row() for name, part in self._factors(batch).items()}
        total = {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}
        for gradient in self._separate_gradients(batch, 1):
            for name, part in gradient.items():
                total[name].addcmul_(part, part)
        return total

    def _factors(self, batch: Batch) -> dict[str, Factored]:
        gradient = self._backward(self.loss(batch), {})
        return {name: part for name, part in gradient.items() if isinstance(part, Factored)}

    def _separate_gradients(self, batch: Batch, rows: int) -> Iterator[dict[str, Tensor]]:
        for start in range(0, batch.size, rows):
            with self.evaluating():
                gradient = self._backward(self.loss(batch.rows(start, start + rows)), {})
            yield {name: dense(part) for name, part in gradient.items()}

    def tether(self, name: str, spring: Spring) -> None:
        """Add a spring's penalty on a parameter to every step of the current task."""
        self._pulls.append((self.parameters[name], spring.anchor, spring.stiffness * self._rate))

    def mask_shape(self) -> tuple[int, int]:
        """The number of hidden layers whose units can be masked, and their width."""
        raise PerdureError("This method masks hidden units, so it needs one of perdure's heads.")

    def reliance(self, used: Sequence[Tensor]) -> dict[str, Tensor]:
        """See `Head.reliance`. Only a network with a `mask_shape` has any."""
        return {}

    # For the training loop alone

    def begin(self, task: Task) -> None:
        outputs = self.outputs.new_ones(1, self.outputs.shape[1])
        if task.outputs is not None:
            outputs = torch.atleast_2d(task.outputs).to(self.device).any(0, keepdim=True)
        outputs = torch.cat([self.outputs, outputs])
        self.outputs = outputs if self.task_ids else outputs.any(0, keepdim=True)
        self.module.train()

    def look_ahead(self, batches: Sequence[Batch]) -> None:  # noqa: B027
        """Announce the next steps' batches. A network may use that to save work."""

    def descend(self, gradient: Gradient) -> None:
        for parameter, anchor, share in self._pulls:
            parameter.lerp_(anchor, share)
        for name, part in gradient.items():
            trained = self.parameters[name] if name in self.parameters else self.state[name].data
            descend(trained, part, self._rate)

    def finish(self) -> None:
        self.task += 1
        self.scratch.clear()
        self._streams.clear()
        self._pulls.clear()

    # What depends on the module

    _is_factored = False
    """Whether every parameter's gradient comes as two factors."""

    @abstractmethod
    def variable(self, name: str) -> Tensor:
        """A parameter [seeds, ...] that a penalty in `Method.loss` can be differentiated by."""

    @abstractmethod
    def _forward(self, batch: Batch, masks: Sequence[Tensor]) -> Tensor: ...

    @abstractmethod
    def _backward(self, loss: Tensor, others: dict[str, Tensor]) -> Gradient:
        """The gradient for every parameter, and for `others`."""

    @abstractmethod
    def predict(
        self, x: Tensor, masks: Sequence[Tensor] = (), columns: Tensor | None = None
    ) -> Tensor:
        """Scores without gradients, with `x` and `columns` as in `Learner.permuted_scores`."""
