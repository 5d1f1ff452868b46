"""The service gives what `Model` gives, for each kind of input, and refuses bad input plainly."""

import base64
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from perdure.encoders import loading
from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service import create_app, live
from perdure.service.limits import MAX_INPUTS, MAX_WAITING_CHANGES
from perdure.storage import locked
from service.serving import (
    blobs,
    eventually,
    numbers_model,
    picture_folder,
    post,
    running,
    text_model,
)

PROBES = blobs(12, seed=99)[0]


@pytest.fixture(autouse=True)
def never_idle(monkeypatch):
    monkeypatch.setattr(live, "FOLD_WHEN_IDLE_SECONDS", 999)


def assert_answers_as(model, found, inputs):
    expected = list(model.answers(inputs, novelty=True))
    assert [one["label"] for one in found["answers"]] == [one.label for one in expected]
    for name, values in (
        ("confidence", [one.ranking[0][1] for one in expected]),
        ("novelty", [one.novelty for one in expected]),
    ):
        assert [one[name] for one in found["answers"]] == pytest.approx(values, abs=1e-4)


def learn(client, seed, key=None, status=200, **more):
    x, labels = blobs(4, seed, "d")
    return post(client, "/learn", key, status, inputs=x.tolist(), labels=labels, **more)


def beside(path):
    return {file.name for file in path.parent.iterdir() if file.suffix != ".lock"}


def test_lessons_go_to_a_journal_that_a_clean_stop_folds_in(numbers):
    expected, content = Model.load(numbers), numbers.read_bytes()
    with running(numbers) as client:
        assert client.get("/health").json() == {"status": "ok"}
        assert client.head("/health").status_code == 200
        for seed in (1, 2):
            assert learn(client, seed)["examples"] == 30 + 4 * seed
            expected.learn(*blobs(4, seed, "d"))
        assert_answers_as(expected, post(client, "/predict", inputs=PROBES.tolist()), PROBES)
        assert numbers.read_bytes() == content
        assert client.get("/info").json() == Model.load(numbers).info()
    assert "m.perdure.journal" not in beside(numbers)
    assert np.allclose(Model.load(numbers).predict_proba(PROBES), expected.predict_proba(PROBES))


def test_answering_changes_no_file(numbers):
    content = numbers.read_bytes()
    with running(numbers) as client:
        (answer,) = post(client, "/predict", inputs=PROBES[:1].tolist(), top=5)["answers"]
    assert sum(one["confidence"] for one in answer["ranking"]) == pytest.approx(1)
    assert (numbers.read_bytes(), beside(numbers)) == (content, {"m.perdure"})


def test_a_request_sets_its_own_least_confidence_and_classes(numbers):
    model, between = Model.load(numbers), [[2.0, 2.2, 1.8, 0, 0, 0]]
    (p,) = model.predict_proba(between)
    with running(numbers) as client:

        def answer(**options):
            return post(client, "/predict", inputs=between, **options)["answers"][0]

        assert answer(min_confidence=p.max() - 0.01)["label"] == "abc"[p.argmax()]
        assert answer(min_confidence=p.max() + 0.01)["label"] is None
        others = np.delete(p, p.argmax())
        allowed = [name for name in "abc" if name != "abc"[p.argmax()]]
        found = answer(classes=allowed, top=3)
        assert found["label"] == allowed[others.argmax()]
        assert found["confidence"] == pytest.approx(others.max() / others.sum())
        assert {one["label"] for one in found["ranking"]} == set(allowed)
        assert (
            "'aa'" in post(client, "/predict", status=422, inputs=between, classes=["aa"])["detail"]
        )


def test_a_reply_says_what_a_lesson_did(path, text_encoder):
    def outcome(**body):
        found = post(client, "/learn", **body)
        return [found[name] for name in ("new", "known", "relabelled", "added")]

    with running(text_model(path, text_encoder)) as client:
        texts = ["my card is lost", "lost the card", "the cafe"]
        found = outcome(inputs=texts, labels=["card", "money", "cafe"], source="Ann")
        assert found == [1, 1, 1, ["cafe"]]
        assert [one.source for one in Model.load(path).labels(texts[1:])] == ["Ann", "Ann"]
        post(client, "/classes/rename", old="cafe", new="place")
        assert outcome(inputs=["a cafe"], labels=["cafe"]) == [1, 0, 0, []]
        (answer,) = post(client, "/predict", inputs=["card"], classes=["cafe"])["answers"]
        assert (answer["label"], answer["version"]) == ("place", 4)
        assert post(client, "/undo", inputs=["the cafe"], labels=["place"])["examples"] == 7
        assert post(client, "/undo", inputs=["a cafe"])["classes"] == 2
        post(client, "/revert", status=409, version=5)
        assert post(client, "/revert", version=6)["classes"] == 3


