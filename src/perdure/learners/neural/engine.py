"""The reference engine: plain autograd, and one update rule for every optimiser."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from perdure.backbones import augmented
from perdure.learners.neural.optimizers import COUNT, Optimizer
from perdure.network import Batch, Gradient, Network, dense
from perdure.network.gradient import per_seed
from perdure.streams import stream
from perdure.task import Task


@dataclass(frozen=True)
class Setup:
    """What an engine is built with, beside its module.

    Attributes:
        rates: each seed's learning rate, before any schedule.
        augmented_shape: the shape of the pictures if they are to be augmented.
    """

    seeds: tuple[int, ...]
    n_features: int
    rates: tuple[float, ...]
    optimizer: Optimizer
    task_ids: bool
    device: torch.device
    dtype: torch.dtype
    augmented_shape: tuple[int, ...] | None = None


class Engine(Network):
    """A `Network`, with what the loop and the learner need of it beside.

    Attributes:
        moments: the optimiser's tensors, named `MOMENT/PARAMETER`.
        epoch: the current task's epochs that are done.
    """

    # Rows per piece of a prediction.
    _prediction_rows = 1024

    def __init__(self, setup: Setup, n_classes: int) -> None:
        placement = (setup.task_ids, setup.device, setup.dtype)
        super().__init__(setup.seeds, setup.n_features, n_classes, *placement)
        self.setup = setup
        self.rate = torch.tensor(setup.rates, dtype=self.dtype, device=self.device)
        self.moments: dict[str, Tensor] = {}
        self.epoch = 0
        self._hold(self._placed(n_classes))

    # What depends on the module

    @abstractmethod
    def _built(self, n_classes: int) -> nn.Module:
        """The module with its initial weights."""

    @abstractmethod
    def _seeds_first(self, tensor: Tensor) -> Tensor:
        """One of the module's tensors as [seeds, ...]."""

    @abstractmethod
    def plain(self, position: int) -> nn.Module:
        """An ordinary copy of one seed's module, on the CPU."""

    def _placed(self, n_classes: int) -> nn.Module:
        return self._built(n_classes).to(self.device, self.dtype)

    def _hold(self, module: nn.Module) -> None:
        self.module = module
        self._variables = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self.parameters = {n: self._seeds_first(p.data) for n, p in self._variables.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copying parts each parameter from its plain view, so they are tied again.
        self.__dict__.update(state)
        self._hold(self.module)

    # For methods

    def augmented(self, x: Tensor) -> Tensor:
        if self.setup.augmented_shape is None:
            return x
        return augmented(x, self.setup.augmented_shape, self.random(f"augment {self.epoch}"))

    def variable(self, name: str) -> Tensor:
        return self._seeds_first(self._variables[name])

    def gradient(self, loss: Tensor) -> Gradient:
        wanted = self._variables | self._trained_state()
        # The graph is kept, since another loss may share it. It goes when the loss does.
        found = torch.autograd.grad(
            loss.sum(), list(wanted.values()), retain_graph=True, materialize_grads=True
        )
        pairs = zip(wanted, found, strict=True)
        return {n: self._seeds_first(g) if n in self._variables else g for n, g in pairs}

    def _trained_state(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.state.items() if tensor.requires_grad}

    def predict(
        self, x: Tensor, masks: Sequence[Tensor] = (), columns: Tensor | None = None
    ) -> Tensor:
        return self.in_pieces(lambda rows: self.logits(rows, masks), x, columns)

    @torch.no_grad()
    def in_pieces(
        self, score: Callable[[Tensor], Tensor], x: Tensor, columns: Tensor | None = None
    ) -> Tensor:
        """`score` in evaluation mode, for rows as `predict` takes them."""
        pieces = []
        with self.evaluating():
            for rows in x.split(self._prediction_rows, -2):
                seen = rows if columns is None else rows[:, columns].transpose(0, 1)
                pieces.append(score(seen.expand(len(self.seeds), -1, -1)))
        return torch.cat(pieces, 1)

    def frozen(self) -> Self:
        frozen = object.__new__(type(self))
        own = {"module": copy.deepcopy(self.module), "state": {}, "scratch": {}, "moments": {}}
        frozen.__setstate__(self.__dict__ | own)
        frozen.module.requires_grad_(False).eval()
        return frozen

    def restart(self) -> None:
        self.module.load_state_dict(self._placed(self.n_classes).state_dict())
        self.moments.clear()

    # For the loop

    def begin(self, task: Task) -> None:
        """Enter a task."""
        outputs = self.outputs.new_ones(1, self.n_classes)
        if task.outputs is not None:
            outputs = task.outputs.reshape(-1, self.n_classes).to(self.device).any(0, keepdim=True)
        outputs = torch.cat([self.outputs, outputs])
        self.outputs = outputs if self.task_ids else outputs.any(0, keepdim=True)
        self.module.train()
        self.set_rates(self.setup.rates)

    def set_rates(self, rates: Sequence[float]) -> None:
        """Set each seed's learning rate for the next steps."""
        self.rate.copy_(torch.tensor(rates, dtype=self.dtype))

    def overshoots(self) -> bool:
        """Whether a penalty is so steep that each step of SGD lands farther from its anchor."""
        steps = (s.stiffness * per_seed(self.rate, s.anchor) for _, s in self._penalties)
        return any(bool((step > self.setup.optimizer.steepest).any()) for step in steps)

    def rows_ahead(self) -> int:
        """How many new rows it would like to be told of in advance, by `look_ahead`."""
        return 0

    def look_ahead(self, batches: Sequence[Batch], x: Tensor | None = None) -> None:
        """Announce the next steps' batches. `x` is all of their rows, if they lie together."""

    def step(self, batch: Batch) -> Tensor:
        """Descend the batch's own loss, and give it. It need last only until the next step."""
        loss, gradient = self.loss_and_gradient(batch)
        self.descend(gradient)
        return loss

    def descend(self, gradient: Gradient) -> None:
        """Take one step: add the penalties' gradients, and follow the optimiser."""
        for name, part in self._penalised(gradient).items():
            weight = self._weight(name)
            moments = self._moments_of(name)
            direction = self.setup.optimizer.direction(dense(part), weight, *moments)
            if name in self._freedom:
                direction = direction * self._freedom[name]
            weight.addcmul_(direction, per_seed(self.rate, weight), value=-1)

    def _penalised(self, gradient: Gradient) -> Gradient:
        total = dict(gradient)
        for name, spring in self._penalties:
            distance = self.parameters[name] - spring.anchor
            total[name] = distance.mul_(spring.stiffness).add_(dense(total[name]))
        return total

    def _weight(self, name: str) -> Tensor:
        return self.parameters[name] if name in self.parameters else self.state[name].data

    def _moments_of(self, name: str) -> list[Tensor]:
        keys = [f"{moment}/{name}" for moment in self.setup.optimizer.moments]
        if keys and keys[0] not in self.moments:
            weight = self._weight(name)
            for key in keys:
                is_count = key.startswith(COUNT)
                self.moments[key] = torch.zeros_like(self.rate if is_count else weight)
        return [self.moments[key] for key in keys]

    def set_aside(self, position: int) -> Callable[[], None]:
        """Note all that steps change of one seed, and give the function that puts it back."""
        buffers = {name: self._seeds_first(b) for name, b in self.module.named_buffers()}
        groups: list[Mapping[str, Tensor]] = [self.parameters, buffers, self.moments, self.state]
        tensors = [
            (group, name, tensor.data[position].clone())
            for group in groups
            for name, tensor in group.items()
            if tensor.shape[:1] == self.rate.shape
        ]
        streams = {purpose: copy.deepcopy(one[position]) for purpose, one in self._streams.items()}

        def put_back() -> None:
            for group, name, kept in tensors:
                group[name].data[position] = kept
            for purpose, one in self._streams.items():
                unused = stream(self.seeds[position], purpose, self.task)
                one[position] = streams.get(purpose, unused)

        return put_back

    def finish(self) -> None:
        """Leave a task."""
        self.task += 1
        for held in (self.scratch, self._streams, self._penalties, self._freedom):
            held.clear()
        # A tensor that a method trains for one task alone must not pass on its moments.
        trained = self.parameters | self._trained_state()
        self.moments = {k: t for k, t in self.moments.items() if k.partition("/")[2] in trained}

    # For the learner

    def grow(self, n_classes: int) -> None:
        """Append outputs. They start as they would have, had they been there from the first."""
        grown, old = self._placed(n_classes), self.module.state_dict()
        for name, tensor in grown.state_dict().items():
            _copy_into_corner(tensor, old[name])
        self._hold(grown)
        for tensors in (self.state, self.moments):
            for key, tensor in tensors.items():
                like = self.parameters.get(key.partition("/")[2])
                if like is not None and like.dim() == tensor.dim():
                    tensors[key] = _copy_into_corner(tensor.new_zeros(like.shape), tensor)
        outputs = self.outputs.new_zeros(len(self.outputs), n_classes)
        self.outputs = _copy_into_corner(outputs, self.outputs)


def _copy_into_corner(larger: Tensor, smaller: Tensor) -> Tensor:
    larger[tuple(slice(size) for size in smaller.shape)] = smaller
    return larger
