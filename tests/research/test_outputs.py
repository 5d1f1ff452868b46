"""What a run hands back beside its figures, and what it leaves in a folder."""

import json
import random
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import perdure
from perdure.bench.report.summary import read_summary
from perdure.bench.results import ResultFolder, to_frame
from perdure.bench.running import training as checkpoint
from perdure.formats.results import key_of
from research.samples import blob_dataset

BLOBS = blob_dataset()
SMALL = perdure.Experiment("split", "class", data=BLOBS, heads="mlp", seeds=2, hidden=8, lr=0.1)
FLAGS = "--data digits --tasks 2 --examples 30 --seeds 2 --hidden 8 --jobs 1"
_PIXELS = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
PICTURES = perdure.Dataset("noise", _PIXELS, np.arange(60) % 6, _PIXELS, np.arange(60) % 6)


def test_the_modules_and_predictions_are_those_behind_the_figures(tmp_path):
    experiment = replace(SMALL, lr=[0.1, 0.03], seeds=3)
    stored = perdure.run(experiment, tmp_path, jobs=1)
    kept = perdure.run(experiment, tmp_path, jobs=1, keep=["modules", "predictions"])
    assert stored[1].modules == ()
    result, table = kept[1], kept[1].predictions
    for seed, module, order in zip(result.seeds, result.modules, result.class_order, strict=True):
        said = np.array(order)[module(torch.tensor(BLOBS.x_test)).argmax(1)]
        own = table["seed"] == seed
        np.testing.assert_array_equal(table["predicted"][own], said[table["row"][own]])
        np.testing.assert_array_equal(table["label"][own], BLOBS.y_test[table["row"][own]])
        assert 100 * table["correct"][own].mean() == pytest.approx(stored[1].by_seed()[seed])
    frame = to_frame(kept)
    assert frame[["lr", "seed"]].to_numpy().tolist() == [
        [r, s] for r in (0.1, 0.03) for s in range(3)
    ]
    assert frame["avg_acc"][3:].tolist() == result.by_seed("avg_acc").tolist()
    assert set(frame["head_settings.hidden"]) == {8}


