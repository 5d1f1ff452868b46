"""A user's own module in the training loop, one seed at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from perdure.errors import PerdureError
from perdure.network.base import Network
from perdure.network.batch import Batch
from perdure.network.gradient import Gradient
from perdure.streams import stream

OwnModule = nn.Module | Callable[[int, int], nn.Module]
"""A module, which is copied, or a function that builds one from (in_features, n_classes)."""

PREDICTION_ROWS = 1024


@contextmanager
def private_generators(seed: int, task: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that initialisers and dropout use, and put them back after."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        start = int(stream(seed, "module", task).integers(2**63))
        torch.default_generator.manual_seed(start)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(start)
        yield


def build_module(source: OwnModule, n_features: int, n_classes: int, seed: int) -> nn.Module:
    """The module for one seed, checked to map [rows, n_features] to [rows, n_classes]."""
    with private_generators(seed, 0, torch.device("cpu")), torch.no_grad():
        is_built = isinstance(source, nn.Module)
        module: nn.Module = copy.deepcopy(source) if is_built else source(n_features, n_classes)  # type: ignore[assignment]
        wanted = f"The module must map [rows, {n_features}] features to [rows, {n_classes}] logits"
        try:
            shape = list(module.to("cpu", torch.float32).eval()(torch.zeros(2, n_features)).shape)
        except RuntimeError as error:
            raise PerdureError(f"{wanted}, but it failed: {error}") from error
    if shape != [2, n_classes]:
        raise PerdureError(f"{wanted}, but for two rows it gave {shape}.")
    return module


class CustomNetwork(Network):
    """Plain autograd and cross-entropy, behind a leading axis of one seed."""

    def __init__(
        self,
        source: OwnModule,
        n_features: int,
        seeds: Sequence[int],
        n_classes: int,
        **common: Any,
    ) -> None:
        if len(seeds) != 1:
            raise PerdureError("A module of your own is trained one seed at a time.")
        super().__init__(seeds, n_classes, **common)
        self.module = build_module(source, n_features, n_classes, seeds[0])
        self.module.to(self.device, self.dtype)
        trained = ((name, p) for name, p in self.module.named_parameters() if p.requires_grad)
        self._variables: dict[str, Tensor] = dict(trained)
        self.parameters = {name: tensor.data[None] for name, tensor in self._variables.items()}

    def variable(self, name: str) -> Tensor:
        return self._variables[name][None]

    def _forward(self, batch: Batch, masks: Sequence[Tensor]) -> Tensor:
        scores: Tensor = self.module(batch.x[0])[None]
        return scores

    def _backward(self, loss: Tensor, others: dict[str, Tensor]) -> Gradient:
        wanted = self._variables | others
        found = torch.autograd.grad(loss.sum(), list(wanted.values()), materialize_grads=True)
        pairs = zip(wanted, found, strict=True)
        return {name: part if name in others else part[None] for name, part in pairs}

    @torch.no_grad()
    def predict(
        self, x: Tensor, masks: Sequence[Tensor] = (), columns: Tensor | None = None
    ) -> Tensor:
        pieces = x.flatten(0, -2).split(PREDICTION_ROWS)
        with self.evaluating():
            seen = (rows if columns is None else rows[:, columns[0]] for rows in pieces)
            return torch.cat([self.module(rows) for rows in seen])[None]