def test_no_request_makes_a_class_called_unknown_nor_any_class_of_a_closed_model(numbers):
    row = PROBES[:1].tolist()
    with running(numbers) as client:
        post(client, "/learn", "key", 422, inputs=row, labels=["unknown"])
    with running(numbers, closed=True) as client:
        assert "'a'?" in post(client, "/learn", status=422, inputs=row, labels=["aa"])["detail"]
        post(client, "/classes/rename", old="a", new="z")
        assert post(client, "/learn", inputs=row, labels=["a"])["examples"] == 31
    assert Model.load(numbers).classes == ["b", "c", "z"]


def test_one_call_gives_a_whole_copy(numbers, tmp_path):
    with running(numbers) as client:
        learn(client, 1)
        (copy := tmp_path / "copy.perdure").write_bytes(client.get("/model").content)
        assert_answers_as(
            Model.load(copy), post(client, "/predict", inputs=PROBES.tolist()), PROBES
        )
    with running(numbers, read_only=True) as client:
        assert client.get("/model").status_code == 403


def test_a_refusal_cites_no_flag(path):
    with running(path, new=Model(width=32)) as client:
        post(client, "/learn", inputs=[{"n": 1, "c": "p"}, {"n": 2, "c": "q"}], labels=["a", "b"])
        for route, body in (
            ("/learn", {"inputs": [{"n": 1, "c": "p"}], "labels": [""]}),
            ("/learn", {"inputs": [{"n": 1, "c": "p"}], "labels": [["a", "b"]]}),
            ("/learn", {"inputs": [{"n": "words", "c": "p"}], "labels": ["a"]}),
            ("/predict", {"inputs": [{"n": 1}]}),
            ("/predict", {"inputs": ["words"]}),
            ("/classes/rename", {"old": "a", "new": "b"}),
        ):
            said = post(client, route, status=422, **body)["detail"]
            assert "--" not in said
        assert '"pool": true' in said


def test_a_read_only_folder_is_named_at_the_start(numbers, monkeypatch):
    monkeypatch.setattr(live.os, "access", lambda place, _: place != numbers.parent)  # For root.
    with pytest.raises(PerdureError, match="models cannot be written to"):
        create_app(numbers)


def test_a_held_lock_gives_503_and_a_clean_exit(numbers, monkeypatch, recwarn):
    monkeypatch.setattr(live, "LOCK_SECONDS", 0)
    with ExitStack() as holder, running(numbers) as client:
        learn(client, 1)
        holder.enter_context(locked(numbers))
        assert "Another process" in learn(client, 2, status=503)["detail"]
    assert any("journal stays" in str(one.message) for one in recwarn)
    assert Model.load(numbers).info()["examples"] == 34


def test_answering_stores_no_feature(path, text_encoder, tmp_path, monkeypatch):
    text_model(path, text_encoder)
    monkeypatch.setenv("PERDURE_CACHE", str(cache := tmp_path / "cache"))
    texts = [f"card {'money ' * (n % 5)}{n}" for n in range(64)]

    def stored():
        return sum(one.stat().st_size for one in cache.rglob("*") if one.is_file())

    with running(path) as client:
        before = stored()
        post(client, "/predict", inputs=texts)
        assert stored() == before
        post(client, "/learn", inputs=texts, labels=["card"] * 64)
        assert stored() > before


def test_a_long_journal_is_folded_while_the_service_runs(numbers, monkeypatch):
    monkeypatch.setattr(live, "FOLD_AT_CHANGES", 3)
    with running(numbers) as client:
        for seed in range(3):
            learn(client, seed)
        eventually(lambda: "m.perdure.journal" not in beside(numbers))
        learn(client, 3)
        assert Model.load(numbers).info()["examples"] == 46


def test_a_key_is_carried_out_once_even_after_a_restart(numbers):
    with running(numbers) as client, ThreadPoolExecutor(4) as threads:
        outcomes = threads.map(lambda _: learn(client, 1, "k"), range(4))
        assert sorted(one["repeated"] for one in outcomes) == [False, True, True, True]
    with running(numbers) as client:
        assert learn(client, 1, "k")["examples"] == 34
        assert "another request" in learn(client, 2, "k", 409)["detail"]
        assert learn(client, 1, "other")["examples"] == 38


def test_without_a_key_a_repeated_lesson_is_left_out_unless_forced(numbers):
    with running(numbers) as client:
        learn(client, 1)
        again = learn(client, 1)
        assert (again["repeated"], again["examples"]) == (True, 34)
        assert "already taught" in again["notices"][0]
        assert learn(client, 1, force=True)["examples"] == 38


