"""A module that casts its own weights must meet the current ones in every step."""

import contextlib

import numpy as np
import plain
import pytest
import safetensors.numpy
import torch
from torch import nn

from perdure.bench import extractor
from perdure.learners.gradient import GradientLearner
from perdure.task import Task
from research.samples import blobs, shown


class Casting(nn.Linear):
    cache_enabled = None

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=self.cache_enabled):
            return super().forward(x).float()


@pytest.mark.parametrize("cache_enabled", [None, True])
@pytest.mark.parametrize("caller_casts", [False, True])
def test_autocast_trains_as_in_a_plain_loop(cache_enabled, caller_casts):
    module = Casting(8, 3)
    module.cache_enabled = cache_enabled
    x, y = blobs(60, 8, range(3), dtype=torch.float32)
    learner, task = GradientLearner(module, 8, 3, lr=0.1), Task.of(x, y)
    plain.train(module, shown(learner, task, x, y), 0.1)
    with torch.autocast("cpu", torch.bfloat16) if caller_casts else contextlib.nullcontext():
        learner.learn(task)
    torch.testing.assert_close(learner.trained_module().weight, module.weight, rtol=0, atol=2e-3)


def test_an_extractor_that_may_have_met_stale_weights_is_trained_again(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    path, epochs = tmp_path / "saved", []
    for _ in range(2):
        extractor.pretrain(pictures, np.arange(6) % 3, path, 1, on_epoch=epochs.append)
    assert epochs == [1]
    as_format_2 = safetensors.numpy.load(path.read_bytes())
    del as_format_2["format"]
    path.write_bytes(safetensors.numpy.save(as_format_2))
    extractor.pretrain(pictures, np.arange(6) % 3, path, 1, on_epoch=epochs.append)
    assert epochs == [1, 1]