def test_a_callback_sees_every_loss_and_evaluation():
    events = []
    (result,) = perdure.run(replace(SMALL, eval_every=5), callback=events.append)

    def of(name):
        return [event for event in events if (event.name, event.seed) == (name, 1)]

    assert [event.rows for event in of("loss")] == list(range(10, 121, 10))
    assert of("loss")[3].value < of("loss")[0].value
    assert [event.value for event in of("anytime")] == result.anytime[1].tolist()
    cells = {(event.rows // 40, event.task): event.value for event in of("accuracy")}
    assert cells == {at: cell for at, cell in np.ndenumerate(result.accuracy[1]) if cell >= 0}
    assert {event.label for event in events} == {"mlp, naive, lr 0.1"}


def test_a_module_that_asks_gets_shaped_and_augmented_pictures_new_and_replayed():
    shown = []

    class Own(nn.Linear):
        takes_pictures = True

        def forward(self, x):
            if self.training:
                shown.append(x)
            return super().forward(x.flatten(1))

    experiment = replace(SMALL, data=PICTURES, heads=Own, methods="er", seeds=1, pixels="unit")
    originals = torch.tensor(_PIXELS).permute(0, 3, 1, 2) / 255
    for augment in (False, True):
        shown.clear()
        perdure.run(replace(experiment, augment=augment), jobs=1)
        assert shown[-1].shape == (20, 3, 8, 8)
        is_original = (shown[-1][:, None] == originals).flatten(2).all(2).any(1).view(2, 10)
        assert (is_original.sum(1) < 5).all() if augment else is_original.all()


@pytest.mark.parametrize(
    "change",
    [
        {
            "methods": "er",
            "optimizer": "adam",
            "heads": "mlp+bn",
            "eval_every": 3,
            "lr": [0.1, 0.2],
        },
        {"heads": "exact:width=16"},
        {"data": PICTURES, "backbone": "reduced-resnet18", "augment": True, "methods": "er"}
        | {"optimizer": "sgd:momentum=0.9", "seeds": 1, "dropout": 0.2},
    ],
)
def test_a_run_goes_on_from_its_checkpoint_with_the_same_figures(tmp_path, monkeypatch, change):
    monkeypatch.setattr(checkpoint, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "WORK_PER_SAVE", 0)
    experiment, events = replace(SMALL, **change), []

    def interrupt(event):
        if event.task == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        perdure.run(experiment, tmp_path, callback=interrupt)
    resumed = perdure.run(experiment, tmp_path, callback=events.append, keep="modules")
    assert min(e.rows for e in events if e.seed == 0) > len(experiment.data.y_train) * 2 / 3
    assert not list((tmp_path / "checkpoints").iterdir())
    for one, whole in zip(resumed, perdure.run(experiment, jobs=1, keep="modules"), strict=True):
        np.testing.assert_array_equal(one.accuracy, whole.accuracy)
        np.testing.assert_array_equal(one.anytime, whole.anytime)
        states = (result.modules[0].state_dict() for result in (one, whole))
        torch.testing.assert_close(*states, rtol=0, atol=0)


def rows(folder="results"):
    found = read_summary(Path(folder, "summary.csv"))
    return [(row.section, row.head, row.method, len(row.seeds)) for row in found]


def test_runs_on_one_stream_add_to_one_table_and_each_prints_its_own(command):
    command("run split", FLAGS, "--head mlp --method naive --method er")
    second = command("run split", FLAGS, "--head res --head mlp --seeds 3")
    third = command("run permuted", FLAGS, "--head hcn")
    assert ("res" in second.out, "hcn" in third.out, "res" in third.out) == (True, True, False)
    assert sorted(rows()) == [
        ("run", "mlp", "er", 2),
        ("run", "mlp", "naive", 3),
        ("run", "res", "naive", 3),
        ("run-2", "hcn", "naive", 2),
    ]
    shutil.rmtree("results/runs")
    assert "left out of its table" in command("run rotated", FLAGS, "--head mlp").err
    assert [row[1:] for row in rows()] == [("mlp", "naive", 2)]


def test_a_sweep_that_ends_in_the_middle_of_another_is_kept_with_it(tmp_path):
    other = threading.Thread(
        target=perdure.run, args=(replace(SMALL, heads="res"), tmp_path), kwargs={"jobs": 1}
    )

    def run_the_other_meanwhile(activity, done, total):
        if done and other.ident is None:
            other.start()
            other.join()

    (result,) = perdure.run(SMALL, tmp_path, jobs=1, progress=run_the_other_meanwhile)
    assert result.settings["head"] == "mlp"
    assert [row[1] for row in rows(tmp_path)] == ["res", "mlp"]


def test_pythons_generator_is_left_as_it_was(command):
    before = random.getstate()
    assert command("run split", FLAGS, "--head mlp").status == 0
    perdure.run(SMALL, jobs=1, progress=lambda *_: random.random())
    assert random.getstate() == before


def resealed(change):
    def damage(content):
        document = json.loads(content)
        change(document["content"])
        return json.dumps(document | {"checksum": key_of(document["content"])}).encode()

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"[" * 100_000,
        lambda _: b"\xff\x00",
        lambda _: b'{"format": "2"}',
        resealed(lambda content: content.pop("seeds")),
        resealed(lambda content: content["settings"].pop("head")),
        resealed(lambda content: content["accuracy"][0].pop()),
        resealed(lambda content: content["seeds"].append(7)),
    ],
)
def test_a_file_that_is_not_a_whole_result_counts_as_missing(tmp_path, damage):
    folder = ResultFolder(shutil.copytree(FIXTURE, tmp_path / "results"))
    path = min((folder.path / "runs").iterdir())
    key = path.name.partition("-")[0]
    assert folder.runs(key)
    path.write_bytes(damage(path.read_bytes()))
    assert not folder.runs(key)


FIXTURE = Path(__file__).with_name("results-format-2")


def test_a_folder_of_format_2_opens_whole_and_its_keys_still_hold(tmp_path):
    folder = ResultFolder(shutil.copytree(FIXTURE, tmp_path / "results"))
    (group,) = folder.sections()[0].groups
    (result,) = folder.results(group)
    assert group.tuned == {group.keys[0]: {"lr": 0.1}}
    assert (result.anytime.shape, result.class_order[1]) == ((2, 3), (7, 2, 5, 0))
    experiment = perdure.Experiment.from_toml(FIXTURE / "winner.toml")
    assert [one.key for one in experiment.settings(experiment.dataset())] == group.keys


def test_a_folder_of_format_3_opens_whole():
    folder = ResultFolder(FIXTURE.with_name("results-format-3"))
    (group,) = folder.sections()[0].groups
    (result,) = folder.results(group)
    assert (result.kept, [*group.names.values()], len(result.class_accuracy)) == (8, ["Mine"], 10)
    assert result.logged["online_acc"].shape == (2, 2)
