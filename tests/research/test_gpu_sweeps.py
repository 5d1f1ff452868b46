import numpy as np
import pytest
import torch

import perdure
from perdure.learners.gradient import GradientLearner
from perdure.methods import METHODS
from research.samples import blob_dataset, blobs, task_for

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("head", ["mhc:0.7+lwn", "res+bn+ebm"])
def test_a_gpu_learns_the_weights_that_a_cpu_does(head, method):
    states = []
    for device in ("cpu", "cuda"):
        common = {"task_ids": True, "device": device, "dtype": torch.float64}
        learner = GradientLearner(head, 300, 4, method, [0, 1], **common)
        for number in range(2):
            learner.learn(task_for(2, *blobs(90, 300, [number, 3], seed=number)))
        states.append(learner.state())
    torch.testing.assert_close(*states, check_device=False, rtol=0, atol=1e-7)


@needs_gpu
@pytest.mark.parametrize("scenario", ["permuted", "split"])
def test_a_sweep_on_a_gpu_agrees_with_the_cpu(scenario):
    experiment = perdure.Experiment(scenario, tasks=3, data=blob_dataset(), heads=["hcn", "exact"])
    results = (perdure.run(experiment, device=device, jobs=1) for device in ("cpu", "cuda"))
    for cpu, gpu in zip(*results, strict=True):
        np.testing.assert_allclose(gpu.by_seed(), cpu.by_seed(), atol=1)
