"""The float32 products that may go through oneDNN, against NumPy in float64."""

import numpy as np
import pytest
import torch

from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.learners.neural.fast import kernels
from research.samples import blobs, task_for

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """Takes the oneDNN route on any processor, and notes each use of it."""
    noted, original = [], kernels._by_onednn
    monkeypatch.setattr(kernels, "USES_ONEDNN", True)
    monkeypatch.setattr(kernels, "_by_onednn", lambda a, b: noted.append(1) or original(a, b))
    return noted


def laid_out(random, layout, seeds, rows, columns):
    def normal(*shape):
        return torch.from_numpy(random.standard_normal(shape, np.float32))

    return {
        "plain": lambda: normal(seeds, rows, columns),
        "transposed": lambda: normal(seeds, columns, rows).mT,
        "sliced": lambda: normal(seeds, rows + 3, 2 * columns)[:, 3:, ::2],
        "shared": lambda: normal(rows, columns).expand(seeds, -1, -1),
    }[layout]()


@pytest.mark.parametrize("left_layout", ["plain", "transposed", "sliced", "shared"])
@pytest.mark.parametrize("right_layout", ["plain", "transposed", "sliced", "shared"])
def test_any_layout_gives_numpys_product(calls, left_layout, right_layout):
    random = np.random.default_rng([len(left_layout), len(right_layout)])
    m, k, n = random.integers(140, 200, 3).tolist()
    left, right = laid_out(random, left_layout, 2, m, k), laid_out(random, right_layout, 2, k, n)
    expected = left.numpy().astype(float) @ right.numpy().astype(float)
    np.testing.assert_allclose(kernels.product(left, right), expected, atol=1e-3)
    total = torch.ones(2, m, n)
    kernels.add_product(total, left, right)
    np.testing.assert_allclose(total, 1 + expected, atol=1e-3)
    assert len(calls) == 4


def test_a_product_can_be_differentiated(calls):
    left, right = torch.ones(1, 150, 150, requires_grad=True), torch.ones(1, 150, 150)
    kernels.product(left, right).sum().backward()
    assert (left.grad == 150).all()


@pytest.mark.parametrize("method", ["naive", "er", "gem:memory=60"])
def test_float32_training_follows_float64(calls, method):
    states = []
    for dtype in (torch.float32, torch.float64):
        learner = GradientLearner("hcn", 784, 5, method, (0, 1), 0.001, dtype=dtype)
        for number in range(2):
            learner.learn(task_for(2, *blobs(120, 784, [0, 2, 3], seed=number)))
        states.append(learner.network.parameters)
    assert calls
    torch.testing.assert_close(*states, rtol=0, atol=1e-5, check_dtype=False)


def test_a_recorded_step_follows_the_reference_when_its_hidden_layers_are_large(calls):
    spec, states = HeadSpec.parse("mlp", hidden=200), []
    for fast in (True, False):
        learner = GradientLearner(spec, 8, 5, "naive", (0, 1), 0.001, 64, fast=fast)
        calls.clear()
        learner.learn(task_for(2, *blobs(640, 8, [0, 2, 3])))
        assert bool(calls) == fast
        states.append(learner.network.parameters)
    torch.testing.assert_close(*states, rtol=0, atol=1e-5)
