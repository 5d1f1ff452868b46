"""Label Studio's ML backend protocol, with a stand-in that follows Label Studio 1.23."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure.service import Access, create_app
from service.serving import COLOURS, TEXTS, picture_folder, post, running

KEY = "a.personal.token"
EXAMPLES = [(text, name) for name in TEXTS for text in TEXTS[name]]


@contextmanager
def stand_in():
    """It serves `files` and the `tasks` of project 1 to the holder of an access token."""
    studio = SimpleNamespace(files={}, tasks=[], moved={}, asked=[], access="first")

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, content=b"", **headers):
            studio.asked.append(self.path)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_right = (self.path, body) == ("/api/token/refresh/", {"refresh": KEY})
            self.reply(*(200, {"access": studio.access}) if is_right else (401,))

        def do_GET(self):
            if self.headers["Authorization"] != f"Bearer {studio.access}":
                return self.reply(401)
            if self.path in studio.moved:
                return self.reply(302, Location=studio.moved[self.path])
            first_page = {"/api/projects/1/tasks?page=1&page_size=100": studio.tasks}
            found = (studio.files | first_page).get(self.path)
            return self.reply(200, found) if found else self.reply(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        studio.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield studio
        finally:
            server.shutdown()


@pytest.fixture
def studio(monkeypatch):
    monkeypatch.setenv("LABEL_STUDIO_API_KEY", KEY)
    with stand_in() as studio:
        yield studio


def config(names, tag="Text", choice="single"):
    choices = "".join(f'<Choice value="Shown {name}" alias="{name}"/>' for name in names)
    return (
        f'<View><{tag} name="it" value="$body"/>'
        f'<Choices name="topic" toName="it" choice="{choice}">{choices}</Choices></View>'
    )


def annotation(number, *labels, **more):
    result = {"from_name": "topic", "to_name": "it", "type": "choices"}
    results = [result | {"value": {"choices": labels}}] if labels else []
    return {"id": number, "result": results, "completed_by": 7, "updated_at": f"{number:04}"} | more


class Project:
    def __init__(self, client, label_config):
        self.client, self.config = client, label_config

    def send(self, action, status=200, **payload):
        project = {"id": 1, "label_config": self.config}
        post(
            self.client,
            "/label-studio/webhook",
            None,
            status,
            action=action,
            project=project,
            **payload,
        )

    def annotate(self, body, given, action="ANNOTATION_CREATED"):
        self.send(action, annotation=given, task={"data": {"body": body}})

    def delete(self, *numbers):
        self.send("ANNOTATIONS_DELETED", annotations=[{"id": number} for number in numbers])

    def version(self):
        return post(self.client, "/label-studio/setup", schema=self.config)["model_version"]

    def predict(self, *bodies):
        tasks = [{"data": {"body": body}} for body in bodies]
        return post(self.client, "/label-studio/predict", tasks=tasks, label_config=self.config)[
            "results"
        ]


def chosen(results):
    return [
        [x for one in found for r in one["result"] for x in r["value"]["choices"]]
        for found in results
    ]


def taught(path, texts):
    return [row.label for row in Model.load(path).labels(texts)]


def test_the_model_follows_the_annotations(path, studio, text_encoder):
    options = {"label_studio": studio.url, "new": Model(width=64), "encoder": str(text_encoder)}
    texts, labels = map(list, zip(*EXAMPLES, strict=True))
    with running(path, **options) as client:
        assert client.get("/label-studio/health").json() == {"status": "UP"}
        project = Project(client, config(TEXTS))
        untaught = project.version()
        assert project.predict("lost") == [[]]
        project.send(
            "ANNOTATIONS_CREATED",
            annotation=[annotation(at, label) for at, label in enumerate(labels)],
            task=[{"data": {"body": text}} for text in texts],
        )
        project.send("TASKS_DELETED", tasks=[{"id": 1}])
        project.annotate("a skipped one", annotation(20, "card", was_cancelled=True))
        project.annotate("an unclear one", annotation(21, "unknown"))
        found, model = project.predict(*texts, ""), Model.load(path)
        assert chosen(found) == [[label] for label in model.predict(texts)] + [[]]
        scores = [one["score"] for (one,) in found[:-1]]
        assert np.allclose(scores, model.predict_proba(texts).max(1), atol=1e-4)
        assert found[0][0]["model_version"] == project.version() != untaught
        assert chosen(Project(client, config(["money"])).predict(texts[0])) == [["money"]]
        assert model.info()["examples"] == 6
        assert {row.source for row in model.labels(texts)} == {"Label Studio user 7"}

        project.annotate(texts[0], annotation(0, "money"), "ANNOTATION_UPDATED")
        project.annotate(texts[1], annotation(30, "money"))  # A second opinion.
        assert taught(path, texts) == ["money", "money", *labels[2:]]
        post(client, "/learn", inputs=[texts[5]], labels=["card"])

    # After a restart, only Label Studio's API can tell what a deleted annotation was about.
    left = [[annotation(0, "money")], [annotation(1, "card")], [], [annotation(3, "money")], [], []]
    studio.tasks = [
        {"data": {"body": text}, "annotations": some, "updated_by": 7}
        for text, some in zip([*texts, "missed"], [*left, [annotation(40, "card")]], strict=True)
    ]
    with running(path, **options) as client:
        project = Project(client, config(TEXTS))
        project.delete(30, 2, 4, 5)
        assert taught(path, [*texts, "missed"]) == [
            "money",
            "card",
            None,
            "money",
            None,
            "card",
            None,
        ]
        project.send("START_TRAINING")
        asked = len(studio.asked)
        project.delete(0)
        assert len(studio.asked) == asked
    expected = Model(width=64)
    kept = [texts[1], texts[3], texts[5], "missed"]
    expected.learn(kept, ["card", "money", "card", "card"], encoder=str(text_encoder))
    assert np.allclose(
        Model.load(path).predict_proba(texts), expected.predict_proba(texts), atol=1e-4
    )


def test_pictures_with_several_labels_come_from_that_address_alone(
    path, studio, tmp_path, picture_encoder
):
    files = sorted(picture_folder(tmp_path / "pictures", 2).iterdir())
    studio.files = {f"/data/upload/1/{file.name}": file.read_bytes() for file in files}
    options = {"label_studio": studio.url, "new": Model(width=64), "encoder": str(picture_encoder)}
    with running(path, **options) as client, stand_in() as elsewhere:
        project = Project(client, config([*COLOURS, "cold"], "Image", "multiple"))
        labels = [[file.stem[:-1], "cold"][: 1 + ("red" not in file.stem)] for file in files]
        for at, (address, given) in enumerate(zip(studio.files, labels, strict=True)):
            project.annotate(studio.url + address if at % 2 else address, annotation(at, *given))
            studio.access = f"renewed {at}"
        assert [*map(set, taught(path, files))] == [*map(set, labels)]
        guessed = Model.load(path).predict(files)
        assert [*map(set, chosen(project.predict(*studio.files)))] == [*map(set, guessed)]

        studio.moved["/data/moved.png"] = f"{elsewhere.url}/a.png"
        host = elsewhere.url.removeprefix("http:")
        others = [f"{elsewhere.url}/a.png", f"{host}/a.png", "/data/moved.png", "/data/gone.png"]
        others += [f"{studio.url}@{host[2:]}/a.png", files[0].as_uri(), str(files[0])]
        with pytest.warns(PerdureWarning, match="A task was left out"):
            assert project.predict(*others) == [[]] * len(others)
        assert elsewhere.asked == []


def test_a_token_a_missing_key_and_a_project_that_does_not_fit(
    path, studio, text_encoder, monkeypatch
):
    monkeypatch.delenv("LABEL_STUDIO_API_KEY")
    token = "sixteen-letters-or-more"
    options = {"label_studio": studio.url, "new": Model(width=64), "encoder": str(text_encoder)}
    with running(path, access=Access(token=token), **options) as client:
        assert client.get("/label-studio/health", auth=("studio", "wrong")).status_code == 401
        client.auth = ("studio", token)
        project = Project(client, config(TEXTS))
        for at, (text, label) in enumerate(EXAMPLES):
            project.annotate(text, annotation(at, label))
        with pytest.warns(PerdureWarning, match="1 deleted annotation.*LABEL_STUDIO_API_KEY"):
            project.delete(0, 99)
        assert Model.load(path).info()["examples"] == 5
        for unfit, cause in (
            (config(TEXTS, "Image"), "images"),
            (config(TEXTS, choice="multiple"), 'choice="single"'),
            ("<View/>", "no Choices"),
            ("<View", "not XML"),
        ):
            with pytest.warns(PerdureWarning, match=cause):
                assert (
                    cause in post(client, "/label-studio/setup", None, 422, schema=unfit)["detail"]
                )
    with pytest.raises(PerdureError, match="no address"):
        create_app(path, label_studio="localhost:8080")
