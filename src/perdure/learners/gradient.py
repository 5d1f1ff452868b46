"""The training loop: plain SGD on any head, shaped by any method."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perdure.errors import PerdureError
from perdure.heads import HeadSpec
from perdure.learners.tuning import keep_freed_memory, rows_per_block
from perdure.methods import Method, make_method
from perdure.network import Batch, Gradient, Network
from perdure.network.custom import CustomNetwork, OwnModule, private_generators
from perdure.network.stacked import StackedNetwork
from perdure.task import Task

Observer = Callable[[Network, Tensor, Gradient], None]
"""Called after each step with the network, its loss [seeds] and the gradient it descended."""

ROWS_AT_ONCE = 100


class GradientLearner:
    """Trains a head by SGD, for a stack of seeds at once.

    Args:
        head: a name such as `mhc:0.7+lwn`, a `HeadSpec`, or a module of your own (or a function
            of `(in_features, n_classes)` that builds one), which takes a single seed.
        method: a `Method` or its name.
        task_ids: whether the task's id will be known when predicting.
    """

    def __init__(
        self,
        head: str | HeadSpec | OwnModule,
        n_features: int,
        n_classes: int,
        method: str | Method = "naive",
        seeds: Sequence[int] = (0,),
        lr: float = 0.01,
        batch_size: int = 10,
        task_ids: bool = False,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.method = make_method(method)
        self.needs_task_id = self.method.needs_task_id
        if self.needs_task_id and not task_ids:
            raise PerdureError(
                f"{self.method.name.upper()} needs the task's id to predict, and none is given "
                "here. Without task ids, use the method er or the learner exact."
            )
        if not 0 < lr < np.inf or batch_size < 1:
            raise PerdureError("The learning rate and the batch size must be above zero.")
        keep_freed_memory()
        self.batch_size = batch_size
        head = HeadSpec.parse(head) if isinstance(head, str) else head
        common: dict[str, Any] = {"rate": lr, "task_ids": task_ids, "dtype": dtype}
        common["device"] = torch.device(device)
        self.network: Network
        self._block_rows = 1
        if isinstance(head, HeadSpec):
            self.network = StackedNetwork(head, n_features, seeds, n_classes, **common)
            if self.method.looks_ahead:
                entry = self.network.parameters["entry.weight"]
                self._block_rows = rows_per_block(entry.shape[2], entry.shape[1])
        else:
            self.network = CustomNetwork(head, n_features, seeds, n_classes, **common)

    def learn(self, task: Task, observer: Observer | None = None) -> None:
        network, method = self.network, self.method
        # An observer may read the weights after any step, so no update can be held back.
        block_rows = 1 if observer else self._block_rows
        steps = -(-task.size // self.batch_size)
        generators = private_generators(network.seeds[0], network.task + 1, network.device)
        with generators, torch.enable_grad():
            network.begin(task)
            method.begin(network, task)
            for epoch in range(task.epochs):
                for step, batch in enumerate(self._batches(task, epoch, block_rows)):
                    network.progress = step / (steps - 1) if steps > 1 else 1.0
                    if type(method).loss is Method.loss:
                        loss, gradient = network.loss_and_gradient(batch)
                    else:
                        loss = method.loss(network, batch)
                        gradient = network.gradient(loss)
                    method.correct(network, gradient)
                    network.descend(gradient)
                    if observer:
                        observer(network, loss.detach(), gradient)
            method.end(network, task)
            network.finish()

    def _batches(self, task: Task, epoch: int, block_rows: int) -> Iterator[Batch]:
        """An epoch's batches, announced to the network in blocks of at least `block_rows`."""
        network, size = self.network, self.batch_size
        block: list[Batch] = []
        for positions in network.order(task, epoch).split(-(-ROWS_AT_ONCE // size) * size, 1):
            for batch in network.batch(task, positions).split(size):
                block.append(self.method.rehearse(network, self._with_noise(batch, task.noise)))
                if len(block) * block[0].size >= block_rows:
                    network.look_ahead(block)
                    yield from block
                    block = []
        network.look_ahead(block)
        yield from block
        network.look_ahead([])

    def _with_noise(self, batch: Batch, share: float) -> Batch:
        """Shuffle a fresh share of the feature positions, the same way for the whole batch."""
        if not share:
            return batch
        width = batch.x.shape[-1]
        columns = np.tile(np.arange(width), (len(batch.x), 1))
        for row, random in zip(columns, self.network.random("noise"), strict=True):
            chosen = random.choice(width, round(share * width), replace=False)
            row[np.sort(chosen)] = chosen
        index = self.network.stacked(list(columns)).unsqueeze(1).expand_as(batch.x)
        return replace(batch, x=batch.x.gather(2, index))

    def scores(self, x: Tensor, task: int | None = None) -> Tensor:
        network = self.network
        return network.predict(
            x.to(network.device, network.dtype), self.method.masks(network, task)
        )

    def permuted_scores(self, x: Tensor, columns: Tensor, task: int | None = None) -> Tensor:
        network = self.network
        x, masks = x.to(network.device, network.dtype), self.method.masks(network, task)
        return network.predict(x, masks, columns.to(network.device))

    def grow(self, n_classes: int) -> None:
        if n_classes <= self.network.outputs.shape[1]:
            return
        if not isinstance(self.network, StackedNetwork):
            raise PerdureError("A module of your own cannot be given more outputs.")
        self.network.grow(n_classes)

    def module(self, position: int = 0) -> nn.Module:
        """An ordinary copy of the network for the seed at `position`, ready to predict."""
        if isinstance(self.network, StackedNetwork):
            return self.network.plain(position).eval()
        return copy.deepcopy(self.network.module).cpu().eval()

    def state(self) -> dict[str, Tensor]:
        network = self.network
        state = {"tasks": torch.tensor(network.task), "outputs": network.outputs}
        state |= {f"head.{name}": t for name, t in network.module.state_dict().items()}
        return state | {f"method.{name}": t.contiguous() for name, t in network.state.items()}

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.state().values())

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): t for k, t in state.items() if k.startswith(prefix)}

        network = self.network
        network.module.load_state_dict(under("head."))
        network.state = {k: t.to(network.device, copy=True) for k, t in under("method.").items()}
        network.outputs = state["outputs"].to(network.device, copy=True)
        network.task = int(state["tasks"])
