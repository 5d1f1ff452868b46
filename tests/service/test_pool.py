"""Labelling a pool over HTTP."""

import copy
import csv
import io
import threading

import numpy as np
import pytest
from inputs.tiny_encoders import text_folder

from perdure.core import changes
from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service import create_app
from perdure.service import pool as pools
from perdure.service.live import LiveModel
from perdure.store import journal
from service.serving import blobs, eventually, numbers_model, post, running, text_model

COLUMNS = list("uvwxyz")


def table(file, x, labels=None):
    with file.open("w", newline="") as opened:
        rows = x.tolist() if labels is None else np.column_stack([x, labels]).tolist()
        csv.writer(opened).writerows([COLUMNS + ["label"] * (labels is not None), *rows])
    return file


def state(client):
    return eventually(lambda: (now := client.get("/overview").json())["pool"]["ready"] and now)


def upcoming(client):
    state(client)
    return client.get("/pool/next").json()["items"]


def truth(item):
    return "abcdef"[np.argmax([float(cell) for _, cell in item["cells"]])]


def label_next(client, count, **more):
    for _ in range(count):
        item = upcoming(client)[0]
        post(client, "/pool/label", items=[item["id"]], labels=[truth(item)], **more)


def listed(client, **wanted):
    return client.get("/pool/labels", params=wanted).json()["items"]


def sheet(client, name):
    return list(csv.DictReader(io.StringIO(client.get(name).content.decode("utf-8-sig"))))


@pytest.fixture
def pool(tmp_path):
    return table(tmp_path / "pool.csv", blobs(60, 5)[0])


def test_from_no_model_to_the_one_that_the_downloaded_labels_teach(path, pool, tmp_path):
    with running(path, pool=pool, new=Model("ncm", scaling="none")) as client:
        assert upcoming(client)[0]["ranking"] == []
        assert not path.exists()
        label_next(client, 12)
        (labels := tmp_path / "labels.csv").write_bytes(client.get("/pool/labels.csv").content)
        predictions = sheet(client, "/pool/predictions.csv")
    expected = Model("ncm", scaling="none")
    expected.learn(labels)
    assert expected.info()["examples"] == 12
    assert np.allclose(Model.load(path).predict_proba(pool), expected.predict_proba(pool))
    assert [row["label"] for row in predictions] == expected.predict(pool)


def test_progress_survives_a_restart_with_the_pool_in_another_order(path, pool):
    with running(path, pool=pool) as client:
        post(client, "/pool/label", items=[upcoming(client)[0]["id"]], labels=None)
    with running(path, pool=pool) as client:
        label_next(client, 8)
        before = state(client)
    assert (before["pool"]["labelled"], before["pool"]["skipped"]) == (8, 1)
    x = blobs(60, 5)[0]
    with running(path, pool=table(pool, np.vstack([x[::-1], x[:9]]))) as client:
        assert state(client) == before
        assert len(sheet(client, "/pool/predictions.csv")) == 69


def test_labels_are_changed_and_removed_exactly_after_a_rename_and_a_restart(numbers, pool):
    before = Model.load(numbers)
    with running(numbers, pool=pool) as client:
        first, second, third = (item["id"] for item in upcoming(client)[:3])
        post(client, "/pool/label", items=[first, second], labels=["new"])
        post(client, "/pool/label", items=[third], labels=None)
        post(client, "/classes/rename", old="new", new="=newer")
        assert [row["label"] for row in sheet(client, "/pool/labels.csv")] == ["'=newer"] * 2
    with running(numbers, pool=pool) as client:
        state(client)
        post(client, "/pool/label", items=[second], labels=["a"], source="ana")
        assert [(x["id"], x["labels"], x["source"]) for x in listed(client)] == [
            (second, ["a"], "ana"),
            (first, ["=newer"], "the page"),
            (third, None, None),
        ]
        assert Model.load(numbers).info()["classes"] == {"a": 11, "b": 10, "c": 10, "=newer": 1}
        assert not post(client, "/pool/reopen", "k", items=[first, third])["repeated"]
        post(client, "/pool/label", items=[first], labels=["b"])
        assert post(client, "/pool/reopen", "k", items=[first, third])["repeated"]
        assert len(listed(client)) == 2
        post(client, "/pool/reopen", items=[first, second])
        assert client.get(f"/pool/next?first={third}").json()["items"][0]["id"] == third
        after = Model.load(numbers)
    assert after.info()["classes"] == before.info()["classes"]
    assert np.allclose(after.predict_proba(pool), before.predict_proba(pool), atol=1e-9)


