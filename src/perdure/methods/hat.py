"""Hard attention to the task (Serrà et al. 2018)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from perdure.errors import PerdureError, PerdureWarning
from perdure.methods.base import Method
from perdure.network import Batch, Gradient, Network, dense
from perdure.streams import stream
from perdure.task import Task

EMBEDDING_LIMIT = 6.0
COSH_LIMIT = 50.0
FULL = 0.99


@dataclass(frozen=True)
class HAT(Method):
    """Learns a mask sigmoid(s e) on hidden units for each task, and freezes the units in use.

    Within each epoch s rises from 1 / sharpness to sharpness. Gates are never masked.

    Attributes:
        layers: how many hidden layers are masked, from the first. Paper 2 masks only one.
        sparsity: the weight of the penalty on taking up free units.
        sharpness: the largest s, which is also the one used to predict.
        freeze: the share of each update that is withheld from units in use. 1 is Serrà's method.
            Less keeps a narrow head learning after its units are all taken.
    """

    layers: int = 2
    sparsity: float = 0.75
    sharpness: float = 400.0
    freeze: float = 1.0

    title = "HAT"
    needs_task_id = True
    looks_ahead = True

    def __post_init__(self) -> None:
        self._require_at_least(layers=1, sparsity=0, sharpness=1, freeze=0)
        self._require_at_most(freeze=1)

    def begin(self, network: Network, task: Task) -> None:
        embedding = self._initial_embedding(network, network.task)  # [seeds, layers, hidden]
        network.state["embedding"] = embedding.requires_grad_()
        used = network.state.setdefault("used", torch.zeros_like(embedding))
        if self.freeze == 1 and (used.mean(-1) > FULL).any():
            warnings.warn(
                "HAT has used up a layer's capacity, so later tasks can only reuse frozen units. "
                "A wider head would leave them room, and hat:freeze=0.5 keeps all units learning.",
                PerdureWarning,
                stacklevel=1,
            )
        for name, relied in network.reliance(used.unbind(1)).items():
            network.limit(name, 1 - self.freeze * relied)
        free = 1 - used
        network.scratch["price"] = self.sparsity * free / free.sum((1, 2), True).clamp(min=1e-12)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        embedding = network.state["embedding"]
        embedding.data.clamp_(-EMBEDDING_LIMIT, EMBEDDING_LIMIT)
        masks = torch.sigmoid(self._annealed(network) * embedding)
        price: Tensor = network.scratch["price"]
        return network.loss(batch, masks.split(1, 1)) + (masks * price).sum((1, 2))

    def correct(self, network: Network, gradient: Gradient) -> None:
        # Annealing flattens the sigmoid's slope; this restores it to that of s = 1, times s_max.
        s, embedding = self._annealed(network), network.state["embedding"].data
        steep = torch.cosh((s * embedding).clamp(-COSH_LIMIT, COSH_LIMIT)) + 1
        restored = dense(gradient["embedding"]) * steep / (torch.cosh(embedding) + 1)
        gradient["embedding"] = restored * (self.sharpness / s)

    def end(self, network: Network, task: Task) -> None:
        state = network.state
        mask = self._final_mask(state.pop("embedding").data)
        state["used"] = torch.maximum(state["used"], mask)
        state["masks"] = torch.cat([state["masks"], mask[None]]) if network.task else mask[None]

    def check(self, network: Network) -> None:
        shape = (len(network.seeds), self.layers, network.mask_shape()[1])
        network.require("used", shape)
        network.require("masks", (network.task, *shape))

    def masks(self, network: Network, task: int | None) -> Sequence[Tensor]:
        if task is None:
            raise PerdureError("HAT needs the task's id to predict.")
        if task < network.task:
            return torch.split(network.state["masks"][task], 1, 1)
        return torch.split(self._final_mask(self._initial_embedding(network, task)), 1, 1)

    def _initial_embedding(self, network: Network, task: int) -> Tensor:
        depth, hidden = network.mask_shape()
        if self.layers > depth:
            raise PerdureError(f"hat: layers is {self.layers}, but the head has only {depth}.")
        streams = (stream(seed, "attention", task) for seed in network.seeds)
        return network.stacked([random.normal(size=(self.layers, hidden)) for random in streams])

    def _annealed(self, network: Network) -> float:
        return 1 / self.sharpness + (self.sharpness - 1 / self.sharpness) * network.progress

    def _final_mask(self, embedding: Tensor) -> Tensor:
        return torch.sigmoid(self.sharpness * embedding.clamp(-EMBEDDING_LIMIT, EMBEDDING_LIMIT))
