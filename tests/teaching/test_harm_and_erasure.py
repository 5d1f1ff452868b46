"""Proof that a lesson did no harm, a lesson's report, erasure, and sorting pictures."""

import dataclasses
import gc
import json
import pickle
import shutil
import weakref

import numpy as np
import pytest
from inputs import tiny_encoders
from PIL import Image

from perdure.analysis.compare import HarmfulLessonError
from perdure.core.state import State
from perdure.data.cache import cache_folder
from perdure.errors import PerdureError
from perdure.export.rows import folder_name
from perdure.model import Model
from teaching.lessons import WIDTH, arrays, blobs, parsed, table, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")


def taught(counts, **shape):
    model = Model(width=WIDTH)
    model.learn(*blobs(counts, **shape))
    return model


def test_against_counts_what_was_fixed_and_what_broke(perdure, tmp_path):
    perdure("learn", "m", arrays(tmp_path / "1.npz", dict.fromkeys("abc", 9), spread=3))
    perdure("learn", "m", arrays(tmp_path / "2.npz", dict.fromkeys("cd", 30), 1, spread=3))
    test = arrays(tmp_path / "test.npz", dict.fromkeys("abcdz", 50), 2, spread=3)
    y = np.load(test)["y"]
    was, now = (np.array(Model.load(name).predict(test)) == y for name in ("m.previous", "m"))
    command = ("evaluate", "m", test, "--against", "m.previous", "--no-plot")
    found = json.loads(perdure(*command, "--json").out)["against"]
    for key, rows in (("fixed", now & ~was), ("broken", was & ~now)):
        assert found[key] == dict(zip(*np.unique(y[rows], return_counts=True), strict=True)) != {}
    assert [int(row["cells"][0]) for row in found["broken_rows"]] == [*np.flatnonzero(was & ~now)]
    assert [found["before"], found["after"]] == [was[:200].mean(), now[:200].mean()]
    assert found["drop"] == pytest.approx(100 * (was[:150].mean() - now[:150].mean()))
    assert f"{(now & ~was).sum()} fixed and {(was & ~now).sum()} broken" in perdure(*command).out


def test_models_that_read_other_columns_are_compared(perdure, tmp_path):
    data = table(tmp_path / "a.csv", dict.fromkeys("abc", 20), spread=0.5)
    perdure("learn", "all", data, "--width", WIDTH)
    perdure("learn", "few", data, "--width", WIDTH, "--ignore", "f0", "--ignore", "f1")
    full, few = Model.load("all"), Model.load("few")
    comparison = full.evaluate(data, against=few).against
    assert comparison.before == few.evaluate(data).accuracy < comparison.after


def test_a_harmful_lesson_is_refused_though_its_new_class_raises_the_accuracy(perdure, tmp_path):
    perdure("learn", "m", arrays(tmp_path / "1.npz", dict.fromkeys("ab", 10)), "--width", WIDTH)
    check = arrays(tmp_path / "check.npz", {"a": 10, "b": 10, "c": 80}, seed=1)
    x, y = blobs({"a": 60, "c": 20}, seed=2)
    np.savez("bad.npz", x=x, y=np.where(y == "a", "b", y))
    unguarded = Model.load("m")
    unguarded.learn("bad.npz")
    lost = unguarded.predict(check)[:10].count("b")
    perdure("learn", "m", "bad.npz", "--check", check, refused=f"{5 * lost}.00 points")
    just_under = ("--max-drop", 5 * lost - 0.1)
    perdure("learn", "m", "bad.npz", "--check", check, *just_under, refused=f"of a ({lost})")
    perdure("learn", "m", "bad.npz", "--max-drop", 49, refused="needs rows to check")
    perdure("learn", "m", "bad.npz", "--check", "nowhere.npz", refused="no file")
    only_new = arrays(tmp_path / "c.npz", {"c": 5}, seed=3)
    perdure("learn", "m", "bad.npz", "--check", only_new, refused="None of the labels")

    model = Model.load("m")
    before = model.state
    with pytest.raises(HarmfulLessonError) as refused:
        model.learn("bad.npz", check=check)
    assert model.state is before
    assert refused.value.comparison.after > refused.value.comparison.before
    assert model.learn("bad.npz", check=check, max_drop=5 * lost).check.broken == {"a": lost}
    assert "check passed" in perdure("learn", "m", only_new, "--check", check, "--max-drop", 0).out


def test_a_report_scores_rows_before_they_are_learnt():
    model = taught(dict.fromkeys("abc", 40))
    x, y = blobs({"a": 10, "b": 4, "c": 6, "z": 10}, seed=1)
    expected = model.predict_proba(x)
    report = model.learn(x, ["twin"] * 10 + ["c"] * 10 + ["z"] * 10)
    assert report.duplicates == {"twin": "a"}
    assert report.foreseen == {"c": (6, 10)}
    probabilities = {new: p for new, _, p in report.confusions}
    assert probabilities["twin"] == pytest.approx(expected[y == "a", 0].mean())
    assert probabilities["z"] == pytest.approx(expected[y == "z"].mean(0).max())


def test_a_new_class_is_no_duplicate_of_the_only_old_one():
    report = taught({"a": 40}).learn(*blobs({"z": 10}))
    assert (report.confusions, report.duplicates) == ([("z", "a", 1.0)], {})


