"""Each method against a separate calculation from its paper, and its edge cases."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from plain import PlainHead, train
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from perdure import Method, PerdureError, PerdureWarning
from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.methods import ER, make_method
from perdure.methods.gem import dual_solution
from perdure.streams import stream
from research.samples import assert_same_weights, blobs, only, shown, task_for

RATE = 0.05
CLASSES = ([0, 1], [2, 3], [1, 2])


def build(head, method, features=9, hidden=8, classes=4, task_ids=False, seeds=(1, 2), **more):
    spec = HeadSpec.parse(head, hidden=hidden)
    common = {"task_ids": task_ids, "dtype": torch.float64, **more}
    learner = GradientLearner(spec, features, classes, method, seeds, RATE, **common)
    return learner, PlainHead(head, features, classes, hidden).copy_of(learner.trained_module(-1))


def lessons(learner, features=9, sizes=(80, 80, 80), classes=CLASSES, masked=False):
    """Yield each task's batches for the last seed, and then let the learner learn the task."""
    for number, (rows, own) in enumerate(zip(sizes, classes, strict=True)):
        x, y = blobs(rows, features, own, seed=number)
        task = task_for(len(learner.network.seeds), x, y, only(own, 4) if masked else None)
        yield shown(learner, task, x, y, -1)
        learner.learn(task)


def flat_gradient(plain, x, y):
    loss = F.cross_entropy(plain(x), y)
    return parameters_to_vector(torch.autograd.grad(loss, list(plain.parameters())))


def joined(batches):
    return tuple(torch.cat(column) for column in zip(*batches, strict=True))


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("fisher", ["batch", "per-example"])
@pytest.mark.parametrize("head", ["mlp", "mhc:0.5+lwn", "hcn+ebm"])
def test_ewc_equals_one_penalty_for_each_past_task(head, fisher, fast):
    learner, plain = build(head, f"ewc:strength=2,fisher={fisher}", fast=fast)
    past = []

    def loss(scores, y):
        now = parameters_to_vector(plain.parameters())
        return F.cross_entropy(scores, y) + 2 * sum(
            (f * (now - then) ** 2).sum() for f, then in past
        )

    for batches in lessons(learner):
        train(plain, batches, RATE, loss)
        x, y = joined(batches)
        groups = [batches[0]] if fisher == "batch" else zip(x.split(1), y.split(1), strict=True)
        squares = torch.stack([flat_gradient(plain, *group) ** 2 for group in groups])
        past.append((squares.mean(0), parameters_to_vector(plain.parameters()).detach()))
    assert_same_weights(plain, learner.trained_module(-1))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_online_ewc_keeps_one_decayed_fisher_in_the_gradient_that_the_optimiser_sees(optimizer):
    method = "ewc:strength=2,fisher=predicted,decay=0.6"
    learner, plain = build("hcn", method, optimizer=optimizer)
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](
        plain.parameters(), RATE
    )
    fisher = anchor = 0
    for batches in lessons(learner, sizes=(30, 30, 30)):
        for x, y in batches:
            stepper.zero_grad()
            penalty = (fisher * (parameters_to_vector(plain.parameters()) - anchor) ** 2).sum()
            (F.cross_entropy(plain(x), y) + 2 * penalty).backward()
            stepper.step()
        rows = joined(batches)[0].split(1)
        squares = torch.stack([flat_gradient(plain, x, plain(x).argmax(1)) ** 2 for x in rows])
        fisher = 0.6 * fisher + squares.mean(0)
        anchor = parameters_to_vector(plain.parameters()).detach()
    assert_same_weights(plain, learner.trained_module(-1), tolerance=1e-8)