def test_another_writer_loses_nothing_and_is_picked_up(numbers):
    def edit(seed):
        with Model.editing(numbers) as model:
            model.learn(*blobs(3, seed, "e"))

    with running(numbers) as client, ThreadPoolExecutor(1) as other:
        edits = other.map(edit, range(100, 106))
        for seed in range(12):
            learn(client, seed)
        list(edits)
        edit(200)
        eventually(lambda: client.get("/info").json()["classes"].get("e") == 21)
    assert Model.load(numbers).info()["classes"] == {"a": 10, "b": 10, "c": 10, "d": 48, "e": 21}


@pytest.mark.filterwarnings("ignore:Waiting for another change")
def test_predictions_do_not_wait_for_lessons_and_the_queue_has_a_limit(numbers):
    asked = MAX_WAITING_CHANGES + 1
    with running(numbers) as client, ThreadPoolExecutor(asked) as threads:
        body = {"inputs": PROBES[:1].tolist(), "labels": ["a"], "force": True}
        with locked(numbers):
            lessons = [threads.submit(client.post, "/learn", json=body) for _ in range(asked)]
            (refused,) = eventually(lambda: [one.result() for one in lessons if one.done()])
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert post(client, "/predict", inputs=body["inputs"])["answers"][0]["label"] == "a"
        assert [one.result().status_code for one in lessons].count(200) == MAX_WAITING_CHANGES
    assert Model.load(numbers).info()["examples"] == 30 + MAX_WAITING_CHANGES


def test_undo_rename_pool_and_drop(numbers):
    expected, (x, labels) = Model.load(numbers), blobs(4, 1, "d")
    with running(numbers) as client:
        learn(client, 1)
        post(client, "/undo", inputs=x.tolist(), labels=labels)
        assert_answers_as(expected, post(client, "/predict", inputs=PROBES.tolist()), PROBES)
        post(client, "/undo", status=422, inputs=x.tolist(), labels=labels)
        post(client, "/classes/rename", old="a", new="z")
        assert "already" in post(client, "/classes/rename", status=422, old="b", new="z")["detail"]
        post(client, "/classes/rename", old="b", new="z", pool=True)
        post(client, "/classes/drop", label="c")
        info = Model.load(numbers).info()
    assert (info["classes"], info["dropped"]) == ({"z": 20}, {"c": 10})


def test_bad_input_names_its_cause_and_changes_nothing(numbers):
    row = [0.0] * 6
    cases = [
        ("/predict", b"{", "Invalid JSON"),
        ("/predict", b'{"inputs": ["\\ud800"]}', "Invalid JSON"),
        ("/predict", b'{"inputs": [[NaN]]}', "inputs[0]"),
        ("/predict", {}, "inputs: Field required"),
        ("/predict", {"inputs": []}, "at least 1"),
        ("/predict", {"inputs": [row] * (MAX_INPUTS + 1)}, f"at most {MAX_INPUTS}"),
        ("/predict", {"inputs": [row, 7]}, "inputs[1]"),
        ("/predict", {"inputs": [row], "encoder": "x"}, "encoder"),
        ("/predict", {"inputs": [[1.0]]}, "6"),
        ("/predict", {"inputs": ["words"]}, "takes numbers"),
        ("/learn", {"inputs": [row], "labels": []}, "0 labels"),
        ("/learn", {"inputs": [row], "labels": [" "]}, "no label"),
        ("/learn", {"inputs": [row], "labels": [None]}, "labels[0]"),
        ("/classes/drop", {"label": "aa"}, "no class 'aa'"),
        ("/classes/drop", b'{"label": "\\ud800"}', ""),
        ("/pool/label", {"items": [""], "labels": [None]}, "labels.0"),
        ("/classes/rename", {"old": "a"}, "new: Field required"),
    ]
    with running(numbers) as client:
        client.headers["Content-Type"] = "application/json"
        for route, body, cause in cases:
            response = client.post(route, **{"json" if isinstance(body, dict) else "content": body})
            assert response.status_code == 422, body
            assert cause in response.json()["detail"]
        assert beside(numbers) == {"m.perdure"}


def test_huge_numbers_never_spoil_the_model(numbers):
    with running(numbers) as client:
        for value in (1e308, -1e200, 1e39):
            body = {"inputs": [[value] * 6], "labels": ["a"]}
            assert client.post("/learn", json=body).status_code in (200, 422)
            assert client.post("/predict", json={"inputs": body["inputs"]}).status_code < 500
    assert np.isfinite(Model.load(numbers).predict_proba(PROBES)).all()


