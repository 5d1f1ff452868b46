"""Scenarios on arrays whose values reveal their row, column and label."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.ndimage
import torch

from perdure import Dataset, PerdureError
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.learners.base import Learner
from perdure.learners.gradient import GradientLearner

ROWS, WIDTH, CLASSES = 60, 20, 6
X = (100 * np.arange(ROWS)[:, None] + np.arange(WIDTH)).astype(np.float32)
Y = np.arange(ROWS) % CLASSES
TELLING = Dataset("telling", X, Y, X[:30], Y[:30])


def contents(task, position=0):
    x = task.inputs(task.positions())[position].long()
    return x[:, 0] // 100, x % 100


def test_permuted_tasks_keep_their_labels_and_task_1_its_order():
    sequence = TaskSequence(
        Scenario("permuted", tasks=3, examples=10, first_examples=25), TELLING, [0, 1]
    )
    orders = set()
    for number, position in np.ndindex(3, 2):
        task = sequence.task(number)
        rows, columns = contents(task, position)
        assert len(rows.unique()) == (10 if number else 25)
        assert torch.equal(task.y[position], rows % CLASSES)
        assert (columns == columns[0]).all()
        assert sorted(columns[0].tolist()) == list(range(WIDTH))
        assert (columns[0].tolist() == list(range(WIDTH))) == (number == 0)
        orders.add(tuple(columns[0].tolist()))
    assert len(orders) == 5


@pytest.mark.parametrize("protocol", ["task", "domain", "class"])
def test_split_tasks_share_out_the_classes(protocol):
    scenario = Scenario("split", protocol, classes_per_task=4, masking=True)
    sequence = TaskSequence(scenario, TELLING, [0])
    tasks = [sequence.task(number) for number in range(sequence.n_tasks)]
    pairs = [
        set(zip((contents(t)[0] % CLASSES).tolist(), t.y[0].tolist(), strict=True)) for t in tasks
    ]
    assert sorted(label for one in pairs for label, _ in one) == list(range(CLASSES))
    later = [0, 1] if protocol == "domain" else [4, 5]
    assert [sorted(output for _, output in one) for one in pairs] == [[0, 1, 2, 3], later]
    if protocol != "domain":
        assert tasks[1].outputs.tolist() == [False] * 4 + [True] * 2


class LatestWins(Learner):
    """Knows every label, but scores the last two outputs above all others."""

    def scores(self, x, task=None):
        known = torch.nn.functional.one_hot(x[..., 0].long() // 100 % CLASSES, CLASSES)
        return known + torch.tensor([0, 0, 0, 0, 2.0, 2.0])

    teach = logits = state = load_state = None


@pytest.mark.parametrize(
    ("protocol", "learnt", "expected"),
    [("task", 3, [100, 100, 100]), ("class", 3, [0, 0, 100]), ("class", 2, [100, 100, 100])],
)
def test_only_the_task_protocol_is_told_the_task(protocol, learnt, expected):
    scenario = Scenario("split", protocol, classes_per_task=2, class_order="sorted")
    sequence = TaskSequence(scenario, TELLING, [0])
    learner = LatestWins(SimpleNamespace(needs_task_id=False), None)
    assert [sequence.accuracy(learner, task, learnt)[0] for task in range(3)] == expected


def test_rotation_agrees_with_scipy():
    pictures = np.zeros((4, 15, 15), np.float32)
    pictures[:, 4:11, 4:11] = np.random.default_rng(0).random((7, 7))
    flat, y = pictures.reshape(4, -1), np.arange(4) % 2
    scenario = Scenario("rotated", tasks=3, pixels="unit")
    sequence = TaskSequence(scenario, Dataset("dots", flat, y, flat, y, (15, 15)), [0, 1])
    for number, position in np.ndindex(3, 2):
        task, degrees = sequence.task(number), np.degrees(sequence.views[number, position].item())
        expected = scipy.ndimage.rotate(pictures[0], degrees, reshape=False, order=1)
        found = task.inputs(task.positions())[position, 0].view(15, 15)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        assert (degrees == 0) == (number == 0)


def test_pixels_are_standardised_without_changing_the_data():
    dataset = replace(TELLING, x_train=X / X.max(), x_test=X[:30] / X.max(), image_shape=(4, 5))
    sequence = TaskSequence(Scenario("permuted", tasks=1), dataset, [0])
    x = (task := sequence.task(0)).inputs(task.positions())
    sequence.accuracy(GradientLearner("mlp", WIDTH, CLASSES), 0, 0)
    assert (x.mean().item(), x.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    assert dataset.x_train.min() == dataset.x_test.min() == 0


def test_noise_shuffles_its_share_of_positions_anew_for_each_batch():
    task = TaskSequence(Scenario("permuted", tasks=1, noise=0.25), TELLING, [0]).task(0)
    seen = []
    GradientLearner("mlp", WIDTH, CLASSES, lr=1e-12).learn(
        task, lambda network, loss, gradient: seen.append(gradient["entry.weight"].inputs[0] % 100)
    )
    for columns in seen:
        assert (columns == columns[0]).all()
        assert sorted(columns[0].tolist()) == list(range(WIDTH))
        assert (columns[0] != torch.arange(WIDTH)).sum() <= 5
    assert len({tuple(columns[0].tolist()) for columns in seen}) == 6


def test_joint_training_shows_the_same_rows_as_the_sequence():
    sequence = TaskSequence(
        Scenario("permuted", tasks=3, examples=7, first_epochs=2), TELLING, [0, 1]
    )
    tasks, joint = [sequence.task(n) for n in (0, 0, 1, 2)], sequence.all_tasks_as_one()
    in_turn = torch.cat([task.inputs(task.positions()) for task in tasks], 1)
    assert torch.equal(joint.inputs(joint.positions()), in_turn)
    assert torch.equal(joint.y, torch.cat([task.y for task in tasks], 1))


def test_validation_rows_come_from_the_training_rows_alone():
    held = TELLING.for_validation(0.2)
    assert np.bincount(held.y_test).tolist() == [2] * CLASSES
    assert sorted([*held.x_train[:, 0], *held.x_test[:, 0]]) == X[:, 0].tolist()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scenario": "rotated"}, "needs pictures"),
        ({"scenario": "permuted", "examples": 61}, "has 60 to train on"),
        ({"scenario": "split", "classes_per_task": 2, "tasks": 4}, "too few"),
        ({"scenario": "permuted", "noise": 10}, "share from 0 to 1"),
        ({"scenario": "split", "protocol": "classes"}, "task, domain, class"),
    ],
)
def test_an_impossible_scenario_is_explained(keys, message):
    with pytest.raises(PerdureError, match=message):
        Scenario(**keys).resolved(TELLING)