@pytest.mark.parametrize("optimizer", ["sgd", "sgd:momentum=0.5", "sgd:momentum=0.5,nesterov=true"])
@pytest.mark.parametrize("share", [0.9, 1.1])
def test_a_penalty_is_named_exactly_when_it_overshoots(optimizer, share, recwarn):
    steepest = build("mlp", "naive", optimizer=optimizer)[0].settings.built_optimizer.steepest
    method = f"l2:strength={share * steepest / 2 / RATE:g}"
    learner, _ = build("mlp", method, optimizer=optimizer)
    x, y = blobs(10, 9, [0])
    learner.learn(task_for(2, x, y, epochs=30))
    start = learner.trained_module().entry.weight
    learner.learn(task_for(2, x, y, epochs=150))
    distance = (learner.trained_module().entry.weight - start).abs().max()
    is_named = any(f"{method} is so strong" in str(one.message) for one in recwarn)
    assert is_named == (not distance < 1) == (share > 1)


def test_the_sampled_fisher_averages_over_the_networks_own_predictions():
    learner, _ = build("mlp", "ewc:fisher=sampled", seeds=[0])
    x, y = (part.repeat_interleave(4000, 0) for part in blobs(1, 9, [0]))
    learner.learn(task_for(1, x, y, epochs=0))
    p = learner.scores(x[:1])[0, 0].softmax(0)
    found = learner.network.state["importance/readout.bias"][0]
    torch.testing.assert_close(found, p * (1 - p), atol=0.015, rtol=0)


def test_ewc_pulls_a_moved_weight_back_by_the_hand_calculated_amount():
    learner, _ = build("mlp", "ewc:strength=3", seeds=[0])
    x, y = blobs(10, 9, [0, 1])
    learner.learn(task_for(1, x, y))
    bias = learner.network.parameters["readout.bias"]
    fisher, anchor = learner.network.state["importance/readout.bias"][0, 1], bias[0, 1].item()
    bias[0, 1] += 0.5
    # With one output competing the loss is zero, so the step is the penalty's alone.
    learner.learn(task_for(1, x, 0 * y, only([0], 4)))
    assert fisher > 0
    assert abs(bias[0, 1] - (anchor + 0.5 - RATE * 2 * 3 * fisher * 0.5)) < 1e-12


def test_ewc_of_strength_zero_is_naive_and_its_state_does_not_grow():
    (ewc, _), (naive, _) = build("hcn", "ewc:strength=0"), build("hcn", "naive")
    sizes = [sum(t.nbytes for t in ewc.network.state.values()) for _ in lessons(ewc)]
    list(lessons(naive))
    torch.testing.assert_close(ewc.network.parameters, naive.network.parameters, rtol=0, atol=0)
    assert sizes[1] == sizes[2] > 0


@pytest.mark.parametrize("average", ["separate", "pooled"])
@pytest.mark.parametrize(("features", "hidden"), [(9, 8), (700, 30)])
def test_er_adds_the_loss_of_kept_rows_among_their_own_outputs(average, features, hidden):
    # The replay is the whole memory, so that the oracle need not know the draws.
    method = f"er:memory=3,replay=6,average={average}"
    learner, plain = build("hcn+lwn", method, features, hidden, task_ids=True)
    kept, optimiser = [], torch.optim.SGD(plain.parameters(), RATE)

    def summed(x, y, classes):
        offset = torch.where(only(classes, 4), 0, -torch.inf)
        return F.cross_entropy(plain(x) + offset, y, reduction="sum")

    # The first two tasks end on a batch of two rows, each of which weighs as in a full one.
    taught = lessons(learner, features, sizes=(72, 72, 80), masked=True)
    for batches, own in zip(taught, CLASSES, strict=True):
        for x, y in batches:
            new, old, rows = summed(x, y, own), sum(summed(*one) for one in kept), 3 * len(kept)
            optimiser.zero_grad()
            pooled = (new + old) / (10 + rows)
            (pooled if average == "pooled" else new / 10 + old / max(rows, 1)).backward()
            optimiser.step()
        kept.append((batches[0][0][:3], batches[0][1][:3], own))
    assert_same_weights(plain, learner.trained_module(-1))


