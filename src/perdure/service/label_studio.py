"""Label Studio's ML backend protocol, for choices on texts and pictures.

Label Studio calls `setup` before it asks for predictions, and `webhook` once for each event. It
never sends an event again, and of a deleted annotation it sends only the id. So the annotations
are mirrored in memory, and where the mirror may lack some, the project is read through its API.
"""

import asyncio
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from xml.etree import ElementTree

import httpx
from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from perdure.data.labels import chosen_names, spelling_key
from perdure.data.memory_source import Inline
from perdure.data.rows import UNSURE
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure.service.bodies import with_pictures
from perdure.service.limits import MAX_BODY_BYTES, Refusal
from perdure.service.live import LiveModel
from perdure.service.monitoring import Monitor
from perdure.service.schemas import Input, Summary
from perdure.service.served import Scored, Served

KEY_VARIABLE = "LABEL_STUDIO_API_KEY"
SOURCE = "Label Studio"
AT_ONCE = 64
_KINDS = {"Text": "text", "HyperText": "text", "Image": "images"}


class Annotation(BaseModel):
    id: int
    result: list[dict[str, Any]] | None = None
    was_cancelled: bool = False
    completed_by: int | None = None
    updated_at: str = ""


class StudioTask(BaseModel):
    data: dict[str, Any]
    annotations: list[Annotation] = []
    updated_by: int | None = None


class Project(BaseModel):
    id: int
    label_config: str


class Setup(BaseModel):
    config: str = Field(alias="schema")
    access_token: str | None = None


class Tasks(BaseModel):
    tasks: list[StudioTask]
    label_config: str


class Webhook(BaseModel):
    """An event of many annotations has a list of them, and a list of their tasks."""

    action: str
    project: Project | None = None
    annotation: Annotation | list[Annotation] = []
    task: StudioTask | list[StudioTask] = []
    annotations: list[Annotation] = []


@dataclass(frozen=True)
class Choices:
    """A labelling config's first `Choices` tag on a text or a picture, which is `data[field]`."""

    name: str
    to_name: str
    field: str
    kind: str
    values: list[str]
    multiple: bool

    @classmethod
    def of(cls, config: str) -> "Choices":
        try:
            root = ElementTree.fromstring(config)
        except ElementTree.ParseError as error:
            raise PerdureError(f"The labelling config is not XML: {error}.") from None
        objects = {tag.get("name"): tag for tag in root.iter() if tag.tag in _KINDS}
        for tag in root.iter("Choices"):
            about = objects.get(to_name := tag.get("toName", ""))
            if about is None or tag.get("perRegion") == "true" or about.get("valueType") == "url":
                continue
            return cls(
                tag.get("name", ""),
                to_name,
                about.get("value", "").removeprefix("$"),
                _KINDS[about.tag],
                [one.get("alias") or one.get("value", "") for one in tag.iter("Choice")],
                tag.get("choice") == "multiple",
            )
        raise PerdureError("The labelling config has no Choices for a whole Text or Image.")

    @property
    def spellings(self) -> str:
        """Two choices such as `a` and `A` are two classes."""
        return "keep" if len({*map(spelling_key, self.values)}) < len(self.values) else "merge"

    def input_of(self, task: StudioTask) -> str:
        """The text, or the picture's address."""
        value = task.data.get(self.field)
        return "" if value is None else str(value)

    def labels_of(self, annotation: Annotation) -> list[str] | None:
        """None if it was skipped, or has no choice where one is needed. `unknown` is no class."""
        results = (one for one in annotation.result or () if one.get("from_name") == self.name)
        chosen = [label for one in results for label in chosen_names(one.get("value")) or ()]
        labels = [label for label in chosen if label != UNSURE]
        says_none = self.multiple and not chosen
        return labels if (labels or says_none) and not annotation.was_cancelled else None


