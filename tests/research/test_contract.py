"""What holds for every head with every method."""

import pytest
import torch

from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.methods import METHODS
from research.samples import HEADS, blobs, only, task_for

VARIANTS = ["ewc:fisher=per-example", "ewc:fisher=sampled", "er:memory=8,policy=reservoir"]
LESSONS = [[0, 1, 2], [3], [4, 5, 6, 7]]

pytestmark = [
    pytest.mark.parametrize("head", HEADS),
    pytest.mark.parametrize("method", [*METHODS, *VARIANTS]),
    pytest.mark.filterwarnings("ignore:HAT has used up"),
]


def build(head, method, seeds, classes=3):
    spec = HeadSpec.parse(head, hidden=32)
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
