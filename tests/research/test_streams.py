"""Class masks, blurry streams, domains and anytime accuracy, as a learner meets them."""

from dataclasses import dataclass, fields, replace

import numpy as np
import pytest
import torch

import perdure
from perdure.bench.running.jobs import stacks
from perdure.bench.scenarios.scenario import Scenario
from perdure.bench.scenarios.sequence import TaskSequence
from perdure.learners.base import Learner, LearnerSettings
from research.samples import blob_dataset

BLOBS = blob_dataset(rows=240)
SMALL = perdure.Experiment("split", "class", data=BLOBS, heads="mlp", seeds=2, hidden=16, lr=0.1)
BLURRY = replace(SMALL, scenario="blurry")


def run(experiment, **changes):
    return perdure.run(replace(experiment, **changes), jobs=1)


@pytest.mark.parametrize(
    ("masking", "stored", "mask"),
    [(None, "seen", [1, 1, 1, 1, 0, 0]), (True, True, [0, 0, 1, 1, 0, 0]), (False, False, None)],
)
def test_the_class_mask_is_all_that_has_been_seen_unless_one_is_named(masking, stored, mask):
    sequence = TaskSequence(Scenario("split", "class", masking=masking), BLOBS, [0])
    outputs = sequence.task(1).outputs
    assert (outputs if outputs is None else outputs.tolist()) == mask
    assert sequence.scenario.description()["masking"] == stored


def test_class_incremental_digits_put_naive_at_a_fifth_and_joint_above_replay():
    methods = ["naive", "er:memory=10", "joint"]
    naive, er, joint = run(SMALL, data="digits", methods=methods, hidden=100, epochs=3, lr=0.03)
    assert 18 < naive.interval().mean < 30
    assert 50 < er.interval().mean < joint.interval().mean
    assert joint.interval().mean > 91
    expected = np.mean([np.mean(er.accuracy[0, n, :n]) for n in range(1, 6)])
    assert er.by_seed("avg_acc")[0] == pytest.approx(expected)


def test_an_explicit_class_order_is_by_label_and_may_leave_classes_out():
    named = replace(BLOBS, y_train=BLOBS.y_train + 10, y_test=BLOBS.y_test + 10)
    experiment = replace(SMALL, data=named, class_order="13, 10,15,11")
    (result,) = perdure.run(experiment, jobs=1, keep="predictions")
    assert result.class_order == ((13, 10, 15, 11),) * 2
    assert set(result.predictions["label"][result.predictions["task"] == 1]) == {15, 11}
    with pytest.raises(perdure.PerdureError, match="Unknown class '3'"):
        run(experiment, class_order=[3, 10])


@pytest.mark.parametrize("blur", [0, 0.1, 0.25, 0.7])
def test_the_blur_is_the_share_of_a_tasks_rows_outside_its_stretch(blur):
    tasks = np.arange(90_000) // 10_000
    arrived = tasks[Scenario("blurry", tasks=9, blur=blur).arrival_order(tasks, 0)]
    assert (arrived[40_000:50_000] != 4).mean() == pytest.approx(blur, abs=0.02)


