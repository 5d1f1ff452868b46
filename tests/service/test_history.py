"""Going back, the journal, and writers that meet. Nothing that was acknowledged is lost."""

import errno
import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from teaching.conftest import perdure  # noqa: F401

from perdure import ContinualClassifier, Model, PerdureError, PerdureWarning
from perdure.core.calibration import Calibration
from perdure.core.changes import Calibrate
from perdure.service import live
from perdure.service.limits import Refusal
from perdure.store import journal, stored, versions
from service.serving import blobs, eventually, numbers_model, post, running

PROBES = blobs(20, seed=99)[0]


class Served:
    """A service without its HTTP, which folds only when it is told to. Letting go is a kill."""

    def __init__(self, path):
        self.live = live.LiveModel(path, Model(), "cpu", read_only=False)

    def do(self, making):
        return self.live.submit(making).result()

    def teach(self, *seeds, classes="d", **options):
        for seed in seeds:
            self.do(lambda model: model.learn(*blobs(1, seed, classes), **options))  # noqa: B023
        return self

    def fold(self):
        self.live._fold(lambda job: job())
        return self


def examples(path):
    return Model.load(path).info()["examples"]


def edit(path, seed):
    with Model.editing(path) as model:
        model.learn(*blobs(1, seed, "e"))


def aside(path):
    return sorted(path.parent.glob("*.journal.*"))


@pytest.mark.parametrize("settings", [{"width": 32}, {"head": "ncm"}, {"head": "lda"}])
def test_a_reader_gets_the_model_that_the_same_calls_would_give(path, settings):
    def changes(model):
        model.learn(*blobs(4, 1, "d"), source="night shift")
        model.rename("a", "z").learn(*blobs(4, 2, "de"))
        model.drop("b")

    changes(expected := Model.load(numbers_model(path, **settings)))
    done = Served(path).do(changes)
    for found in (Model.load(path), Model.load(path, to_predict=True)):
        assert found.classes == ["c", "d", "e", "z"]
        assert found.state.history == done.after.history
        assert np.allclose(found.predict_proba(PROBES), expected.predict_proba(PROBES), atol=1e-9)


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("lessons", [1, 5])
def test_revert_takes_back_exactly_the_last_change(lessons, folds, numbers, perdure):  # noqa: F811
    served = Served(numbers).teach(*range(lessons))
    served.do(lambda model: model.apply(Calibrate(Calibration(2.0))))  # Upkeep is no change.
    if folds:
        served.fold()
    assert "Took back 1 change: learn " in perdure("revert", numbers).out
    assert examples(numbers) == 29 + lessons
    served.teach(9)
    assert examples(numbers) == 30 + lessons
    lost = next(x for x in Model.history(numbers) if x.number == 1 + lessons)
    assert Model.revert(numbers, lost.number).state.history[-2] == lost.changes[-1]


def test_upkeep_after_a_bad_lesson_does_not_hide_it(numbers):
    served = Served(numbers)
    edit(numbers, 1)
    served.do(lambda model: model.apply(Calibrate(Calibration(2.0))))
    served.fold()
    assert Model.revert(numbers).classes == ["a", "b", "c"]


def test_history_lists_the_versions_and_revert_goes_to_any(numbers, perdure):  # noqa: F811
    for seed in range(3):
        edit(numbers, seed)
        time.sleep(0.002)
    Served(numbers).teach(3, 4, 5, source="agent 7")
    listed = json.loads(perdure("history", numbers, "--json").out)
    assert [one["version"] for one in listed] == [1, 2, 3, 4, 5, 6, 7]
    assert (listed[-1]["source"], len(listed[-1]["changes"])) == ("agent 7", 1)
    assert "agent 7" in perdure("history", numbers).out
    assert "Took back 2 changes" in perdure("revert", numbers, "--to", 5).out
    assert examples(numbers) == 34
    assert "Took back 4 changes" in perdure("revert", numbers, "--to", listed[1]["time"]).out
    assert examples(numbers) == 31
    assert "Brought back 5 changes" in perdure("revert", numbers, "--to", 7).out
    assert (examples(numbers), Model.load(numbers).state.version) == (36, 10)
    perdure("revert", numbers, "--to", 10, refused="already")
    perdure("revert", numbers, "--to", "2001-02-03", refused="No kept version")


