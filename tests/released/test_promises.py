"""What commit 1098625 stored, measured and documented still holds. The pins never change."""

import json
import runpy
import shutil

import numpy as np
import pytest

from perdure import Model
from released.cases import DATA, HERE, MODELS, RUNS, figures, lesson, signatures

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
    assert runpy.run_path(shutil.copy(program, "example.py"), run_name="example")


def test_every_released_call_keeps_its_arguments():
    found = signatures()
    for name, pinned in json.loads((HERE / "signatures.json").read_text()).items():
        positional = found[name]["positional"]
        assert positional[: len(pinned["positional"])] == pinned["positional"], name
        assert set(pinned["named"]) <= {*positional, *found[name]["named"]}, name