@pytest.mark.parametrize("multi_label", [False, True])
def test_odd_but_well_formed_requests_give_no_server_error(path, multi_label):
    chance = random.Random(0)
    values = [None, True, "", " ", "x", "1,5", "nan", "\0", "a|b", "é", 0, -1.5, 10**400, 1e308]

    def some_input():
        cells = [chance.choice([*values, 1, 2, 3, 4]) for _ in range(2)]
        return chance.choice([*[dict(zip("nc", cells, strict=True))] * 6, {}, [], [None, 1]])

    def some_label():
        return chance.choice([*values[1:], *"aabbcc", [], ["a", "b"], [0, 1]])

    with running(path, new=Model(width=32), multi_label=multi_label) as client:
        post(client, "/learn", inputs=[{"n": 1, "c": "p"}, {"n": 2, "c": "q"}], labels=["a", "b"])
        statuses = set()
        for _ in range(150):
            inputs = [some_input() for _ in range(chance.randint(1, 2))]
            route, body = chance.choice(["/predict", "/learn", "/undo"]), {"inputs": inputs}
            if route != "/predict":
                body |= {"labels": [some_label() for _ in inputs], "force": chance.random() < 0.5}
            statuses.add(client.post(route, json=body).status_code)
            assert statuses <= {200, 409, 422}, (route, body)
        assert statuses >= {200, 422}
        assert client.get("/info").json() == Model.load(path).info()


def test_a_damaged_file_stops_lessons_but_not_answers(numbers, recwarn):
    content = numbers.read_bytes()
    with running(numbers) as client:
        (cut := numbers.with_name("cut")).write_bytes(content[:-9])
        cut.replace(numbers)
        assert "damaged" in learn(client, 1, status=503)["detail"]
        post(client, "/predict", inputs=PROBES.tolist())
        eventually(lambda: any("damaged" in str(one.message) for one in recwarn))


def test_read_only_refuses_every_change(numbers):
    with running(numbers, read_only=True) as client:
        assert "read-only" in learn(client, 1, status=403)["detail"]
        post(client, "/classes/drop", status=403, label="a")
        post(client, "/predict", inputs=PROBES.tolist())
        assert client.get("/overview").json()["read_only"]


def test_a_missing_model_is_made_only_when_asked_for(path):
    with pytest.raises(PerdureError, match="does not exist"):
        create_app(path)
    with running(path, new=Model("ncm")) as client:
        post(client, "/predict", status=409, inputs=[[1.0]])
        post(client, "/learn", status=422, inputs=[[1.0]], labels=[""])
        learn(client, 1)
        assert Model.load(path).info()["classes"] == {"d": 4}


def test_a_network_learns_too(path):
    with running(numbers_model(path, head="mlp", method="er", epochs=2)) as client:
        learn(client, 1)
        learn(client, 2)
        found = post(client, "/predict", inputs=PROBES.tolist())
        assert_answers_as(Model.load(path), found, PROBES)


def test_records_with_several_labels(path):
    records = [{"size": size, "skin": skin} for size in (1, 2, 8, 9) for skin in ("soft", "hard")]
    labels = [[one["skin"], *["big"] * (one["size"] > 5)] for one in records]
    with running(path, new=Model(), multi_label=True) as client:
        post(client, "/learn", inputs=records, labels=labels)
        answers = post(client, "/predict", inputs=records)["answers"]
        assert [set(one["label"]) for one in answers] == [set(one) for one in labels]
        assert len(answers[-1]["confidence"]) == 2
        assert "skin" in post(client, "/predict", status=422, inputs=[{"size": 1}])["detail"]
        assert [x["kind"] for x in client.get("/overview").json()["columns"]] == [
            "number",
            "category",
        ]


def test_texts(path, text_encoder):
    expected, texts = Model.load(text_model(path, text_encoder)), ["my card", "the cafe", "a.png"]
    with running(path) as client:
        post(client, "/learn", inputs=["where is the cafe"], labels=["cafe"])
        expected.learn(["where is the cafe"], ["cafe"])
        assert_answers_as(expected, post(client, "/predict", inputs=texts), texts)
        said = post(client, "/learn", status=422, inputs=["card", " "], labels=["a", "b"])["detail"]
        assert "Item 1" in said
        assert "empty" in said
        found = post(client, "/predict", inputs=["card", " "])
        assert [one["label"] for one in found["answers"]] == ["card", None]
        assert "empty" in found["notices"][0]
        assert (
            "Read only the first"
            in post(client, "/predict", inputs=["card " * 30_000])["notices"][0]
        )


