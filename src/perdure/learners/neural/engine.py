"""The reference engine: plain autograd, and one update rule for every optimiser."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from perdure.backbones import augmented
from perdure.learners.neural.optimizers import COUNT, Optimizer
from perdure.network import Batch, Gradient, Network, UnstackableError, dense
from perdure.network.gradient import added_to, per_seed
from perdure.streams import stream
from perdure.task import Task

IN_MODULE = "::"
"""Joins the name of a module in a method's state to that of one of its tensors."""


@dataclass(frozen=True)
class EngineSetup:
    """What an engine is built with, beside its module.

    Attributes:
        rates: each seed's learning rate, before any schedule.
        augment: whether the pictures, of `image_shape`, are shifted and mirrored.
    """

    seeds: tuple[int, ...]
    n_features: int
    rates: tuple[float, ...]
    optimizer: Optimizer
    task_ids: bool
    device: torch.device
    dtype: torch.dtype
    image_shape: tuple[int, ...] | None = None
    augment: bool = False


class Engine(Network):
    """A `Network`, with what the loop and the learner need of it beside.

    Attributes:
        moments: the optimiser's tensors, named `MOMENT/PARAMETER`.
        epoch: the current task's epochs that are done.
    """

    def __init__(self, setup: EngineSetup, n_classes: int) -> None:
        super().__init__()
        self.setup, self.seeds, self.task_ids = setup, setup.seeds, setup.task_ids
        self.n_features, self.image_shape = setup.n_features, setup.image_shape
        self.device, self.dtype = setup.device, setup.dtype
        self.outputs = torch.zeros(0, n_classes, dtype=torch.bool, device=self.device)
        self._prediction_rows = self.rows_at_once
        self.rate = torch.tensor(setup.rates, dtype=self.dtype, device=self.device)
        self.moments: dict[str, Tensor] = {}
        self.epoch = 0
        self._scored: list[Tensor] = []  # As `activations`, but of any rows.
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
        if not (self.setup.augment and self.image_shape):
            return x
        return augmented(x, self.image_shape, self.random(f"augment {self.epoch}"))

    @torch.no_grad()
    def hidden(self, x: Tensor) -> list[Tensor]:
        with self.evaluating():
            self.logits(x)
            return self._scored[:-1] or [self.features(x)]

    def _note(self, x: Tensor) -> None:
        if self.coming and x is self.coming[0].x:
            self.activations = self._scored

    def variable(self, name: str) -> Tensor:
        return self._seeds_first(self._variables[name])

    def gradient(self, loss: Tensor) -> Gradient:
        wanted = self._variables | self._trained_state()
        # The graph is kept, since another loss may share it. It goes when the loss does.
        found = torch.autograd.grad(
            loss.sum(), list(wanted.values()), retain_graph=True, materialize_grads=True
        )
        return {name: self._seeded(name, part) for name, part in zip(wanted, found, strict=True)}

    def state_tensors(self) -> dict[str, Tensor]:
        """`state`, with each module in it as its tensors."""
        tensors: dict[str, Tensor] = {}
        for name, one in self.state.items():
            if not isinstance(one, nn.Module):
                tensors[name] = one
            elif len(self.seeds) == 1:
                tensors |= one.state_dict(prefix=name + IN_MODULE, keep_vars=True)
            else:
                raise UnstackableError("A module in a method's state is trained for one seed only.")
        return tensors

    def place_state(self) -> None:
        """Give the modules in `state` the network's device and type."""
        for one in self.state.values():
            if isinstance(one, nn.Module):
                one.to(self.device, self.dtype)

    def _trained_state(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.state_tensors().items() if t.requires_grad}

    def _seeded(self, name: str, tensor: Tensor) -> Tensor:
        """Something of the shape of the trained tensor `name`, as [seeds, ...]."""
        if name in self._variables:
            return self._seeds_first(tensor)
        return tensor[None] if IN_MODULE in name else tensor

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

    def initial(self) -> dict[str, Tensor]:
        built = dict(self._placed(self.n_classes).named_parameters())
        return {name: self._seeds_first(built[name].data) for name in self.parameters}

    def fresh(self, name: str, scale: float = 1.0) -> Tensor:
        return self._drawn(name, range(len(self.seeds)), self.parameters[name].shape[1:], scale)

    def _drawn(
        self, name: str, positions: Sequence[int], shape: Sequence[int], scale: float = 1.0
    ) -> Tensor:
        """`fresh` values [positions, *shape] for some of the seeds."""
        if (spreads := self.scratch.get("(spreads)")) is None:
            spreads = {n: w.flatten(1).std(1, correction=0) for n, w in self.initial().items()}
            self.scratch["(spreads)"] = spreads
        # Noise for every weight in every step would outweigh the step. 16 bits each are enough.
        size, randoms = math.prod(shape), self.random("fresh")
        bits = np.array([randoms[n].bit_generator.random_raw(-(-size // 4)) for n in positions])
        levels = torch.from_numpy(bits.view(np.int16))[:, :size].to(self.device, self.dtype)
        unit = spreads[name][list(positions), None] * (scale * math.sqrt(3) / 2**15)
        return levels.mul_(unit).view(-1, *shape)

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
        steps = (
            stiffness * per_seed(self.rate, anchor) for _, stiffness, anchor in self._penalties
        )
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
            weight = self.weight(name)
            moments = self._moments_of(name)
            direction = self.setup.optimizer.direction(dense(part), weight, *moments)
            if name in self._freedom:
                direction = direction * self._freedom[name]
            weight.addcmul_(direction, per_seed(self.rate, weight), value=-1)

    def _penalised(self, gradient: Gradient) -> Gradient:
        total = dict(gradient)
        for name, stiffness, anchor in self._penalties:
            total[name] = added_to((self.parameters[name] - anchor).mul_(stiffness), total[name])
        return total

    def weight(self, name: str) -> Tensor:
        """A parameter, or a tensor of the state, as [seeds, ...] that takes no gradient."""
        if name in self.parameters:
            return self.parameters[name]
        return self._seeded(name, self.state_tensors()[name].data)

    def _moments_of(self, name: str) -> list[Tensor]:
        keys = [f"{moment}/{name}" for moment in self.setup.optimizer.moments]
        if keys and keys[0] not in self.moments:
            weight = self.weight(name)
            for key in keys:
                is_count = key.startswith(COUNT)
                self.moments[key] = torch.zeros_like(self.rate if is_count else weight)
        return [self.moments[key] for key in keys]

    def set_aside(self, position: int) -> Callable[[], None]:
        """Note all that steps change of one seed, and give the function that puts it back."""
        buffers = {name: self._seeds_first(b) for name, b in self.module.named_buffers()}
        groups = [self.parameters, buffers, self.moments, self.state, self._logged]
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
        self.activations, self._scored, self.coming = [], [], []
        # A tensor that a method trains for one task alone must not pass on its moments.
        trained = self.parameters | self._trained_state()
        self.moments = {k: t for k, t in self.moments.items() if k.partition("/")[2] in trained}

    # For the learner

    def take_logged(self) -> dict[str, np.ndarray]:
        """The mean [seeds] of each quantity that was logged since the last call."""
        logged, self._logged = self._logged, {}
        return {name: (sums[:, 0] / sums[:, 1]).cpu().numpy() for name, sums in logged.items()}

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
