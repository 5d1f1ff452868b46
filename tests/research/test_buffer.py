from collections import Counter

import numpy as np
import pytest
import torch

from perdure.errors import PerdureError
from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.network.buffer import POLICIES, Buffer
from perdure.task import Task

SIZES = (3, 40, 17)


def network_for(seeds):
    spec = HeadSpec.parse("mlp", hidden=2, depth=1)
    return GradientLearner(spec, 1, 6, seeds=seeds, dtype=torch.float64).network


def filled(policy, memory, seeds, by_step):
    """A row's one feature is its number, and task t has the classes 2t and 2t + 1, one to three."""
    network, start = network_for(seeds), 0
    for number, size in enumerate(SIZES):
        x = torch.arange(start, start := start + size, dtype=torch.float64)[:, None]
        y = 2 * number + (torch.arange(size) % 4 > 0)
        task = Task(y.expand(len(seeds), -1), x.__getitem__)
        network.begin(task)
        buffer = Buffer(network, memory, policy)
        if by_step:
            for positions in network.order(task).split(4, 1):
                batch = network.batch(task, positions)
                buffer.add(batch, twice=2 * batch.x)
        else:
            buffer.add_task(task, twice=2 * x.expand(len(seeds), -1, -1))
        network.finish()
    return network, buffer


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("policy", POLICIES)
def test_columns_stay_with_their_rows_and_a_seed_is_the_same_in_any_stack(policy, by_step):
    (_, stack), (_, alone) = (filled(policy, 12, seeds, by_step) for seeds in ([4, 5, 6], [5]))
    rows = stack.batch()
    assert rows.size == (27 if policy == "per-task" else 12)
    assert all(len(one.unique()) == rows.size for one in rows.x)
    assert torch.equal(stack.column("twice"), 2 * rows.x)
    assert torch.equal(stack.column("tasks"), (rows.x[..., 0] >= 3).long() + (rows.x[..., 0] >= 43))
    assert torch.equal(stack.column("tasks"), rows.y // 2)
    assert torch.equal(alone.draw(5).x[0], stack.draw(5).x[1])
    stack.check(twice=[1])


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize(
    ("policy", "column", "expected"),
    [("class-balanced", "y", [1, 2, 4, 4, 4, 4]), ("task-balanced", "tasks", [3, 8, 8])],
)
def test_what_a_small_group_leaves_over_goes_to_the_others(policy, column, expected, by_step):
    _, buffer = filled(policy, 19, range(3), by_step)
    assert [one.bincount().tolist() for one in buffer.column(column)] == [expected] * 3


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize(
    ("policy", "chances"), [("reservoir", [0.25] * 3), ("task-balanced", [1, 6 / 40, 6 / 17])]
)
def test_every_row_has_its_fair_chance(policy, chances, by_step):
    _, buffer = filled(policy, 15, range(300), by_step)
    kept = buffer.column("x").long().flatten().bincount(minlength=sum(SIZES)) / 300
    assert kept.tolist() == pytest.approx(np.repeat(chances, SIZES).tolist(), abs=0.09)


def test_a_class_balanced_draw_shows_a_rare_class_as_often_as_any():
    _, buffer = filled("class-balanced", 60, [0], by_step=False)
    drawn = Counter(y for _ in range(50) for y in buffer.draw(60).y[0].tolist())
    assert [drawn[y] / 3000 for y in range(6)] == pytest.approx([1 / 6] * 6, abs=0.03)


def test_a_column_that_widens_is_padded_with_zeros():
    network = network_for([0])
    task = Task.of(torch.zeros(2, 1), torch.tensor([0, 1]))
    buffer = Buffer(network, 9)
    for width in (1, 3):
        buffer.add_task(task, logits=torch.ones(1, 2, width))
    assert buffer.column("logits").tolist() == [[[1, 0, 0]] * 2 + [[1, 1, 1]] * 2]


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("x", lambda x: x[:, 1:]),
        ("x", lambda x: x.float()),
        ("y", lambda y: y + 6),
        ("y", lambda y: y[0]),
        ("tasks", lambda tasks: tasks - 3),
        ("seen", lambda seen: seen * 0),
        ("buffer.twice", lambda twice: twice[..., 0]),
    ],
)
def test_stored_tensors_that_it_cannot_have_written_are_refused(key, change):
    network, buffer = filled("reservoir", 12, [0], by_step=False)
    network.state[key] = change(network.state[key])
    with pytest.raises(PerdureError, match=r"its (buffer|tensors)"):
        buffer.check(twice=[1])
    del network.state[key]
    with pytest.raises(PerdureError, match=r"its (buffer|tensors)"):
        buffer.check(twice=[1])


def test_the_run_lengths_of_format_1_become_each_rows_task():
    network, buffer = filled("per-task", 12, [0], by_step=False)
    tasks = network.state.pop("tasks")
    network.state["sizes"] = torch.tensor([3, 12, 12])
    buffer.check()
    assert torch.equal(buffer.column("tasks"), tasks)
