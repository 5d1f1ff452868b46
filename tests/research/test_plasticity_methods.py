"""The methods that keep a network plastic, each against an ordinary PyTorch loop in float64."""

import copy
from dataclasses import replace

import pytest
import torch
from plain import PlainHead
from torch import nn
from torch.nn import functional as F

from perdure import PerdureError
from perdure.learners.gradient import GradientLearner
from research.samples import assert_same_weights, blobs, shown, task_for

RATE, HIDDEN = 0.05, 8


class Twins:
    """Perdure's learner and a plain loop, which is told only what numbers the learner drew."""

    def __init__(self, case, method, monkeypatch):
        head, optimizer, fast = case
        how = {"hidden": HIDDEN, "optimizer": optimizer, "fast": fast, "init": "pytorch"}
        self.learner = GradientLearner(
            head, 9, 3, method, (1, 2), RATE, 4, dtype=torch.float64, **how
        )
        self.plain = PlainHead(head, 9, 3, HIDDEN).copy_of(self.learner.trained_module(1))
        kind = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
        self.optimiser = kind(self.plain.parameters(), RATE)
        self.layers = [self.plain.first, self.plain.layers[0], self.plain.last]
        self.outputs, self.drawn, self.renewed = {}, [], 0
        for n in (0, 1):
            self.layers[n + 1].register_forward_pre_hook(
                lambda _, inputs, n=n: self.outputs.update({n: inputs[0].detach()})
            )
        draw = self.learner.network._drawn

        def noting(name, positions, shape, scale=1.0):
            values = draw(name, positions, shape, scale)
            self.drawn += [values[-1] / scale] * positions[-1]
            return values

        monkeypatch.setattr(self.learner.network, "_drawn", noting)

    def steps(self, penalty=lambda: 0):
        """Take each plain step, and then yield its number."""
        count = 0
        for number in range(2):
            x, y = blobs(40, 9, [number, 2], seed=number)
            batches = shown(self.learner, task := task_for(2, x, y), x, y, 1)
            self.learner.learn(task)
            for x, y in batches:
                self.optimiser.zero_grad()
                (F.cross_entropy(self.plain(x), y) + penalty()).backward()
                self.optimiser.step()
                yield (count := count + 1)
            assert_same_weights(self.plain, self.learner.trained_module(1), 1e-8)
        assert not self.drawn

    @torch.no_grad()
    def renew(self, n, units):
        own, after = self.layers[n : n + 2]
        self.renewed += len(units)
        if units:
            own.weight[units], own.bias[units] = self.drawn.pop(0), self.drawn.pop(0)
            after.weight[:, units] = 0
        for key in ("exp_avg", "exp_avg_sq") if self.optimiser.state else ():
            moments = [self.optimiser.state[p][key] for p in (own.weight, own.bias, after.weight)]
            moments[0][units] = moments[1][units] = moments[2][:, units] = 0


cases = pytest.mark.parametrize(
    "case", [("mlp", "sgd", True), ("mlp", "adam", False), ("hcn", "adam", True)], ids=str
)


@cases
def test_continual_backprop_renews_the_mature_units_of_least_utility(case, monkeypatch):
    twins = Twins(case, "cbp:rate=0.07,decay=0.9,maturity=3", monkeypatch)
    utility, age, due = torch.zeros(2, HIDDEN).double(), torch.zeros(2, HIDDEN).double(), [0, 0]
    for _ in twins.steps():
        age += 1
        for n in (0, 1):
            now = twins.outputs[n].abs().mean(0) * twins.layers[n + 1].weight.data.abs().sum(0)
            utility[n] = 0.9 * utility[n] + 0.1 * now
        for n in (0, 1):
            mature = [unit for unit in range(HIDDEN) if age[n, unit] > 3]
            count, due[n] = divmod(due[n] + 0.07 * len(mature), 1)
            unbiased = utility[n] / (1 - 0.9 ** age[n])
            units = sorted(sorted(mature, key=unbiased.__getitem__)[: int(count)])
            twins.renew(n, units)
            utility[n, units] = age[n, units] = 0
    assert twins.renewed > 8


@cases
def test_redo_renews_the_dormant_units_across_tasks(case, monkeypatch):
    twins = Twins(case, "redo:period=7,threshold=0.3", monkeypatch)
    for step in twins.steps():
        for n in (0, 1) if step % 7 == 0 else ():
            activity = twins.outputs[n].abs().mean(0)
            twins.renew(n, (activity / activity.mean() <= 0.3).nonzero()[:, 0].tolist())
    assert twins.renewed > 2


@cases
def test_l2_init_pulls_towards_the_first_weights_from_the_first_step(case, monkeypatch):
    twins = Twins(case, "l2-init:strength=0.4", monkeypatch)
    pairs = [(weight, weight.detach().clone()) for weight in twins.plain.parameters()]
    steps = twins.steps(lambda: 0.4 * sum((now - then).square().sum() for now, then in pairs))
    assert len(list(steps)) == 20


@pytest.mark.parametrize("case", [("mlp", "sgd", False), ("mlp", "adam", True)], ids=str)
@pytest.mark.parametrize("update", ["step", "task"])
def test_shrink_and_perturb(case, update, monkeypatch):
    twins = Twins(case, f"shrink-perturb:shrink=0.1,perturb=0.3,update={update}", monkeypatch)

    def shake(*_):
        for weight in twins.plain.parameters():
            weight.data = 0.9 * weight.data + 0.3 * twins.drawn.pop(0)

    if update == "task":  # The learner has drawn something only once it has had its second task.
        twins.plain.register_forward_pre_hook(lambda *_: shake() if twins.drawn else None)
    for _ in twins.steps():
        if update == "step":
            shake()


def test_fresh_weights_are_drawn_as_glorots_are_and_never_twice():
    network = GradientLearner("mlp", 300, 3, seeds=(0, 1)).network
    drawn = torch.cat([2 * network.fresh("entry.weight", 0.5) for _ in range(2)]).flatten(1)
    quartiles = drawn.quantile(torch.linspace(0, 1, 5)) / (6 / 400) ** 0.5
    assert quartiles.tolist() == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.015)
    assert (drawn.corrcoef() - torch.eye(4)).abs().max() < 0.03
    assert not network.fresh("entry.bias").any()


@pytest.mark.parametrize("method", ["cbp", "redo"])
def test_renewing_the_units_of_ones_own_module_is_refused(method):
    with pytest.raises(PerdureError, match="needs one of perdure's heads"):
        GradientLearner(nn.Linear, 9, 2, method).learn(task_for(1, *blobs(4, 9, [0, 1])))


@pytest.mark.parametrize("method", ["naive", "cbp", "er:update=step", "lwf"])
def test_online_accuracy_is_of_each_batch_before_its_step(method):
    learner = GradientLearner("mlp", 700, 9, method, (1, 2), 0.002, dtype=torch.float64, hidden=30)
    x, y = blobs(123, 700, range(9))
    task, before = replace(task_for(2, x, y), online=True), [learner.trained_module(1)]
    batches, twin = shown(learner, task, x, y, 1), copy.deepcopy(learner)
    twin.learn(task, lambda *_: before.append(twin.trained_module(1)))
    right = sum((one(x).argmax(1) == y).sum() for one, (x, y) in zip(before, batches, strict=False))
    learner.learn(task)
    assert 15 < right < 110
    assert learner.take_logged()["online_acc"][1] == pytest.approx(100 * right.item() / 123)
    assert not learner.take_logged()