def test_a_task_of_three_examples_replays_only_those_three():
    replayed = []

    @dataclass(frozen=True)
    class Watched(ER):
        def rehearse(self, network, batch):
            both = super().rehearse(network, batch)
            replayed.append(both.x[0, batch.size :])
            return both

    learner, _ = build("mlp", Watched(memory=250), seeds=[0])
    first, _ = (joined(b)[0] for b in lessons(learner, sizes=(3, 30), classes=([0], [1])))
    assert len(replayed) == 4
    for rows in replayed[1:]:
        assert sorted(rows.tolist()) == sorted(first.tolist())


def test_the_reservoir_is_bounded_and_uniform_over_the_stream():
    learner, _ = build("mlp", "er:memory=10,policy=reservoir", hidden=2, seeds=range(200))
    list(lessons(learner, sizes=(6, 34, 60), classes=([0], [1], [2])))
    state = learner.network.state
    assert state["x"].shape[:2] == (200, 10)
    assert torch.equal(state["y"], state["tasks"])
    assert all(len(rows.unique(dim=0)) == 10 for rows in state["x"])
    assert (state["y"].flatten().bincount() / 2000).tolist() == pytest.approx(
        [0.06, 0.34, 0.6], abs=0.03
    )


def solve_by_enumeration(gram, agreement, margin):
    """GEM's dual, by trying every set of variables that might rest on the bound."""
    quadratic, n = gram + 1e-3 * np.eye(len(gram)), len(gram)
    candidates = []
    for is_free in map(np.array, itertools.product([False, True], repeat=n)):
        v = np.full(n, margin)
        right = -agreement[is_free] - quadratic[np.ix_(is_free, ~is_free)] @ v[~is_free]
        v[is_free] = np.linalg.solve(quadratic[np.ix_(is_free, is_free)], right)
        candidates += [v] if (v >= margin).all() else []
    return min(candidates, key=lambda v: v @ quadratic @ v / 2 + agreement @ v)


@pytest.mark.parametrize("margin", [0.5, 0.0])
@pytest.mark.parametrize("head", ["mlp+lwn", "mhc:0.5+lwn", "hcn+lwn+ebm"])
def test_gem_equals_a_projection_by_enumeration(head, margin):
    learner, plain = build(head, f"gem:memory=7,margin={margin}", short_batch="mean")
    kept, turned = [], 0
    for batches in lessons(learner, sizes=(3, 20, 20), classes=([0], [2, 3], [1])):
        for x, y in batches:
            g = flat_gradient(plain, x, y)
            past = torch.stack([flat_gradient(plain, *one) for one in kept] or [0 * g])
            if (past @ g < 0).any():
                turned += 1
                v = solve_by_enumeration((past @ past.T).numpy(), (past @ g).numpy(), margin)
                g = g + torch.tensor(v) @ past
            moved = parameters_to_vector(plain.parameters()).detach() - RATE * g
            vector_to_parameters(moved, plain.parameters())
        kept.append(tuple(part[:7] for part in batches[0]))
    assert turned > 1
    # The ridge is kept within bounds relative to each gradient, which the paper's is not.
    assert_same_weights(plain, learner.trained_module(-1), tolerance=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(("features", "hidden"), [(3, 8), (700, 30)])
def test_gem_from_factors_equals_gem_from_whole_gradients(features, hidden, optimizer):
    states = []
    for fast in (True, False):
        settings = {"fast": fast, "optimizer": optimizer, "lr": 0.005}
        spec = HeadSpec.parse("hcn+lwn", hidden=hidden, lwn="both")
        learner = GradientLearner(
            spec, features, 4, "gem:memory=7", (1, 2), dtype=torch.float64, **settings
        )
        list(lessons(learner, features, (3, 125, 40, 30), ([0], [2, 3], [1], [0, 2]), masked=False))
        states.append(learner.state())
    torch.testing.assert_close(*states, rtol=0, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-8, 1e-3, 1.0, 1e3, 1e8])