class Client:
    """Reads from one Label Studio. No request goes elsewhere: not by a redirect, nor by a proxy.

    Attributes:
        sent_key: the legacy token that Label Studio sends, for want of the environment's key.
    """

    def __init__(self, url: str) -> None:
        try:
            self._url = httpx.URL(url.rstrip("/") + "/")
        except httpx.InvalidURL:
            self._url = httpx.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise PerdureError(f"{url!r} is no address such as http://localhost:8080.")
        unkept = httpx.Limits(max_keepalive_connections=0)  # So there is nothing to close.
        self._http = httpx.Client(trust_env=False, timeout=30, limits=unkept)
        self._access, self.sent_key = "", ""

    def get(self, address: str) -> bytes | None:
        """None if there is no such thing."""
        try:
            url = self._url.join(address)
            if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
                raise PerdureError(f"{address!r} is not on {self._url}, so it was not fetched.")
            status, content = self._get(url)
            if status == 401:  # An access token lasts for minutes.
                self._access = ""
                status, content = self._get(url)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Refusal(502, f"Label Studio at {self._url} could not be read: {error}") from None
        if status not in (200, 404):
            advice = f" Put a personal access token in {KEY_VARIABLE}." * (status in (401, 403))
            raise Refusal(502, f"Label Studio answered {status} for {url.path}.{advice}")
        return content if status == 200 else None

    def _get(self, url: httpx.URL) -> tuple[int, bytes]:
        key, content = os.environ.get(KEY_VARIABLE, "").strip() or self.sent_key, bytearray()
        headers = {"Authorization": f"Token {key}"} if key else {}
        if key.count(".") == 2:  # A personal access token is a JWT, which buys an access token.
            if not self._access:
                bought = self._http.post(
                    self._url.join("api/token/refresh/"), json={"refresh": key}
                )
                if not bought.is_success:
                    return 401, b""
                self._access = bought.json()["access"]
            headers = {"Authorization": f"Bearer {self._access}"}
        with self._http.stream("GET", url, headers=headers) as response:
            for part in response.iter_bytes():
                if len(content := content + part) > MAX_BODY_BYTES:
                    raise PerdureError(f"{url.path} has over {MAX_BODY_BYTES:,} bytes.")
        return response.status_code, bytes(content)

    def tasks(self, project: int) -> Iterator[StudioTask]:
        for page in count(1):
            found = self.get(f"api/projects/{project}/tasks?page={page}&page_size=100")
            if found is None and page == 1:
                raise Refusal(502, f"{self._url} shows this key no task of project {project}.")
            try:
                tasks = TypeAdapter(list[StudioTask]).validate_json(found or b"[]")
            except ValidationError:
                raise Refusal(502, f"{self._url} does not answer as Label Studio does.") from None
            if not tasks:
                return
            yield from tasks


class _Given(NamedTuple):
    """What one annotation says of an input."""

    project: int
    input: str
    labels: list[str] | None
    source: str


