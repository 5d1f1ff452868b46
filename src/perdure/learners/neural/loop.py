"""The one training loop."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from perdure.errors import PerdureError, PerdureWarning
from perdure.learners.neural.engine import Engine
from perdure.learners.neural.modules import private_generators
from perdure.network import Batch, Gradient, Network
from perdure.task import Task

if TYPE_CHECKING:
    from perdure.learners.neural.settings import NetworkSettings

Observer = Callable[[Network, Tensor, Gradient], None]
"""Called after each step with the network, its loss [seeds] and the unpenalised gradient."""

_ROWS_AT_ONCE = 100


def rows_at_once(batch_size: int) -> int:
    """How many of a task's rows are built together: whole batches, of about 100 rows in all."""
    return math.ceil(_ROWS_AT_ONCE / batch_size) * batch_size


def train(
    network: Engine, settings: "NetworkSettings", task: Task, observer: Observer | None = None
) -> None:
    """Take a network through one task."""
    method = settings.built_method
    with private_generators(network.seeds[0], network.task + 1, network.device):
        network.begin(task)
        method.begin(network, task)
        network.place_state()
        if network.overshoots():
            warnings.warn(
                f"The penalty of {method} is so strong that SGD overshoots at this learning rate. "
                "Lower its strength, or use a smaller lr or the optimizer adam.",
                PerdureWarning,
                stacklevel=1,
            )
        shown = replace(
            method.trains_on(network, task), after_step=task.after_step, online=task.online
        )
        _Steps(network, settings, shown, observer).take()
        method.end(network, task)
        network.finish()