def test_versions_are_thinned_by_age_and_under_the_cap(numbers, monkeypatch):
    def kept():
        return [one.number for one in Model.history(numbers)]

    now = time.time()
    for number in range(2, 21):
        edit(numbers, number)
        if number <= 6:  # Two on each of three earlier days.
            then = (now // 86_400 - 9 + number // 2) * 86_400 + number
            os.utime(numbers, (then, then))
    assert kept() == [3, 5, 6, *range(9, 21)]
    monkeypatch.setenv("PERDURE_HISTORY_BYTES", str(int(4.5 * numbers.stat().st_size)))
    edit(numbers, 21)
    assert kept() == [6, 17, 18, 19, 20, 21]
    assert versions.highest(numbers) == 20


@pytest.mark.parametrize("kind", [Model, ContinualClassifier])
def test_a_save_that_would_drop_another_writers_lessons_is_refused(kind, numbers, tmp_path):
    model = kind.load(numbers).drop("a")
    Served(numbers).teach(*range(5))
    with pytest.raises(PerdureError, match="has changed since this model was loaded"):
        model.save(numbers)
    assert examples(numbers) == 35
    model.save(tmp_path / "elsewhere")
    model.drop("b").save(tmp_path / "elsewhere")


def test_another_model_saved_over_a_journal_keeps_its_lessons_as_a_version(numbers):
    Served(numbers).teach(*range(5))
    numbers_model(numbers)
    assert (examples(numbers), Model.load(numbers).state.version) == (30, 7)
    assert Model.revert(numbers).info()["examples"] == 35


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
@pytest.mark.parametrize("is_older", [False, True])
def test_a_backup_that_is_copied_back_is_the_model(is_older, copy, numbers, tmp_path):
    os.utime(numbers, (1e9, 1e9))
    copy(numbers, tmp_path / "backup")
    if is_older:
        edit(numbers, 9)
    Served(numbers).teach(*range(5))
    content = journal.read(numbers)
    time.sleep(0.02)
    copy(tmp_path / "backup", numbers)
    with pytest.warns(PerdureWarning, match="follows another version"):
        assert examples(numbers) == 30
    with pytest.warns(PerdureWarning, match=r"set aside as .*journal\.1"):
        edit(numbers, 8)
    assert (examples(numbers), [x.read_bytes() for x in aside(numbers)]) == (31, [content])


@pytest.mark.filterwarnings("ignore:The model's journal")
@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("during", ["a lesson", "a fold"])
def test_a_backup_that_is_moved_into_place_while_the_service_writes_is_the_model(
    during, is_older, numbers, tmp_path, monkeypatch
):
    backup, expected = shutil.copy(numbers, tmp_path / "backup"), examples(numbers)
    if is_older:
        edit(numbers, 0)
    served = Served(numbers).teach(1)
    with monkeypatch.context() as patch:
        if during == "a lesson":
            with pytest.raises(Refusal, match="replaced meanwhile"):
                served.do(lambda model: (model.learn(*blobs(1, 2, "d")), backup.replace(numbers)))
        else:
            patch.setattr(versions, "thin", lambda _: backup.replace(numbers))
            served.fold()
    served.teach(3).fold()
    assert examples(numbers) == served.live.model.info()["examples"] == expected + 1


def test_a_services_own_copy_that_is_copied_back_is_the_model(numbers):
    served = Served(numbers).teach(1)
    backup = served.live.copy()
    served.teach(2, 3)
    numbers.write_bytes(backup)
    with pytest.warns(PerdureWarning, match="follows another version"):
        assert examples(numbers) == 31


def test_a_fold_that_was_killed_leaves_the_versions_in_order(numbers, monkeypatch):
    served = Served(numbers).teach(1, 2, 3)
    shutil.copy(numbers, numbers.with_name("filed"))
    content = journal.read(numbers)
    served.fold()
    numbers.with_name("filed").replace(numbers)  # Only the previous version had been replaced.
    journal.path_for(numbers).write_bytes(content)
    monkeypatch.setattr(journal, "_was_copied_over", lambda *_: False)
    assert [version.number for version in Model.history(numbers)] == [1, 2, 3, 4]
    assert Model.revert(numbers).info()["examples"] == 32


def test_a_cap_that_is_no_number_is_named_before_anything_changes(numbers, monkeypatch):
    monkeypatch.setenv("PERDURE_HISTORY_BYTES", "1GB")
    with pytest.raises(PerdureError, match="must be a number of bytes"):
        edit(numbers, 1)
    assert examples(numbers) == 30


def test_a_copy_of_both_files_has_the_journals_lessons(numbers, tmp_path):
    Served(numbers).teach(1, 2)
    (tmp_path / "copy").mkdir()
    for file in (journal.path_for(numbers), numbers):
        shutil.copy(file, tmp_path / "copy")
    assert examples(tmp_path / "copy" / numbers.name) == 32


def test_an_idle_service_folds_its_journal(numbers, monkeypatch):
    monkeypatch.setattr(live, "FOLD_WHEN_IDLE_SECONDS", 0.05)
    with running(numbers) as client:
        post(client, "/learn", inputs=PROBES[:1].tolist(), labels=["d"])
        eventually(lambda: not journal.path_for(numbers).exists())
        assert examples(numbers) == 31


def test_lessons_that_arrive_during_a_fold_stay_in_the_journal(numbers):
    served = Served(numbers).teach(1, 2)
    served.live._fold(lambda job: (served.teach(3, 4), job()))
    assert (stored.load(numbers).unfolded, examples(numbers)) == (2, 34)
    served.teach(5)
    assert [Model.revert(numbers).info()["examples"] for _ in range(2)] == [34, 35]


def test_a_journal_that_outlived_its_fold_is_not_counted_twice(numbers):
    served = Served(numbers).teach(1, 2)
    content = journal.read(numbers)
    served.fold()
    journal.path_for(numbers).write_bytes(content)
    assert examples(numbers) == 32
    Served(numbers).teach(3)
    assert (examples(numbers), aside(numbers)) == (33, [])


def test_a_write_that_was_cut_short_counts_for_nothing_and_is_written_over(numbers):
    served, file = Served(numbers).teach(1), journal.path_for(numbers)
    one = file.stat().st_size
    served.teach(2)
    whole = file.read_bytes()
    for cut in [*range(one, len(whole), 97), len(whole) - 1]:
        file.write_bytes(whole[:cut])
        assert examples(numbers) == 31
        Served(numbers).teach(3)
        assert examples(numbers) == 32


@pytest.mark.parametrize(
    ("damage", "line", "sound"),
    [
        (lambda x: [*x[:5], x[5].replace(b"learn", b"leern")], 6, 4),
        (lambda x: x[:3] + x[4:], 4, 2),
        (lambda x: x[:4] + x[3:], 5, 3),
        (lambda x: x[1:], 1, 0),
        (lambda x: [x[0], journal._checked(b"[]"), *x[2:]], 2, 0),
        (lambda x: [x[0], journal._checked(x[1][9:-1].replace(b"<f8", b"<f4"))], 2, 0),
    ],
    ids=["flipped", "missing", "doubled", "no heading", "nonsense", "a wrong shape"],
)
def test_damage_is_named_and_revert_recovers_the_rest(damage, line, sound, numbers):
    Served(numbers).teach(*range(5))
    file = journal.path_for(numbers)
    file.write_bytes(content := b"".join(damage(file.read_bytes().splitlines(keepends=True))))
    with pytest.raises(PerdureError, match=rf"Line {line} of .*journal is damaged"):
        Model.load(numbers)
    with pytest.warns(PerdureWarning, match="set aside"):
        Model.revert(numbers)
    assert (examples(numbers), [x.read_bytes() for x in aside(numbers)]) == (30 + sound, [content])


def test_the_journal_of_a_damaged_model_is_set_aside(numbers):
    edit(numbers, 9)
    Served(numbers).teach(*range(5))
    content = journal.read(numbers)
    numbers.write_bytes(numbers.read_bytes()[:-9])
    with pytest.warns(PerdureWarning, match="set aside"):
        Model.revert(numbers)
    assert (examples(numbers), [x.read_bytes() for x in aside(numbers)]) == (30, [content])


def test_a_line_that_did_not_reach_the_disk_is_taken_out(numbers, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    served = Served(numbers).teach(1)
    monkeypatch.setattr(journal, "flush", full)
    with pytest.raises(OSError, match="No space"):
        served.teach(2)
    assert examples(numbers) == served.live.model.info()["examples"] == 31


@pytest.mark.skipif(os.name != "posix", reason="needs links, owners and modes")
def test_every_file_keeps_the_models_owner_group_and_mode(numbers, tmp_path):
    owner = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(numbers, *owner)
    numbers.chmod(0o660)
    (link := tmp_path / "link.perdure").symlink_to(numbers)
    edit(link, 1)
    Served(link).teach(2, 3).fold().teach(4)
    assert examples(numbers) == 34
    found = {x.name: x.stat() for x in numbers.parent.rglob("*")}
    assert {"m.perdure.journal", "m.perdure.history", ".m.perdure.lock"} < found.keys()
    assert {(x.st_uid, x.st_gid, x.st_mode & 0o666) for x in found.values()} == {(*owner, 0o660)}


def test_erasing_reaches_the_journal_and_every_version(numbers):
    served = Served(numbers).teach(1, classes="f")
    for seed in range(3):
        edit(numbers, seed)
    served.teach(5)
    with Model.editing(numbers) as model:
        assert model.erase(*blobs(1, 1, "f")).counts == {"f": 1}
    assert [file.name for file in numbers.parent.glob(f"{numbers.name}*")] == [numbers.name]
    served.teach(6)
    assert Model.revert(numbers).info()["examples"] == 34


class Killed(BaseException):
    pass


@pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
@pytest.mark.parametrize("seed", range(8))
def test_every_acknowledged_lesson_is_in_the_model_or_its_history(seed, numbers, monkeypatch):
    monkeypatch.setattr(versions, "LATEST", 1_000)
    chance, served, backup = random.Random(seed), Served(numbers), numbers.with_name("backup")
    acknowledged, expected, before = set(), set(), set()
    stale = Model.load(numbers)

    def lessons_in(state):
        return {event.source for event in state.history if event.kind == "learn"} - {""}

    def fold_until_killed():
        """The process dies at one of the fold's renames or deletions."""
        steps = iter(range(chance.randrange(6)))

        def dying(operation):
            def step(file, *more, **options):
                if not file.name.endswith(".lock") and next(steps, None) is None:
                    raise Killed
                return operation(file, *more, **options)

            return step

        with monkeypatch.context() as patched:
            for name in ("replace", "unlink", "hardlink_to"):
                patched.setattr(Path, name, dying(getattr(Path, name)))
            try:
                served.fold()
            except Killed:
                return

    actions = ["serve"] * 5 + ["edit", "save", "load", "fold", "kill", "kill", "revert", "copy"]
    for number in range(40):
        action, name, rows = chance.choice(actions), f"lesson {number}", blobs(1, number + 1, "d")
        if action == "serve":
            served.teach(number + 1, source=name)
        elif action == "edit":
            with Model.editing(numbers) as model:
                model.learn(*rows, source=name)
        elif action == "save":
            stale.learn(*rows, source=name)
            try:
                stale.save(numbers)
            except PerdureError:
                action, stale = "refused", Model.load(numbers)
        elif action == "load":
            stale = Model.load(numbers)
        elif action == "fold":
            served.fold()
        elif action == "kill":
            fold_until_killed()
            served = Served(numbers)
        elif action == "revert" and acknowledged:
            Model.revert(numbers)
            expected, before = before, expected
        elif action == "copy":
            served.do(lambda _: None)
            backup.write_bytes(served.live.copy())
            assert lessons_in(Model.load(backup).state) == expected
        if action in ("serve", "edit", "save"):
            acknowledged.add(name)
            expected, before = expected | {name}, expected
        state = Model.load(numbers).state
        assert (lessons_in(state), state.examples) == (expected, 30 + len(expected))
        kept = [Model.load(x).state for x in versions.histories(numbers)] * (number % 10 == 9)
        assert not kept or set().union(*map(lessons_in, [state, *kept])) == acknowledged
    assert not aside(numbers)
