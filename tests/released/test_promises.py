"""What the releases stored, measured and documented still holds. The pins never change.

`models` and the figures are from commit 1098625. `served` and the programs are from d1c35de.
`format-3` has a model file, a journal and a bundle of version 0.3.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import perdure_runtime
from perdure import Model, PerdureError
from perdure.store import journal, stored
from released.cases import DATA, HERE, MODELS, RUNS, figures, lesson

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_its_released_keys_and_figures(name, tmp_path):
    pinned, found = json.loads((HERE / "figures.json").read_text())[name], figures(name, tmp_path)
    assert found["keys"] == pinned["keys"]
    for mine, theirs in zip(found["accuracy"], pinned["accuracy"], strict=True):
        # Another processor rounds differently, which may move a test row or two in a few cells.
        gaps = np.abs(np.array(mine) - theirs)
        assert gaps.max() < 3
        assert gaps.mean() < 0.2


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_predicts_as_it_did_and_takes_a_lesson(name, tmp_path):
    kind = MODELS[name][0]
    reading = {} if kind == "table" else {"encoder": str(DATA / f"{kind}-encoder")}
    path = shutil.copy(HERE / "models" / f"{name}.perdure", tmp_path)
    pinned = json.loads((HERE / "probabilities.json").read_text())[name]

    def predicts_as_pinned(model):
        for number, expected in enumerate(pinned):
            found = model.predict_proba(lesson(kind, number)[0], **reading)
            np.testing.assert_allclose(found, expected, atol=1e-9 if kind == "table" else 1e-3)

    predicts_as_pinned(Model.load(path))
    Model.load(path).save(path)
    predicts_as_pinned(Model.load(path))

    with Model.editing(path) as model:
        assert not model.learn(*lesson(kind, 1), **reading).examples, "A repeat is recognised."
        (added,) = model.learn(*lesson(kind, 2), **reading).added
    model = Model.load(path)
    assert len(model.classes) == 3
    if name not in ("network-naive", "network-ewc"):  # These learn little from a single class.
        assert set(model.predict(lesson(kind, 2)[0], **reading)) == {added}
    if not name.startswith("network"):
        assert sum(model.undo(*lesson(kind, 0), **reading).values()) in (3, 12)
        assert len(model.classes) == 2


@pytest.mark.parametrize("program", sorted((HERE / "programs").iterdir()), ids=lambda p: p.stem)
def test_a_documented_program_still_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(
        shutil.copy(program, "example.py"), run_name="example"
    )  # It has its own asserts.


READING = {"encoder": str(DATA / "text-encoder")}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A model whose service was killed. Its file and its journal both hold labels from the page."""
    monkeypatch.chdir(shutil.copytree(HERE / "served", tmp_path / "served"))
    return Path("model.perdure")


def test_the_first_journal_gives_the_same_answers_before_and_after_its_fold(served):
    pinned = json.loads(Path("answers.json").read_text())
    for _ in range(2):
        model = Model.load(served)
        assert model.info()["classes"] == pinned["classes"]
        found = model.predict_proba("pool.csv", **READING)
        np.testing.assert_allclose(found, pinned["probabilities"], atol=1e-3)
        notes = stored.load(served).notes
        assert (len(notes["receipts"]), len(notes["skipped"])) == (2, 1)
        model.save(served)
        assert not list(Path().glob("*.journal*"))


def test_revert_takes_back_only_the_first_journals_last_change(served):
    assert Model.revert(served).classes == ["card", "coffee_shop", "funds", "other"]
    assert not journal.read(served)


def test_labels_from_the_page_carry_over_and_other_rows_are_unknown(served):
    model = Model.load(served)
    found = [(row.label, row.source) for row in model.labels("pool.csv", **READING)]
    page = {0: "coffee_shop", 1: "coffee_shop", 4: "funds"}
    assert found == [(page.get(n), "the page" if n in page else None) for n in range(8)]
    assert (model.info()["examples"], model.info()["unknown_examples"]) == (13, 10)
    assert model.learn(["cafe"], ["card"], **READING).relabelled == 1


def test_a_released_lesson_is_recognised_when_its_sheet_has_grown(served):
    model = Model.load(served)
    grown = Path("first.csv").read_text() + "the lost card,card,y\n"
    Path("grown.csv").write_text(grown)
    report = model.learn("grown.csv", **READING)
    assert (report.new, report.known, model.info()["unknown_examples"]) == (1, 6, 4)
    assert model.info()["classes"] == {"card": 5, "coffee_shop": 3, "funds": 5}


def test_a_released_lesson_that_was_undone_is_not_forced_out_again(served):
    model = Model.load(served)
    model.undo("first.csv", **READING)
    with pytest.raises(PerdureError, match="already subtracted"):
        model.undo("first.csv", force=True, **READING)


def test_a_released_lesson_is_undone_under_its_old_names(served):
    assert Model.load(served).undo("first.csv", **READING) == {"card": 3, "funds": 3}


def test_unknown_rows_are_undone_only_by_force_and_only_once(served):
    model, row = Model.load(served), (["lost the card"], ["card"])
    with pytest.raises(PerdureError, match="before it kept one"):
        model.undo(*row, **READING)
    assert model.undo(*row, force=True, **READING) == {"card": 1}
    with pytest.raises(PerdureError, match="already subtracted"):
        model.undo(*row, force=True, **READING)
    with pytest.raises(PerdureError, match="never taught for 'other'"):
        model.undo(["my cafe", "money"], ["other"] * 2, force=True, **READING)


def test_format_3_keeps_its_answers_its_record_and_its_versions(tmp_path, monkeypatch):
    """It has names, a pool, a listed class, and four changes in a journal of the second format."""
    monkeypatch.chdir(shutil.copytree(HERE / "format-3", tmp_path / "kept"))
    pinned, pool = json.loads(Path("answers.json").read_text()), HERE / "served" / "pool.csv"
    bundled = perdure_runtime.load("bundle").predict_proba(pool.read_text().splitlines()[1:])
    np.testing.assert_allclose(bundled, pinned["probabilities"], atol=1e-3)
    assert [version.number for version in Model.history("model.perdure")] == [1, 2, 3, 4, 5, 6]
    for _ in range(2):
        model = Model.load("model.perdure")
        assert model.info()["classes"] == pinned["classes"] == {"cafe": 1, "card": 4, "funds": 2}
        found = model.predict_proba(pool, **READING)
        np.testing.assert_allclose(found, pinned["probabilities"], atol=1e-3)
        taught = [row[1:] for row in model.labels(pool, **READING) if row.label]
        assert [(label, by, was) for label, _, by, _, was in taught] == [
            ("cafe", "agent-8", "funds"),
            ("card", "agent-7", None),
        ]
        model.save("model.perdure")
    report = model.learn(
        ["my cafe", "money transfer", "cafe"], ["card", "money", "cafe"], **READING
    )
    assert (report.relabelled, report.known, report.new) == (1, 1, 1)
    assert Model.revert("model.perdure", to=1).classes == ["card"]
