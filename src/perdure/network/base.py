"""What every network in training offers a method, whatever module it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from perdure.errors import PerdureError
from perdure.network.batch import Batch
from perdure.network.gradient import Gradient, dense, per_seed
from perdure.streams import stream
from perdure.task import Task, rows_at

_MOST_ROWS, _MOST_VALUES = 500, 1 << 22


class UnstackableError(PerdureError):
    """What was asked for can be trained for one seed at a time only."""


class Network(ABC):
    """A module, its seeds, and the state that a method keeps for it.

    Attributes:
        module: what is trained. One of perdure's heads holds all seeds' weights at once.
        seeds: the seed at each position of the leading axis.
        parameters: the trained tensors by name, each [seeds, ...]. They take no gradient.
        state: the method's own tensors, saved with the model. One that requires a gradient is
            trained along with the weights. One named `ANYTHING/PARAMETER` is padded with zeros
            when that parameter grows. It may hold an `nn.Module` too, which is trained and saved
            likewise. A run then trains one seed at a time.
        scratch: anything that the method derives for the current task. It is not saved.
        task: the number of tasks finished, which is also the current task's id.
        progress: how far the current step is through its epoch, from 0 to 1.
        rate: the current step's learning rate, [seeds].
        outputs: bool [tasks, classes], each task's class mask. Without task ids it has one row,
            for all outputs that have competed so far.
        task_ids: whether the task's id will be known when predicting.
        n_features: the width of a row.
        image_shape: (height, width[, channels]) if the features are pixels.
        batch_size: the number by which the losses of the current step's new rows are divided.
        coming: the batches that `rehearse` has given ahead, from the current step's on.
        activations: once `logits` has scored the current step's rows, each hidden layer's output
            if the module is one of perdure's heads, and then the logits. They take no gradient.
    """

    module: nn.Module
    parameters: dict[str, Tensor]
    rate: Tensor
    seeds: tuple[int, ...]
    n_features: int
    image_shape: tuple[int, ...] | None
    task_ids: bool
    device: torch.device
    dtype: torch.dtype
    outputs: Tensor
    _has_modes = True

    def __init__(self) -> None:
        self.state: dict[str, Tensor] = {}
        self.scratch: dict[str, Any] = {}
        self.task = 0
        self.progress = 0.0
        self.batch_size = 1
        self.coming: list[Batch] = []
        self.activations: list[Tensor] = []
        self._logged: dict[str, Tensor] = {}  # [seeds, 2]: the weighted sum, and the weights'.
        self._streams: dict[str, list[np.random.Generator]] = {}
        self._penalties: list[tuple[str, Tensor, Tensor]] = []  # Name, stiffness, anchor.
        self._freedom: dict[str, Tensor] = {}

    @property
    def n_classes(self) -> int:
        """The number of outputs."""
        return self.outputs.shape[1]

    def log(self, name: str, value: Tensor | float, weight: float = 1.0) -> None:
        """Note a quantity, [seeds] or one number. A run keeps each seed's mean for each task."""
        value = torch.as_tensor(value).detach()
        if value.shape not in ((), self.rate.shape):
            raise PerdureError(
                f"log({name!r}) takes one value per seed, of shape {list(self.rate.shape)}, but it "
                f"got the shape {list(value.shape)}. Average over every axis but the first."
            )
        if name not in self._logged:
            self._logged[name] = self.rate.new_zeros(len(self.seeds), 2, dtype=torch.float64)
        self._logged[name][:, 0].add_(value.to(self.device), alpha=weight)
        self._logged[name][:, 1].add_(weight)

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
        """The positions [seeds, rows] in which an epoch shows the task's rows."""
        if task.ordered:
            return task.positions().to(self.device)
        pairs = zip(self.seeds, task.sizes or [task.size] * len(self.seeds), strict=True)
        orders = [stream(seed, "order", self.task, epoch).permutation(n) for seed, n in pairs]
        return self.stacked([np.resize(order, task.size) for order in orders])

    def batch(self, task: Task, positions: Tensor) -> Batch:
        """The task's rows at `positions` [seeds, n], weighted as a mean."""
        positions, mask = positions.to(task.y.device), task.outputs
        x = task.inputs(positions).to(self.device, self.dtype)
        batch = Batch.mean_of(x, task.y.gather(1, positions).to(self.device))
        if mask is not None and mask.dim() > 1:
            mask = mask[positions] if mask.dim() == 2 else rows_at(mask, positions)
        return batch if mask is None else batch.among(mask)

    def sample(self, task: Task, rows: int) -> Batch:
        """The first `rows` rows that training showed, or all of them if the task has fewer."""
        return self.batch(task, self.order(task)[:, :rows])

    def pieces(self, task: Task) -> Iterator[Batch]:
        """All of a task's rows as they lie, a few hundred at a time."""
        for positions in task.positions().split(self.rows_at_once, 1):
            yield self.batch(task, positions)

    @property
    def rows_at_once(self) -> int:
        """How many rows it can score together in little memory."""
        return max(min(_MOST_ROWS, _MOST_VALUES // self.n_features), 1)

    def replayed(self, x: Tensor, y: Tensor, tasks: Tensor) -> Batch:
        """Rows kept from earlier `tasks` [seeds, rows], weighted as a mean.

        With task ids each competes among its own task's outputs, and otherwise among all so far.
        """
        batch = Batch.mean_of(x, y)
        if self.outputs.all():
            return batch
        return batch.among(self.outputs[tasks] if self.task_ids else self.outputs[0])

    @abstractmethod
    def augmented(self, x: Tensor) -> Tensor:
        """`x` as the run's augmentation, if any, changes it. `rehearse`'s rows get this anyway."""

    # Scores, losses and gradients

    @abstractmethod
    def logits(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        """Differentiable outputs [seeds, rows, classes], under no class mask.

        `masks` scale the first hidden layers' units, each [seeds, 1, hidden].
        """

    @abstractmethod
    def features(self, x: Tensor, masks: Sequence[Tensor] = ()) -> Tensor:
        """What the last layer reads, [seeds, rows, hidden]. It is differentiable."""

    @abstractmethod
    def hidden(self, x: Tensor) -> list[Tensor]:
        """Each hidden layer's output in evaluation mode. Of any other module, its `features`."""

    def scores(self, batch: Batch, masks: Sequence[Tensor] = ()) -> Tensor:
        """The batch's `logits`, with −∞ for the outputs that do not compete."""
        return batch.masked(self.logits(batch.x, masks))

    def loss(self, batch: Batch, masks: Sequence[Tensor] = ()) -> Tensor:
        """The cross-entropy for each seed, with the batch's `term` if it has one, [seeds]."""
        return batch.whole_loss(self.logits(batch.x, masks))

    @abstractmethod
    def variable(self, name: str) -> Tensor:
        """A parameter [seeds, ...] that a penalty in `Method.loss` can be differentiated by."""

    @abstractmethod
    def gradient(self, loss: Tensor) -> Gradient:
        """The gradient of each seed's `loss` [seeds] for every tensor that is trained."""

    def loss_and_gradient(self, batch: Batch, detached: bool = False) -> tuple[Tensor, Gradient]:
        """`loss` and its `gradient`. It is faster if the loss may be `detached` from its graph."""
        loss = self.loss(batch)
        return loss.detach() if detached else loss, self.gradient(loss)

    def gradients_by_group(self, batch: Batch, groups: int) -> Gradient:
        """A gradient for each of `groups` equal runs of rows, [seeds, groups, ...].

        For pinned rows an entry may instead be `Factored`, with all the runs' rows.
        """
        rows = batch.size // groups
        with self.evaluating():
            runs = (batch.rows(start, start + rows) for start in range(0, batch.size, rows))
            each = [self.gradient(self.loss(run)) for run in runs]
        return {name: torch.stack([dense(g[name]) for g in each], 1) for name in self.parameters}

    def row_gradients(
        self, batch: Batch, power: float, loss: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The sum over rows of each row's own |gradient| to a `power`.

        `loss` maps logits to each row's loss [seeds, rows]. The default is the cross-entropy.
        """
        total = {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}
        with self.evaluating():
            for row in batch.split(1):
                gradient = self.gradient(self._summed_loss(row, loss))
                for name, part in total.items():
                    part += dense(gradient[name]).abs().pow(power)
        return total

    def _summed_loss(self, batch: Batch, loss: Callable[[Tensor], Tensor] | None) -> Tensor:
        return (loss(self.logits(batch.x)) if loss else batch.losses(self.scores(batch))).sum(1)

    @abstractmethod
    def predict(
        self, x: Tensor, masks: Sequence[Tensor] = (), columns: Tensor | None = None
    ) -> Tensor:
        """Logits without gradients, with `x` and `columns` as in `Learner.permuted_scores`."""

    # Other states of the network

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Score rows independently of each other, leaving batch statistics as they are."""
        is_switched = self._has_modes and self.module.training
        if is_switched:
            self.module.eval()
        try:
            yield
        finally:
            if is_switched:
                self.module.train()

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Score rows as training does, and put the batch statistics back afterwards."""
        with _restoring([buffer.data for buffer in self.module.buffers()]):
            yield

    @contextmanager
    def stepped(self, gradient: Gradient) -> Iterator[None]:
        """Evaluate after one virtual step of plain SGD, which leaves no trace."""
        moved = {name: weights for name, weights in self.parameters.items() if name in gradient}
        with _restoring(list(moved.values())), self.evaluating():
            for name, weights in moved.items():
                weights.addcmul_(dense(gradient[name]), per_seed(self.rate, weights), value=-1)
            yield

    @torch.no_grad()
    def logits_around(self, gradient: Gradient, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `logits` in evaluation mode as they are, and once `stepped`. It shares their work."""
        with self.evaluating():
            before = self.logits(x)
        with self.stepped(gradient):
            return before, self.logits(x)

    @abstractmethod
    def frozen(self) -> Self:
        """A copy that keeps the current weights, in evaluation mode, and takes no gradient."""

    @abstractmethod
    def restart(self) -> None:
        """Go back to the initial weights, with a fresh optimiser. `state` stays."""

    @abstractmethod
    def initial(self) -> dict[str, Tensor]:
        """The `parameters` as they were before any training."""

    @abstractmethod
    def fresh(self, name: str, scale: float = 1.0) -> Tensor:
        """New uniform values about zero, `scale` times as spread as a parameter's initial ones."""

    # What holds for every step of the current task

    def penalise(self, name: str, importance: Tensor | float, anchor: Tensor) -> None:
        """Add Σ importance (θ − anchor)² on a parameter to the loss of every step in this task."""
        stiffness = 2 * torch.as_tensor(importance, dtype=self.dtype, device=self.device)
        self._penalties.append((name, stiffness, anchor))

    def limit(self, name: str, freedom: Tensor) -> None:
        """Multiply a parameter's every update in this task by `freedom`, under any optimiser."""
        self._freedom[name] = freedom

    def pin(self, x: Tensor) -> None:  # noqa: B027
        """Announce rows that every step of this task will score, which may save work."""

    # Hidden units, which only perdure's heads lay open

    def mask_shape(self) -> tuple[int, int]:
        """The number of hidden layers, and their width."""
        raise _no_units()

    def reliance(self, used: Sequence[Tensor]) -> dict[str, Tensor]:
        """See `Head.reliance`."""
        raise _no_units()

    def outgoing(self) -> list[Tensor]:
        """For each hidden layer, the weight [seeds, outputs, hidden] that reads it."""
        raise _no_units()

    def renew(self, units: Tensor) -> None:
        """Give `units`, bool [seeds, layers, hidden], `fresh` incoming and zero outgoing weights.

        The optimiser forgets those weights' moments. Gates stay as they are.
        """
        raise _no_units()

    # Loading

    def require(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: torch.dtype | None = None,
        below: int | None = None,
    ) -> Tensor:
        """A tensor of `state`, for `Method.check`. It refuses one that is missing or otherwise.

        None in `shape` allows any length. With `below`, it must hold whole numbers from 0 to
        below that. Otherwise its type is the network's, unless `dtype` gives another.
        """
        found, dtype = self.state.get(name), dtype or (self.dtype if below is None else torch.int64)
        if (
            found is None
            or (found.dtype, found.dim()) != (dtype, len(shape))
            or any(n not in (None, m) for n, m in zip(shape, found.shape, strict=True))
            or (below is not None and bool(((found < 0) | (found >= below)).any()))
        ):
            raise PerdureError(f"its tensors are not those of its method, which keeps {name!r}")
        return found


def _no_units() -> PerdureError:
    return PerdureError(
        "This method works on hidden units, so it needs one of perdure's heads, with no backbone."
    )


@contextmanager
def _restoring(tensors: list[Tensor]) -> Iterator[None]:
    kept = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in zip(tensors, kept, strict=True):
            tensor.copy_(value)
