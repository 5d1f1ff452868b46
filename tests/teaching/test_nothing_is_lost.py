"""Threads, failing disks and mistaken names cost no lesson and no file."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from perdure import ContinualClassifier, Model, storage
from perdure.errors import PerdureError, PerdureWarning
from teaching.lessons import arrays, blobs


@pytest.fixture
def path(tmp_path):
    """A model of a and b, whose previous version has only a."""
    model = Model(width=32)
    for label in "ab":
        model.learn(*blobs({label: 6}))
        model.save(tmp_path / "m")
    return tmp_path / "m"


@pytest.mark.parametrize("kind", [Model, ContinualClassifier])
def test_four_threads_keep_all_twenty_lessons(kind):
    model = kind(width=64)
    teach = model.learn if kind is Model else model.partial_fit
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: teach(*blobs({f"class {n}": 5})), range(20)))
    assert model.info()["classes"] == {f"class {n}": 5 for n in range(20)}


@pytest.mark.parametrize("kind", [Model, ContinualClassifier])
def test_a_prediction_during_a_lesson_is_the_old_or_the_new_models(kind):
    model = kind(width=64)
    teach = model.learn if kind is Model else model.partial_fit
    x, y = blobs({"y": 5, "z": 5})
    teach(x, y)
    done, answers = threading.Event(), []

    def ask():
        while not done.is_set():
            answers.append(list(model.predict(x)))

    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(ask) for _ in range(2)]
        try:
            for number in range(15):  # Each new class sorts first, and moves the others along.
                teach(*blobs({f"{99 - number}": 5}))
        finally:
            done.set()
    assert [one.exception() for one in asking] == [None, None]
    assert {tuple(one) for one in answers} == {tuple(y)}


def test_no_output_replaces_a_file_of_another_kind(path, tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("a,b\n1,2\n")
    model, before = path.read_bytes(), data.read_bytes()
    for kind in (Model, ContinualClassifier):
        with pytest.raises(PerdureError, match="not a perdure model"):
            kind.load(path).save(data)
        with pytest.raises(PerdureError, match=r"(?i)onnx"):
            kind.load(path).export(path)
    assert (path.read_bytes(), data.read_bytes()) == (model, before)
    (reserved := tmp_path / "reserved").touch()  # As `tempfile.mkstemp` leaves it.
    Model.load(path).save(reserved)
    assert Model.load(reserved).classes == ["a", "b"]


def test_a_previous_version_left_on_its_own_survives_and_is_mentioned(path, perdure, tmp_path):
    path.unlink()
    left = (tmp_path / "m.previous").read_bytes()
    perdure("info", "m", refused="`perdure revert` restores")
    said = perdure("learn", "m", arrays(tmp_path / "c.npz", {"c": 3}), "--width", 8).err
    assert "m.previous is left from an earlier model" in said
    assert (tmp_path / "m.previous").read_bytes() == left


def test_a_failed_replacement_keeps_the_model_and_its_revert_point(path, monkeypatch):
    replace = Path.replace

    def failing(source, target):
        if target == path:
            raise OSError(errno.EIO, "Input/output error")
        return replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", failing)
        with pytest.raises(OSError, match="It is as it was"):
            Model.load(path).drop("a").save(path)
    assert Model.load(path).classes == ["a", "b"]
    assert Model.revert(path).classes == ["a"]


def test_a_file_that_a_reader_holds_for_a_moment_is_replaced(path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError(errno.EACCES, "In use")] * 2

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    Model.load(path).drop("a").save(path)
    assert (Model.load(path).classes, refusals) == (["b"], [])


def test_a_folder_that_cannot_be_flushed_is_no_failure(path, monkeypatch):
    flush = storage.flush

    def failing(target, access=os.O_RDWR):
        if target.is_dir():
            raise OSError(errno.EINVAL, "Invalid argument")
        flush(target, access)

    monkeypatch.setattr(storage, "flush", failing)
    Model.load(path).drop("a").save(path)
    assert Model.load(path).classes == ["b"]


@pytest.mark.parametrize("rows", [slice(0, 3), slice(0, 8)], ids=["a part", "a whole lesson"])
def test_the_same_rows_are_never_subtracted_twice(rows, path, perdure, tmp_path):
    x, y = blobs({"a": 8}, seed=5)
    np.savez(tmp_path / "all.npz", x=x, y=y)
    np.savez(tmp_path / "wrong.npz", x=x[rows], y=y[rows])
    perdure("learn", "m", "all.npz")
    perdure("learn", "m", "wrong.npz", "--undo")
    perdure("learn", "m", "wrong.npz", "--undo", "--force", refused="no longer holds")
    assert [one["name"] for one in Model.load(path).info()["subtractions"]] == ["wrong.npz"]
    assert "wrong.npz" in perdure("info", "m").out.partition("Subtraction")[2]
    perdure("learn", "m", "wrong.npz")  # Taught again, they can be undone again.
    perdure("learn", "m", "wrong.npz", "--undo")


def test_a_model_loaded_to_predict_answers_alike_and_cannot_be_saved(path):
    x = blobs({"a": 2, "b": 2}, seed=1)[0]
    whole, part = Model.load(path), Model.load(path, to_predict=True)
    np.testing.assert_array_equal(part.predict_proba(x), whole.predict_proba(x))
    assert part.info() == whole.info()
    for change in (lambda: part.save(path), lambda: part.learn(*blobs({"c": 2}))):
        with pytest.raises(PerdureError, match="only to predict"):
            change()


def test_both_classes_say_the_same_of_a_repeat():
    lesson = blobs({"a": 3, "b": 3})
    model, estimator = Model(width=16), ContinualClassifier(width=16).fit(*lesson)
    model.learn(*lesson)
    for teach in (model.learn, estimator.partial_fit):
        with pytest.warns(PerdureWarning, match="already taught"):
            teach(*lesson)
    assert (model.info()["examples"], estimator.info()["examples"]) == (6, 12)