def test_pictures_come_as_bytes_and_never_as_names(path, tmp_path, picture_encoder):
    pictures = sorted(picture_folder(tmp_path / "pictures", each=2).iterdir())
    labels = [picture.stem[:-1] for picture in pictures]
    uploads = [("inputs", picture.read_bytes()) for picture in pictures]
    written = [base64.b64encode(content).decode() for _, content in uploads]
    expected = Model(width=64)
    expected.learn(pictures, labels, encoder=str(picture_encoder))
    with running(path, new=Model(width=64), encoder=str(picture_encoder)) as client:
        assert client.post("/learn", files=uploads, data={"labels": labels}).json()["classes"] == 3
        for found in (
            client.post("/predict", files=uploads, data={"top": "2"}).json(),
            post(client, "/predict", inputs=written),
            post(client, "/predict", inputs=[f"data:image/png;base64,{x}" for x in written]),
        ):
            assert_answers_as(expected, found, pictures)
        for named in (str(pictures[0]), {"path": str(pictures[0])}, [str(pictures[0])]):
            post(client, "/predict", status=422, inputs=[named])
        broken = client.post("/predict", files=[uploads[0], ("inputs", b"no picture")])
        assert [one["label"] for one in broken.json()["answers"]] == [labels[0], None]


def test_a_records_picture_is_never_a_name(path, tmp_path, picture_encoder):
    pictures = sorted(picture_folder(tmp_path / "pictures", each=1).iterdir())
    model = Model(width=64)
    records = [{"photo": str(picture), "size": at} for at, picture in enumerate(pictures)]
    model.learn(records, list("abc"), image="photo", encoder=str(picture_encoder))
    model.save(path)
    with running(path) as client:
        photo = base64.b64encode(pictures[0].read_bytes()).decode()
        found = post(client, "/predict", inputs=[{"photo": photo, "size": 0}])
        assert_answers_as(model, found, records[:1])
        for column in ("photo", "Photo"):
            post(client, "/predict", status=422, inputs=[{column: str(pictures[0]), "size": 0}])


def test_a_bundle_answers_as_its_model_and_cannot_be_taught(numbers, tmp_path):
    model = Model.load(numbers)
    model.export(tmp_path / "bundle", bundle=True)
    with running(tmp_path / "bundle") as client:
        assert_answers_as(model, post(client, "/predict", inputs=PROBES.tolist()), PROBES)
        post(client, "/predict", status=422, inputs=[[1.0]])
        learn(client, 1, status=403)
        assert list(client.get("/info").json()["classes"]) == model.classes
        assert client.get("/overview").json()["read_only"]
        model.rename("a", "z")
        model.export(tmp_path / "bundle", bundle=True)
        eventually(lambda: "z" in client.get("/info").json()["classes"])
        assert_answers_as(model, post(client, "/predict", inputs=PROBES.tolist()), PROBES)
    with pytest.raises(PerdureError, match="not a bundle"):
        create_app(numbers.parent)


def test_the_description_has_every_route(numbers):
    with running(numbers) as client:
        paths = client.get("/openapi.json").json()["paths"]
    assert {"/predict", "/learn", "/info", "/health", "/pool/label"} <= paths.keys()
    forms = paths["/learn"]["post"]["requestBody"]["content"]
    assert forms.keys() == {"application/json", "multipart/form-data"}


def test_an_encoder_that_has_moved_is_served_from_its_new_place(path, text_encoder, tmp_path):
    old, texts = shutil.copytree(text_encoder, tmp_path / "old"), ["my card", "the money"]
    expected = Model.load(text_model(path, old))
    expected.learn(["where is the cafe"], ["cafe"])
    new = old.rename(tmp_path / "new")
    loading.forget()
    with pytest.raises(PerdureError, match="give its place with --encoder"):
        create_app(path)
    with running(path, encoder=str(new)) as client:
        post(client, "/learn", inputs=["where is the cafe"], labels=["cafe"])
        assert_answers_as(expected, post(client, "/predict", inputs=texts), texts)
    loading.forget()
    assert Model.load(path).predict(texts) == ["card", "money"]  # The lesson noted the place.


def test_a_moved_encoder_is_found_though_another_model_has_loaded_it(path, text_encoder, tmp_path):
    old = shutil.copytree(text_encoder, tmp_path / "old")
    expected = Model.load(text_model(path, old)).predict(["my card"])
    new = old.rename(tmp_path / "new")
    loading.forget()
    text_model(tmp_path / "other.perdure", new)
    with running(path, encoder=str(new)) as client:
        assert [post(client, "/predict", inputs=["my card"])["answers"][0]["label"]] == expected