def test_a_report_scores_nothing_until_it_is_read_and_holds_no_old_model(monkeypatch):
    scored, logits = [], State.logits
    monkeypatch.setattr(State, "logits", lambda k, x: scored.append(len(x)) or logits(k, x))
    model = taught({"a": 5, "b": 5})
    assert model.learn(*blobs({"c": 5})).added == {"c": 5}
    assert not scored
    first = weakref.ref(model.state)
    reports = [model.learn(*blobs({name: 5})) for name in "def"]
    gc.collect()
    assert first() is None
    assert pickle.loads(pickle.dumps(reports[2])) == reports[2]
    assert [dataclasses.asdict(report)["confusions"][0][0] for report in reports] == list("def")

    scored.clear()
    many = model.learn(np.random.default_rng(0).normal(size=(9_000, 64)), np.arange(9_000) // 30)
    assert len(many.confusions) == 300
    assert sum(scored) <= 2 * 2_048


def cached_bytes():
    return b"".join(path.read_bytes() for path in (cache_folder() / "features").iterdir())


@pytest.mark.parametrize("undone_before", [False, True])
def test_erased_rows_are_in_no_version_and_no_cache(undone_before, perdure, tmp_path):
    kept = write_rows(tmp_path / "kept.csv", [["text", "label"], ["my card", "a"], ["money", "b"]])
    gone = write_rows(tmp_path / "gone.csv", [["text", "label"], ["where is the cafe", "secret"]])
    encoder = tiny_encoders.text_folder(tmp_path / "encoder")
    perdure("learn", "m", kept, "--encoder", encoder, "--width", WIDTH)
    perdure("learn", "m", gone)
    sources = [Model.load("m").read(f) for f in (kept, gone)]
    vectors = [source.featurise(next(source.rows()))[0].tobytes() for source in sources]
    assert [vector in cached_bytes() for vector in vectors] == [True, True]
    perdure("learn", "m", gone, "--erase", refused="goes with --undo")
    if undone_before:
        perdure("learn", "m", gone, "--undo")
    said = perdure("learn", "m", gone, "--undo", "--erase").out
    assert "wiped 1 row from the feature cache" in said
    assert "What remains" in said
    assert [vector in cached_bytes() for vector in vectors] == [True, False]
    files = [path for path in tmp_path.iterdir() if path.is_file() and path != gone]
    assert not any(b"secret" in path.read_bytes() for path in files)
    perdure("revert", "m", refused="no previous version")


def test_only_the_first_save_after_an_erasure_keeps_no_previous_version(tmp_path):
    model, rows = taught({"a": 5, "b": 5}), blobs({"c": 5})
    model.learn(*rows)
    model.save(tmp_path / "m")
    with pytest.raises(PerdureError, match="never taught"):
        model.erase(*blobs({"c": 5}, seed=1))
    assert model.erase(*rows).counts == {"c": 5}
    model.save(tmp_path / "elsewhere")
    for is_kept in (False, True):
        model.save(tmp_path / "m")
        assert (tmp_path / "m.previous").exists() == is_kept
        model.rename("a", "a")


def test_pictures_are_sorted_and_suggested_and_nothing_is_overwritten(perdure, tmp_path):
    for path, colour in {"a/1": "red", "a/2": "darkred", "b/1": "blue", "c/1": "#f00008"}.items():
        (tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (30, 30), colour).save(f"in/{path}.png")
    model = Model(width=WIDTH)
    encoder = str(tiny_encoders.transformers_folder(tmp_path / "encoder"))
    files = [tmp_path / "in" / name for name in ("a/1.png", "a/2.png", "b/1.png", "c/1.png")]
    model.learn(files[:3], ["red", "red", "../blue"], encoder=encoder)
    model.save("m")
    (tmp_path / "in" / "broken.png").write_bytes(b"")
    (tmp_path / "out" / "red").mkdir(parents=True)
    (tmp_path / "out" / "red" / "2.png").write_bytes(b"mine")
    for _ in range(2):
        assert len(parsed(perdure("predict", "m", "in", "--sort-into", "out").out)) == 5
        out = tmp_path / "out"
        assert {p.relative_to(out).as_posix(): p.read_bytes() for p in out.glob("*/*")} == {
            "red/1.png": files[0].read_bytes(),
            "red/1-2.png": files[3].read_bytes(),
            "red/2.png": b"mine",
            "red/2-2.png": files[1].read_bytes(),
            "%2E.%2Fblue/1.png": files[2].read_bytes(),
        }
    perdure("predict", "m", "in", "--sort-into", "in/sorted", refused="is inside")
    assert model.predict(files[:1], min_confidence=1, sort_into="unsure") == [None]
    assert (tmp_path / "unsure" / "unknown" / "1.png").exists()

    rows = parsed(perdure("suggest", "m", "in", "-n", 2).out)
    assert list(rows[0]) == ["path", "label", "guess"]
    rows[0]["label"] = "green"
    sheet = write_rows(tmp_path / "sheet.csv", [list(rows[0]), *(row.values() for row in rows)])
    assert "green (1)" in perdure("learn", "m", shutil.move(sheet, "out")).out


def test_only_pictures_are_sorted(perdure, tmp_path):
    data = table(tmp_path / "a.csv", {"cat": 3, "dog": 3})
    perdure("learn", "m", data, "--width", 8)
    assert not perdure("predict", "m", data, "--sort-into", "out", refused="Only pictures").out


def test_every_class_gets_a_folder_of_its_own_inside_the_target(tmp_path):
    labels = [
        "..",
        ".",
        "a/b",
        "a\\b",
        "/",
        "C:",
        "NUL",
        "con.txt",
        "a.",
        "a",
        "猫" * 300,
        "猫" * 301,
    ]
    for label in labels:
        (tmp_path / folder_name(label)).mkdir()
    assert len(list(tmp_path.glob("[!.]*"))) == len(labels)
    assert [folder_name(name) for name in ("NUL", "console", "Café 1.5")] == [
        "%4EUL",
        "console",
        "Café 1.5",
    ]