class Backend:
    """An input has the labels of its latest annotation, and leaves the model with its last one.

    Args:
        reading: for the first lesson of a new model.
    """

    def __init__(
        self, live: LiveModel, url: str, reading: dict[str, Any], monitor: Monitor
    ) -> None:
        self._live, self._client = live, Client(url)
        self._reading, self._monitor = reading, monitor
        self._annotations: dict[int, _Given] = {}  # The latest comes last.
        self._mirrored: set[int] = set()

    @property
    def version(self) -> str:
        """Label Studio asks for a task's prediction again once this has changed."""
        state = self._live.model.state
        return f"{self._live.path.stem} {state.version if state else 0}"

    def setup(self, body: Setup) -> dict[str, str]:
        self._fitting(body.config)
        self._client.sent_key = body.access_token or ""
        return {"model_version": self.version}

    def _fitting(self, config: str) -> Choices:
        choices, state = Choices.of(config), self._live.model.state
        if state and state.description.kind != choices.kind:
            raise PerdureError(
                f"The project has {choices.kind}, but the model {state.description}."
            )
        if state and state.multi_label != choices.multiple:
            wanted = "multiple" if state.multi_label else "single"
            raise PerdureError(f'For this model, the project\'s Choices need choice="{wanted}".')
        return choices

    def _fetched(self, choices: Choices, inputs: Sequence[str]) -> dict[str, Input]:
        """The text or the picture of each input, but for those that cannot be had."""
        found: dict[str, Input] = {}
        for one in filter(str.strip, inputs):
            try:
                if choices.kind == "text":
                    found[one] = one
                elif one.startswith("data:image/"):
                    (found[one],) = with_pictures([one], Summary(name="", kind="pictures"))
                elif (picture := self._client.get(one)) is None:
                    raise PerdureError(f"Label Studio has no picture {one!r}.")
                else:
                    found[one] = picture
            except PerdureError as error:
                _warn(f"A task was left out. {error}")
        return found

    # Predicting

    def predict(self, body: Tasks) -> dict[str, list[list[dict[str, Any]]]]:
        """For each task a list of one prediction, or of none."""
        choices, version, results = self._fitting(body.label_config), self.version, []
        for tasks in _batches(body.tasks):
            inputs = [choices.input_of(task) for task in tasks]
            items = self._fetched(choices, inputs) if self._live.model.classes else {}
            scores = Served(self._live.path, self._live).scores([*items.values()]) if items else []
            said = {
                one: self._prediction(choices, found, version)
                for one, found in zip(items, scores, strict=True)
            }
            results += [said.get(one, []) for one in inputs]
        return {"results": results}

    def _prediction(self, choices: Choices, scored: Scored, version: str) -> list[dict[str, Any]]:
        """Only the project's own choices compete, and go by the project's spelling."""
        state = self._live.model.state
        spellings = state.spellings if state else {}
        loosely = {spelling_key(spelling): name for spelling, name in spellings.items()}
        values = {spellings.get(x) or loosely.get(spelling_key(x)): x for x in choices.values}
        allowed = [name for name in scored.classes if name in values or not values]
        if not allowed or scored.probabilities is None:
            return []
        answer = scored.answer(allowed=allowed)
        self._monitor.answered([answer])
        labels = [answer.label] if isinstance(answer.label, str) else answer.label or []
        # With several labels, a task is as sure as its most doubtful one, given or not.
        shares = (max(p, 1 - p) for p in scored.probabilities.tolist())
        score = min(shares) if choices.multiple else answer.confidence
        about = {"from_name": choices.name, "to_name": choices.to_name, "type": "choices"}
        value = {"choices": [values.get(label, label) for label in labels]}
        result = [about | {"value": value, "score": score}] if labels else []
        return [{"result": result, "score": score, "model_version": version}]

    # Learning

    def hear(self, event: Webhook) -> None:
        if not (project := event.project) or not event.action.startswith(("ANNOTATION", "START_")):
            return
        if self._live.read_only:
            raise Refusal(403, "This service is read-only, so it cannot be taught.")
        choices, touched = self._fitting(project.label_config), list[str]()
        for annotation, task in zip(_listed(event.annotation), _listed(event.task), strict=False):
            touched.append(self._note(project, choices, task, annotation))
        deleted = [one.id for one in event.annotations]
        touched += [self._annotations.pop(one).input for one in deleted if one in self._annotations]
        adds = True
        if event.action == "START_TRAINING":
            touched += self._mirror(project, choices, deleted)
        elif deleted and project.id not in self._mirrored:
            # It may be from before this service started, or have hidden one that is.
            try:
                touched, adds = touched + self._mirror(project, choices, deleted), False
            except PerdureError as error:
                if lost := len(deleted) - len(touched):
                    _warn(f"{lost:,} deleted annotations may still be in the model. {error}")
        self._settle(choices, touched, adds)

    def _note(
        self, project: Project, choices: Choices, task: StudioTask, annotation: Annotation
    ) -> str:
        source = f"{SOURCE} user {annotation.completed_by}" if annotation.completed_by else SOURCE
        given = _Given(project.id, choices.input_of(task), choices.labels_of(annotation), source)
        self._annotations.pop(annotation.id, None)
        self._annotations[annotation.id] = given
        return given.input

    def _mirror(self, project: Project, choices: Choices, deleted: list[int]) -> list[str]:
        """Read all of a project's annotations, and give the inputs that may have had one."""
        tasks = list(self._client.tasks(project.id))
        if choices.kind != "text":  # A picture that nobody has touched is not worth fetching.
            tasks = [task for task in tasks if task.annotations or task.updated_by]
        others = self._annotations.items()
        self._annotations = {key: one for key, one in others if one.project != project.id}
        pairs = [(task, one) for task in tasks for one in task.annotations if one.id not in deleted]
        for task, annotation in sorted(pairs, key=lambda pair: pair[1].updated_at):
            self._note(project, choices, task, annotation)
        self._mirrored.add(project.id)
        return [choices.input_of(task) for task in tasks]

    def _settle(self, choices: Choices, inputs: Iterable[str], adds: bool) -> None:
        """Without `adds`, only the labels that came from Label Studio change."""
        latest = {one.input: one for one in self._annotations.values() if one.labels is not None}
        # What leaves goes first, since two addresses may hold the same picture.
        for batch in _batches(sorted(dict.fromkeys(inputs), key=latest.__contains__)):
            items = [(item, latest.get(one)) for one, item in self._fetched(choices, batch).items()]
            making = partial(self._teach, choices=choices, items=items, adds=adds)
            for notice in self._live.submit(making).result().notices if items else ():
                if "already taught" not in notice:  # Saving an annotation unchanged is no mistake.
                    _warn(notice)

    def _teach(
        self, model: Model, choices: Choices, items: list[tuple[Input, _Given | None]], adds: bool
    ) -> None:
        sources = [""] * len(items)
        if model.classes:
            sources = [row.source or "" for row in model.labels(Inline([x for x, _ in items]))]
        leaving, lessons, multiple = [], defaultdict(list), choices.multiple
        for (item, given), source in zip(items, sources, strict=True):
            if given and given.labels is not None and (adds or source.startswith(SOURCE)):
                lessons[given.source].append((item, given.labels if multiple else given.labels[0]))
            elif source.startswith(SOURCE):  # A label from elsewhere is not for it to remove.
                leaving.append(item)
        if leaving:
            model.undo(replace(model.read(Inline(leaving), None, "ignored"), name=SOURCE))
        for source, pairs in lessons.items():
            options = {} if model.state else self._reading | {"multi_label": multiple}
            options["spellings"] = choices.spellings
            data, labels = zip(*pairs, strict=True)
            lesson = model.read(Inline(data), list(labels), "required", teaching=True, **options)
            model.learn(replace(lesson, name=SOURCE), source=source)


