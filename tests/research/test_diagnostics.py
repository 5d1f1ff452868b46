"""The diagnostics against a plain loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from plain import PlainHead, train
from torch.nn import functional as F

import perdure
from perdure.streams import stream
from research.samples import blob_dataset

FIRST = blob_dataset(rows=30)
SECOND = replace(FIRST, x_train=-FIRST.x_train, name="negated")


def plain_for(name, seed):
    head = perdure.make_head(name, 12, 6, 8, seed=seed)
    return PlainHead(name, 12, 6, 8, lwn="both").copy_of(head)


def batches(dataset, seed, task):
    order = stream(seed, "order", task, 0).permutation(30).reshape(3, 10)
    return [(torch.tensor(dataset.x_train[r]), torch.tensor(dataset.y_train[r])) for r in order]


@pytest.mark.parametrize("name", ["mlp", "hcn"])
def test_the_switch_trace_is_each_steps_loss_and_layer_2_gradient(name):
    plain, expected = plain_for(name, 1), []
    for x, y in batches(FIRST, 1, 0) + batches(SECOND, 1, 1):
        loss = F.cross_entropy(plain(x), y).item()
        train(plain, [(x, y)], 0.01)
        expected.append((loss, plain.layers[0].weight.grad.abs().mean().item()))
    trace = perdure.switch_trace(name, FIRST, SECOND, steps=3, seeds=2, hidden=8)
    np.testing.assert_allclose(np.c_[trace.loss[1], trace.gradient[1]], expected, rtol=1e-4)


@pytest.mark.parametrize("is_own_module", [False, True])
@pytest.mark.parametrize("name", ["mlp+lwn", "mlp+bn"])
def test_drift_is_equation_11(name, is_own_module):
    plain, seen = plain_for(name, 1), []
    sizes = {"first_examples": 30, "examples": 30, "probes": 5, "seeds": 2, "hidden": 8}
    drift = perdure.activation_drift(plain if is_own_module else name, FIRST, SECOND, **sizes)
    for steps in (batches(FIRST, 1, 0), *([batch] for batch in batches(SECOND, 1, 1))):
        train(plain.train(), steps, 0.01)
        with plain.last.register_forward_pre_hook(lambda _, a: seen.append(a[0].detach().numpy())):
            plain.eval()(torch.tensor(FIRST.x_train[:5]))
    expected = np.abs((np.array(seen[1:]) - seen[0]).mean(1))
    np.testing.assert_allclose(drift.by_unit[1], expected, atol=1e-5)
    assert drift.diff_act[1] == pytest.approx(expected[-1].sum(), rel=1e-3)


def test_data_sets_of_different_widths_are_refused():
    with pytest.raises(perdure.PerdureError, match="one head cannot read both"):
        perdure.switch_trace("mlp", FIRST, blob_dataset(features=5))
