"""A network learner that is built from plain arguments, for trying a method out."""

from collections.abc import Sequence
from typing import Any

import torch

from perdure.heads import HeadSpec
from perdure.learners.base import Problem
from perdure.learners.neural.learner import NetworkLearner
from perdure.learners.neural.modules import OwnModule
from perdure.learners.neural.settings import NetworkSettings
from perdure.methods import Method


class GradientLearner(NetworkLearner):
    """Trains a head on one `Task` after another, for a stack of seeds at once.

    Args:
        head: a name such as `mhc:0.7+lwn`, a `HeadSpec`, or a module of your own (or a function
            of `(in_features, n_classes)` that builds one), which takes a single seed.
        method: a `Method` or its name.
        task_ids: whether the task's id will be known when predicting.
        image_shape: (height, width[, channels]) if the features are pixels.
        settings: any other fields of `NetworkSettings`, such as `optimizer`.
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
        *,
        image_shape: tuple[int, ...] | None = None,
        **settings: Any,
    ) -> None:
        shape = (n_features, n_classes, tuple(seeds), str(device), task_ids)
        chosen = NetworkSettings(head, method, lr=lr, batch_size=batch_size, **settings)
        problem = Problem(*shape, image_shape=image_shape)
        super().__init__(chosen, problem, dtype=dtype, device=torch.device(device))
        _ = self.network  # A module that does not fit is refused here, and not at the first task.
