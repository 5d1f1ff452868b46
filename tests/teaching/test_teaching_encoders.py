"""Models that take pictures or text, through tiny encoders."""

import shutil

import numpy as np
import pytest
from inputs import tiny_encoders
from PIL import Image

from perdure.encoders import loading
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from teaching.lessons import WIDTH, parsed, write_rows

COLOURS = {"ant": (250, 0, 0), "cat": (0, 250, 0), "dog": (0, 0, 250)}
TEXTS = {"aaa a": "letters", "aa aa": "letters", "12 1": "digits", "1 21": "digits"}


def pictures(folder, names, shade=0):
    for name in names:
        (folder / name).mkdir(parents=True)
        for number in range(3):
            colour = tuple(abs(level - shade - 5 * number) for level in COLOURS[name])
            Image.new("RGB", (30, 30), colour).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture
def vision(tmp_path):
    return tiny_encoders.transformers_folder(tmp_path / "vision")


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("language")))


def test_folders_are_matched_by_name_from_lesson_to_lesson(perdure, vision, tmp_path):
    first = pictures(tmp_path / "first", ["cat", "dog"])
    second = pictures(tmp_path / "second", ["ant", "dog"], shade=20)
    perdure("learn", "m", first, "--encoder", vision, "--width", WIDTH)
    perdure("learn", "m", second)
    assert Model.load("m").info()["classes"] == {"ant": 3, "cat": 3, "dog": 6}
    (row,) = parsed(perdure("predict", "m", first / "cat" / "0.png").out)
    assert (list(row), row["label"]) == (["path", "label", "confidence"], "cat")

    assert "already taught" in perdure("learn", "m", shutil.copytree(second, "moved")).err
    assert "No example is left of ant" in perdure("learn", "m", "--undo", "moved").out

    (first / "cat" / "1.png").write_bytes(b"")
    outcome = perdure("predict", "m", first)
    assert [row["label"] for row in parsed(outcome.out)] == ["cat", "", "cat", "dog", "dog", "dog"]
    assert "1.png" in outcome.err


def test_other_weights_under_the_same_name_are_refused(perdure, vision, tmp_path):
    first, second = (pictures(tmp_path / name, [name]) for name in ("cat", "dog"))
    perdure("learn", "m", first, "--encoder", vision, "--width", WIDTH)
    tiny_encoders.transformers_folder(vision, seed=1)
    loading.forget()  # As a new process has.
    perdure("learn", "m", second, refused="other weights")
    perdure("learn", "other", second, "--encoder", vision, "--width", WIDTH)
    perdure("merge", "both", "m", "other", refused="other weights")


def test_python_takes_paths_and_embeds_them(vision, tmp_path):
    paths = sorted(pictures(tmp_path / "all", COLOURS).rglob("*.png"))
    labels, model = [path.parent.name for path in paths], Model(width=WIDTH)
    assert model.learn(paths, labels, encoder=str(vision)).added == dict.fromkeys(COLOURS, 3)
    assert model.predict(paths) == labels
    model.embed(tmp_path / "all", tmp_path / "all.npz")
    saved = np.load(tmp_path / "all.npz")
    assert saved["paths"].tolist() == [str(path) for path in paths]
    assert model.classifier.predict(saved["x"]).tolist() == saved["y"].tolist() == labels


def test_a_text_model_remembers_its_encoder_and_columns(perdure, language, tmp_path):
    lesson = write_rows(tmp_path / "a.csv", [["says", "kind"], *TEXTS.items()])
    flags = ["--text", "says", "--label", "kind", "--encoder", language, "--width", WIDTH]
    perdure("learn", "m", lesson, *flags, "--no-names")
    assert "Accuracy 100.0%" in perdure("evaluate", "m", lesson, "--no-plot").out

    perdure("embed", lesson, "a.npz", "--like", "m")
    perdure("learn", "other", "a.npz", "--width", WIDTH)
    np.testing.assert_allclose(*(Model.load(m).predict_proba(list(TEXTS)) for m in ("m", "other")))


def test_python_takes_raw_texts_and_keeps_rows_aligned(language):
    model = Model(width=WIDTH)
    model.learn(list(TEXTS), TEXTS.values(), encoder=language)
    with pytest.warns(PerdureWarning, match="empty"):
        assert model.predict(["aaa a", " ", "12 1"]) == ["letters", None, "digits"]
    with pytest.warns(PerdureWarning, match="empty"):
        assert np.isnan(model.predict_proba(["", "12 1"])).all(1).tolist() == [True, False]
    with pytest.raises(PerdureError, match="Did you mean 'encoder'"):
        model.predict(["a"], encodr=language)
    with pytest.raises(PerdureError, match="not been taught"):
        Model().predict(["a"])
