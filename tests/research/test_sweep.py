"""Result folders: only what is missing or changed is run, however the last attempt ended."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import perdure
from perdure.bench.report.summary import read_summary
from perdure.bench.results import ResultFolder
from perdure.bench.running.jobs import Job
from research.samples import blob_dataset, save_npz

SMALL = perdure.Experiment(
    "permuted", tasks=3, examples=40, data=blob_dataset(), heads=["mlp", "hcn"], seeds=2, hidden=8
)


@pytest.fixture
def trained(monkeypatch):
    """The head and the seeds of every job that is run."""
    jobs, run = [], Job.run

    def watched(job, *arguments):
        jobs.append((job.settings[0].description["head"], job.seeds))
        return run(job, *arguments)

    monkeypatch.setattr(Job, "run", watched)
    return jobs


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"evaluate": "final"}, []),
        ({"data": replace(SMALL.data, name="renamed")}, []),
        ({"heads": ["HCN", "res", "mlp"]}, [("res", (0, 1))]),
        ({"seeds": 3}, [("mlp", (2,)), ("hcn", (2,))]),
        ({"lr": 0.02, "heads": "mlp"}, [("mlp", (0, 1))]),
        ({"evaluate": "all", "heads": "mlp"}, [("mlp", (0, 1))]),
        (
            {"data": replace(SMALL.data, x_test=-SMALL.data.x_test), "heads": "mlp"},
            [("mlp", (0, 1))],
        ),
    ],
)
def test_a_second_run_does_only_what_is_missing(tmp_path, trained, change, expected):
    perdure.run(SMALL, tmp_path, jobs=1)
    trained.clear()
    perdure.run(replace(SMALL, **change), tmp_path, jobs=1)
    assert trained == expected


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b.replace(b"null", b"50.0", 1)])
def test_a_damaged_result_is_made_again(tmp_path, trained, damage):
    perdure.run(SMALL, tmp_path, jobs=1)
    before, path = (tmp_path / "summary.csv").read_text(), next((tmp_path / "runs").iterdir())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(perdure.PerdureError, match="Repeat the command"):
        perdure.write_report(tmp_path)
    perdure.run(SMALL, tmp_path, jobs=1)
    assert len(trained) == 3
    assert (tmp_path / "summary.csv").read_text() == before


def test_a_killed_parallel_run_ends_with_the_figures_of_an_unbroken_one(command, tmp_path):
    data = save_npz(blob_dataset(rows=600), tmp_path / "blobs.npz")
    flags = "permuted --tasks 4 --seeds 3 --hidden 8 --method naive --method er --method ewc --data"
    arguments = [sys.executable, "-m", "perdure", "run", *flags.split(), data, "--jobs", "2"]
    with subprocess.Popen([*arguments, "--out", "broken"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(Path("broken/runs").glob("*.json"))) < 2:
            time.sleep(0.01)
        process.kill()
    assert 2 <= len(list(Path("broken/runs").glob("*.json"))) < 9
    for out in ("broken", "whole"):
        assert command("run", flags, data, "--jobs 1 --out", out).status == 0
    assert Path("broken/summary.csv").read_text() == Path("whole/summary.csv").read_text()


def test_a_diverged_seed_does_not_disturb_its_stack():
    wild = SMALL.data.x_train.copy()
    wild[0] = 1e30
    experiment = replace(SMALL, data=replace(SMALL.data, x_train=wild), heads="mlp", seeds=8)
    (result,), (clean,) = (
        perdure.run(experiment, jobs=1),
        perdure.run(replace(experiment, data=SMALL.data), jobs=1),
    )
    sound = ~np.isnan(result.by_seed())
    assert 0 < result.diverged == (~sound).sum() < 8
    assert result.by_seed()[sound].tolist() == clean.by_seed()[sound].tolist()


def test_classes_of_unequal_size_and_closed_form_learners_share_a_sweep():
    data = blob_dataset(rows=125)
    experiment = perdure.Experiment(
        "split",
        "class",
        data=data,
        heads=["mlp", "exact", "ncm"],
        methods=["naive", "joint"],
        seeds=3,
    )
    mlp, exact, ncm, joint = perdure.run(replace(experiment, masking=False, epochs=10), jobs=1)
    assert mlp.interval().mean < 90 < min(one.interval().mean for one in (exact, ncm, joint))
    assert not any(one.settings["task_id"] for one in (mlp, exact))
    assert exact.state_bytes > mlp.state_bytes > ncm.state_bytes


def test_a_module_and_a_method_of_ones_own_count_by_their_content(tmp_path, trained):
    def narrow(features, classes):
        return nn.Sequential(nn.Linear(features, 4), nn.Dropout(), nn.Linear(4, classes))

    first = narrow

    def narrow(features, classes):
        return nn.Sequential(nn.Linear(features, 5), nn.Dropout(), nn.Linear(5, classes))

    @dataclass(frozen=True)
    class Still(perdure.Method):
        def correct(self, network, gradient):
            gradient.clear()

    before = torch.get_rng_state()
    for head in (first, first, narrow):
        experiment = replace(SMALL, heads=head, methods=["naive", Still()], evaluate="all")
        moved, still = perdure.run(experiment, tmp_path, jobs=1)
    assert trained == [("narrow", (0,)), ("narrow", (1,))] * 4
    assert torch.equal(before, torch.get_rng_state())
    assert (still.accuracy == still.accuracy[:, :1]).all()
    assert (moved.accuracy != moved.accuracy[:, :1]).any()


def test_a_module_of_the_wrong_shape_is_refused_before_training(trained):
    with pytest.raises(
        perdure.PerdureError, match=r"must map \[rows, 12\] features to \[rows, 6\]"
    ):
        perdure.run(replace(SMALL, heads=["mlp", nn.Linear(12, 3)]), jobs=1)
    assert not trained


FIXTURE = Path(__file__).with_name("results-format-1")


def test_a_folder_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "results")
    perdure.write_report(folder)
    for name in ("summary.csv", "diagnostics.csv"):
        pairs = zip(read_summary(FIXTURE / name), read_summary(folder / name), strict=True)
        for then, now in pairs:
            # Its matrices also give a metric that its summary had no column for.
            now.by_seed.pop("avg_acc", None)
            np.testing.assert_equal(vars(now), vars(replace(then, kept=now.kept)))


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    path = shutil.copytree(FIXTURE, tmp_path / "results") / "sections" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(perdure.PerdureError, match="newer perdure"):
        ResultFolder(tmp_path / "results").sections()
