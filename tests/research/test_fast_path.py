"""The stacked, blocked and recorded loop against a plain one, in float64."""

import pickle

import numpy as np
import pytest
import torch
from plain import PlainHead, train
from torch.nn import functional as F

from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.learners.tuning import rows_per_block
from perdure.network.recording import Recording
from research.samples import HEADS, assert_same_weights, blobs, only, shown, task_for

NARROW, WIDE = (12, 10), (700, 30)


def learner_for(name, features, hidden, seeds=(3, 4), batch_size=10, **settings):
    spec = HeadSpec.parse(name, hidden=hidden, **settings)
    return GradientLearner(spec, features, 5, "naive", seeds, 0.05, batch_size, dtype=torch.float64)


def compare(name, features, hidden, rows=124, batch_size=10, outputs=None, **settings):
    learner = learner_for(name, features, hidden, batch_size=batch_size, **settings)
    plain = PlainHead(name, features, 5, hidden, **settings).copy_of(learner.module(1))
    offset = 0 if outputs is None else torch.where(outputs, 0, -torch.inf)
    for number in range(2):
        x, y = blobs(rows, features, [0, 2, 3], seed=number)
        task = task_for(2, x, y, outputs, epochs=2 - number)
        for epoch in range(task.epochs):
            batches = shown(learner, task, x, y, 1, epoch)
            train(plain, batches, 0.05, lambda scores, y: F.cross_entropy(scores + offset, y))
        learner.learn(task)
    assert_same_weights(plain, learner.module(1))
    torch.testing.assert_close(learner.scores(x)[1], plain.eval()(x), rtol=0, atol=1e-9)


def test_the_two_sizes_take_different_paths():
    assert rows_per_block(*NARROW) == 1 < rows_per_block(*WIDE)


@pytest.mark.parametrize("size", [NARROW, WIDE])
@pytest.mark.parametrize("name", [*HEADS, "mhc:0.7+lwn+bn+ebm"])
def test_every_head_gets_the_weights_of_a_plain_loop(name, size):
    compare(name, *size)


@pytest.mark.parametrize("seed", range(16))
def test_random_settings_get_the_weights_of_a_plain_loop(seed):
    random = np.random.default_rng(seed)
    batch_size = int(random.choice([1, 3, 10, 64]))
    compare(
        str(random.choice(["mlp+lwn", "res+lwn", "hcn+lwn", "mhc:0.5+lwn"])),
        *(NARROW, WIDE)[seed % 2],
        rows=int(random.integers(1, 12 * batch_size)),
        batch_size=batch_size,
        outputs=only([0, 2, 3], 5) if random.random() < 0.5 else None,
        depth=int(random.integers(2, 5)),
        gate_source=str(random.choice(["input", "previous"])),
        lwn=str(random.choice(["hidden", "input", "both"])),
    )


def test_permuting_the_weights_scores_as_permuting_the_rows_does():
    learner, (x, _) = learner_for("hcn+lwn", *NARROW, lwn="both"), blobs(20, 12, [0])
    columns = torch.tensor(np.array([np.random.default_rng(s).permutation(12) for s in (0, 1)]))
    expected = torch.stack([learner.module(s)(x[:, columns[s]]) for s in (0, 1)])
    torch.testing.assert_close(learner.permuted_scores(x, columns), expected)


def test_masked_units_do_not_move():
    learner = learner_for("mhc:0.3", *NARROW, seeds=[0])
    before, (x, y) = learner.module(), blobs(1, 12, [1])
    kept = before.entry(x)[0, 10:].topk(3).indices
    learner.learn(task_for(1, x, y))
    after = learner.module()
    gates = (after.entry.weight != before.entry.weight)[10:]
    units = after.layers[0].transform.weight != before.layers[0].transform.weight
    for moved in (gates, units):
        assert set() < set(moved.any(1).nonzero().flatten().tolist()) <= set(kept.tolist())


def test_training_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    learner_for("hcn", *NARROW).learn(task_for(2, *blobs(30, 12, [0, 1])))
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


def test_a_pickled_learner_learns_on_as_the_original_does():
    learner, task = learner_for("mhc:0.5", *WIDE), task_for(2, *blobs(90, 700, [0, 1]))
    learner.learn(task)
    copy = pickle.loads(pickle.dumps(learner))
    for one in (learner, copy):
        one.learn(task)
    torch.testing.assert_close(copy.state(), learner.state(), rtol=0, atol=0)


def test_a_recording_follows_its_inputs_and_the_tensors_it_reads():
    weight = torch.ones(3, 3)

    def slope(x):
        loss = (x.requires_grad_() @ weight).tanh().mT[1:].sum()
        return torch.autograd.grad(loss, x)[0]

    recording = Recording(slope, [torch.zeros(2, 3)])
    weight.mul_(0.3)
    x = torch.arange(6.0).view(2, 3) / 6
    torch.testing.assert_close(recording([x]), slope(x.clone()))
