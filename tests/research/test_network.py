"""What a method's author may rely on, under either engine."""

import copy
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from plain import PlainHead, train
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from perdure import ContinualClassifier, Method, PerdureError
from perdure.learners.base import Examples, Problem
from perdure.learners.gradient import GradientLearner
from perdure.learners.registry import learner_settings, stored_settings
from perdure.methods import ER
from perdure.network import Batch, UnstackableError, dense
from perdure.task import Task
from research.samples import assert_same_weights, blobs, shown, task_for

RATE = 0.05
X, Y = blobs(200, 9, [0, 1, 2])
BATCH = Batch.mean_of(X[:6].expand(2, -1, -1), Y[:6].expand(2, -1))
either_engine = pytest.mark.parametrize("fast", [True, False])


def build(head="hcn", method="naive", **settings):
    common = {"dtype": torch.float64, "hidden": 8}
    learner = GradientLearner(head, 9, 3, method, (1, 2), RATE, **common | settings)
    return learner, PlainHead(head, 9, 3, 8).copy_of(learner.trained_module(-1))


def length(gradient):
    return torch.cat([dense(part)[-1].flatten() for part in gradient.values()]).norm()


def plain_length(plain, loss):
    parts = torch.autograd.grad(loss, list(plain.parameters()), retain_graph=True)
    return parameters_to_vector(parts).norm()


@either_engine
@pytest.mark.parametrize("head", ["mlp", "mlp+bn"])
def test_gradients_can_be_taken_while_a_loss_is_pending(head, fast):
    found = []

    @dataclass(frozen=True)
    class Peeks(Method):
        def loss(self, network, batch):
            scores = network.scores(batch)
            with network.keeping_statistics():
                found.append(length(network.gradient(network.loss(batch.rows(0, 5)))))
            found.append(length(network.gradient(scores.square().sum((1, 2)))))
            return batch.loss(scores)

    learner, plain = build(head, Peeks(), fast=fast)
    task, twin = task_for(2, X[:30], Y[:30]), copy.deepcopy(plain)
    batches = shown(learner, task, X, Y, -1)
    train(plain, batches, RATE)
    learner.learn(task)
    assert_same_weights(plain, learner.trained_module(-1))
    x, y = batches[0]
    losses = F.cross_entropy(twin(x[:5]), y[:5]) / 2, twin(x).square().sum()
    torch.testing.assert_close(found[:2], [plain_length(twin, loss) for loss in losses])


@pytest.mark.parametrize("batch_size", [1, 10])
def test_a_dense_entry_can_be_changed_in_place(batch_size):
    @dataclass(frozen=True)
    class FixedBias(Method):
        def correct(self, network, gradient):
            gradient["readout.bias"] = dense(gradient["readout.bias"]).zero_()

    learner, plain = build(method=FixedBias(), batch_size=batch_size)
    task = task_for(2, X[:20], Y[:20])
    plain.last.bias.requires_grad_(False)
    train(plain, shown(learner, task, X, Y, -1), RATE)
    learner.learn(task)
    assert_same_weights(plain, learner.trained_module(-1))


def test_a_loss_that_is_not_one_per_seed_is_refused():
    @dataclass(frozen=True)
    class Scalar(Method):
        def loss(self, network, batch):
            return network.loss(batch).mean()

    with pytest.raises(PerdureError, match=r"of shape \[2\], but it gave the shape \[\]"):
        build(method=Scalar())[0].learn(task_for(2, X, Y))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_the_module_is_ordinary_and_an_observer_keeps_what_it_saw(copied):
    seen = {True: [], False: []}
    for fast, into in seen.items():

        def observe(network, loss, gradient, into=into):
            into.append((loss, gradient["readout.weight"], copied(network.module)))

        build(fast=fast)[0].learn(task_for(2, X, Y), observe)
    assert len({loss[0].item() for loss, *_ in seen[True]}) == 20
    found, wanted = ([(a, dense(b), c(BATCH.x)) for a, b, c in one] for one in seen.values())
    torch.testing.assert_close(found, wanted)
    found[0][2].sum().backward()
    assert seen[True][0][2].entry.weight.grad.any()


