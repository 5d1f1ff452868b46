"""Adapting a pretrained backbone on the first task alone, as in RanPAC (McDonnell et al.)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from perdure.backbones import Backbone
from perdure.backbones.library import LORA_RANK
from perdure.learners.base import Problem
from perdure.learners.neural.settings import NetworkSettings
from perdure.task import Task

EPOCHS, RATE, BATCH_SIZE, SHARPNESS = 5, 1e-3, 16, 16.0
RECIPE = f"rank {LORA_RANK}, {EPOCHS} epochs, lr {RATE}, batch {BATCH_SIZE}, cosine {SHARPNESS}"
"""What decides the adapter beside its rows and seed, for the key of anything that is kept of it."""


class _Prototypes(nn.Module):
    """Scores by the cosine to each class's prototype, both seen from the features' centre."""

    centre: Tensor

    def __init__(self, width: int, n_classes: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.zeros(n_classes, width))
        self.register_buffer("centre", torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        directions = [functional.normalize(one - self.centre) for one in (x, self.prototypes)]
        return SHARPNESS * functional.linear(*directions)


def adapted(
    name: str,
    task: Task,
    image_shape: Sequence[int],
    seed: int,
    device: str = "cpu",
    size: int | None = None,
) -> Backbone:
    """The backbone, frozen again, once a LoRA adapter has learnt one seed's `task`."""
    settings = NetworkSettings(
        _Prototypes,
        backbone=name,
        adapt="all",
        image_size=size,
        lr=RATE,
        batch_size=BATCH_SIZE,
        optimizer="adam",
        schedule="cosine",
        augment=True,
    )
    y, n_classes = task.y[0], int(task.y.max()) + 1
    problem = Problem(math.prod(image_shape), n_classes, (seed,), device)
    learner = settings.learner(replace(problem, image_shape=tuple(image_shape)))
    backbone, head = cast(tuple[Backbone, _Prototypes], tuple(learner.network.module.children()))
    # A head that started at random would first pull the features towards its own noise.
    with torch.no_grad():
        features = torch.cat([backbone(rows.x[0]) for rows in learner.network.pieces(task)])
        members = functional.one_hot(y, n_classes).to(features)
        head.prototypes.copy_(functional.normalize(members, 1, 0).T @ features)
        head.centre.copy_(features.mean(0))
    learner.learn(Task(task.y, task.inputs, epochs=EPOCHS))
    for layer in backbone.modules():
        if hasattr(layer, "lora_A"):
            layer.merge()  # type: ignore[operator]
    return backbone.requires_grad_(False).eval()
