"""Each method against its paper's algorithm, written as an ordinary PyTorch loop in float64.

Where a method draws rows, it is told to draw all that it has, so the loops need not know the draws.
"""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from plain import PlainHead
from torch.nn import functional as F

from perdure.heads import HeadSpec
from perdure.learners.gradient import GradientLearner
from perdure.network import Batch, dense
from research.samples import assert_same_weights, blobs, only, shown, task_for

RATE, OUTPUTS, ROWS = 0.02, 6, 12
CLASSES = [[0, 1], [2, 3], [4, 5]]
OPTIMISERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


class Pair:
    """Perdure's learner and a plain module, which start alike and meet the same batches."""

    def __init__(self, case, method, batch_size=4, task_ids=False):
        head, seeds, self.optimiser_name = case
        spec, self.task_ids = HeadSpec.parse(head, hidden=8), task_ids
        settings = {"optimizer": self.optimiser_name, "short_batch": "mean"}
        self.learner = GradientLearner(
            spec,
            9,
            OUTPUTS,
            method,
            seeds,
            RATE,
            batch_size,
            task_ids,
            "cpu",
            torch.float64,
            **settings,
        )
        self.start = PlainHead(head, 9, OUTPUTS, 8).copy_of(self.learner.trained_module(-1))
        self.restart()

    def restart(self):
        self.plain = copy.deepcopy(self.start)
        self.optimiser = OPTIMISERS[self.optimiser_name](self.plain.parameters(), RATE)

    def tasks(self, masked=True):
        """Teach perdure each task, and give the plain loop its batches."""
        for number, classes in enumerate(CLASSES):
            x, y = blobs(ROWS, 9, classes, seed=number)
            self.competing = only(classes if self.task_ids else range(classes[-1] + 1), OUTPUTS)
            self.competing |= not masked
            task = task_for(len(self.learner.network.seeds), x, y, self.competing)
            batches = shown(self.learner, task, x, y, position=-1)
            self.learner.learn(task)
            yield batches
            assert_same_weights(self.plain, self.learner.trained_module(-1), 1e-8)

    def entropy(self, x, y, among=None, module=None, reduction="mean"):
        among = self.competing if among is None else among
        logits = (module or self.plain)(x).masked_fill(~among, -torch.inf)
        return F.cross_entropy(logits, y, reduction=reduction)

    def step(self, loss):
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

    def weights(self):
        return torch.cat([one.flatten() for one in self.plain.parameters()])

    def gradient(self, loss):
        parts = torch.autograd.grad(loss, list(self.plain.parameters()))
        return torch.cat([one.flatten() for one in parts])


@pytest.fixture(
    params=[("mlp", [3], "sgd"), ("mhc:0.5+lwn", [2, 3], "adam"), ("hcn+ebm", [2, 3], "sgd")],
    ids=lambda case: case[0],
)
def case(request):
    return request.param


def joined(rows):
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def test_online_er_replays_the_rows_of_all_earlier_steps(case):
    pair, kept = (
        Pair(case, "er:memory=99,replay=99,policy=reservoir,update=step,average=pooled"),
        [],
    )
    for batches in pair.tasks():
        for batch in batches:
            kept.append(batch)
            pair.step(pair.entropy(*joined(kept)))


@pytest.mark.parametrize("beta", [0, 0.7])
def test_der_matches_the_raw_logits_that_each_row_had_in_its_step(case, beta):
    pair, kept = Pair(case, f"der:memory=99,replay=99,alpha=0.3,beta={beta}"), []
    for batches in pair.tasks():
        for x, y in batches:
            loss = pair.entropy(x, y)
            if kept:
                old_x, old_y, logits = joined(kept)
                errors = pair.plain(old_x) - logits
                squares = errors.var(1, correction=0) if "ebm" in case[0] else errors.square()
                loss = loss + 0.3 * squares.mean()
                loss = loss + beta * pair.entropy(old_x, old_y)
            kept.append((x, y, pair.plain(x).detach()))
            pair.step(loss)


def test_der_leaves_alone_the_outputs_that_came_after_a_row_was_stored():
    learner = GradientLearner("mlp", 9, 2, "der:memory=99,replay=4,alpha=5,beta=0", batch_size=4)
    learner.learn(task_for(1, *blobs(ROWS, 9, [0, 1])))
    learner.grow(3)
    before = learner.trained_module().readout.weight
    # One step, in which output 2 does not compete: only the stored logits could move it.
    learner.learn(task_for(1, *blobs(4, 9, [0, 1]), only([0, 1], 3)))
    assert (learner.trained_module().readout.weight != before).any(1).tolist() == [
        True,
        True,
        False,
    ]
    learner.learn(task_for(1, *blobs(4, 9, [0, 1]), only([0, 1], 3)))
    assert learner.network.state["buffer.width"][0].tolist() == [2] * ROWS + [3] * 8