def test_one_source_or_one_span_of_time_is_removed_and_the_rest_stays(path, pool, tmp_path):
    with running(path, pool=pool, new=Model("ncm", scaling="none")) as client:
        for source in ("ana", "bot", "ana", "bot", "cy"):
            label_next(client, 2, source=source)
        items = listed(client)
        span = {"since": items[5]["time"], "until": items[3]["time"]}
        assert listed(client, **span) == items[4:6]
        assert listed(client, search=f" {items[7]['cells'][0][1]} {items[7]['labels'][0].upper()}")
        assert not listed(client, search="nowhere")
        post(client, "/pool/labels/remove", status=422)
        post(client, "/pool/labels/remove", source="bot")
        post(client, "/pool/labels/remove", **span)
        kept = items[:2] + items[8:]
        assert [item["id"] for item in listed(client)] == [item["id"] for item in kept]
    x = np.array([[float(cell) for _, cell in item["cells"]] for item in kept])
    expected = Model("ncm", scaling="none")
    expected.learn(table(tmp_path / "kept.csv", x, [truth(item) for item in kept]))
    assert np.allclose(Model.load(path).predict_proba(pool), expected.predict_proba(pool))


def test_the_only_label_can_be_taken_back_and_given_again(path, pool):
    with running(path, pool=pool) as client:
        for _ in range(2):
            label_next(client, 1)
            assert post(client, "/pool/reopen", items=[listed(client)[0]["id"]])["classes"] == 0
            assert Model.load(path).classes == []
        label_next(client, 2)
    assert Model.load(path).info()["examples"] == 2


def test_every_item_comes_up_once(path, tmp_path):
    with running(path, pool=table(tmp_path / "pool.csv", blobs(23)[0])) as client:
        label_next(client, 23)
        assert upcoming(client) == []
        assert client.get("/pool/groups").json() == []


def test_doubtful_items_come_first(numbers, tmp_path):
    between = np.array([2, 2, 0, 0, 0, 0]) + np.random.default_rng(0).normal(0, 0.1, (110, 6))
    typical = np.array([0, 0, 4, 0, 0, 0]) + np.random.default_rng(1).normal(0, 0.1, (400, 6))
    with running(numbers, pool=table(tmp_path / "p.csv", np.vstack([typical, between]))) as client:
        assert {truth(item) for item in upcoming(client)} <= {"a", "b"}


def test_groups_show_a_class_that_the_model_lacks(numbers, tmp_path):
    x = np.vstack([blobs(90, 7)[0], 3 * blobs(50, 8, "f")[0]])
    with running(numbers, pool=table(tmp_path / "pool.csv", x)) as client:
        state(client)
        largest = client.get("/pool/groups").json()[0]
    assert {truth(item) for item in largest["items"]} == {"f"}


def test_held_out_accuracy_counts_untaught_classes_as_wrong(numbers, pool, tmp_path):
    x, labels = blobs(40, 9, "abcd")

    def measured(examples):
        points = state(client)["held_out"]["accuracy"]
        return points and points[-1][0] == examples and points

    def accuracy():
        return np.mean(np.array(Model.load(numbers).predict(x)) == labels)

    with running(numbers, pool=pool, check=table(tmp_path / "held.csv", x, labels)) as client:
        first = accuracy()
        assert eventually(lambda: measured(30)) == [[30, pytest.approx(first)]]
        post(client, "/learn", inputs=blobs(9, 3, "d")[0].tolist(), labels=["d"] * 9)
        assert eventually(lambda: measured(39)) == [[30, first], [39, pytest.approx(accuracy())]]
    assert first <= 0.75 < accuracy()


def test_refusals(path, pool, tmp_path):
    with running(numbers_model(path, head="mlp", epochs=1), pool=pool) as client:
        item = upcoming(client)[0]["id"]
        post(client, "/pool/label", status=404, items=[str(pool)], labels=["a"])
        post(client, "/pool/label", status=422, items=[item], labels=["a", "b"])
        post(client, "/pool/label", items=[item], labels=["a"])
        post(client, "/pool/label", status=422, items=[item], labels=["unknown"])
        post(client, "/pool/label", items=[item], labels=["b"])
        assert listed(client)[0]["labels"] == ["b"]
        assert "sums" in post(client, "/pool/reopen", status=422, items=[item])["detail"]
        assert client.get(f"/pool/items/{item}/picture").status_code == 404
    with pytest.raises(PerdureError, match="no file"):
        create_app(path, pool=tmp_path / "missing.csv")


