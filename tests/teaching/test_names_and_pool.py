"""Listed classes, names and a pool, as a user gives them."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from inputs import tiny_encoders

from perdure import Model

TEXTS = [" ".join(words) for words in itertools.permutations(tiny_encoders.WORDS, 2)]
CLASSES = {"lost_card": "", "café": "where is the cafe", "7": "money, transfer"}
LESSON = ["my card", "card lost", "the cafe", "my money"], ["lost_card", "lost_card", "café", "7"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture
def new(encoder):
    def taught(*lesson, **options):
        model = Model(width=64)
        model.learn(*lesson, encoder=encoder, **options)
        return model

    return taught


def alike(one, other):
    return np.allclose(one.predict_proba(TEXTS), other.predict_proba(TEXTS), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("c.csv", 'label,description\nlost_card,\ncafé,where is the cafe\n7,"money, transfer"', ""),
        (
            "c.csv",
            "Id;Intent;Description\r\n1; lost_card ;\r\n2;café;where is the cafe\r\n"
            "3;7;money, transfer\r\n;;\r\n",
            "--encoding cp1252",
        ),
        (
            "c.jsonl",
            '{"label": "lost_card"}\n{"label": "café", "description": "where is the cafe"}\n'
            '{"label": 7, "description": "money, transfer"}',
            "",
        ),
    ],
)
def test_a_table_of_classes_makes_a_model_with_no_example_and_no_warning(
    name, content, flags, new, encoder, perdure
):
    Path(name).write_bytes(content.encode("cp1252" if flags else "utf-8"))
    setup = ["--encoder", encoder, "--width", 64, *flags.split()]
    assert "Warning" not in perdure("learn", "m", "--classes", name, *setup).err
    model = Model.load("m")
    assert model.info()["classes"] == dict.fromkeys(CLASSES, 0)
    assert alike(model, new(classes=CLASSES))
    said = ["lost card", "café: where is the cafe", "7: money, transfer"]
    assert model.predict(said) == list(CLASSES)


@pytest.mark.parametrize(
    ("content", "refused"),
    [
        ("card\nmoney\n", "needs the column 'label'"),
        ("label,description\ncard,lost\ncard,found\n", "listed twice"),
        ("label\nunknown\ncard\n", "none may be called 'unknown'"),
    ],
)
def test_a_wrong_table_of_classes_is_refused(content, refused, encoder, perdure):
    Path("c.csv").write_text(content)
    perdure("learn", "m", "--classes", "c.csv", "--encoder", encoder, refused=refused)


def test_descriptions_under_another_heading_are_not_dropped_silently(encoder, perdure):
    Path("c.csv").write_text("label,about\ncard,a lost card\nmoney,a transfer\n")
    assert "'description'" in perdure("learn", "m", "--classes", "c.csv", "--encoder", encoder).err


def test_names_count_by_default_and_follow_a_rename(new):
    texts, labels = LESSON
    named, numbered = new(texts, labels), ["1", "1", "2", "7"]
    assert not alike(named, new(texts, labels, names=False))
    assert alike(new(texts, numbered).rename("1", "lost_card").rename("2", "café"), named)


def test_no_names_is_remembered_and_can_be_turned_on_later(new):
    (texts, labels), without = LESSON, new(*LESSON, names=False)
    model = new(texts[:3], labels[:3], names=False)
    model.learn(texts[3:], labels[3:])
    assert alike(model, without)
    with pytest.warns(match="already taught"):
        model.learn(texts, labels, names=True)
    assert alike(model, new(texts, labels))


def test_a_listed_class_outlives_the_undo_of_its_examples(new):
    model = new(classes=CLASSES)
    model.learn(*LESSON)
    model.undo(LESSON[0])
    assert alike(model, new(classes=CLASSES))


def test_a_later_pool_replaces_the_earlier_and_adds_no_example(new, tmp_path):
    model, plain = new(*LESSON, pool=TEXTS[:30]), new(*LESSON)
    assert not alike(model, plain)
    report = model.learn(pool=TEXTS[30:][::-1] * 2)
    assert report.pool == len(set(TEXTS[30:]) - set(LESSON[0]))
    model.save(tmp_path / "m")
    assert alike(Model.load(tmp_path / "m"), new(*LESSON, pool=TEXTS[30:]))
    assert model.info()["classes"] == plain.info()["classes"]
    assert [row.label for row in model.labels(["my card", TEXTS[-1]])] == ["lost_card", None]
