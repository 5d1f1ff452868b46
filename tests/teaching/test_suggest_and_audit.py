"""What to label next, what is new, and which labels are wrong."""

import itertools
import tracemalloc

import numpy as np
import pytest

from perdure.analysis import answers, batches, suggest
from perdure.analysis.audit import audit
from perdure.analysis.batches import Shortlist
from perdure.classifier import starting_point
from perdure.errors import PerdureError
from perdure.features import Block
from perdure.model import Model
from teaching.lessons import WIDTH, arrays, blobs, parsed, table, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")


def taught(counts, **shape):
    model = Model(width=WIDTH)
    model.learn(*blobs(counts, **shape))
    return model


def without_labels(path):
    return write_rows(path, [line.split(",")[:-1] for line in path.read_text().splitlines()])


@pytest.mark.parametrize("seed", range(5))
def test_a_shortlist_keeps_the_lowest_distinct_rows_of_any_stream(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=200)[random.integers(200, size=1_000)]
    shortlist = Shortlist(size := random.integers(1, 60))
    for part in np.split(values, np.sort(random.integers(1_000, size=20))):
        shortlist.add(part, part.__getitem__, part[:, None])
    assert [item for _, item in shortlist.best()] == np.unique(values)[:size].tolist()


def test_picks_come_from_different_clusters_whatever_a_columns_unit():
    x, y = blobs(dict.fromkeys("abcde", 10), features=6, spread=0.02)
    x[:, 0] = np.random.default_rng(0).normal(0, 1e6, 50)
    x[::7, 1] = np.nan
    blocks = [Block("numbers", 2), Block("embedding", 4)]
    assert len(set(y[suggest.worth_labelling(np.tile(x[:, 2:], 3), None, 5)])) == 5
    assert suggest.worth_labelling(x, None, 5, blocks) == suggest.worth_labelling(
        x * [1e-6, 50, 1, 1, 1, 1], None, 5, blocks
    )


@pytest.mark.parametrize("new", [False, True])
@pytest.mark.parametrize(("distinct", "n"), [(1, 5), (2, 1), (4, 9), (30, 7), (30, 30)])
def test_there_are_as_many_picks_as_the_distinct_rows_allow(distinct, n, new):
    pool = np.tile(blobs({"a": distinct}, seed=1)[0], (20, 1))
    rows = [one.row for one in taught({"a": 5, "b": 5}).suggest(pool, n, new=new)]
    assert len({row % distinct for row in rows}) == len(rows) == min(n, distinct)


def test_rows_that_differ_only_by_rounding_are_picked_once():
    pool = np.tile(blobs({"a": 4})[0], (5, 1)) + np.random.default_rng(0).normal(0, 1e-7, (20, 64))
    rows = suggest.worth_labelling(pool, None, 9, [Block("embedding", 64)])
    assert sorted(row % 4 for row in rows) == [0, 1, 2, 3]


