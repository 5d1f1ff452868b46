"""A row counts once, its last label wins, and any taught row can be found and undone."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from inputs import tiny_encoders
from inputs.samples import picture

from perdure import ContinualClassifier, Model, PerdureError, PerdureWarning
from perdure.core import lessons
from perdure.core.record import Record
from perdure.core.state import OldLesson
from perdure.store.migrate import Shown
from teaching.lessons import blobs, parsed, stored, write_rows
from teaching.test_change_contract import TEXTS

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")

LABELS = ["card", "money", "cafe"] * 20


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture
def texts(encoder):
    def taught(inputs=TEXTS[:30], labels=LABELS[:30], head="exact", **options):
        model = Model(head, width=24, epochs=1)
        model.learn(inputs, labels, encoder=encoder, **options)
        return model

    return taught


def sheet(name, rows, header=("text", "intent")):
    return write_rows(Path(name), [header, *rows])


def rows_of(report):
    return report.new, report.known, report.relabelled


def assert_alike(one, other, probes=TEXTS):
    assert one.info()["classes"] == other.info()["classes"]
    np.testing.assert_allclose(one.predict_proba(probes), other.predict_proba(probes), atol=2e-4)


def test_a_sheet_that_grew_and_was_corrected(perdure, encoder, texts):
    rows = list(zip(TEXTS, LABELS, strict=True))
    perdure(
        "learn",
        "m",
        sheet("a.csv", rows[:58]),
        "--label",
        "intent",
        "--encoder",
        encoder,
        "--width",
        24,
    )
    assert "2 new, 58 known, 0 relabelled" in perdure("learn", "m", sheet("a.csv", rows)).out
    rows[0] = TEXTS[0], "lost"
    assert "0 new, 59 known, 1 relabelled" in perdure("learn", "m", sheet("a.csv", rows)).out
    assert_alike(Model.load("m"), texts(*map(list, zip(*rows, strict=True))))


@pytest.mark.parametrize("rows_kept", [20_000, 0], ids=["held in memory", "read again"])
def test_only_new_and_relabelled_rows_are_encoded(rows_kept, texts, monkeypatch):
    monkeypatch.setattr(lessons, "_ROWS_KEPT", rows_kept)
    model, encoded = texts(), []
    source = model.read(TEXTS[:32], ["money", *LABELS[1:32]])

    def featurise(rows):
        encoded.extend(rows.inputs[0])
        return source.featurise(rows)

    assert rows_of(model.learn(replace(source, featurise=featurise))) == (2, 29, 1)
    assert sorted(encoded) == sorted([TEXTS[0], *TEXTS[30:32]])


def test_within_a_lesson_repeats_and_disagreements_all_count(texts):
    inputs, labels = [TEXTS[0]] * 3 + TEXTS[1:3], ["a", "a", "b", "a", "b"]
    model = texts(inputs, labels)
    assert model.info()["classes"] == {"a": 3, "b": 2}
    assert [row.label for row in model.labels(inputs)] == labels
    assert rows_of(model.learn(inputs, labels)) == (0, 5, 0)
    model.learn(TEXTS[:1], ["b"])
    assert_alike(model, texts(TEXTS[:3], ["b", "a", "b"]))


def test_a_new_weight_replaces_the_old_one(texts):
    weights = np.random.default_rng(0).uniform(0.1, 3, (2, 30))
    model = texts(sample_weight=weights[0])
    model.learn(TEXTS[:30], LABELS[1:31:][:10] + LABELS[10:30], sample_weight=weights[1])
    expected = texts(TEXTS[:30], LABELS[1:11] + LABELS[10:30], sample_weight=weights[1])
    assert model.info()["classes"] == pytest.approx(expected.info()["classes"])
    np.testing.assert_allclose(model.predict_proba(TEXTS), expected.predict_proba(TEXTS), atol=2e-4)


def test_a_picture_is_known_by_its_content(tmp_path):
    files = [picture(tmp_path / f"{n}.png", seed=n) for n in range(3)]
    model = Model(width=16)
    encoder = Path(__file__).parents[1] / "released" / "data" / "pictures-encoder"
    model.learn(files, ["a", "b", "b"], encoder=str(encoder))
    moved = files[2].rename(tmp_path / "elsewhere.png")
    assert rows_of(model.learn([files[0], moved], ["a", "a"])) == (0, 1, 1)
    assert model.info()["classes"] == {"a": 2, "b": 1}


def test_rows_without_identity_add_up_unless_a_whole_sheet_comes_again():
    x, y = blobs({"a": 30, "b": 30}, features=3)
    x, y, model = x[np.arange(60) * 7 % 60], y[np.arange(60) * 7 % 60], Model(width=16)
    model.learn(x[:40], y[:40])
    assert rows_of(model.learn(x[:50], y[:50])) == (10, 40, 0)
    y[3] = "c"
    assert rows_of(model.learn(x[::-1], y[::-1])) == (10, 49, 1)
    whole = model.blank()
    whole.learn(x, y)
    assert_alike(model, whole, x)
    # These only look like taught rows, and so do those that a grown sheet added.
    assert rows_of(model.learn(x[10:20], y[10:20])) == (10, 0, 0)
    assert rows_of(model.learn(x[40:50], y[40:50])) == (10, 0, 0)
    model.learn(x[:1] + 1, ["a"])
    assert rows_of(model.learn(x[:1] + 1, ["b"])) == (1, 0, 0)
    model.undo(x[10:12], y[10:12])
    assert model.info()["examples"] == 80


def test_a_sheet_that_was_saved_by_another_program_has_the_same_rows(tmp_path):
    numbers = np.random.default_rng(0).normal(size=(40, 2))
    frame = pd.DataFrame({"long": numbers[:, 0] * 1e3, "zero": numbers[:, 1].round()})
    frame["gap"] = np.where(numbers[:, 0] > 1, -np.nan, 1e12 + np.arange(40))
    frame["city"], frame["label"] = ["Oslo", "Lima"] * 20, ["a", "b", "b", "a"] * 10
    model = Model(width=16)
    model.learn(frame)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_csv(tmp_path / "a.csv", index=False, float_format="%.15g")
    for again in (tmp_path / "a.xlsx", tmp_path / "a.csv", pd.read_csv(tmp_path / "a.csv")):
        assert rows_of(model.learn(again)) == (0, 40, 0)
    for column, other in (("long", frame.long * (1 + 1e-7)), ("gap", frame.gap + 1)):
        rows = frame.assign(**{column: other}).dropna()
        assert not any(row.label for row in model.labels(rows))


def test_an_id_is_the_same_without_its_leading_zeros():
    model = Model(width=8)
    model.learn({"id": ["000", "010", "0A"], "size": [1, 2, 3]}, [*"abb"], id="id")
    again = model.learn({"id": [0, "10.0", "A"], "size": [1, 2, 3]}, [*"abb"])
    assert rows_of(again) == (1, 2, 0)


def test_a_text_is_the_same_row_whatever_ends_its_lines(texts):
    model = texts()
    model.learn(["my card\r\nis lost"], ["card"])
    assert rows_of(model.learn(["my card\nis lost"], ["money"])) == (0, 0, 1)


def test_one_of_two_rows_that_look_alike_is_corrected():
    x, y = np.array([[1.0], [1], [2], [3], [4]]), [*"aabbb"]
    model = Model(width=8)
    model.learn(x, y)
    assert rows_of(model.learn(x, [*"abbbb"])) == (0, 4, 1)
    assert model.info()["classes"] == {"a": 1, "b": 4}
    with pytest.warns(PerdureWarning, match="4 rows of the array look like taught ones"):
        assert rows_of(model.learn(x[:4], y[:4])) == (4, 0, 0)


def test_undoing_a_row_without_labels_leaves_one_that_looks_like_it():
    model = Model(width=8)
    model.learn([[1.0], [1.0], [2.0]], [["a"], [], ["a"]], multi_label=True)
    model.undo([[1.0]], [[]])
    assert (model.info()["classes"], model.info()["examples"]) == ({"a": 2}, 2)


def test_rows_with_and_without_ids_are_never_mixed():
    rows = [{"id": n, "size": n % 3, "label": "ab"[n % 2]} for n in range(6)]
    plain, known = Model("ncm", scaling="none"), Model("ncm", scaling="none")
    plain.learn(rows)
    known.learn(rows, id="id")
    with pytest.raises(PerdureError, match="taught rows without an id"):
        plain.learn(rows, id="id")
    with pytest.raises(PerdureError, match="only one knows its rows by an id"):
        known.merge(plain)
    for call in (known.labels, known.undo, known.erase):
        with pytest.raises(PerdureError, match="lacks the column 'id'"):
            call([{"size": 1}])
    plain.undo(rows)
    assert rows_of(plain.learn(rows, id="id")) == (6, 0, 0)


def test_a_source_that_changes_its_mind_still_names_the_label_that_it_replaced(texts):
    model = texts()
    model.learn(["cafe"], ["card"])
    for label in ("money", "cafe"):
        model.learn(["cafe", "the cafe"], [label] * 2, source="agent-7")
    assert [row.replaced for row in model.labels(["cafe", "the cafe"])] == ["card", None]


def test_a_sources_rows_are_listed_once_however_often_a_dump_has_them(texts):
    model = texts()
    model.learn(["cafe"], ["money"], source="agent-7")
    assert len([*model.labels(["cafe"] * 3, source="agent-7")]) == 1
    table = Model(width=8)
    table.learn([[1.0], [1.0], [2.0]], [*"aab"], source="agent-7")
    assert len([*table.labels([[1.0]] * 3, source="agent-7")]) == 2


def test_old_lessons_are_recognised_in_a_sheet_that_joins_them():
    x, y = blobs({"a": 4, "b": 4}, features=3)
    model, old = Model(width=8), []
    for at, rows in enumerate((slice(0, 3), slice(3, 7))):
        model.learn(x[rows], y[rows])
        digest = Shown(model.state, model.read(x[rows], y[rows])).subtraction(False).digest
        old.append(OldLesson(digest, at, len(y[rows])))
    model = Model.around(replace(model.state, record=Record(), old_lessons=tuple(old)))
    assert rows_of(model.learn(x, y)) == (1, 7, 0)
    assert (model.info()["examples"], model.info()["unknown_examples"]) == (8, 0)


def test_a_new_weight_is_not_called_left_out(texts):
    model = texts()
    model.learn(["cafe"], ["card"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*left out")
        assert model.learn(["cafe"], ["card"], sample_weight=[3]).examples == 2


def test_undo_takes_any_taught_rows_and_names_one_that_was_not(perdure, texts):
    model = texts()
    for n in range(30, 40):
        model.learn([TEXTS[n]], [LABELS[n]])
    model.save("m")
    rows = [(TEXTS[n], LABELS[n]) for n in (2, 33, 50)]
    perdure("learn", "m", sheet("u.csv", rows, ("text", "label")), "--undo", refused="(row 4)")
    perdure("learn", "m", sheet("u.csv", [[TEXTS[2]], [TEXTS[33]]], ["text"]), "--undo")
    kept = [n for n in range(40) if n not in (2, 33)]
    assert_alike(Model.load("m"), texts([TEXTS[n] for n in kept], [LABELS[n] for n in kept]))


def test_undoing_a_lesson_leaves_a_later_correction(texts):
    model = texts()
    model.learn(TEXTS[30:33], ["cafe"] * 3)
    model.learn([TEXTS[30]], ["card"])
    with pytest.raises(PerdureError, match=r"Nothing was undone.*\('card'\)"):
        model.undo([TEXTS[30]], ["cafe"])
    with pytest.warns(PerdureWarning, match="Left in the model: 1 row"):
        assert model.undo(TEXTS[30:33], ["cafe"] * 3) == {"cafe": 2}
    assert_alike(model, texts(TEXTS[:31], LABELS[:31]))
    assert model.undo([TEXTS[30]], ["cafe"], force=True) == {"card": 1}


def test_a_class_is_split_by_labels_an_edit_and_learn(perdure, encoder, texts):
    lesson = sheet("a.csv", zip(TEXTS[:30], LABELS[:30], strict=True))
    perdure("learn", "m", lesson, "--label", "intent", "--encoder", encoder, "--width", 24)
    dump = sheet("dump.csv", zip(TEXTS, LABELS, strict=True))
    found = parsed(perdure("labels", "m", dump).out)
    assert [row["label"] for row in found] == LABELS[:30] + [""] * 30
    assert {row["source"] for row in found} == {"a.csv", ""}
    for row in found[0:12:3]:
        row["label"] = "lost"
    edited = write_rows(Path("edited.csv"), [list(found[0]), *(row.values() for row in found)])
    assert "0 new, 26 known, 4 relabelled" in perdure("learn", "m", edited).out
    assert_alike(Model.load("m"), texts(TEXTS[:30], [row["label"] for row in found[:30]]))


def test_one_sources_labels_are_undone_and_those_that_it_replaced_come_back(perdure, texts):
    model = texts(TEXTS[:20], LABELS[:20])
    model.learn(TEXTS[15:40], ["lost"] * 25, source="agent 7")
    model.learn(TEXTS[35:50], LABELS[35:50], source="agent 2")
    model.save("m")
    dump = sheet("dump.csv", [[text] for text in TEXTS], ["text"])
    Path("bad.csv").write_text(perdure("labels", "m", dump, "--source", "agent 7").out)
    perdure("learn", "m", "bad.csv", "--undo")
    perdure("learn", "m", "bad.csv", "--label", "replaced")
    good = [*range(20), *range(35, 50)]
    assert_alike(Model.load("m"), texts([TEXTS[n] for n in good], [LABELS[n] for n in good]))


def test_labels_picks_by_time(texts):
    model = texts()
    (time,) = {row.time for row in model.labels(TEXTS[:30])}
    assert len([*model.labels(TEXTS, since=time, until=time)]) == 30
    assert not [*model.labels(TEXTS, until="2001-02-03")]
    assert not [*model.labels(TEXTS, since="2999-02-03T04:05")]
    with pytest.raises(PerdureError, match="is no time"):
        model.labels(TEXTS, since="Monday")


def test_a_persons_label_replaces_a_models_and_never_the_reverse(texts):
    model = texts(TEXTS[:3], LABELS[:3])
    model.learn(TEXTS[:6], ["cafe"] * 6, by_model=True)
    model.learn(TEXTS[3:5], ["card", "cafe"])
    model.learn(TEXTS[3:6], ["money"] * 3, by_model=True)
    found = [(row.label, row.by) for row in model.labels(TEXTS[:6])]
    labels = [*LABELS[:3], "card", "cafe", "money"]
    assert found == list(zip(labels, ["person"] * 5 + ["model"], strict=True))
    assert_alike(model, texts(TEXTS[:6], labels))


def test_models_that_share_rows_are_not_merged(texts):
    one, other = texts(), texts(TEXTS[27:40], LABELS[27:40])
    with pytest.raises(PerdureError, match=r"3 of the same rows.*Undo those"):
        one.merge(other)
    other.undo(TEXTS[27:30])
    assert_alike(one.merge(other), texts(TEXTS[:40], LABELS[:40]))


def test_a_merge_follows_either_models_renames(texts):
    one, other = texts().rename("card", "lost"), texts(TEXTS[30:], LABELS[30:])
    renamed = [{"card": "lost", "cafe": "where"}.get(label, label) for label in LABELS]
    assert_alike(one.merge(other.rename("cafe", "where")), texts(TEXTS, renamed))


def test_an_old_name_keeps_meaning_its_class_until_it_is_taken_again(texts):
    model = texts().rename("card", "lost").rename("lost", "where")
    assert model.learn(TEXTS[30:31], ["card"]).extended == {"where": 1}
    assert rows_of(model.learn(TEXTS[:30], LABELS[:30])) == (0, 30, 0)
    assert model.rename("money", "card").learn(TEXTS[31:32], ["card"]).extended == {"card": 1}


def test_closed_refuses_a_label_that_is_no_class(texts):
    with pytest.raises(PerdureError, match="Did you mean 'money'"):
        texts().learn(TEXTS[40:41], ["monney"], closed=True)


def test_a_network_says_what_it_did_with_known_rows():
    x, y = blobs({"a": 6, "b": 6}, features=3)
    rows = [{"id": n, **dict(zip("pqr", row.tolist(), strict=True))} for n, row in enumerate(x)]
    model = Model("mlp", "er", epochs=1)
    model.learn(rows[:10], y[:10], id="id")
    with pytest.warns(PerdureWarning, match="already taught, so they were left out"):
        assert model.learn(rows[:10], y[:10]).examples == 0
    with pytest.warns(PerdureWarning, match="once more on 9 known rows, and on 1 under a new"):
        assert rows_of(model.learn(rows, ["b", *y[1:]])) == (2, 9, 1)
    assert model.info()["classes"] == {"a": 5, "b": 7}
    with pytest.raises(PerdureError, match="keeps sums"):
        model.undo(rows[:1])


def test_the_record_agrees_with_a_dict_through_any_changes(monkeypatch):
    monkeypatch.setattr("perdure.core.record._RECENT_KEYS", 20)
    random, record, held = np.random.default_rng(0), Record(), {}
    keys = random.integers(2**64, size=60, dtype=np.uint64)
    for lesson in range(200):
        picked = random.choice(keys, random.integers(1, 9), replace=False)
        removed = [(key, held.pop(key), 1.0) for key in picked.tolist() if key in held]
        added = picked[: random.integers(len(picked) + 1)]
        labels = [(str(name),) for name in random.choice(list("abc"), len(added))]
        record = record.changed(removed, added, labels, np.ones(len(added)), lesson)
        held |= dict(zip(added.tolist(), labels, strict=True))
        found = [record.labels[place].now for place in record.taught(keys).label]
        assert found == [held.get(key, ()) for key in keys.tolist()]
        assert record.examples == len(held)


def test_the_record_takes_under_32_bytes_a_row(tmp_path):
    x = np.random.default_rng(0).normal(size=(5_000, 2))
    model = Model("ncm")
    model.learn(x, np.arange(len(x)) % 300, sample_weight=abs(x[:, 0]))
    model.save(tmp_path / "m")
    on_disk = [x.nbytes for name, x in stored(tmp_path / "m")[1].items() if "record." in name]
    assert sum(on_disk) <= sum(x.nbytes for x in model.state.record.entries) == 28 * len(x)


def test_an_estimator_takes_a_series_of_texts(encoder, texts, tmp_path):
    texts().save(tmp_path / "m")
    model = ContinualClassifier.load(tmp_path / "m")
    model.partial_fit(np.array(TEXTS[30:], object), LABELS[30:]).save(tmp_path / "m")
    assert model.predict(TEXTS).tolist() == Model.load(tmp_path / "m").predict(TEXTS)
    assert json.dumps(model.info()["classes"]) == '{"cafe": 20, "card": 20, "money": 20}'