@pytest.mark.filterwarnings("ignore:A pool may have")
def test_a_pool_past_the_limit_is_reported_and_answers_go_on(numbers, pool, monkeypatch):
    monkeypatch.setattr(pools, "MAX_POOL_ITEMS", 59)
    with running(numbers, pool=pool) as client:
        assert "59 rows" in eventually(lambda: client.get("/overview").json()["pool"]["error"])
        assert client.get("/pool/next").status_code == 409
        post(client, "/predict", inputs=[[0.0] * 6])


@pytest.fixture
def texts(tmp_path):
    words = ["my card is lost", "transfer the money", "where is the cafe"]
    lines = [f"{one} {other}" for one in words for other in " ".join(words).split()]
    (file := tmp_path / "texts.csv").write_text("\n".join(["text", *dict.fromkeys(lines)]))
    return file


def guesses(client, texts):
    answers = post(client, "/guess", inputs=texts)["answers"]
    return [
        [x["confidence"] for x in sorted(one["ranking"], key=lambda x: x["label"])]
        for one in answers
    ]


def test_it_learns_from_the_pool_while_labels_go_on(path, texts, text_encoder, monkeypatch):
    text_model(path, text_encoder)
    begun, go_on, made = threading.Event(), threading.Event(), changes.Pool.made

    def slow(change, state):
        begun.set()
        assert go_on.wait(60)
        return made(change, state)

    monkeypatch.setattr(changes.Pool, "made", slow)
    questions = ["lost money", "the card", "where is it"]
    with running(path, pool=texts) as client:
        for item, label in zip(upcoming(client), ["card", "card", "cafe"], strict=False):
            outcome = post(client, "/pool/label", items=[item["id"]], labels=[label])
            assert begun.wait(60)
        expected = Model.load(path)
        without = expected.predict_proba(questions)
        go_on.set()
        with_pool = copy.copy(expected)
        with_pool.learn(pool=texts)
        assert not np.allclose(with_pool.predict_proba(questions), without, atol=1e-3)
        eventually(
            lambda: np.allclose(
                guesses(client, questions), with_pool.predict_proba(questions), atol=1e-4
            )
        )
        assert state(client)["version"] == outcome["version"]
        eventually(lambda: Model.load(path).state.pool)
        post(client, "/revert", version=outcome["version"])
    assert Model.load(path).info()["classes"] == {"card": 5, "money": 3}


def test_the_pool_is_encoded_again_for_another_encoder(path, texts, text_encoder, tmp_path):
    with running(text_model(path, text_encoder), pool=texts, encoder=str(text_encoder)) as client:
        item = upcoming(client)[0]
        post(client, "/pool/label", items=[item["id"]], labels=["card"])
        other = Model(width=64)
        other.learn(
            [item["text"], "money"],
            ["new", "money"],
            encoder=str(text_folder(tmp_path / "other", seed=1)),
        )
        other.save(tmp_path / "other.perdure")
        eventually(lambda: not journal.path_for(path).exists())
        (tmp_path / "other.perdure").replace(path)
        eventually(lambda: state(client)["examples"] == 2)
        (now,) = listed(client)
    assert (now["id"], now["labels"], now["label"]) == (item["id"], ["new"], "new")


def test_explanations_are_those_of_the_command(path, text_encoder):
    with running(text_model(path, text_encoder), read_only=True) as client:
        found = post(client, "/explain", inputs=["where is my money", ""])["explanations"]
        post(client, "/explain", status=422, inputs=["card"] * 11)
    (why,) = Model.load(path).explain(["where is my money"])
    assert (found[0]["label"], found[0]["because"]) == (why.label, why.because)
    assert [one["weight"] for one in found[0]["reasons"]] == pytest.approx(
        [x.weight for x in why.reasons], abs=1e-5
    )
    assert (found[0]["examples"], found[1]["label"]) == ([], None)


def test_an_unchanged_or_calibrated_model_does_not_learn_from_the_pool(path, texts, text_encoder):
    model = Model.load(text_model(path, text_encoder))
    live = LiveModel(path, model, "cpu", False)
    items = pools.ServedPool(model.read(texts, None, "ignored"), texts, lambda: True)
    training = pools.SelfTraining(live)
    training.renew(items)
    held_out = [f"{word} {n}" for word in ("card", "money") for n in range(15)]
    live.submit(lambda one: one.calibrate(held_out, [x.split()[0] for x in held_out])).result()
    training.renew(items)
    assert live.model.state.pool == 0
    live.submit(lambda one: one.learn(["the cafe"], ["cafe"])).result()
    training.renew(items)
    assert live.model.state.pool == len(items.keys)
    live.close()
