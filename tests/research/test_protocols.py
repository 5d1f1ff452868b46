"""Uneven tasks, PILOT's protocol, PyTorch's data sets, and the plasticity scenario."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import perdure
from perdure.bench.scenarios.plasticity import effective_rank
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from research.samples import blob_dataset

TEN = blob_dataset(classes=10, rows=200)
SMALL = perdure.Experiment("split", "class", data=TEN, heads="mlp", seeds=2, hidden=8, lr=0.1)


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({"tasks": 3}, [4, 3, 3]),
        ({"classes_per_task": [4, 2, 2, 2]}, [4, 2, 2, 2]),
        ({"classes_per_task": "1,9"}, [1, 9]),
        ({"classes_per_task": 4}, [4, 4, 2]),
        ({"first_task": 5, "classes_per_task": 2}, [5, 2, 2, 1]),
        ({"first_task": 4, "tasks": 3}, [4, 3, 3]),
    ],
)
@pytest.mark.parametrize("protocol", ["task", "domain", "class"])
def test_tasks_of_any_sizes_use_every_class_once(keys, counts, protocol):
    experiment = replace(SMALL, **keys, protocol=protocol, heads="ncm", seeds=1)
    (result,) = perdure.run(experiment, jobs=1, keep="predictions")
    table = result.predictions
    assert [len(set(table["label"][table["task"] == t])) for t in range(len(counts))] == counts
    assert len(set(table["label"])) == 10
    assert protocol == "domain" or result.by_seed()[0] > 95


def test_classes_that_are_left_out_are_named():
    with pytest.warns(perdure.PerdureWarning, match="use 6 of 10 classes. Left out: 6, 7, 8"):
        perdure.run(replace(SMALL, tasks=3, classes_per_task=2, class_order="sorted"), jobs=1)


def test_pilots_class_order():
    hundred = blob_dataset(classes=100, rows=100)
    order = Scenario("split", class_order="pilot").ordered_classes(hundred, seed=5)
    assert order[:10].tolist() == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]


def test_long_tailed_accuracy_is_given_over_tasks_over_rows_and_by_class(tmp_path):
    keep = np.random.default_rng(0).random(200) < 1.2 - TEN.y_test / 10
    x = TEN.x_test[keep] + np.random.default_rng(1).normal(0, 1.5, (keep.sum(), 12))
    tailed = replace(TEN, x_test=x.astype(np.float32), y_test=TEN.y_test[keep])
    experiment = replace(
        SMALL, data=tailed, heads="ncm", first_task=4, class_order="pilot", seeds=1
    )
    (result,) = perdure.run(experiment, tmp_path, jobs=1, keep="predictions")
    right, label = result.predictions["correct"], result.predictions["label"]
    assert result.by_seed("pooled_acc")[0] == pytest.approx(100 * right.mean())
    assert abs(result.by_seed("pooled_acc") - result.by_seed("acc")) > 0.1
    for name, by_seed in result.class_accuracy.items():
        assert by_seed[0] == pytest.approx(100 * right[label == int(name)].mean())
    assert len((tmp_path / "classes.csv").read_text().splitlines()) == 11

    with pytest.warns(perdure.PerdureWarning, match="Left out"):
        so_far = [
            perdure.run(
                replace(experiment, tasks=n, classes_per_task=2), jobs=1, keep="predictions"
            )
            for n in range(1, 5)
        ]
    average = np.mean([100 * one.predictions["correct"].mean() for (one,) in so_far])
    assert result.by_seed("avg_pooled_acc")[0] == pytest.approx(average)


@pytest.mark.parametrize("scenario", ["blurry", "split"])
def test_the_anytime_curve_ends_on_the_final_model(scenario):
    (result,) = perdure.run(replace(SMALL, scenario=scenario, eval_every=7), jobs=1)
    assert result.anytime_rows.tolist() == [70, 140, 200]
    np.testing.assert_allclose(result.anytime[:, -1], result.by_seed("pooled_acc"))


def test_pytorchs_data_sets_are_data():
    train, test = (
        TensorDataset(torch.tensor(x), torch.tensor(y))
        for x, y in ((TEN.x_train, TEN.y_train), (TEN.x_test, TEN.y_test))
    )
    (pair,), (plain,) = (perdure.run(replace(SMALL, data=d), jobs=1) for d in ((train, test), TEN))
    np.testing.assert_array_equal(pair.accuracy, plain.accuracy)
    (alone,) = perdure.run(replace(SMALL, data=train), jobs=1)
    assert alone.test_rows.sum(1).tolist() == [40, 40]
    with pytest.raises(perdure.PerdureError, match="pair of an example and its label"):
        perdure.load_dataset(TensorDataset(torch.ones(3, 2)))


def test_cifar_10_is_read_from_its_binary_version(tmp_path):
    records = np.random.default_rng(0).integers(256, size=(6, 4, 3073), dtype=np.uint8)
    records[..., 0] = np.arange(4)
    for name, batch in zip(
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], records, strict=True
    ):
        batch.tofile(tmp_path / f"{name}.bin")
    data = perdure.load_dataset(tmp_path)
    assert (data.y_train.tolist(), data.image_shape) == ([0, 1, 2, 3] * 5, (32, 32, 3))
    assert data.stored("test")[1, :3].tolist() == records[5, 1, 1::1024].tolist()


@pytest.mark.parametrize("shuffle", ["features", "labels"])
def test_plasticity_shuffles_the_same_rows_anew_for_each_task(shuffle):
    sequence = TaskSequence(Scenario("plasticity", tasks=3, examples=50, shuffle=shuffle), TEN, [0])
    one, other = sequence.task(1), sequence.task(2)
    x, other_x = (task.inputs(task.positions()) for task in (one, other))
    assert torch.equal(x.sort().values, other_x.sort().values)
    assert torch.equal(one.y.sort().values, other.y.sort().values)
    assert torch.equal(x, other_x) == (shuffle == "labels") != torch.equal(one.y, other.y)
    (result,) = perdure.run(
        perdure.Experiment("plasticity", tasks=2, shuffle=shuffle, data=TEN, heads="mlp", seeds=2),
        jobs=1,
    )
    assert result.logged["online_acc"].shape == (2, 2)


def test_plasticity_measures_each_task_at_a_linear_cost(tmp_path):
    experiment = replace(SMALL, scenario="plasticity", protocol=None, tasks=30, examples=40, lr=0.8)
    events = []
    (result,) = perdure.run(experiment, tmp_path, keep="modules", callback=events.append)
    assert sum(event.name == "accuracy" for event in events) == 2
    assert {name: one.shape for name, one in result.logged.items()} == dict.fromkeys(
        ("online_acc", "dead_units", "effective_rank", "weight_norm"), (2, 30)
    )
    (path,) = (tmp_path / "runs").iterdir()
    assert np.shape(json.loads(path.read_text())["content"]["accuracy"]) == (2, 2, 1)
    weights = torch.cat([one.flatten() for one in result.modules[1].parameters()])
    assert result.logged["weight_norm"][1, -1] == pytest.approx(weights.norm().item(), rel=1e-5)
    assert result.logged["dead_units"][:, -1].mean() > result.logged["dead_units"][:, 0].mean()
    perdure.write_report(tmp_path)
    assert "Online accuracy (%)" in Path(tmp_path, "tables.md").read_text()
    with pytest.raises(perdure.PerdureError, match="follows a network"):
        perdure.run(replace(experiment, heads="ncm"))


def test_the_effective_rank_counts_equal_directions():
    matrices = torch.stack(
        [torch.diag(torch.tensor(v)) for v in ([2.0, 2, 0], [0.0, 0, 0], [3.0, 1, 0])]
    )
    entropy = -(0.75 * np.log(0.75) + 0.25 * np.log(0.25))
    assert effective_rank(matrices).tolist() == pytest.approx([2, 0, np.exp(entropy)])
