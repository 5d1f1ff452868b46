"""Incremental classifier and representation learning (Rebuffi et al. 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from perdure.methods.base import Method
from perdure.network import Batch, Buffer, Network, classes_in
from perdure.task import Task

SHARPNESS = 20.0
"""Turns cosines into logits. It changes confidences, and never which class wins."""


@dataclass(frozen=True)
class ICaRL(Method):
    """Distillation, herded exemplars, and the nearest mean of exemplars.

    It trains on the task and the exemplars together, with a sigmoid for each output. The target
    is the previous network's output for an earlier class that the task lacks, and otherwise the
    label. It predicts by the cosine between a row's features and each class's mean.

    Attributes:
        memory: the exemplars kept in all, shared equally among the classes.
    """

    memory: int = 500

    title = "iCaRL"
    revision = 1
    looks_ahead = True
    lesson_defaults = {"memory": 2000}  # noqa: RUF012

    def __post_init__(self) -> None:
        self._require_at_least(memory=1)

    def trains_on(self, network: Network, task: Task) -> Task:
        if not (buffer := self._buffer(network)):
            return task
        y, old = task.y.to(network.device), buffer.column("y")
        absent = classes_in(old, network.n_classes) & ~classes_in(y, network.n_classes)
        network.scratch.update(teacher=network.frozen(), distilled=absent.unsqueeze(1))

        def inputs(positions: Tensor) -> Tensor:
            new = network.batch(task, positions.clamp(max=task.size - 1)).x
            past_end = positions - task.size
            return torch.where(past_end[..., None] < 0, new, buffer.column("x", past_end.clamp(0)))

        both, weight = torch.cat([y, old], 1), task.weight
        weight = None if weight is None else functional.pad(weight, (0, len(buffer)), value=1)
        return Task(both, inputs, None, task.epochs, task.noise, steps=task.steps, weight=weight)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        logits = network.logits(batch.x)
        targets = functional.one_hot(batch.y, network.n_classes).to(logits.dtype)
        if network.task:
            earlier = network.scratch["teacher"].logits(batch.x).sigmoid()
            targets = torch.where(network.scratch["distilled"], earlier, targets)
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return ((losses * network.outputs.any(0)).sum(-1) * batch.weight).sum(-1)

    def end(self, network: Network, task: Task) -> None:
        buffer, y = self._buffer(network), task.y.to(network.device)
        known = classes_in(
            torch.cat([y, buffer.column("y")], 1) if buffer else y, network.n_classes
        )
        features = torch.cat([_directions(network, rows.x) for rows in network.pieces(task)], 1)
        places = features.new_full(y.shape, self.memory)
        for seed, labels in enumerate(y):
            share = -(-self.memory // int(known[seed].sum()))
            for label in labels.unique():
                rows = (labels == label).nonzero()[:, 0]
                herd = rows[_herded(features[seed, rows], share)]
                places[seed, herd] = torch.arange(len(herd)).to(places)
        buffer.add_task(task, priority=places)

        kept = buffer.column("x").split(network.rows_at_once, 1)
        features = torch.cat([_directions(network, x) for x in kept], 1)
        members = functional.one_hot(buffer.column("y"), network.n_classes).to(features.dtype)
        network.state["means"] = functional.normalize(members.mT @ features, dim=-1)

    def predict(self, network: Network, features: Tensor) -> Tensor:
        if "means" not in network.state:
            return features.new_zeros(*features.shape[:-1], network.n_classes)
        means = network.state["means"].to(features)
        cosines = functional.normalize(features, dim=-1) @ means.mT
        has_none = (means.abs().sum(-1) == 0).unsqueeze(1)
        return SHARPNESS * (cosines - 2 * has_none)

    def grow(self, network: Network, n_classes: int) -> None:
        if (means := network.state.get("means")) is not None:
            network.state["means"] = functional.pad(means, (0, 0, 0, n_classes - means.shape[1]))

    def check(self, network: Network) -> None:
        buffer = self._buffer(network)
        buffer.check()
        seeds, _, width = _directions(network, buffer.column("x")[:, :1]).shape
        network.require("means", (seeds, network.n_classes, width))

    def _buffer(self, network: Network) -> Buffer:
        return Buffer(network, self.memory, "class-balanced")


@torch.no_grad()
def _directions(network: Network, x: Tensor) -> Tensor:
    with network.evaluating():
        return functional.normalize(network.features(x), dim=-1)


def _herded(features: Tensor, most: int) -> list[int]:
    """Rows in turn, each bringing the mean of those chosen nearest to the mean of all."""
    mean, chosen = features.mean(0), []
    lacking, cost = torch.zeros_like(mean), features.square().sum(1) / 2
    for _ in range(min(most, len(features))):
        lacking += mean
        chosen.append(row := int((cost - features @ lacking).argmin()))
        lacking -= features[row]
        cost[row] = torch.inf
    return chosen
