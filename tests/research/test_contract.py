"""What holds for every head with every method. Set PERDURE_EVERY_PAIR=1 to try every pair."""

import os
from dataclasses import replace

import pytest
import torch

from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.methods import METHODS
from research.samples import HEADS, blobs, only, task_for

VARIANTS = [
    "ewc:fisher=per-example",
    "ewc:fisher=sampled",
    "er:memory=8,policy=reservoir",
    "er:memory=8,policy=class-balanced,update=step",
]
LESSONS = [[0, 1, 2], [3], [4, 5, 6, 7]]
SMALL = {"gdumb": "gdumb:memory=18,epochs=4", "icarl": "icarl:memory=9", "der": "der:memory=20"}

pytestmark = pytest.mark.filterwarnings("ignore:HAT has used up", "ignore:The penalty of")


def build(head, method, seeds, classes=3):
    name, _, dropout = head.partition(" ")
    spec, method = (
        HeadSpec.parse(name, hidden=32, dropout=float(dropout or 0)),
        SMALL.get(method, method),
    )
    return GradientLearner(spec, 9, classes, method, seeds, 0.1, 4, True, dtype=torch.float64)


def teach(learner, number):
    classes = LESSONS[number]
    x, y = blobs(36, 9, classes, seed=number)
    learner.grow(classes[-1] + 1)
    outputs = only(classes, classes[-1] + 1)
    learner.learn(
        task_for(len(learner.network.seeds), x, y, outputs, epochs=2 if number == 0 else 1)
    )
    return x, y


def pairs():
    """Each method with a plain and a gated head, taken in turn so that all heads occur."""
    for turn, method in enumerate([*METHODS, *VARIANTS]):
        some = [HEADS[turn % 8], HEADS[8 + (3 * turn + 2) % 8]]
        for head in [*(HEADS if os.environ.get("PERDURE_EVERY_PAIR") else some), "hcn 0.1"]:
            yield method, head


@pytest.mark.parametrize(("method", "head"), list(pairs()))
def test_it_learns_grows_resumes_and_is_the_same_alone_as_in_a_stack(head, method):
    stack, alone = build(head, method, [5, 6]), build(head, method, [6])
    x, y = teach(stack, 0)
    scores = stack.scores(x, task=0)
    assert (scores.argmax(-1) == y).double().mean() > 0.7
    assert not torch.equal(scores[0], scores[1])

    stack.grow(4)
    torch.testing.assert_close(stack.scores(x, task=0)[..., :3], scores, rtol=0, atol=1e-12)

    teach(alone, 0)
    for number in (1, 2):
        teach(stack, number)
        resumed = build(head, method, [6], LESSONS[number][0])
        resumed.load_state(alone.state())
        teach(alone := resumed, number)
    for task in range(3):
        together = stack.scores(x, task)[1]
        assert together.isfinite().all()
        torch.testing.assert_close(alone.scores(x, task)[0], together, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "method",
    [
        "er",
        "er:policy=reservoir,update=step",
        "der:memory=50",
        "er-ace:memory=50",
        "mir:memory=50",
        "l2",
        "cbp:rate=0.01,maturity=5",
        "redo:period=9",
        "shrink-perturb",
    ],
)
def test_seeds_with_tasks_of_different_sizes_are_the_same_in_a_stack(method):
    stack, alone = (build("mlp", method, seeds) for seeds in ([5, 6], [6]))
    assert stack.method.stacks_unevenly(100)
    for number, sizes in enumerate([(130, 107), (102, 121)]):
        x, y = blobs(max(sizes), 9, [number, 2], seed=number)
        stack.learn(replace(task_for(2, x, y), sizes=sizes))
        alone.learn(task_for(1, x[: sizes[1]], y[: sizes[1]]))
    torch.testing.assert_close(alone.scores(x, 0)[0], stack.scores(x, 0)[1], rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", [name for name, kind in METHODS.items() if kind.looks_ahead])
def test_holding_back_a_wide_layers_updates_changes_nothing(method):
    scores = []
    for fast in (True, False):
        how = {"task_ids": True, "dtype": torch.float64, "fast": fast}
        learner = GradientLearner(
            HeadSpec("mlp", hidden=30), 700, 4, SMALL.get(method, method), **how
        )
        for classes in ([0, 1], [2, 3]):
            x, y = blobs(40, 700, classes)
            learner.learn(task_for(1, x, y, only(classes, 4)))
        scores.append(learner.scores(x, 1))
    torch.testing.assert_close(*scores, rtol=0, atol=1e-8)
