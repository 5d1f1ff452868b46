"""Moving a model to another encoder, or to today's defaults, from a dump of inputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from inputs import tiny_encoders

from perdure import upgrade
from perdure.analysis.compare import HarmfulLessonError
from perdure.encoders import loading
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure_runtime.features import TextReader
from teaching.lessons import WIDTH, parsed, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")
RELEASED = Path(__file__).parents[1] / "released"
TOPICS = {"a": ["card", "lost"], "b": ["money", "transfer"], "c": ["cafe", "where"]}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return [str(tiny_encoders.text_folder(folder / str(seed), seed)) for seed in (0, 1)]


def sheet(seed, rows=20, classes="abc"):
    """Distinct texts, of which each class has its own words."""
    random, labels = np.random.default_rng(seed), [name for name in classes for _ in range(rows)]
    words = (" ".join(random.choice(TOPICS[name], 8)) for name in labels)
    return [f"{text} {seed}{row % rows:02}" for row, text in enumerate(words)], labels


def taught(encoder, texts, labels, head="exact", **reading):
    model = Model(head, **{"width": WIDTH} if head == "exact" else {})
    model.learn(texts, labels, encoder=encoder, **reading)
    return model


def assert_same_answers(first, second):
    texts = sheet(9, 4)[0]
    assert first.classes == second.classes
    np.testing.assert_allclose(first.predict_proba(texts), second.predict_proba(texts), atol=1e-4)


@pytest.mark.parametrize("kind", ["exact", "ncm", "multi-label"])
def test_with_every_taught_row_it_is_the_model_taught_afresh(kind, encoders):
    (texts, labels), weights = sheet(0), np.arange(60) % 3 + 1
    options = {"head": "ncm"} if kind == "ncm" else {"multi_label": kind == "multi-label"}
    if kind == "multi-label":
        labels = [[name, "b"] if row % 4 == 0 else [name] for row, name in enumerate(labels)]
    model = taught(encoders[0], texts, labels[::-1], sample_weight=weights, **options)
    model.learn(texts, labels, sample_weight=weights, source="mended")
    dump = np.random.default_rng(0).permutation([*texts, *texts[:9], *sheet(1)[0]]).tolist()
    before = list(model.labels(texts))
    report = model.upgrade(dump, encoder=encoders[1])
    assert (report.recovered, report.missing, report.stand_ins) == (120, 0, 0)
    assert_same_answers(model, taught(encoders[1], texts, labels, sample_weight=weights, **options))
    assert list(model.labels(texts)) == before
    assert model.info()["unknown_examples"] == 0


def test_other_rows_stand_in_until_a_later_dump_brings_the_taught_ones(encoders):
    (texts, labels), others, (test, truth) = sheet(0), sheet(1, 30)[0], sheet(2)
    model = taught(encoders[0], texts, labels)
    old = model.predict(others)
    report = model.upgrade([*texts[:5], *others], encoder=encoders[1])
    assert (report.recovered, report.missing, report.thin) == (5, 55, {})
    assert 70 < report.stand_ins <= 90
    assert report.agreement == np.mean(np.array(old) == model.predict(others))
    assert np.mean(np.array(model.predict(test)) == truth) > 0.9
    assert [row.label for row in model.labels(texts + others)] == labels + [None] * 90

    # A missing row is in no sum: undoing it moves nothing, and teaching it again can be undone.
    upgraded = model.holding(model.state)
    model.undo(texts[-1:])
    assert model.learn(texts[-2:-1], ["a"]).new == 1
    model.undo(texts[-2:-1])
    assert_same_answers(model, upgraded)
    assert model.upgrade(texts[:30]).rebuilt is False
    assert model.state.examples == pytest.approx(upgraded.state.examples + 25)
    assert model.upgrade(texts + others).missing == 0
    assert_same_answers(model, taught(encoders[1], texts[:-2], labels[:-2]))


def test_stand_ins_weigh_little_where_little_is_missing(encoders):
    texts, labels = sheet(0)
    model = taught(encoders[0], texts, labels)
    model.upgrade(texts[1:] + sheet(1, 30)[0], encoder=encoders[1])
    assert model.info()["classes"] == {"a": 19 + upgrade.STAND_IN_WEIGHT, "b": 20, "c": 20}


def test_several_labels_have_stand_ins_too(encoders):
    (texts, labels), (test, truth) = sheet(0), sheet(2)
    model = taught(encoders[0], texts, [[name] for name in labels], multi_label=True)
    assert model.upgrade(sheet(1, 30)[0], encoder=encoders[1]).stand_ins > 70
    assert model.evaluate(test, [[name] for name in truth]).micro_f1 > 0.9


def test_it_refuses_to_lose_a_class_or_to_do_harm(encoders, tmp_path):
    texts, labels = sheet(0)
    model = taught(encoders[0], texts, labels)
    before = model.state
    with pytest.raises(PerdureError, match="taught as 'c'"):
        model.upgrade(texts[:40], encoder=encoders[1])
    blind = tiny_encoders.text_folder(tmp_path / "blind", words=[])
    (blind / "sentence_bert_config.json").write_text('{"max_seq_length": 3}')
    (blind / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]")
    check = dict(zip(("check", "check_labels"), sheet(2), strict=True))
    with pytest.raises(HarmfulLessonError, match="The upgrade would cost"):
        model.upgrade(texts, encoder=str(blind), **check)
    assert model.state is before
    assert model.holding(before).upgrade(texts[:42], encoder=encoders[1]).thin == {"c": 2}
    model.drop("c").upgrade(texts[:40], encoder=encoders[1])
    model.save(tmp_path / "m")
    assert Model.load(tmp_path / "m").classes == ["a", "b"]


def test_the_command_keeps_names_and_history_and_is_reverted(encoders, perdure, tmp_path):
    texts, labels = sheet(0)
    write_rows(tmp_path / "a.csv", [["text", "label"], *zip(texts, labels, strict=True)])
    write_rows(tmp_path / "held.csv", [["text", "label"], *zip(*sheet(2), strict=True)])
    write_rows(tmp_path / "dump.csv", [["text"], *zip(texts)])
    perdure("learn", "m", "a.csv", "--encoder", encoders[0], "--width", WIDTH)
    perdure("rename", "m", "a", "cards")
    perdure("calibrate", "m", "held.csv", "--precision", 0.9)
    before = perdure("predict", "m", "held.csv").out
    said = perdure("upgrade", "m", "dump.csv", "--encoder", encoders[1])
    assert "Recovered 60 of 60 taught examples." in said.out
    info = Model.load("m").info()
    assert (info["old_names"], info["total_lessons"]) == ({"a": "cards"}, 1)
    assert info["calibration"]["precision"] is None
    assert info["calibration"]["stale"] == "its encoder has changed"
    assert {row["label"] for row in parsed(perdure("labels", "m", "dump.csv").out)} == {
        "cards",
        *"bc",
    }
    assert perdure("predict", "m", "held.csv").out != before
    perdure("revert", "m")
    assert perdure("predict", "m", "held.csv").out == before
    said = perdure("upgrade", "m", "dump.csv", "--encoder", encoders[1], "--check", "held.csv")
    assert "calibration was renewed" in said.out
    assert Model.load("m").info()["calibration"]["precision"] == 0.9


def test_a_lesson_that_comes_meanwhile_is_kept(encoders, perdure, tmp_path, monkeypatch):
    (texts, labels), change = sheet(0), upgrade.Upgrade.change
    taught(encoders[0], texts[1:], labels[1:]).save("m")
    write_rows(tmp_path / "dump.csv", [["text"], *zip(texts)])

    def after_a_lesson(*arguments):
        monkeypatch.setattr(upgrade.Upgrade, "change", change)
        with Model.editing("m") as model:
            model.learn(texts[:1], labels[:1])
        return change(*arguments)

    monkeypatch.setattr(upgrade.Upgrade, "change", after_a_lesson)
    assert "60 of 60" in perdure("upgrade", "m", "dump.csv", "--encoder", encoders[1]).out
    assert_same_answers(Model.load("m"), taught(encoders[1], texts, labels))


def test_it_resumes_where_it_was_interrupted(encoders, monkeypatch):
    (texts, labels), encoded, encode = sheet(0, 99), [], TextReader.__call__
    texts, labels = texts + sheet(1, 99)[0], labels * 2
    model = taught(encoders[0], texts, labels, names=False)
    before = model.state

    def interrupted(reader, some):
        encoded.append(len(some))
        if len(encoded) == 2:
            raise KeyboardInterrupt
        return encode(reader, some)

    monkeypatch.setattr(TextReader, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.upgrade(texts, encoder=encoders[1])
    assert model.state is before
    assert model.upgrade(texts, encoder=encoders[1]).recovered == len(texts)
    assert encoded[0] + sum(encoded[2:]) == len(texts)


def test_it_leaves_an_encoder_that_is_gone(encoders, tmp_path, monkeypatch):
    texts, labels = sheet(0)
    model = taught(str(shutil.copytree(encoders[0], tmp_path / "gone")), texts, labels)
    shutil.rmtree(tmp_path / "gone")
    monkeypatch.setenv("PERDURE_CACHE", str(tmp_path / "empty"))
    loading.forget()
    assert model.upgrade(texts, encoder=encoders[1]).agreement is None
    assert_same_answers(model, taught(encoders[1], texts, labels))


def test_a_released_model_gets_its_record_and_todays_defaults(tmp_path):
    ants, bees, cows = (parsed(x.read_text()) for x in sorted(RELEASED.glob("data/table-?.csv")))

    def upgraded(rows):
        model = Model.load(RELEASED / "models" / "table.perdure")
        table = write_rows(tmp_path / "a.csv", [list(rows[0]), *(row.values() for row in rows)])
        return model, model.upgrade(table)

    model, report = upgraded(bees[3:] + ants[:2])
    assert (report.rebuilt, report.recorded, report.missing) == (False, 11, 13)
    assert (model.info()["classes"], model.state.unknown_examples) == ({"ant": 12, "bee": 12}, 13)
    assert model.undo(tmp_path / "a.csv") == {"ant": 2, "bee": 9}

    with pytest.warns(PerdureWarning, match="cannot have been taught"):
        model, report = upgraded([row | {"label": "ant"} for row in cows[:6]])
    assert (report.recorded, model.state.unknown_examples) == (0, 24)

    model, report = upgraded(bees[::-1] + ants)
    assert (report.rebuilt, report.recorded, model.state.unknown_examples) == (True, 24, 0)
    fresh = Model(width=24)
    fresh.learn(tmp_path / "a.csv")
    assert model.info()["settings"] == fresh.info()["settings"]
    np.testing.assert_allclose(
        *(x.predict_proba(RELEASED / "data/table-2.csv") for x in (model, fresh)), atol=1e-6
    )