def test_suggest_picks_the_rows_between_classes():
    x, _ = blobs(dict.fromkeys("abc", 300), seed=1)
    between = [(x[i : i + 20] + x[j : j + 20]) / 2 for i, j in [(0, 300), (0, 600), (300, 600)]]
    picks = taught(dict.fromkeys("abc", 20)).suggest(np.vstack([x, *between]), 3)
    assert sorted((one.row - 900) // 20 for one in picks) == [0, 1, 2]


def test_an_untaught_model_suggests_from_all_of_a_sorted_pool():
    x, y = blobs(dict.fromkeys("abcd", 1_500))
    picks = Model().suggest(x, 4)
    assert sorted(y[[one.row for one in picks]]) == list("abcd")
    assert {one.guess for one in picks} == {None}


def test_a_partly_filled_sheet_is_a_lesson(perdure, tmp_path):
    lesson = table(tmp_path / "a.csv", {"cat": 6, "dog": 6})
    lesson.write_text(lesson.read_text().replace("label", "pet"))
    perdure("learn", "m", lesson, "--label", "pet", "--width", WIDTH)
    pool = without_labels(table(tmp_path / "pool.csv", {"cat": 40, "dog": 40, "eel": 40}, seed=1))
    for flags, more in [([], []), (["--new"], ["group", "group_size", "novelty"])]:
        rows = parsed(perdure("suggest", "m", pool, "-n", 6, *flags).out)
        assert list(rows[0]) == ["f0", "f1", "f2", "f3", "pet", "guess", *more]
        assert [row["pet"] for row in rows] == [""] * 6
        rows[0]["pet"] = rows[3]["pet"] = "eel"
        write_rows(tmp_path / "sheet.csv", [list(rows[0]), *(row.values() for row in rows)])
        assert "Learnt 2 examples" in perdure("learn", "m", "sheet.csv").out
        perdure("revert", "m")


@pytest.mark.parametrize("flags", [[], ["--new"]], ids=str)
def test_rows_of_earlier_sheets_are_skipped(flags, perdure, tmp_path):
    perdure("learn", "m", table(tmp_path / "a.csv", {"cat": 6, "dog": 6}), "--width", WIDTH)
    pool = without_labels(table(tmp_path / "pool.csv", {"cat": 5, "eel": 5}, seed=1))
    rounds = []
    for number in range(3):
        skipped = [word for earlier in range(number) for word in ("--skip", f"{earlier}.csv")]
        sheet = perdure("suggest", "m", pool, "-n", 6, *flags, *skipped).out
        (tmp_path / f"{number}.csv").write_text(sheet)
        rounds.append([row["f0"] for row in parsed(sheet)])
    assert [len(rows) for rows in rounds] == [6, 4, 0]
    assert len({*rounds[0], *rounds[1]}) == 10


@pytest.mark.parametrize("new", [False, True])
def test_taught_rows_are_not_suggested(new):
    x, y = blobs({"a": 32, "b": 32})
    model = Model(width=WIDTH)
    model.learn(x[1:-1], y[1:-1])
    picks = model.suggest(x, 4, new=new)
    assert (sorted(one.row for one in picks), picks.taught) == ([0, 63], 62)


def test_new_classes_come_in_groups_of_their_own_size():
    x, y = blobs({"a": 400, "b": 400, "x": 40, "y": 25, "z": 10}, seed=1)
    picks = taught({"a": 60, "b": 60}).suggest(x, 12, new=True)
    groups = [list(rows) for _, rows in itertools.groupby(picks, lambda one: one.group)]
    assert [set(y[[one.row for one in rows]]) for rows in groups[:3]] == [{"x"}, {"y"}, {"z"}]
    assert [rows[0].group_size for rows in groups[:3]] == pytest.approx([40, 25, 10], abs=1)
    assert len(picks) == 12


def test_doubt_comes_from_a_model_that_was_taught_every_other_row(monkeypatch):
    monkeypatch.setattr(answers, "SCORES_AT_ONCE", 21)
    x, y = blobs(dict.fromkeys("abc", 100), spread=3)
    source = Model().read(x, y)
    empty = starting_point({"width": WIDTH, "scaling": "rows"}, source.description, "cpu")
    found = audit(empty, source, 300)
    assert sorted(one.row for one in found) == list(range(300))
    assert [one.doubt for one in found] == sorted((one.doubt for one in found), reverse=True)
    assert found.disputed == sum(one.likely != one.label for one in found) > 0
    for one in found[::30]:
        others = Model(width=WIDTH, scaling="rows")
        others.learn(np.delete(x, one.row, 0), np.delete(y, one.row))
        scores = dict(zip("abc", others.state.margins(x[[one.row]])[0], strict=True))
        assert one.likely == max(scores, key=scores.get)
        doubt = (1 - scores.pop(one.label) + max(scores.values())) / 2
        assert one.doubt == pytest.approx(np.clip(doubt, 0, 1), abs=5e-3)


def test_audit_lists_wrong_labels_first_and_its_corrected_sheet_is_a_lesson(perdure, tmp_path):
    data = table(tmp_path / "a.csv", dict.fromkeys(["cat", "dog", "=eel"], 30))
    data.write_text(data.read_text().replace(",cat", ",dog", 2))
    outcome = perdure("audit", data)
    rows = parsed(outcome.out)
    assert list(rows[0])[4:] == ["label", "likely", "doubt"]
    assert [(row["label"], row["likely"]) for row in rows[:2]] == [("dog", "cat")] * 2
    assert (len(rows), outcome.err) == (90, "2 of 90 rows have a likelier label.\n")
    assert len(parsed(perdure("audit", data, "-n", 5).out)) == 5
    mended = ((row | {"label": row["likely"]}).values() for row in rows)
    perdure("learn", "m", write_rows(tmp_path / "b.csv", [list(rows[0]), *mended]))
    assert Model.load("m").info()["classes"] == {"=eel": 30, "cat": 30, "dog": 30}
    assert Model.load("m").description.n_features == 4


def test_audit_names_one_thing_under_two_names(perdure, tmp_path):
    x, y = blobs({"a": 60, "b": 30, "c": 30, "d": 1})
    y[:15] = "z"
    np.savez("a.npz", x=x, y=y)
    outcome = perdure("audit", "a.npz")
    assert list(parsed(outcome.out)[0]) == ["row", "label", "likely", "doubt"]
    assert [line.split(" look")[0] for line in outcome.err.splitlines()[1:]] == ["'a' and 'z'"]
    perdure("audit", arrays(tmp_path / "one.npz", {"a": 5}), refused="only one class")


def test_audit_counts_the_models_rows_once_and_lets_no_copy_vouch():
    x, y = blobs(dict.fromkeys("abc", 20), features=4, spread=0.3)
    rows = [{"id": str(n), **dict(zip("pqrs", row, strict=True))} for n, row in enumerate(x)]
    y[0], model = "b", Model(width=WIDTH)
    model.learn(rows, y, id="id")
    whole = {one.row: one.doubt for one in model.audit(rows, y)}
    day = model.audit(rows[:20], y[:20])
    assert {one.row: one.doubt for one in day} == pytest.approx({n: whole[n] for n in range(20)})
    copies = model.audit([rows[0]] * 30, ["b"] * 30)
    assert {one.likely for one in copies} == {day[0].likely} == {"a"}


def test_several_labels_are_audited_and_suggested():
    x = np.random.default_rng(0).choice([-1.0, 1.0], (300, 3)) + blobs({0: 300}, 1, 3, 0.1)[0]
    above = x > x.mean(0)
    labels = [[name for name, has in zip("abc", row, strict=True) if has] for row in above]
    truth, labels[7] = labels[7], sorted({"a"} ^ set(labels[7]))
    (worst,) = Model().audit(x, labels, n=1, multi_label=True)
    assert (worst.row, worst.likely) == (7, truth)
    model = Model(width=WIDTH)
    model.learn(x, labels, multi_label=True)
    halfway = np.column_stack([np.full(20, x[:, 0].mean()), x[:20, 1:]])
    picks = model.suggest(np.vstack([x, halfway]), 2)
    assert all(one.row >= 300 and isinstance(one.guess, list) for one in picks)


@pytest.mark.parametrize("job", ["suggest", "audit"])
def test_memory_grows_by_no_more_than_the_record(job, tmp_path, monkeypatch):
    small = lambda _, *rest: starting_point({"width": WIDTH}, *rest)  # noqa: E731
    monkeypatch.setattr("perdure.reviewer.starting_point", small)
    monkeypatch.setattr(batches, "_KEPT_ROWS", 1_000)
    model, peaks = taught({"a": 20, "b": 20}, features=2), []
    getattr(model, job)(*blobs({"a": 5, "b": 5}, features=2)[: 1 + (job == "audit")])  # Imports.
    for rows in (2_500, 7_500):
        data = arrays(tmp_path / "data.npz", {"a": rows, "b": rows}, features=2)
        tracemalloc.start()
        assert len(getattr(model, job)(data, n=20)) == 20
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 10_000 * 100


def test_a_network_suggests_but_cannot_tell_what_is_new():
    model, (x, y) = Model("mlp", epochs=1), blobs({"a": 20, "b": 20})
    model.learn(x, y)
    assert len(model.suggest(x + 0.01, 3)) == 3
    assert next(iter(model.answers(x, novelty=True))).novelty is None
    assert model.calibrate(*blobs({"a": 99, "b": 99}, 1), precision=0.5).stored.max_novelty == 1
    for ask in (lambda: model.suggest(x + 0.01, new=True), lambda: model.novelty(x)):
        with pytest.raises(PerdureError, match="unfamiliar"):
            ask()