@pytest.mark.parametrize("kind", ["zero", "duplicate", "opposite", "against", "random"])
def test_gem_stays_finite_and_within_its_constraints(kind, scale):
    g, a, b = np.random.default_rng(0).normal(size=(3, 40))
    a = a - g
    rows = {"zero": [a, 0 * a], "duplicate": [a, a], "opposite": [a, -a], "against": [-g, b]}
    past, g = np.array(rows.get(kind, [a, b])) * scale, g * scale
    step = g + dual_solution(past @ past.T, past @ g, 0.5) @ past
    assert np.isfinite(step).all()
    assert (past @ g).min() < -0.1 * (g @ g)
    assert (past @ step).min() >= -0.005 * (g @ g)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("head", ["mlp", "mhc:0.5+lwn", "hcn+ebm"])
def test_agem_removes_what_opposes_the_kept_rows_before_momentum(head, momentum):
    method = "agem:memory=7,replay=14,policy=per-task"  # It draws the whole memory.
    learner, plain = build(head, method, optimizer=f"sgd:momentum={momentum}")
    kept, turned, velocity = [], 0, 0
    for batches in lessons(learner, sizes=(20, 20, 20), classes=([0], [2, 3], [1])):
        for x, y in batches:
            g = flat_gradient(plain, x, y)
            r = flat_gradient(plain, *joined(kept)) if kept else 0 * g
            if g @ r < 0:
                turned, g = turned + 1, g - (g @ r) / (r @ r) * r
            velocity = momentum * velocity + g
            moved = parameters_to_vector(plain.parameters()).detach() - RATE * velocity
            vector_to_parameters(moved, plain.parameters())
        kept.append(tuple(part[:7] for part in batches[0]))
    assert turned > 1
    assert_same_weights(plain, learner.trained_module(-1))


@pytest.mark.parametrize("freeze", [1.0, 0.0])
@pytest.mark.parametrize(("head", "layers"), [("mlp", 2), ("hcn+lwn", 1), ("mhc:0.5", 2)])
@pytest.mark.parametrize(("features", "hidden"), [(9, 16), (700, 30)])
def test_hat_equals_the_papers_algorithm(head, layers, freeze, features, hidden):
    method = f"hat:layers={layers},freeze={freeze}"
    learner, plain = build(head, method, features, hidden, task_ids=True)
    used, finals = torch.zeros(layers, hidden, dtype=torch.float64), []
    for task, batches in enumerate(lessons(learner, features)):
        e = torch.tensor(stream(2, "attention", task).normal(size=used.shape), requires_grad=True)
        optimiser = torch.optim.SGD([e, *plain.parameters()], RATE)
        for step, (x, y) in enumerate(batches):
            s = 1 / 400 + (400 - 1 / 400) * step / (len(batches) - 1)
            masks = torch.sigmoid(s * e)
            taken = (masks * (1 - used)).sum() / (1 - used).sum()
            optimiser.zero_grad()
            (F.cross_entropy(plain(x, masks), y) + 0.75 * taken).backward()
            plain.first.weight.grad *= 1 - freeze * used[0, :, None]
            plain.first.bias.grad *= 1 - freeze * used[0]
            if layers == 2:
                plain.layers[0].weight.grad *= 1 - freeze * torch.minimum(used[1, :, None], used[0])
                plain.layers[0].bias.grad *= 1 - freeze * used[1]
            with torch.no_grad():
                e.grad *= 400 * ((s * e).clamp(-50, 50).cosh() + 1) / (s * (e.cosh() + 1))
                optimiser.step()
                e.clamp_(-6, 6)
        finals.append(torch.sigmoid(400 * e.detach()))
        used = torch.maximum(used, finals[-1])
    assert_same_weights(plain, learner.trained_module(-1), tolerance=1e-8)
    torch.testing.assert_close(learner.scores(x, task=1)[-1], plain(x, finals[1]))


