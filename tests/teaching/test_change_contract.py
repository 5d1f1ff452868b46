"""The same sequences of changes, made in every way, end in the model of the final sheet alone."""

import itertools
import json
import random
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from inputs import tiny_encoders
from service.serving import post, running

from perdure import ContinualClassifier, ContinualMultiLabelClassifier, Model
from perdure.service import live

pytestmark = pytest.mark.filterwarnings("ignore::perdure.errors.PerdureWarning")

TEXTS = [" ".join(words) for words in itertools.permutations(tiny_encoders.WORDS[:5], 3)]
NAMES = ["card", "money", "cafe", "lost", "transfer", "where"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(tiny_encoders.text_folder(tmp_path_factory.mktemp("encoder")))


def record_of(kind, number):
    """Rows of a table look alike in pairs, and differ only in their ids."""
    if kind == "table":
        size, weight = np.random.default_rng(number // 2).normal(size=2).round(3).tolist()
        return {"customer": f"c{number}", "size": size, "weight_g": weight}
    return {"text": TEXTS[number]}


class Python:
    """Every door has these methods. `rows` maps a row's number to its label, or its labels."""

    def __init__(self, path, kind, perdure, stack):
        self.path, self.kind, self.perdure, self.stack = path, kind, perdure, stack
        self.open()

    def open(self):
        self.model = Model.load(self.path)

    def close(self):
        self.model.save(self.path)

    def records(self, rows):
        return [record_of(self.kind, number) for number in rows]

    def learn(self, rows):
        self.model.learn(self.records(rows), list(rows.values()))

    def undo(self, rows):
        self.model.undo(self.records(rows), list(rows.values()))

    def rename(self, old, new):
        self.model.rename(old, new, pool=True)


class Estimator(Python):
    """Rows add up here, as scikit-learn expects, so a correction is an undo and a lesson."""

    def open(self):
        is_multi = self.kind == "tags"
        self.model = (ContinualMultiLabelClassifier if is_multi else ContinualClassifier).load(
            self.path
        )

    def learn(self, rows):
        taught = Model.around(self.model._state).labels(self.records(rows))
        known = {n: row.label for n, row in zip(rows, taught, strict=True) if row.time}
        self.model.partial_fit(pd.DataFrame(self.records(rows)), list(rows.values()))
        if known:
            self.undo(known)

    def undo(self, rows):
        self.model.undo(pd.DataFrame(self.records(rows)), list(rows.values()))


class Commands(Python):
    def open(self):
        pass

    def close(self):
        pass

    def sheet(self, rows):
        pairs = zip(self.records(rows), rows.values(), strict=True)
        lines = [json.dumps(record | {"label": label}) + "\n" for record, label in pairs]
        Path("sheet.jsonl").write_text("".join(lines))
        return "sheet.jsonl"

    def learn(self, rows):
        self.perdure("learn", self.path, self.sheet(rows))

    def undo(self, rows):
        self.perdure("learn", self.path, self.sheet(rows), "--undo")

    def rename(self, old, new):
        self.perdure("rename", self.path, old, new, "--pool")


class Service(Python):
    def open(self):
        self.client = self.stack.enter_context(running(self.path))

    def close(self):
        self.stack.close()

    def learn(self, rows):
        post(self.client, "/learn", inputs=self.records(rows), labels=list(rows.values()))

    def undo(self, rows):
        post(self.client, "/undo", inputs=self.records(rows), labels=list(rows.values()))

    def rename(self, old, new):
        post(self.client, "/classes/rename", old=old, new=new, pool=True)


class Journal(Service):
    """The service never folds, so whoever reads the model makes its changes again."""


def taught(blank, kind, rows):
    model = blank.blank()
    model.learn([record_of(kind, number) for number in rows], list(rows.values()))
    return model


@pytest.mark.parametrize("door", [Python, Estimator, Commands, Service, Journal])
@pytest.mark.parametrize(
    ("kind", "head", "seed"),
    [
        ("text", "exact", 0),
        ("text", "exact", 1),
        ("tags", "exact", 2),
        ("table", "exact", 3),
        ("text", "lda", 4),
        ("table", "ncm", 5),
        ("text", "fecam", 6),
    ],
)
def test_any_sequence_ends_in_the_model_of_the_final_sheet(
    door, kind, head, seed, encoder, perdure, tmp_path, monkeypatch
):
    if door is Journal:
        monkeypatch.setattr(live.LiveModel, "_fold", lambda *_: None)
    chance, path = random.Random(seed), tmp_path / "m"
    names, fresh_names = NAMES[:3], iter(NAMES[3:])

    def label():
        return (
            sorted(chance.sample(names, chance.randint(1, 2)))
            if kind == "tags"
            else (chance.choice(names))
        )

    sheet = {number: label() for number in range(14)}
    first = Model(head, **{"width": 24} if head == "exact" else {})
    reading = {"id": "customer"} if kind == "table" else {"encoder": encoder}
    # An estimator takes features as well as texts, so it leaves the names to `Model`.
    reading |= {"multi_label": kind == "tags", "names": False if door is Estimator else None}
    first.learn([record_of(kind, n) for n in sheet], list(sheet.values()), **reading)
    first.save(path)
    actions = ["learn"] * 5 + ["undo", "undo", "rename", "rename", "merge", "restart"]
    with ExitStack() as stack:
        model = door(path, kind, perdure, stack)
        for action in chance.sample(actions, len(actions)):
            if action == "learn":
                picked = chance.sample(range(40), chance.choice([1, 5, 16]))
                rows = {n: sheet[n] if n in sheet and n % 2 else label() for n in picked}
                model.learn(rows)
                sheet |= rows
            elif action == "undo":
                model.undo({n: sheet.pop(n) for n in chance.sample(sorted(sheet), 3)})
            elif action == "rename":
                held = {x for one in sheet.values() for x in ([one] if kind != "tags" else one)}
                old = chance.choice(sorted(held))
                pools = kind != "tags" and len(held) > 2 and chance.random() < 0.5
                new = min(held - {old}) if pools else next(fresh_names)
                model.rename(old, new)
                names = sorted({*names, new} - {old})
                for n, was in sheet.items():
                    now = [new if x == old else x for x in (was if kind == "tags" else [was])]
                    sheet[n] = sorted(now) if kind == "tags" else now[0]
            else:
                model.close()
                if action == "merge":
                    rows = {n: label() for n in range(40, 48)}
                    taught(first, kind, rows).save("other")
                    perdure("merge", path, path, "other")
                    sheet |= rows
                model.open()
        model.close()

    assert Path("m.journal").exists() <= (door is Journal)
    found, expected = Model.load(path), taught(first, kind, sheet)
    assert found.info()["classes"] == expected.info()["classes"]
    probes = [record_of(kind, number) for number in range(len(TEXTS))]
    np.testing.assert_allclose(
        found.predict_proba(probes), expected.predict_proba(probes), atol=2e-4
    )
    assert [row.label for row in found.labels(probes)] == [*map(sheet.get, range(len(TEXTS)))]


@pytest.mark.parametrize("door", [Python, Estimator, Commands, Service])
def test_every_door_undoes_the_only_lesson_and_learns_on(door, encoder, perdure, tmp_path):
    model, rows = Model(width=24), {0: "card", 1: "money"}
    model.learn([record_of("text", n) for n in rows], list(rows.values()), encoder=encoder)
    model.save(path := tmp_path / "m")
    with ExitStack() as stack:
        opened = door(path, "text", perdure, stack)
        opened.undo(rows)
        opened.close()
        assert Model.load(path).classes == []
        opened.open()
        opened.learn({2: "cafe"})
        opened.close()
    assert Model.load(path).info()["classes"] == {"cafe": 1}