@either_engine
def test_a_frozen_copy_and_a_virtual_step_leave_no_trace(fast):
    learner, plain = build("hcn+bn", optimizer="adam", fast=fast)
    network = learner.network
    frozen, initial = network.frozen(), plain.eval()(X[:6])
    gradient = network.loss_and_gradient(BATCH)[1]
    before = copy.deepcopy(learner.state())
    with network.stepped(gradient):
        virtual = network.logits(BATCH.x)[-1]
    around = [logits[-1] for logits in network.logits_around(gradient, BATCH.x)]
    unstepped = copy.deepcopy(plain).train()
    unstepped(X[:6])  # The gradient's own pass has moved the running statistics.
    torch.testing.assert_close(around, [unstepped.eval()(X[:6]), virtual])
    torch.testing.assert_close(learner.state(), before, rtol=0, atol=0)
    train(plain.train(), [(X[:6], Y[:6])], RATE)
    torch.testing.assert_close(virtual, plain.eval()(X[:6]))
    learner.learn(task_for(2, X, Y))
    assert not frozen.logits(BATCH.x).requires_grad
    torch.testing.assert_close(frozen.logits(BATCH.x)[-1], initial)


@either_engine
def test_row_gradients_of_any_loss(fast):
    learner, plain = build(fast=fast)
    found = learner.network.row_gradients(BATCH, 1, lambda logits: logits.square().sum(-1))
    rows = [torch.autograd.grad(plain(x).square().sum(), plain.layers[0].weight) for x in X[:6]]
    torch.testing.assert_close(
        found["layers.0.transform.weight"][-1], sum(g.abs() for (g,) in rows)
    )


def test_a_restart_forgets_the_weights_and_the_moments():
    @dataclass(frozen=True)
    class Anew(Method):
        def trains_on(self, network, task):
            network.restart()
            return replace(Task.held(BATCH.x, BATCH.y), ordered=True)

    learner, states = build("mlp+bn", Anew(), optimizer="adam")[0], []
    for _ in range(2):
        learner.learn(task_for(2, X, Y))
        states.append(copy.deepcopy(learner.state()) | {"tasks": 0})
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize(
    "method", ["naive", "ewc", "er", "gem:memory=9", "agem:policy=per-task,memory=9"]
)
def test_a_seed_is_the_same_alone_as_beside_other_sizes_and_rates(method, optimizer):
    head = "hcn+bn" if method in ("naive", "er") else "mlp"
    keywords = {"method": method, "optimizer": optimizer, "schedule": "cosine", "hidden": 32}
    each = [learner_settings(head, lr=lr, **keywords) for lr in (0.002, 0.002, 0.005)]
    seeds, sizes = (3, 4, 3), [(137, 200, 110), (100, 103, 103)]
    assert each[0].stacks_with(each[2])
    assert each[0].stacks_unevenly(100)

    def taught(learner, at):
        for number, own in enumerate(sizes):
            x, y = blobs(max(own[at]), 640, [number, 2], number, torch.float32)
            learner.learn(replace(task_for(len(own[at]), x, y, epochs=2 - number), sizes=own[at]))
        return learner

    stack = taught(each[0].stacked_learner(Problem(640, 3, seeds), each), slice(3))
    for n, settings in enumerate(each):
        alone = taught(settings.learner(Problem(640, 3, seeds[n : n + 1])), slice(n, n + 1))
        pair = (stack.trained_module(n).state_dict(), alone.trained_module().state_dict())
        torch.testing.assert_close(*pair, rtol=0, atol=0)


def test_a_logged_quantity_is_each_seeds_mean_and_must_be_one_per_seed():
    @dataclass(frozen=True)
    class Logs(Method):
        def loss(self, network, batch):
            network.log("label", batch.y[:, 0] + torch.tensor([0, 10]))
            network.log("progress", network.progress)
            return network.loss(batch)

    learner, _ = build(method=Logs())
    learner.learn(replace(task_for(2, X[:30], Y[:30]), ordered=True))
    np.testing.assert_equal(learner.take_logged(), {"label": [1, 11], "progress": [0.5, 0.5]})
    with pytest.raises(PerdureError, match="one value per seed"):
        learner.network.log("rows", BATCH.y)


