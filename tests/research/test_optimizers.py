"""Optimisers, schedules and step counts, against torch.optim in float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from plain import PlainHead
from torch import optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

from perdure import PerdureError
from perdure.learners.gradient import GradientLearner
from research.samples import assert_same_weights, blobs, shown, task_for

RATE = 0.02
ORACLES = {
    "sgd": optim.SGD,
    "sgd:weight_decay=0.1": partial(optim.SGD, weight_decay=0.1),
    "sgd:momentum=0.9,weight_decay=1e-2": partial(optim.SGD, momentum=0.9, weight_decay=0.01),
    "sgd:momentum=0.8,nesterov=true": partial(optim.SGD, momentum=0.8, nesterov=True),
    "adam": optim.Adam,
    "adam:beta1=0.5,beta2=0.9,eps=1e-3,weight_decay=0.1": partial(
        optim.Adam, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1
    ),
    "adamw": optim.AdamW,
    "adagrad:weight_decay=0.1": partial(optim.Adagrad, weight_decay=0.1),
}


def build(features=9, hidden=8, classes=4, **settings):
    common = {"seeds": (1, 2), "lr": RATE, "dtype": torch.float64, "hidden": hidden}
    common["short_batch"] = "mean"  # As the plain loop has it.
    learner = GradientLearner("hcn+lwn", features, classes, **common | settings)
    return learner, PlainHead("hcn+lwn", features, classes, hidden).copy_of(
        learner.trained_module(-1)
    )


def step(plain, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(plain(x), y).backward()
    optimizer.step()


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("schedule", "state"), [("constant", "keep"), ("cosine", "reset")])
@pytest.mark.parametrize("name", ORACLES)
def test_each_optimiser_gives_the_weights_of_torch_optim(name, schedule, state, fast):
    size = (700, 30) if name == "sgd" else (9, 8)  # Wide enough for updates to be held back.
    learner, plain = build(
        *size, optimizer=name, schedule=schedule, optimizer_state=state, fast=fast
    )
    for number in range(2):
        if number == 0 or state == "reset":
            optimizer = ORACLES[name](plain.parameters(), RATE)
        x, y = blobs(45, size[0], [number, 2, 3], seed=number)
        task = task_for(2, x, y, epochs=2)
        batches = [batch for epoch in (0, 1) for batch in shown(learner, task, x, y, -1, epoch)]
        cosine = schedule == "cosine" and optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        for batch in batches:
            step(plain, optimizer, *batch)
            if cosine:
                cosine.step()
        learner.learn(task)
    assert_same_weights(plain, learner.trained_module(-1), tolerance=1e-9)


def test_a_warm_up_rises_evenly():
    (learner, _), rates = build(schedule="constant:warmup=0.4"), []
    learner.learn(
        task_for(2, *blobs(100, 9, [0, 1])), lambda net, *_: rates.append(net.rate[0].item())
    )
    assert rates == pytest.approx([RATE * min(n, 4) / 4 for n in range(1, 11)])


@pytest.mark.parametrize(
    ("schedule", "oracle"),
    [
        (
            "step:at=0.2+.6,gamma=0.3",
            partial(lr_scheduler.MultiStepLR, milestones=[3, 9], gamma=0.3),
        ),
        (
            "restarts:cycles=4",
            partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=1, T_mult=2, eta_min=RATE / 100),
        ),
    ],
)
def test_a_schedule_gives_the_rates_of_torch_optim(schedule, oracle):
    (learner, plain), rates, wanted = build(schedule=schedule), [], []
    task = task_for(2, *blobs(50, 9, [0, 1]), epochs=3)
    learner.learn(task, lambda net, *_: rates.append(net.rate[0].item()))
    scheduler = oracle(optimizer := optim.SGD(plain.parameters(), RATE))
    for _ in range(15):
        wanted += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx(wanted)


@pytest.mark.parametrize(("rows", "size"), [(25, 10), (4, 4)])
def test_a_number_of_steps_cycles_through_reshuffled_rows(rows, size):
    learner, plain = build()
    x, y = blobs(rows, 9, [0, 1])
    task, optimizer = replace(task_for(2, x, y), steps=7), optim.SGD(plain.parameters(), RATE)
    order = torch.cat([learner.network.order(task, epoch)[-1] for epoch in range(7)])
    for positions in order.split(size)[:7]:
        step(plain, optimizer, x[positions], y[positions])
    learner.learn(task)
    assert_same_weights(plain, learner.trained_module(-1))


@pytest.mark.parametrize("name", ["sgd:momentum=0.9", "adam", "adagrad"])
def test_the_moments_are_saved_and_grow_with_the_head(name):
    (learner, _), (resumed, _) = build(optimizer=name), build(optimizer=name)
    learner.learn(task_for(2, *blobs(30, 9, [0, 1])))
    resumed.load_state(learner.state())
    for one in (learner, resumed):
        one.grow(6)
        one.learn(task_for(2, *blobs(30, 9, [4, 5])))
    assert any(key.startswith("optimizer.") for key in learner.state())
    torch.testing.assert_close(resumed.state(), learner.state(), rtol=0, atol=0)


def test_a_task_resumes_after_any_epoch():
    settings = {"optimizer": "adam", "schedule": "cosine", "augment": True, "image_shape": (3, 3)}
    (learner, _), (resumed, _) = build(**settings), build(**settings)
    task = task_for(2, *blobs(30, 9, [0, 1]), epochs=3)

    def checkpoint(rows, loss):
        if rows == 60:
            resumed.load_state(learner.state())

    learner.learn(replace(task, after_step=checkpoint))
    resumed.learn(replace(task, start_epoch=2))
    torch.testing.assert_close(resumed.state(), learner.state(), rtol=0, atol=0)


def test_a_methods_own_rate_replaces_the_runs():
    (own, _), (usual, _) = build(method="naive:lr=0.1"), build(lr=0.1)
    for one in (own, usual):
        one.learn(task_for(2, *blobs(30, 9, [0, 1])))
    torch.testing.assert_close(own.state(), usual.state(), rtol=0, atol=0)
    assert own.settings.description() == usual.settings.description()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adma"}, "Did you mean 'adam'"),
        ({"optimizer": "adam:momentum=0.9"}, "weight_decay, beta1, beta2, eps"),
        ({"optimizer": "sgd:momentum=1"}, "momentum must be at least 0 and below 1"),
        ({"optimizer": "sgd:weight_decay=nan"}, "weight_decay must be at least 0"),
        ({"schedule": "linear"}, "constant, cosine"),
        ({"schedule": "step:at=30+60"}, "shares of a task"),
        ({"optimizer_state": "drop"}, "keep, reset"),
        ({"method": "er:lr=-1"}, "lr must be a number above zero"),
        ({"augment": True}, "needs pictures"),
    ],
)
def test_a_mistaken_setting_is_explained(settings, message):
    with pytest.raises(PerdureError, match=message):
        build(**settings)
