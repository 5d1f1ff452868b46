"""The stacked, blocked and recorded loop against a plain one, in float64."""

import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from plain import PlainHead, train
from torch.nn import functional as F

from perdure import PerdureWarning
from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.learners.neural import fast as fast_path
from perdure.learners.neural.fast.engine import FastEngine
from perdure.learners.neural.fast.held_updates import HeldUpdates
from perdure.learners.neural.fast.recording import Recording
from perdure.learners.neural.fast.sizes import rows_per_block
from research.samples import HEADS, assert_same_weights, blobs, only, shown, task_for

NARROW, WIDE = (12, 10), (700, 30)


def learner_for(name, features, hidden, seeds=(3, 4), batch_size=10, fast=True, **settings):
    spec = HeadSpec.parse(name, hidden=hidden, **settings)
    training = ("naive", seeds, 0.05, batch_size)
    return GradientLearner(spec, features, 5, *training, dtype=torch.float64, fast=fast)


def compare(name, features, hidden, rows=124, batch_size=10, outputs=None, fast=True, **settings):
    learner = learner_for(name, features, hidden, batch_size=batch_size, fast=fast, **settings)
    assert isinstance(learner.network, FastEngine) == fast
    plain = PlainHead(name, features, 5, hidden, **settings).copy_of(learner.trained_module(1))
    offset = 0 if outputs is None else torch.where(outputs, 0, -torch.inf)

    def loss(scores, y):  # A short last batch weighs no more per row than a full one.
        return F.cross_entropy(scores + offset, y, reduction="sum") / batch_size

    for number in range(2):
        x, y = blobs(rows, features, [0, 2, 3], seed=number)
        task = task_for(2, x, y, outputs, epochs=2 - number)
        for epoch in range(task.epochs):
            batches = shown(learner, task, x, y, 1, epoch)
            train(plain, batches, 0.05, loss)
        learner.learn(task)
    assert_same_weights(plain, learner.trained_module(1))
    torch.testing.assert_close(learner.scores(x)[1], plain.eval()(x), rtol=0, atol=1e-9)


def test_the_two_sizes_take_different_paths():
    assert rows_per_block(*NARROW) == 1 < rows_per_block(*WIDE)


@pytest.mark.parametrize("size", [NARROW, WIDE])
@pytest.mark.parametrize("name", [*HEADS, "mhc:0.7+lwn+bn+ebm"])
def test_every_head_gets_the_weights_of_a_plain_loop(name, size):
    compare(name, *size)


@pytest.mark.parametrize("name", ["mlp", "res+bn", "hcn+lwn", "mhc:0.7+lwn+bn+ebm"])
def test_the_reference_engine_gets_the_weights_of_a_plain_loop(name):
    compare(name, *NARROW, fast=False)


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
    expected = torch.stack([learner.trained_module(s)(x[:, columns[s]]) for s in (0, 1)])
    torch.testing.assert_close(learner.permuted_scores(x, columns), expected)


def test_masked_units_do_not_move():
    learner = learner_for("mhc:0.3", *NARROW, seeds=[0])
    before, (x, y) = learner.trained_module(), blobs(1, 12, [1])
    kept = before.entry(x)[0, 10:].topk(3).indices
    learner.learn(task_for(1, x, y))
    after = learner.trained_module()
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
    recording.repeat([x])
    torch.testing.assert_close(recording.outcome, slope(x.clone()))


@pytest.fixture
def untried():
    fast_path._tried.cache_clear()
    yield
    fast_path._tried.cache_clear()


def lose_a_private_module(patch):
    patch.setitem(sys.modules, "torch.utils._python_dispatch", None)
    for name in ("engine", "recording"):
        patch.delitem(sys.modules, f"{fast_path.__name__}.{name}")


def break_the_recording(patch):
    patch.setattr(Recording, "repeat", lambda self, inputs: None)


def break_the_held_updates(patch):
    patch.setattr(HeldUpdates, "applied_to", lambda self, weight: weight)


@pytest.mark.parametrize(
    "harm", [lose_a_private_module, break_the_recording, break_the_held_updates]
)
def test_a_fast_path_that_does_not_work_steps_aside(untried, monkeypatch, harm):
    harm(monkeypatch)
    with pytest.warns(PerdureWarning, match="fast path does not work"):
        learner = learner_for("hcn", *WIDE)
    reference = learner_for("hcn", *WIDE, fast=False)
    for one in (learner, reference):
        one.learn(task_for(2, *blobs(90, 700, [0, 1])))
    torch.testing.assert_close(learner.state(), reference.state(), rtol=0, atol=0)


def test_adam_runs_without_its_private_kernel(untried, monkeypatch):
    monkeypatch.delattr(torch, "_fused_adam_")
    with pytest.warns(PerdureWarning, match="_fused_adam_"):
        assert not isinstance(GradientLearner("mlp", 9, 2, optimizer="adam").network, FastEngine)


@pytest.mark.parametrize("flushes", [True, False])
def test_adam_leaves_the_programs_subnormal_numbers_as_they_were(flushes):
    torch.set_flush_denormal(flushes)
    try:
        learner = GradientLearner("mlp", 12, 2, seeds=[0], optimizer="adam")
        learner.learn(task_for(1, *blobs(30, 12, [0, 1])))
        assert (sys.float_info.min / 2 == 0) == flushes
    finally:
        torch.set_flush_denormal(False)


def test_the_environment_switches_the_fast_path_off(monkeypatch):
    monkeypatch.setenv("PERDURE_FAST", "0")
    assert not isinstance(learner_for("mlp", *NARROW).network, FastEngine)


def test_scores_are_current_after_every_step_and_asking_changes_nothing():
    x, y = blobs(95, 700, [0, 1, 2])
    task = task_for(2, x, y)

    def watched(learner):
        seen = []

        def note(rows, loss):
            seen.append((torch.tensor(rows), loss, learner.scores(x[:3])))

        learner.learn(replace(task, after_step=note))
        return seen

    learner, unwatched = learner_for("hcn+lwn", *WIDE), learner_for("hcn+lwn", *WIDE)
    seen = watched(learner)
    assert [int(rows) for rows, *_ in seen] == [*range(10, 100, 10), 95]
    torch.testing.assert_close(seen, watched(learner_for("hcn+lwn", *WIDE, fast=False)))
    unwatched.learn(task)
    torch.testing.assert_close(learner.state(), unwatched.state(), rtol=0, atol=0)
