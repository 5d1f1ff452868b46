"""Several models in one service."""

import pytest

from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service import Access, create_app, tenants
from perdure.service.monitoring import Monitor
from service.serving import blobs, eventually, post, running

ROWS = blobs(6, seed=5, classes="abcdef")[0].tolist()


@pytest.fixture
def paths(tmp_path):
    for name, classes in (("north", "abc"), ("south", "def")):
        model = Model(width=32)
        model.learn(*blobs(30, classes=classes))
        model.save(tmp_path / f"{name}.perdure")
    return [tmp_path / "north.perdure", tmp_path / "south.perdure"]


def labels(client, name):
    return {x["label"] for x in post(client, f"/models/{name}/predict", inputs=ROWS)["answers"]}


def loaded(client):
    return {name for name, one in client.get("/models").json().items() if one["loaded"]}


def test_a_request_to_one_model_never_reads_or_changes_another(paths):
    south = paths[1].read_bytes()
    lesson = {"inputs": ROWS[:1], "labels": ["z"]}
    with running(paths) as client:
        assert labels(client, "north") == set("abc")
        post(client, "/models/north/learn", "key", **lesson)
        post(client, "/models/north/classes/drop", status=422, label="d")
        assert loaded(client) == {"north"}
        assert paths[1].read_bytes() == south
        assert labels(client, "south") == set("def")
        assert not post(client, "/models/south/learn", "key", **lesson | {"labels": ["y"]})[
            "repeated"
        ]
        post(client, "/models/west/predict", status=404, inputs=ROWS)
        post(client, "/predict", status=404, inputs=ROWS)
        assert (
            'perdure_answers_total{model="south",outcome="model"} 6.0'
            in client.get("/metrics").text
        )
    assert [Model.load(one).classes for one in paths] == [list("abcz"), list("defy")]


def test_an_idle_model_is_unloaded_and_comes_back_with_its_lessons(paths, monkeypatch):
    monkeypatch.setattr(tenants, "IDLE_SECONDS", 0)
    with running(paths) as client:
        post(client, "/models/north/learn", inputs=ROWS[3:4], labels=["z"])
        eventually(lambda: not loaded(client))
        assert "z" in client.get("/models/north/info").json()["classes"]


def test_only_the_models_taught_last_keep_their_sums(paths, monkeypatch):
    lives = []
    monkeypatch.setattr(Monitor, "follow", lambda _, live: lives.append(live))
    with running(paths, learning=1) as client:
        labels(client, "north"), labels(client, "south")
        assert [one.holds_sums for one in lives] == [False, False]
        for turn, name in enumerate(["north", "south", "north"]):
            post(client, f"/models/{name}/learn", inputs=ROWS[turn : turn + 1], labels=["z"])
            assert [one.holds_sums for one in lives] == [name == "north", name == "south"]
    assert [Model.load(one).info()["classes"]["z"] for one in paths] == [2, 1]


def test_a_damaged_model_stops_no_other(paths):
    paths[0].write_bytes(paths[0].read_bytes()[:-9])
    with running(paths) as client:
        assert "damaged" in post(client, "/models/north/predict", status=503, inputs=ROWS)["detail"]
        assert labels(client, "south") == set("def")


def test_new_models_start_apart(tmp_path):
    with running([tmp_path / "x.perdure", tmp_path / "y.perdure"], new=Model(width=32)) as client:
        post(client, "/models/x/learn", inputs=ROWS, labels=list("abcdef"))
        post(client, "/models/y/predict", status=409, inputs=ROWS)


def test_the_token_guards_every_model(paths):
    with running(paths, access=Access(token="sixteen-letters-or-more")) as client:
        for route in ("/models", "/metrics", "/models/north/info", "/models/north/model"):
            assert client.get(route).status_code == 401
        for route in ("/health", "/models/north/", "/models/north/page/app.js"):
            assert client.get(route).status_code == 200


def test_a_single_model_is_under_its_name_too(paths):
    with running(paths[:1]) as client:
        assert labels(client, "north") == set("abc")
        assert client.get("/info").json() == client.get("/models/north/info").json()


def test_two_models_cannot_share_a_name(paths):
    with pytest.raises(PerdureError, match="both be served as 'north'"):
        create_app([paths[0], paths[0].with_suffix(".old")])
