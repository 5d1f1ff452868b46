"""One model's routes: those that answer, and those that teach."""

import asyncio
import hashlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response

from perdure.analysis.report import LessonReport
from perdure.data.memory_source import Inline
from perdure.data.rows import Source
from perdure.errors import PerdureError, PerdureWarning
from perdure.model import Model
from perdure.service import bodies, schemas
from perdure.service.batching import Batcher
from perdure.service.cascade import Cascade
from perdure.service.live import Done, LiveModel
from perdure.service.monitoring import Monitor
from perdure.service.notices import noticing, without_flags
from perdure.service.served import Served, predicted, summary_of

LESSON_NAME = "a request"

Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="A request that is sent again with the same key is carried out once.",
    ),
]


def answering(
    served: Served, batcher: Batcher, monitor: Monitor, cascade: Cascade | None
) -> APIRouter:
    router = APIRouter(tags=["answering"])

    @router.post("/predict", openapi_extra=bodies.described(schemas.PredictRequest))
    async def predict(request: Request) -> schemas.Predictions:
        """A label, a confidence and a novelty for each input."""
        body, inputs = await bodies.read(request, schemas.PredictRequest)
        inputs = bodies.with_pictures(inputs, served.summary())
        scores, notices = await batcher.scores(inputs)
        allowed = body.classes and predicted(scores[0].state, body.classes)
        answers = [one.answer(body.top, body.min_confidence, allowed) for one in scores]
        if cascade:
            notices = notices + await cascade.revise(inputs, scores, answers, allowed)
        monitor.answered(answers)
        return schemas.Predictions(answers=answers, notices=list(map(without_flags, notices)))

    @router.get("/info")
    def info() -> dict[str, Any]:
        """What `perdure info --json` prints, and how any teacher is doing."""
        return served.info() | ({"teacher": cascade.info()} if cascade else {})

    @router.get("/timeline")
    def timeline() -> schemas.Timeline:
        """The last day's answers and labels by the minute, and the held-out figures."""
        return monitor.timeline()

    return router


def teaching(live: Callable[[], LiveModel], reading: dict[str, Any]) -> APIRouter:
    """`live` refuses where there is no model to teach. `reading` is for a model's first lesson."""
    router = APIRouter(tags=["teaching"])

    @router.post("/learn", openapi_extra=bodies.described(schemas.LearnRequest))
    async def learn(request: Request, key: Key = None) -> schemas.ChangeReply:
        """Teach one lesson. A row counts once, and its last label wins."""
        target = live()
        body, inputs = await bodies.read(request, schemas.LearnRequest)

        def making(model: Model) -> object:
            options = {} if model.state else reading
            source = _whole(model, inputs, body.labels, teaching=True, **options)
            # Two requests with two keys are two customers, however alike they look.
            adds_up = body.force or (key is not None and not source.description.identifies_rows)
            return model.learn(source, force=adds_up, source=body.source)

        receipt = receipt_of(key, "learn", inputs, body.labels)
        return outcome_of(await target.change(making, receipt))

    @router.post("/undo", openapi_extra=bodies.described(schemas.UndoRequest))
    async def undo(request: Request, key: Key = None) -> schemas.ChangeReply:
        """Take taught rows out exactly, from any lessons."""
        target = live()
        body, inputs = await bodies.read(request, schemas.UndoRequest)

        def making(model: Model) -> object:
            source = _whole(target.taught, inputs, body.labels)
            return model.undo(source, force=body.force, source=body.source)

        return outcome_of(await target.change(making, receipt_of(key, "undo", inputs, body.labels)))

    @router.post("/classes/rename")
    async def rename(body: schemas.RenameRequest, key: Key = None) -> schemas.ChangeReply:
        """Give a class another name, or pool it with another class."""
        making = partial(Model.rename, old=body.old, new=body.new, pool=body.pool)
        return outcome_of(await live().change(making, receipt_of(key, "rename", body)))

    @router.post("/classes/drop")
    async def drop(body: schemas.DropRequest, key: Key = None) -> schemas.ChangeReply:
        """Stop a class from being predicted."""
        making = partial(Model.drop, label=body.label)
        return outcome_of(await live().change(making, receipt_of(key, "drop", body)))

    @router.post("/revert")
    async def revert(body: schemas.RevertRequest) -> schemas.ChangeReply:
        """Take back the last change. It is named by its version, so a repeat takes no other."""
        return outcome_of(await asyncio.wrap_future(live().revert(body.version, body.source)))

    @router.get("/model", response_class=Response)
    def whole_copy() -> Response:
        """A model file with every change that has been acknowledged."""
        return Response(live().copy(), media_type="application/octet-stream")

    return router


def receipt_of(key: str | None, *request: object) -> str | None:
    hashes = (hashlib.blake2b(ascii(part).encode(), digest_size=10) for part in (key, request))
    return key and ":".join(one.hexdigest() for one in hashes)


def outcome_of(done: Done) -> schemas.ChangeReply:
    state = done.after
    report = done.result if isinstance(done.result, LessonReport) else LessonReport()
    return schemas.ChangeReply(
        repeated=done.repeated or done.after is done.before,
        version=state.version if state else 0,
        classes=len(state.predicted) if state else 0,
        examples=state.examples if state else 0,
        new=report.new,
        known=report.known,
        relabelled=report.relabelled,
        added=done.added,
        notices=list(map(without_flags, done.notices)),
    )


def _whole(model: Model, inputs: list[schemas.Input], labels: Any, **options: Any) -> Source:
    """A file's empty text or broken picture is skipped. A change is made whole or not at all."""
    data = Inline(bodies.with_pictures(inputs, summary_of(model.state)))
    source = model.read(data, labels, "ignored" if labels is None else "required", **options)
    with noticing() as notices:
        runs = list(source.rows())
    usable = [bool(one) for rows in runs for one in rows.usable]
    if not all(usable):
        cause = " ".join(notices).replace("Skipped", "It has")
        raise PerdureError(
            f"Item {usable.index(False)} cannot be used, so nothing changed. {cause}"
        )
    for notice in notices:
        warnings.warn(notice, PerdureWarning, stacklevel=1)
    return replace(source, name=LESSON_NAME, rows=lambda: iter(runs))
