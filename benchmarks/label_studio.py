"""Checks `serve --label-studio` against the real Label Studio, with texts and with pictures.

    python -m venv build/studio && build/studio/bin/pip install label-studio
    python benchmarks/label_studio.py build/studio/bin/label-studio TEXTS.csv PICTURES

TEXTS.csv has the columns `text` and `label`, and PICTURES a folder for each class. Label Studio
runs on 127.0.0.1, with its analytics, error reports and version check off.
"""

import argparse
import csv
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from perdure.model import Model

USER = {"email": "check@example.com", "password": "a-password-for-this-check"}
SETTINGS = {
    "COLLECT_ANALYTICS": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "LATEST_VERSION_CHECK": "false",
    "FEATURE_FLAGS_OFFLINE": "true",
    # By default it calls no backend and no webhook on its own machine.
    "ML_BLOCK_LOCAL_IP": "false",
    "SSRF_PROTECTION_ENABLED": "false",
    "WEBHOOK_TIMEOUT": "60",  # So an annotation has been learnt by the time that it is confirmed.
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return int(taken.getsockname()[1])


@contextmanager
def started(command: list[object], port: int, environment: dict[str, str]) -> Iterator[None]:
    words = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(words, env=os.environ | environment, stdout=sys.stderr) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            yield
        finally:
            process.terminate()


class Studio:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self._client = client = httpx.Client(base_url=self.url, trust_env=False, timeout=300)
        client.get("/user/login/")
        client.post(
            "/user/login/", data=USER | {"csrfmiddlewaretoken": client.cookies["csrftoken"]}
        )
        self.key = self("POST", "/api/token/")["token"]

    def __call__(self, method: str, path: str, **request: Any) -> Any:
        headers = {"X-CSRFToken": self._client.cookies["csrftoken"]}
        response = self._client.request(method, path, headers=headers, **request)
        assert response.is_success, response.text
        return response.content and response.json()


def check(studio: Studio, model: Path, tag: str, examples: list[tuple[Any, str]]) -> None:
    """Thirty of the examples are annotated, and the rest predicted."""
    classes = sorted({label for _, label in examples})
    choices = "".join(f'<Choice value="{name}"/>' for name in classes)
    config = f'<View><{tag} name="input" value="$input"/><Choices name="class" toName="input">'
    new = {"title": f"{tag} check", "label_config": f"{config}{choices}</Choices></View>"}
    project = studio("POST", "/api/projects/", json=new)["id"]
    for one, _ in examples:
        files = {"file": (one.name, one.read_bytes())} if isinstance(one, Path) else None
        given = {"files": files} if files else {"json": [{"input": one}]}
        studio("POST", f"/api/projects/{project}/import", **given)
    tasks = sorted(
        one["id"] for one in studio("GET", f"/api/projects/{project}/tasks?page_size=99")
    )

    def annotation(label: str) -> dict[str, Any]:
        about = {"from_name": "class", "to_name": "input", "type": "choices"}
        return {"result": [about | {"value": {"choices": [label]}}]}

    def predicted_right() -> int:
        chosen = {"selectedItems": {"all": False, "included": tasks[30:]}}
        action = f"/api/dm/actions?id=retrieve_tasks_predictions&project={project}"
        studio("POST", action, json=chosen)
        right = 0
        for task, (_, label) in zip(tasks[30:], examples[30:], strict=True):
            made = studio("GET", f"/api/predictions/?task={task}")
            latest = max(made, key=lambda one: one["id"], default={"result": []})
            right += [one["value"]["choices"] for one in latest["result"]] == [[label]]
        return right

    def counts() -> dict[str, float]:
        return dict(Model.load(model).info()["classes"])

    port = free_port()
    serve = [sys.executable, "-m", "perdure", "serve", model, "--label-studio", studio.url]
    with started(serve, port, {"LABEL_STUDIO_API_KEY": studio.key}):
        backend = {"project": project, "url": f"http://127.0.0.1:{port}/label-studio"}
        connected = studio("POST", "/api/ml/", json=backend | {"title": "perdure"})
        assert connected["state"] == "CO"
        before = predicted_right()
        made = [
            studio("POST", f"/api/tasks/{task}/annotations/", json=annotation(label))["id"]
            for task, (_, label) in zip(tasks[:30], examples, strict=False)
        ]
        after, taught = predicted_right(), counts()
        assert after > before
        assert sum(taught.values()) == 30
        print(f"{tag}: {before} of {len(tasks) - 30} right, and {after} after 30 annotations.")

        old = examples[0][1]
        other = next(name for name in classes if name != old)
        studio("PATCH", f"/api/annotations/{made[0]}/", json=annotation(other))
        assert counts() == taught | {old: taught[old] - 1, other: taught[other] + 1}
        studio("DELETE", f"/api/annotations/{made[0]}/")
        assert counts() == taught | {old: taught[old] - 1}

    studio("POST", f"/api/tasks/{tasks[30]}/annotations/", json=annotation(examples[30][1]))
    with started(serve, port, {"LABEL_STUDIO_API_KEY": studio.key}):
        studio("DELETE", f"/api/annotations/{made[1]}/")
        assert sum(counts().values()) == 28
        studio("POST", f"/api/ml/{connected['id']}/train", json={})
        kept = [label for _, label in examples[2:31]]
        assert counts() == {name: kept.count(name) for name in classes}
    print(f"{tag}: an edit replaced its label, and a deletion removed it, also after a restart.")
    print(f"{tag}: Start Training learnt the annotation that the service had missed.")


def in_turns(examples: list[tuple[Any, str]]) -> list[tuple[Any, str]]:
    """Ten examples of each of five classes, a class after another."""
    classes = list(dict.fromkeys(label for _, label in examples))[:5]
    each = [[one for one in examples if one[1] == name][:10] for name in classes]
    return [one for turn in zip(*each, strict=True) for one in turn]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("program", "texts", "pictures"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    with given.texts.open(newline="") as file:
        texts = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    pictures = [(path, path.parent.name) for path in sorted(given.pictures.glob("*/*"))]
    with tempfile.TemporaryDirectory() as folder:
        command = [given.program, "start", "--no-browser", "--internal-host", "127.0.0.1"]
        command += [
            "--data-dir",
            folder,
            "--username",
            USER["email"],
            "--password",
            USER["password"],
        ]
        with started(command, port := free_port(), SETTINGS):
            studio = Studio(port)
            check(studio, Path(folder, "texts.perdure"), "Text", in_turns(texts))
            check(studio, Path(folder, "pictures.perdure"), "Image", in_turns(pictures))


if __name__ == "__main__":
    main()