@pytest.mark.parametrize("masked", [True, False])
def test_er_ace_spares_only_the_earlier_classes_that_a_batch_lacks(case, masked):
    pair, kept = Pair(case, "er-ace:memory=99,replay=99", batch_size=2), []
    for batches in pair.tasks(masked):
        for x, y in batches:
            spared = {label for _, old in kept for label in old.tolist()} - set(y.tolist())
            loss = pair.entropy(x, y, pair.competing & ~only([*spared], OUTPUTS))
            pair.step(loss + pair.entropy(*joined(kept)) if kept else loss)
            kept.append((x, y))


@pytest.mark.parametrize("replay", [3, 14])
def test_mir_replays_the_earlier_tasks_rows_that_a_virtual_step_harms_most(case, replay):
    if replay == 3 and case[0] == "mlp":
        case = ("mlp+bn", [2, 3], "sgd")
    pair, kept = Pair(case, f"mir:memory=99,replay={replay},candidates=99"), []
    for batches in pair.tasks():
        for x, y in batches:
            if not kept:
                pair.step(pair.entropy(x, y))
                continue
            old_x, old_y = joined(kept)
            before, after = (copy.deepcopy(pair.plain).eval() for _ in range(2))
            trial = copy.deepcopy(pair.plain)
            moves = torch.autograd.grad(pair.entropy(x, y, module=trial), [*trial.parameters()])
            for weight, move in zip(after.parameters(), moves, strict=True):
                weight.data -= RATE * move
            then, now = (pair.entropy(old_x, old_y, None, m, "none") for m in (before, after))
            worst = (now - then).topk(min(replay, len(old_y))).indices
            losses = pair.entropy(*joined([(x, y), (old_x[worst], old_y[worst])]), reduction="none")
            pair.step(losses[:4].mean() + losses[4:].mean())
        kept += batches


@pytest.mark.parametrize("ordered", [True, False])
def test_mir_replays_in_its_first_task_only_if_that_is_a_whole_stream(ordered):
    task = replace(task_for(1, *blobs(ROWS, 9, [0, 1])), ordered=ordered)
    learners = [GradientLearner("mlp", 9, 2, name, batch_size=4) for name in ("mir", "naive")]
    for one in learners:
        one.learn(task)
    assert torch.allclose(*(one.trained_module().entry.weight for one in learners)) != ordered


def test_cutmix_pastes_a_box_and_shares_the_label_by_its_area():
    learner = GradientLearner("mlp", 48, 4, "gdumb:cutmix=1", image_shape=(4, 4, 3))
    y, seen, shares = torch.arange(4), [], set()
    learner.network.module.input_norm.register_forward_pre_hook(lambda _, x: seen.append(x[0][0]))
    for _ in range(20):  # Every value of a picture is its label.
        batch = Batch.mean_of(y.float().repeat(48, 1).T[None], y[None])
        loss, mixed = learner.method.loss(learner.network, batch), seen[-1]
        soft = F.one_hot(mixed.long(), 4).float().mean(1)
        torch.testing.assert_close(loss[0], F.cross_entropy(learner.trained_module()(mixed), soft))
        pasted = (mixed != y[:, None]).any(0).view(4, 4, 3)
        box = pasted.any((1, 2))[:, None] & pasted.any((0, 2))
        assert torch.equal(pasted, box[..., None].expand(4, 4, 3))
        shares.add(int(box.sum()))
    assert len(shares) > 2