@pytest.mark.parametrize("optimizer", ["sgd", "sgd:momentum=0.9", "adam", "adagrad"])
@pytest.mark.parametrize("head", ["mlp", "res"])
def test_hat_keeps_an_old_tasks_hidden_units_under_any_optimiser(head, optimizer):
    learner, _ = build(head, "hat", hidden=16, task_ids=True, optimizer=optimizer)
    taught = lessons(learner, sizes=(80, 80), classes=([0, 1], [2, 3]), masked=True)
    before = [learner.trained_module(0).entry.weight for _ in taught][-1]
    moved = (learner.trained_module(0).entry.weight - before).abs().amax(1)
    is_used = learner.network.state["masks"][0, 0, 0] == 1
    assert moved[is_used].max() == 0
    assert moved[~is_used].max() > 1e-3


@pytest.mark.parametrize("head", ["mlp", "res"])
def test_hat_keeps_an_old_tasks_scores(head):
    learner, _ = build(head, "hat", hidden=16, task_ids=True)
    x, _ = blobs(10, 9, [0, 1])
    taught = lessons(learner, sizes=(80, 80), classes=([0, 1], [2, 3]), masked=True)
    before = [learner.scores(x, task=0) for _ in taught][-1]
    after = learner.scores(x, task=0)
    torch.testing.assert_close(after[..., :2], before[..., :2], atol=1e-3, rtol=0)
    assert not torch.allclose(after[..., 2:], before[..., 2:], atol=1e-3)


def test_hat_warns_when_it_is_full_and_stays_finite_on_tasks_of_one_batch():
    learner, _ = build("mlp", "hat", hidden=4, task_ids=True)
    losses = []

    def teach_twenty():
        for number in range(20):
            task = task_for(2, *blobs(5, 9, [0, 1], seed=number))
            learner.learn(task, lambda network, loss, gradient: losses.append(loss))

    with pytest.warns(PerdureWarning, match="capacity"):
        teach_twenty()
    assert torch.stack(losses).isfinite().all()


def test_hat_is_refused_without_a_task_id():
    with pytest.raises(PerdureError, match="needs the task's id"):
        build("mlp", "hat")


def test_the_energy_head_is_defined_for_a_single_class():
    learner, _ = build("hcn+ebm", "naive", classes=1)
    x, y = blobs(30, 9, [0])
    before = learner.scores(x)
    learner.learn(task_for(2, x, y))
    torch.testing.assert_close(learner.scores(x), before)


def test_a_penalty_from_outside_the_package_is_differentiated():
    @dataclass(frozen=True)
    class Decay(Method):
        def loss(self, network, batch):
            squares = (network.variable(n).square().flatten(1).sum(1) for n in network.parameters)
            return network.loss(batch) + 0.1 * sum(squares)

    learner, plain = build("hcn", Decay())

    def loss(scores, y):
        return F.cross_entropy(scores, y) + 0.1 * sum(p.square().sum() for p in plain.parameters())

    for batches in lessons(learner):
        train(plain, batches, RATE, loss)
    assert_same_weights(plain, learner.trained_module(-1))


@pytest.mark.parametrize("method", ["naive", "ewc", "ewc:fisher=per-example", "er", "gem"])
def test_a_module_of_ones_own_learns_as_the_same_head_does(method):
    learner, plain = build("hcn+lwn", method, seeds=[2])
    own = GradientLearner(plain, 9, 4, method, [2], RATE, dtype=torch.float64)
    for one in (learner, own):
        list(lessons(one))
    assert_same_weights(own.trained_module(), learner.trained_module(), tolerance=1e-8)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("replay", "Choose from: naive, .*gem, .*joint"),
        ("er:size=3", "memory, replay, policy, average"),
        ("er:memory=0", "at least 1"),
        ("er:memory=lots", "a value like 50"),
        ("ewc:fisher=true", "batch, per-example, sampled"),
        ("ewc:strength=nan", "at least 0"),
        ("hat:freeze=2", "freeze can be at most 1"),
        ("gem:margin=1e308", "margin can be at most"),
        ("ewc:decay=2", "decay can be at most 1"),
    ],
)
def test_a_mistaken_method_is_explained(name, message):
    with pytest.raises(PerdureError, match=message):
        make_method(name)