def ml_backend(live: LiveModel, url: str, reading: dict[str, Any], monitor: Monitor) -> APIRouter:
    backend = Backend(live, url, reading, monitor)
    routes, in_order = APIRouter(prefix="/label-studio", tags=["Label Studio"]), asyncio.Lock()

    async def run(work: Callable[[Any], Any], body: BaseModel) -> Any:
        try:
            return await run_in_threadpool(work, body)
        except PerdureError as error:  # Label Studio shows nobody what it was answered.
            _warn(str(error))
            raise

    @routes.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "UP"}

    @routes.post("/setup")
    async def setup(body: Setup) -> Any:
        """Check that the project fits the model, and give the model's version."""
        return await run(backend.setup, body)

    @routes.post("/predict")
    async def predict(body: Tasks) -> Any:
        """A prediction with a score for each task."""
        return await run(backend.predict, body)

    @routes.post("/webhook")
    async def webhook(body: Webhook) -> dict[str, str]:
        """Learn an annotation that was created, changed or deleted. Other events are ignored."""
        async with in_order:
            await run(backend.hear, body)
        return {"status": "ok"}

    return routes


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + AT_ONCE] for start in range(0, len(items), AT_ONCE))


def _warn(message: str) -> None:
    warnings.warn(f"Label Studio: {message}", PerdureWarning, stacklevel=1)