def test_a_blurry_stream_shows_the_learner_no_boundary():
    calls, labels = [], []

    @dataclass(frozen=True)
    class Spy(perdure.Method):
        def begin(self, network, task):
            calls.append(task)

        def rehearse(self, network, batch):
            calls.append((network.task, batch.size, bool(network.scores(batch).isfinite().all())))
            labels.append(batch.y[0])
            return batch

    run(BLURRY, data=blob_dataset(rows=6000), methods=Spy(), seeds=1, batch_size=100)
    task, *steps = calls
    assert steps == [(0, 100, True)] * 60  # One task, and the same class mask throughout.
    per_row = [f.name for f in fields(task) if isinstance(getattr(task, f.name), torch.Tensor)]
    assert per_row == ["y"]
    shares = (torch.stack(labels) // 2 == 1).float().mean(1)
    assert shares[0] == shares[-1] == 0
    assert shares.max() > 0.9
    assert shares.diff().abs().max() < 0.3  # The middle task fades in and out, and never jumps.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": "ewc"}, "ewc must be told where each task ends"),
        ({"epochs": 2}, "cannot take epochs"),
        ({"protocol": "task"}, "cannot take the protocol task"),
        ({"blur": 2}, "share from 0 to 1"),
        ({"eval_every": 25}, "only 24 batches"),
        ({"scenario": "split", "blur": 0.1}, "belongs to blurry"),
        ({"scenario": "domains"}, "a data set for each task"),
        ({"data": [BLOBS, BLOBS]}, "cannot take 2 data sets"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(change, message):
    with pytest.raises(perdure.PerdureError, match=message):
        run(BLURRY, **change)


def test_anytime_accuracy_on_a_blurry_stream_is_that_of_a_plain_nearest_mean():
    noisy = replace(BLOBS, x_test=BLOBS.x_test + np.random.default_rng(0).normal(0, 2, (240, 12)))
    sequence = TaskSequence(Scenario("blurry"), noisy, [1])
    task = sequence.blurry_stream()
    x, y = task.inputs(task.positions())[0].numpy(), task.y[0].numpy()
    truth, expected = np.argsort(sequence.class_order(1))[noisy.y_test], []
    for rows in range(30, 241, 30):
        met = np.unique(y[:rows])
        means = np.array([x[:rows][y[:rows] == one].mean(0) for one in met])
        said = met[np.linalg.norm(noisy.x_test[:, None] - means, axis=2).argmin(1)]
        expected.append(100 * (said == truth)[np.isin(truth, met)].mean())
    (result,) = run(BLURRY, data=noisy, heads=PlainMeans(), eval_every=3)
    assert result.anytime_rows.tolist() == list(range(30, 241, 30))
    np.testing.assert_allclose(result.anytime[1], expected)
    assert result.by_seed("anytime_acc")[1] == pytest.approx(np.mean(expected))


@dataclass(frozen=True)
class PlainMeans(LearnerSettings):
    def learner(self, problem):
        return Means(self, problem)


class Means(Learner):
    sums, counts = np.zeros((6, 12)), np.zeros((6, 1))

    def teach(self, lesson):
        for part in lesson:
            hot = np.eye(6)[part.y].T
            self.sums, self.counts = self.sums + hot @ part.x, self.counts + hot.sum(1)[:, None]

    def logits(self, x):
        return -np.linalg.norm(x[:, None] - self.sums / np.maximum(self.counts, 1), axis=2)

    def state(self):
        return {"sums": self.sums, "counts": self.counts}

    def load_state(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("head", ["mlp+bn", "ncm"])
def test_evaluating_along_the_way_changes_nothing_and_meets_the_matrix(head):
    (plain,), (watched,) = (run(SMALL, heads=head, methods="er", eval_every=n) for n in (None, 4))
    np.testing.assert_array_equal(watched.accuracy, plain.accuracy)
    np.testing.assert_allclose(watched.anytime[:, 1::2], plain.seen_accuracy)
    assert np.isnan(plain.by_seed("anytime_acc")).all()


def test_each_domain_is_a_task_with_its_own_test_rows():
    swapped = replace(BLOBS, y_train=5 - BLOBS.y_train, y_test=5 - BLOBS.y_test)
    (result,) = run(SMALL, scenario="domains", protocol=None, data=[BLOBS, swapped], epochs=5)
    np.testing.assert_allclose(result.accuracy[0, 1:], [[100, np.nan], [0, 100]], atol=2)


@pytest.mark.parametrize(
    ("scenario", "method"),
    [("split", "er:memory=5"), ("split", "der:memory=20"), ("split", "joint"), ("blurry", "naive")],
)
def test_unequal_seeds_and_a_grids_rates_share_a_stack_and_keep_their_figures(scenario, method):
    even = blob_dataset(rows=900)
    keep = np.random.default_rng(0).random(900) < (even.y_train + 4) / 9
    x, y = even.x_train[keep], even.y_train[keep]
    data = perdure.Dataset("unequal", x, y, x + np.random.default_rng(1).normal(size=x.shape), y)
    experiment = replace(SMALL, scenario=scenario, data=data, methods=method, seeds=3)
    experiment = replace(experiment, lr=[0.03, 0.1])
    assert len({experiment.resolved(data).sizes(data, seed) for seed in range(3)}) == 3
    assert len(stacks((one, seed) for one in experiment.settings(data) for seed in range(3))) == 1
    for together in run(experiment):
        for seed in range(3):
            (alone,) = run(experiment, lr=together.settings["lr"], first_seed=seed, seeds=1)
            np.testing.assert_array_equal(alone.accuracy[0], together.accuracy[seed])
            np.testing.assert_array_equal(alone.anytime[0], together.anytime[seed])