def test_hidden_gives_each_layers_output():
    learner, plain = build("mlp")
    first = plain.first(X[:6]).relu()
    found = [layer[-1] for layer in learner.network.hidden(BATCH.x)]
    torch.testing.assert_close(found, [first, plain.layers[0](first).relu()])


@dataclass(frozen=True)
class Decoding(Method):
    def begin(self, network, task):
        if network.task == 0:
            network.state["decoder"] = torch.nn.Linear(8, 9)
            network.state["decoder"].weight.data.fill_(0.1)
            network.state["decoder"].bias.data.zero_()

    def loss(self, network, batch):
        errors = network.state["decoder"](network.features(batch.x)) - batch.x
        return network.loss(batch) + errors.square().mean((1, 2))


@either_engine
def test_a_module_in_a_methods_state_is_trained_saved_and_resumed(fast):
    def fresh(seeds=(2,)):
        how = {"dtype": torch.float64, "hidden": 8, "optimizer": "adam", "fast": fast}
        return GradientLearner("mlp", 9, 3, Decoding(), seeds, RATE, **how)

    learner, task = fresh(), task_for(1, X[:30], Y[:30])
    plain, decoder = PlainHead("mlp", 9, 3, 8), torch.nn.Linear(8, 9).double()
    plain.copy_of(learner.trained_module())
    decoder.weight.data.fill_(torch.tensor(0.1))
    decoder.bias.data.zero_()
    optimiser = torch.optim.Adam([*plain.parameters(), *decoder.parameters()], RATE)
    for _ in range(2):
        for x, y in shown(learner, task, X, Y):
            optimiser.zero_grad()
            decoded = decoder(plain.layers[0](plain.first(x).relu()).relu())
            (F.cross_entropy(plain(x), y) + F.mse_loss(decoded, x)).backward()
            optimiser.step()
        learner.learn(task)
        state, learner = learner.state(), fresh()
        learner.load_state(state)
    assert_same_weights(plain, learner.trained_module(), 1e-8)
    torch.testing.assert_close(learner.network.state["decoder"].weight, decoder.weight)
    with pytest.raises(UnstackableError):  # A run then takes its seeds one by one.
        fresh(seeds=(1, 2)).learn(task_for(2, X, Y))


def test_a_subclass_does_not_inherit_the_promises_of_its_parent():
    @dataclass(frozen=True)
    class Mine(ER):
        pass

    assert not Mine.looks_ahead
    assert not Mine().stacks_unevenly(10_000)


@pytest.mark.parametrize("head", ["hcn+lwn", lambda n, classes: torch.nn.Linear(n, classes)])
def test_a_backbone_is_trained_under_any_head_and_the_buffer_keeps_clean_rows(head):
    x, y = blobs(20, 64, [0, 1], dtype=torch.float32)
    pictures = {"backbone": "convnet", "augment": True, "image_shape": (8, 8)}
    learner, seen = GradientLearner(head, 64, 2, "er:memory=20", **pictures), []
    before = learner.trained_module().backbone.body[0].weight
    learner.learn(task_for(1, x, y))
    learner.network.module.register_forward_pre_hook(lambda _, rows: seen.append(rows[0]))
    learner.learn(task_for(1, x, y))
    assert not torch.equal(before, learner.trained_module().backbone.body[0].weight)

    def clean(rows):
        return (rows[:, None] == x).all(-1).any(1).double().mean()

    assert clean(learner.network.state["x"][0]) == 1
    assert max(clean(seen[0][:10]), clean(seen[0][10:])) < 0.5
    assert learner.network.features(x[None]).shape[:2] == (1, 20)


# Lessons


