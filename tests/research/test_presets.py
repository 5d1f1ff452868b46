import csv
from pathlib import Path

import numpy as np
import pytest

import perdure
from perdure.bench import extractor
from perdure.bench.papers import data as paper_data
from perdure.bench.papers.claims import claims, claims_table
from perdure.bench.papers.presets import presets, read_packaged
from perdure.bench.report.summary import read_summary, rows_of
from perdure.bench.results import ResultFolder
from perdure.bench.running.jobs import Job
from research.samples import blob_dataset, save_npz

pytestmark = pytest.mark.filterwarnings("ignore:HAT has used up", "ignore:.*of its grid")


def test_every_published_row_is_in_the_preset_of_its_table():
    planned = {
        (preset.paper, preset.table, part.benchmark, classes, method.partition(":")[0], head)
        for preset in presets().values()
        for part in preset.parts()
        for classes in [part.keys.get("classes_per_task", "")]
        for method in part.keys.get("methods", ["naive"])
        for head in part.keys["heads"]
    }
    _, *rows = csv.reader(read_packaged("published.csv").splitlines())
    published = {tuple(row[:6]) for row in rows}
    assert len(published) == 225
    assert published <= {tuple(map(str, one)) for one in planned}


def test_a_quick_run_of_every_preset_needs_no_download_and_tests_every_claim(tmp_path, monkeypatch):
    done = perdure.reproduce(out=tmp_path, quick=True, jobs=1)
    assert not done.failures
    assert [section.name for section in done.sections] == list(presets())
    assert all("embedded digits" in " ".join(section.all_notes) for section in done.sections)
    rows = read_summary(tmp_path / "summary.csv") + read_summary(tmp_path / "diagnostics.csv")
    assert len(claims_table(rows).rows) == len(claims())

    folder = ResultFolder(tmp_path)
    (study,) = [section for section in done.sections if section.name == "learning-rates"]
    search, final = (
        [r for r in rows_of(folder, study) if r.benchmark == g.title] for g in study.groups[:2]
    )
    assert not set(search[0].seeds) & set(final[0].seeds)
    assert "validation" in search[0].about["data"]
    for row in final:
        tried = [one for one in search if one.head == row.head]
        assert row.about["lr"] == max(tried, key=lambda one: one.interval("acc").mean).about["lr"]

    monkeypatch.setattr(Job, "run", None)
    monkeypatch.setattr("perdure.bench.papers.traces.activation_drift", None)
    again = perdure.reproduce(["paper1-table2", "paper2-figure3"], out=tmp_path, quick=True, jobs=1)
    assert len(again.sections) == 2


def test_the_command_names_each_substitution_and_draws_each_kind_of_figure(command):
    save_npz(blob_dataset(), "mine.npz")
    names = "paper1-figure2 paper1-figure3 paper2-table3 paper2-figure5 paper2-figure6"
    ran = command("reproduce", names, "--quick --jobs 1 --data mnist=mine.npz")
    assert ran.status == 0
    page = Path("reproduction/report.html").read_text()
    for text in (ran.out, page):
        assert "For mnist, the data is the local mine (6 classes, 120 to train on)." in text
        assert "pre-trained for 1 of" in text
        assert "44.3" in text
    for name in names.split():
        assert list(Path("reproduction/figures").glob(f"{name}*.pdf"))
    assert "paper2-table13" in command("reproduce --list").out


def test_data_that_cannot_be_had_is_left_out_and_said(command, monkeypatch):
    def only_digits(data, *arguments, **keywords):
        if data != "digits":
            raise perdure.PerdureError("the server is silent")
        return perdure.load_dataset(data)

    monkeypatch.setattr(paper_data, "load_dataset", only_digits)
    ran = command("reproduce closed-form --quick --jobs 1 --data cifar100=cifar100")
    assert ran.status == 1
    assert "cifar100-features: the server is silent" in ran.err
    assert {row.benchmark for row in read_summary("reproduction/summary.csv")} == {"Permuted MNIST"}


def test_interrupted_pretraining_ends_where_an_unbroken_one_does(tmp_path):
    pictures = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    labels = np.arange(12) % 3

    def interrupt(done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        extractor.pretrain(pictures, labels, tmp_path / "broken", 3, on_epoch=interrupt)
    epochs = []
    resumed = extractor.pretrain(pictures, labels, tmp_path / "broken", 3, on_epoch=epochs.append)
    whole = extractor.pretrain(pictures, labels, tmp_path / "whole", 3)
    assert epochs == [2, 3]
    features = extractor.extract(resumed, pictures)
    assert features.shape == (12, 160)
    np.testing.assert_array_equal(features, extractor.extract(whole, pictures))


def test_the_two_papers_presets_pin_the_class_mask_that_their_figures_were_measured_with():
    for name in ("closed-form", "third-parties"):
        for part in presets()[name].parts():
            assert part.keys.get("protocol") != "class" or "masking" in part.keys