def test_gdumb_trains_a_new_network_on_its_memory_alone(case):
    pair = Pair(case, "gdumb:memory=12,epochs=3", batch_size=12)
    for number, _ in enumerate(pair.tasks()):
        x, y = (pair.learner.network.state[key][-1] for key in "xy")
        assert y.bincount().tolist() == [6 // (number + 1)] * 2 * (number + 1)
        pair.restart()
        for _ in range(3):
            pair.step(pair.entropy(x, y))


def test_l2_pulls_towards_the_weights_that_the_last_task_left(case):
    pair = Pair(case, "l2:strength=2")
    for number, batches in enumerate(pair.tasks()):
        anchor = pair.weights().detach()
        for x, y in batches:
            penalty = 2 * (pair.weights() - anchor).square().sum()
            pair.step(pair.entropy(x, y) + (number > 0) * penalty)


def test_si_integrates_the_unpenalised_gradient_along_the_real_path(case):
    pair, importance = Pair(case, "si:strength=3,damping=0.2"), 0
    for batches in pair.tasks():
        anchor, path = pair.weights().detach(), 0
        for x, y in batches:
            before, gradient = pair.weights().detach(), pair.gradient(pair.entropy(x, y))
            pair.step(pair.entropy(x, y) + 3 * (importance * (pair.weights() - anchor) ** 2).sum())
            path = path - gradient * (pair.weights().detach() - before)
        importance = importance + path / ((pair.weights().detach() - anchor) ** 2 + 0.2)
        importance = importance.clamp(min=0)


def test_a_path_that_raised_the_loss_leaves_si_no_negative_importance():
    learner = GradientLearner("mlp", 9, 2, "si", batch_size=1, optimizer="adam:beta2=0", lr=1e-4)
    seen = [(0, learner.network.parameters["entry.weight"].clone())]

    def note(network, loss, gradient):
        seen.append((dense(gradient["entry.weight"]), network.parameters["entry.weight"].clone()))

    # One large gradient, whose momentum then carries the weights against small ones.
    y = (torch.arange(ROWS) > 0).long()
    task = replace(task_for(1, torch.ones(ROWS, 9), y), weight=0.01**y, ordered=True)
    learner.learn(task, note)
    path = sum(g * (before - after) for (_, before), (g, after) in itertools.pairwise(seen))
    assert path.min() < -1e-6
    assert not learner.network.state["importance/entry.weight"][path < -1e-6].any()


@pytest.mark.parametrize("task_ids", [False, True])
def test_mas_weighs_by_each_rows_gradient_of_the_squared_logits(case, task_ids):
    pair, importance = Pair(case, "mas:strength=0.2", task_ids=task_ids), 0
    for batches in pair.tasks():
        anchor = pair.weights().detach()
        for x, y in batches:
            penalty = (importance * (pair.weights() - anchor) ** 2).sum()
            pair.step(pair.entropy(x, y) + 0.2 * penalty)
        for row in joined(batches)[0]:
            length = pair.plain(row[None])[0, pair.competing].square().sum()
            importance = importance + pair.gradient(length).abs() / ROWS


@pytest.mark.parametrize("task_ids", [False, True])
def test_lwf_distils_the_earlier_outputs_of_a_frozen_teacher(case, task_ids):
    pair = Pair(case, "lwf:strength=0.7,temperature=3", task_ids=task_ids)
    for number, batches in enumerate(pair.tasks()):
        teacher = copy.deepcopy(pair.plain).eval()
        softmaxes = CLASSES[:number] if task_ids or not number else [[*range(2 * number)]]
        for x, y in batches:
            loss = pair.entropy(x, y)
            for old in softmaxes:
                p, q = ((m(x)[:, old] / 3).softmax(1) for m in (teacher, pair.plain))
                loss = loss + 0.7 * 9 * (p.detach() * (p.detach() / q).log()).sum(1).mean()
            pair.step(loss)


def directions(module, x):
    """The normalised input of the last layer. An energy readout's own layers come after it."""
    seen = []
    hook = module.last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    module(x)
    hook.remove()
    return F.normalize(seen[0].detach())


@pytest.mark.parametrize("case", [("mlp", [3], "sgd"), ("mhc:0.5+lwn", [2, 3], "adam")])
def test_icarl_distils_herds_and_predicts_by_the_nearest_mean(case):
    pair, exemplars = Pair(case, "icarl:memory=12", batch_size=24), {}
    for number, [(x, y)] in enumerate(pair.tasks()):
        rows = [(x, y), *((kept, torch.full([len(kept)], c)) for c, kept in exemplars.items())]
        (all_x, all_y), seen = joined(rows), 2 * number + 2
        logits = pair.plain(all_x)[:, :seen]
        targets = F.one_hot(all_y, seen).double()
        targets[:, :-2] = logits[:, :-2].detach().sigmoid()
        pair.step(F.binary_cross_entropy(logits.sigmoid(), targets, reduction="sum") / len(all_y))

        for label in CLASSES[number]:
            features, herd = directions(pair.plain, x[y == label]), []
            while len(herd) < len(features):
                left = [row for row in range(len(features)) if row not in herd]
                gaps = [(features[[*herd, row]].mean(0) - features.mean(0)).norm() for row in left]
                herd.append(left[int(torch.stack(gaps).argmin())])
            exemplars[label] = x[y == label][herd]
        exemplars = {label: kept[: 12 // seen] for label, kept in exemplars.items()}
        means = torch.stack([directions(pair.plain, kept).mean(0) for kept in exemplars.values()])
        probe = blobs(60, 9, range(OUTPUTS), seed=7)[0]
        distances = torch.cdist(directions(pair.plain, probe), F.normalize(means))
        scores = pair.learner.scores(probe)[-1]
        torch.testing.assert_close(scores[:, :seen], 20 * (1 - distances**2 / 2))
        assert torch.equal(scores.argmax(1), distances.argmin(1))