class _Steps:
    """A task's steps, and how far each seed has come through them."""

    def __init__(
        self, network: Engine, settings: "NetworkSettings", task: Task, observer: Observer | None
    ) -> None:
        method, schedule = settings.built_method, settings.built_schedule
        batch_size, self.shares_short_batch = settings.batch_size, settings.short_batch == "share"
        self.network, self.method, self.task, self.observer = network, method, task, observer
        self.schedule = schedule if schedule.varies else None
        self.own_rows = np.array(task.sizes or [task.size] * len(network.seeds))
        # A fixed number of steps is one long epoch.
        self.size = min(batch_size, int(self.own_rows.min())) if task.steps else batch_size
        self.epochs = 1 if task.steps else task.epochs
        self.rows = (
            np.full_like(self.own_rows, task.steps * self.size) if task.steps else self.own_rows
        )
        self.steps_per_epoch = -(-self.rows // self.size)
        self.rows_shown = task.start_epoch * task.size
        self.last_step = int(self.steps_per_epoch[0]) - 1
        self.has_own_loss = method.overrides("loss")
        self.is_bare = not (observer or method.overrides("loss", "correct", "after_step"))
        # An observer may read the weights after any step, so no update can be held back.
        self.rows_ahead = network.rows_ahead() if method.looks_ahead and not observer else 0

    def take(self) -> None:
        for epoch in range(self.task.start_epoch, self.epochs):
            self.network.epoch = epoch
            for start, positions in self._chunks(self._order(epoch)):
                for step, (new, batch) in enumerate(self._batches(positions), start // self.size):
                    self._set_clock(epoch, step)
                    self._step(new, batch)

    def _order(self, epoch: int) -> Tensor:
        if not self.task.steps:
            return self.network.order(self.task, epoch)
        rows = int(self.rows[0])
        passes = range(math.ceil(rows / self.own_rows.min()))
        orders = torch.stack([self.network.order(self.task, one) for one in passes], 1)
        pairs = zip(orders, self.own_rows, strict=True)
        return torch.stack([order[:, :own].flatten()[:rows] for order, own in pairs])

    def _chunks(self, order: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Runs of an epoch's positions, each with its start.

        A seed whose rows end sooner than others' is set aside: it goes through their chunks, and
        is then put back as it was. So each seed takes exactly the steps that it would take alone.
        """
        length = rows_at_once(self.size)
        aside: dict[int, Callable[[], None]] = {}
        for start in range(0, int(self.rows.max()), length):
            stops = np.minimum(self.rows, start + length).tolist()
            for stop in sorted({stop for stop in stops if stop > start}):
                for position, own in enumerate(stops):
                    if own == stop and position in aside:
                        aside.pop(position)()
                    elif own != stop and position not in aside:
                        aside[position] = self.network.set_aside(position)
                yield start, order[:, start:stop]
        for put_back in aside.values():
            put_back()

    def _batches(self, positions: Tensor) -> Iterator[tuple[Batch, Batch]]:
        """Each step's new rows, with the batch that it trains on."""
        network, task = self.network, self.task
        chunk = network.batch(task, positions)
        new = [self._with_noise(batch) for batch in chunk.split(self.size)]
        if self.shares_short_batch and new[-1].size < self.size:
            new[-1] = new[-1].scaled(new[-1].size / self.size)
        if task.weight is not None:
            weights = task.weight[positions[0].to(task.weight.device)].to(chunk.x).split(self.size)
            new = [batch.scaled(weight) for batch, weight in zip(new, weights, strict=True)]
        block: list[Batch] = []
        for end, batch in enumerate(new, 1):
            block.append(self._rehearsed(batch))
            is_enough = len(block) * self.size >= self.rows_ahead
            if is_enough or len(block) * block[0].size >= _ROWS_AT_ONCE or end == len(new):
                first = end - len(block)
                pairs = list(zip(new[first:end], block, strict=True))
                if len(block) > 1:
                    lie_together = not task.noise and all(a is b for a, b in pairs)
                    x = chunk.x[:, first * self.size : end * self.size] if lie_together else None
                    network.look_ahead(block, x)
                for n, pair in enumerate(pairs):
                    network.coming, network.activations = block[n:], []
                    yield pair
                block = []

    def _rehearsed(self, batch: Batch) -> Batch:
        self.network.batch_size = self.size if self.shares_short_batch else batch.size
        batch = self.method.rehearse(self.network, batch)
        x = self.network.augmented(batch.x)
        return batch if x is batch.x else replace(batch, x=x)

    def _with_noise(self, batch: Batch) -> Batch:
        """Shuffle a fresh share of the feature positions, the same way for the whole batch."""
        if not self.task.noise:
            return batch
        width = batch.x.shape[-1]
        columns = np.tile(np.arange(width), (len(batch.x), 1))
        for row, random in zip(columns, self.network.random("noise"), strict=True):
            chosen = random.choice(width, round(self.task.noise * width), replace=False)
            row[np.sort(chosen)] = chosen
        index = self.network.stacked(list(columns)).unsqueeze(1).expand_as(batch.x)
        return replace(batch, x=batch.x.gather(2, index))

    def _set_clock(self, epoch: int, step: int) -> None:
        network, steps = self.network, self.steps_per_epoch
        network.progress = step / self.last_step if self.last_step else 1.0
        if self.schedule:
            factors = self.schedule.factor(epoch * steps + step, self.epochs * steps)
            network.set_rates((factors * network.setup.rates).tolist())

    def _step(self, new: Batch, batch: Batch) -> None:
        network, method, online = self.network, self.method, self.task.online
        if online and (self.has_own_loss or batch is not new):
            self._log_accuracy(new, network.predict(new.x, method.masks(network, network.task)))
            online = False
        if term := method.term(network, batch):
            batch = replace(batch, term=term)
        gradient = None
        if self.is_bare:
            loss = network.step(batch)
        elif self.has_own_loss:
            loss = self._checked(method.loss(network, batch))
            gradient = network.gradient(loss)
        else:
            loss, gradient = network.loss_and_gradient(batch, detached=True)
        if online:  # The step has scored just the new rows, before it moved anything.
            self._log_accuracy(new, network.activations[-1])
        if gradient is not None:
            method.correct(network, gradient)
            network.descend(gradient)
            method.after_step(network, new, gradient)
            if self.observer:
                self.observer(network, loss.detach(), gradient)
        self.rows_shown += new.size
        if self.task.after_step:
            self.task.after_step(self.rows_shown, loss.detach().clone())

    def _log_accuracy(self, batch: Batch, logits: Tensor) -> None:
        right = (batch.masked(logits).argmax(-1) == batch.y).sum(1, dtype=torch.float64)
        self.network.log("online_acc", right * (100 / batch.size), batch.size)

    def _checked(self, loss: object) -> Tensor:
        wanted = [len(self.network.seeds)]
        if not isinstance(loss, Tensor) or list(loss.shape) != wanted:
            given = f"the shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise PerdureError(
                f"{self.method.name}: loss must return one loss per seed, of shape {wanted}, but "
                f"it gave {given}. Sum or average over every axis but the first."
            )
        return loss
