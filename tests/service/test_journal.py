"""Every reader and writer of a model file sees its journal."""

import errno
import stat

import numpy as np
import pytest

from perdure.core.changes import Drop, Learn, Rename
from perdure.core.rows import Rows
from perdure.errors import PerdureError
from perdure.model import Model
from perdure.store import journal, model_file
from service.serving import blobs, numbers_model, post, running

PROBES = blobs(20, seed=99)[0]


def lesson(seed, classes="d"):
    return Learn.of(f"lesson {seed}", [Rows(*blobs(4, seed, classes))])


def append(path, *changes):
    position = model_file.load_with_journal(path)[1]
    for change in changes:
        position = position.appended(change.encoded())
    return journal.path_for(path)


def examples(path):
    return Model.load(path).info()["examples"]


@pytest.mark.parametrize("settings", [{"width": 32}, {"head": "ncm"}, {"head": "lda"}])
def test_a_reader_gets_the_model_that_the_same_calls_would_give(path, settings):
    expected = Model.load(numbers_model(path, **settings))
    append(path, lesson(1), Rename("a", "z"), lesson(2, "de"), Drop("b"))
    expected.learn(*blobs(4, 1, "d"))
    expected.rename("a", "z").learn(*blobs(4, 2, "de"))
    expected.drop("b")
    for found in (Model.load(path), Model.load(path, to_predict=True)):
        assert found.classes == ["c", "d", "e", "z"]
        assert np.allclose(found.predict_proba(PROBES), expected.predict_proba(PROBES), atol=1e-9)


def test_info_lists_the_journal_and_each_lessons_own_time(numbers):
    assert "journal" not in Model.load(numbers).info()["retains"]
    append(numbers, Learn("early", "2001-02-03T04:05:06+00:00", lesson(1).lesson))
    info = Model.load(numbers).info()
    assert "journal" in info["retains"]
    assert info["lessons"][-1]["time"] == "2001-02-03T04:05:06+00:00"


def test_a_write_that_was_cut_short_counts_for_nothing_and_is_written_over(numbers):
    file = append(numbers, lesson(1))
    one = file.stat().st_size
    whole = append(numbers, lesson(2)).read_bytes()
    for cut in [*range(0, len(whole), 37), one - 1, one, len(whole) - 1]:
        file.write_bytes(whole[:cut])
        kept = 30 + 4 * (cut >= one)
        assert examples(numbers) == kept
        append(numbers, lesson(3))
        assert examples(numbers) == kept + 4


def test_damage_is_named_and_its_remedy_works(numbers):
    file = append(numbers, lesson(1), lesson(2), lesson(3))
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines).replace(b"lesson 2", b"lesson 7"))
    with pytest.raises(PerdureError, match=r"Line 3 of .*journal is damaged"):
        Model.load(numbers)
    file.write_bytes(b"".join(lines[:2]))
    assert examples(numbers) == 34


@pytest.mark.parametrize(
    "entry",
    [
        b"[]",
        b'{"type":"run"}',
        b'{"type":"drop","label":"nothing"}',
        b'{"type":"learn","name":"","time":"","lesson":[]}',
        lesson(1).encoded().replace(b"<f8", b"<f4"),
    ],
)
def test_an_entry_that_makes_no_sense_is_damage(numbers, entry):
    model_file.load_with_journal(numbers)[1].appended(entry)
    with pytest.raises(PerdureError, match="Line 2 of"):
        Model.load(numbers)


def test_a_journal_that_outlived_its_fold_is_not_counted_twice(numbers):
    file = append(numbers, lesson(1))
    content = file.read_bytes()
    model_file.fold(numbers, model_file.load(numbers))
    assert not file.exists()
    file.write_bytes(content)
    assert examples(numbers) == 34
    Model.revert(numbers)  # This brings back the file that the old journal followed.
    assert examples(numbers) == 30


def test_an_edit_keeps_the_journals_lessons_and_so_does_reverting_it(numbers):
    file = append(numbers, lesson(1))
    with Model.editing(numbers) as model:
        model.learn(*blobs(5, 2))
    assert (examples(numbers), file.exists()) == (39, False)
    assert "journal" not in Model.load(numbers).info()["retains"]
    assert Model.revert(numbers).info()["examples"] == examples(numbers) == 34


def test_reverting_takes_back_the_journal_and_reverting_again_restores_it(numbers):
    append(numbers, lesson(1), lesson(2))
    assert [Model.revert(numbers).info()["examples"] for _ in range(2)] == [30, 38]


def test_the_journal_is_as_private_as_the_model_and_follows_a_link(numbers, tmp_path):
    numbers.chmod(0o600)
    (link := tmp_path / "link.perdure").symlink_to(numbers)
    assert stat.S_IMODE(append(link, lesson(1)).stat().st_mode) == 0o600
    assert examples(numbers) == 34


def test_a_line_that_did_not_reach_the_disk_is_taken_out(numbers, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    append(numbers, lesson(1))
    monkeypatch.setattr(journal, "flush", full)
    with pytest.raises(OSError, match="No space"):
        append(numbers, lesson(2))
    assert examples(numbers) == 34


def test_erasing_a_running_services_lesson_leaves_no_file_that_holds_it(numbers):
    def teach(x, y):
        post(client, "/learn", inputs=x.tolist(), labels=y)

    private = blobs(4, 1, "d")
    with running(numbers) as client:
        teach(*private)
        with Model.editing(numbers) as model:
            assert model.erase(*private).counts == {"d": 4}
        assert [file.name for file in numbers.parent.glob(f"{numbers.name}*")] == [numbers.name]
        teach(*blobs(5, 2))
    assert Model.load(numbers).classes == Model.revert(numbers).classes == ["a", "b", "c"]
    assert Model.revert(numbers).info()["examples"] == 35