def taught(method="er", weight=None, **keywords):
    problem = Problem(9)
    settings = learner_settings("mlp", method=method, hidden=8, **keywords)
    learner = settings.for_new_model(problem).learner(problem)
    learner.teach([Examples(X[:60].numpy(), Y[:60].numpy(), 3, weight)])
    return learner


def reloaded(learner, **changes):
    state = {name: t for name, t in (learner.state() | changes).items() if t is not None}
    fresh = stored_settings(learner.settings.stored()).learner(learner.problem)
    fresh.load_state(state)
    return fresh


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.no_grad]
)
def test_the_callers_mode_changes_nothing(mode):
    def answers():
        learner = reloaded(taught()).fork()
        learner.teach([Examples(X[:8].numpy(), Y[:8].numpy() + 1, 4)])
        return learner.logits(X.numpy())

    with mode():
        found = answers()
    np.testing.assert_array_equal(found, answers())


def test_a_method_is_used_as_given_and_only_a_bare_name_gets_the_lessons_defaults():
    assert reloaded(taught(ER(memory=50))).stored_examples() == 50
    assert reloaded(taught("er:memory=50")).stored_examples() == 50
    assert reloaded(taught("er")).stored_examples() == 60


def test_the_estimator_trains_with_the_very_method_that_it_is_given():
    rows = []

    @dataclass(frozen=True)
    class Counting(ER):
        def end(self, network, task):
            super().end(network, task)
            rows.append(len(self.buffer(network)))

    ContinualClassifier("mlp", Counting(memory=50), epochs=1).fit(X.numpy(), Y.numpy())
    assert rows == [50]


def test_rare_classes_survive_the_next_lesson_under_a_bare_er():
    parts = [blobs(rows, 9, [label], label) for label, rows in enumerate((5, 5, 5000, 300))]
    x, y = (torch.cat(column).numpy() for column in zip(*parts[:3], strict=True))
    model = ContinualClassifier("mlp", "er", epochs=1, batch_size=50, lr=0.1, hidden=32)
    model.partial_fit(x, y).partial_fit(*(part.numpy() for part in parts[3]))
    model.partial_fit(*(part.numpy() for part in blobs(2000, 9, [3], 7)))
    assert model.score(*(part.numpy() for part in blobs(100, 9, [0, 1], 9))) > 0.9


def test_a_heavier_class_wins_where_classes_overlap():
    x, y = np.zeros((40, 9)), np.arange(40) % 2
    problem = Problem(9)
    learner = learner_settings("mlp", lr=0.1, epochs=50).for_new_model(problem).learner(problem)
    learner.teach([Examples(x, y, 2, np.where(y, 3.0, 1.0))])
    logits = learner.logits(x[:1])[0]
    assert np.exp(logits[1] - logits[0]) == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    "changes",
    [
        {"head.entry.bias": None},
        {"head.readout.bias": np.zeros((1, 4), np.float32)},
        {"head.readout.bias": np.zeros((1, 3))},
        {"tasks": np.array(-1)},
        {"tasks": np.array(0)},
        {"outputs": np.ones((0, 3), bool)},
        {"method.y": np.full((1, 60), 3)},
        {"optimizer.mean/entry.bias": None},
        {"optimizer.steps/entry.bias": np.zeros(2, np.float32)},
        {"method.module::weight": np.zeros(2, np.float32)},
        {"optimizer.mean/other": np.zeros(2, np.float32)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_state_that_it_cannot_have_written_is_refused(changes):
    learner = taught(optimizer="adam", epochs=1)
    np.testing.assert_array_equal(reloaded(learner).logits(X.numpy()), learner.logits(X.numpy()))
    with pytest.raises(PerdureError, match=r"^its "):
        reloaded(learner, **changes)


@pytest.mark.filterwarnings("ignore::perdure.PerdureWarning")
def test_a_lesson_that_diverges_names_the_methods_settings():
    learner = taught("ewc:strength=1e12")
    with pytest.raises(PerdureError, match="milder settings than ewc:strength="):
        learner.teach([Examples(X.numpy(), 2 - Y.numpy(), 3)])
