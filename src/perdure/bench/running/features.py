"""A pretrained backbone's features, computed once for all heads and methods and kept on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from filelock import FileLock
from torch import nn

from perdure.backbones import make_backbone, published
from perdure.bench.data.dataset import PARTS, Dataset
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.data.cache import cache_folder
from perdure.formats.results import key_of
from perdure.learners.neural import adapting
from perdure.storage import replacing
from perdure.task import Task

PICTURES_AT_ONCE = 16


@dataclass(frozen=True)
class FrozenBackbone:
    """A backbone that no head changes: `frozen` as published, or adapted to the `first` task."""

    backbone: str
    adapt: str
    image_size: int | None

    def description(self) -> dict[str, object]:
        recipe = {"adapter": adapting.RECIPE} if self.adapt == "first" else {}
        return {name: value for name, value in vars(self).items() if value} | recipe

    def features(
        self,
        dataset: Dataset,
        scenario: Scenario,
        seed: int,
        device: str,
        on_progress: Callable[[float], None],
    ) -> Dataset:
        """`dataset` with each picture replaced by its features."""
        publisher = published(self.backbone, self.image_size, self.adapt)
        decides: list[object] = [dataset.fingerprint, self.description()]
        decides.append(publisher and publisher.weights)
        if self.adapt == "first":
            first = scenario.rows(dataset, seed, 0)
            decides += [seed, first.classes.tolist(), first.train.tolist()]
        path = cache_folder() / "backbones" / f"{key_of(decides)}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # Other jobs may need the same.
            if not path.exists():
                module = self._module(dataset, scenario, seed, device)
                with replacing(path) as scratch, scratch.open("wb") as file:
                    np.save(file, _encoded(module, dataset, device, on_progress))
        train, test = np.split(np.load(path), [len(dataset.y_train)])
        return replace(dataset, x_train=train, x_test=test, image_shape=None)

    def _module(self, dataset: Dataset, scenario: Scenario, seed: int, device: str) -> nn.Module:
        name, shape, size = self.backbone, dataset.image_shape, self.image_size
        if self.adapt == "frozen":
            return make_backbone(name, shape, "frozen", size).eval().to(device)
        assert shape  # `width_of` has refused data that is no pictures.
        first = TaskSequence(scenario, dataset, [seed], device).task(0)
        task = Task(first.y, first.inputs)  # The adapter's training is its own, not the heads'.
        return adapting.adapted(name, task, shape, seed, device, size)


@lru_cache(8)
def width_of(frozen: FrozenBackbone, image_shape: tuple[int, ...] | None) -> int:
    """The number of features."""
    with torch.random.fork_rng([]):
        return make_backbone(frozen.backbone, image_shape, "frozen", frozen.image_size).out_features


@torch.no_grad()
def _encoded(
    module: nn.Module, dataset: Dataset, device: str, on_progress: Callable[[float], None]
) -> np.ndarray:
    """The features of the training rows, and then those of the test rows."""
    found, done = [], 0
    for piece in (piece for part in PARTS for piece in dataset.pieces(part)):
        for pictures in torch.tensor(piece, dtype=torch.float32).split(PICTURES_AT_ONCE):
            found.append(module(pictures.to(device)).cpu().numpy())
        done += len(piece)
        on_progress(done / (len(dataset.y_train) + len(dataset.y_test)))
    return np.concatenate(found)
