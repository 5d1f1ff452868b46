"""One model's routes: those that answer, and those that teach."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request

from perdure.data.memory_source import Inline
from perdure.data.rows import Source
from perdure.errors import PerdureWarning
from perdure.model import Model
from perdure.service import bodies, schemas
from perdure.service.batching import Batcher
from perdure.service.limits import unusable
from perdure.service.live import Done, LiveModel
from perdure.service.monitoring import Monitor
from perdure.service.notices import noticing
from perdure.service.served import Served, ServedModel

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


def answering(served: Served, batcher: Batcher, monitor: Monitor) -> APIRouter:
    router = APIRouter(tags=["answering"])

    @router.post("/predict", openapi_extra=bodies.described(schemas.Question))
    async def predict(request: Request) -> schemas.Predictions:
        """A label, a confidence and a novelty for each input."""
        body, inputs = await bodies.read(request, schemas.Question)
        scores, notices = await batcher.scores(bodies.with_pictures(inputs, served.summary()))
        answers = [one.answer(body.top, body.min_confidence, body.classes) for one in scores]
        monitor.answered(answers)
        return schemas.Predictions(answers=answers, notices=notices)

    @router.get("/info")
    def info() -> dict[str, Any]:
        """What `perdure info --json` prints."""
        return served.info()

    @router.get("/timeline")
    def timeline() -> schemas.Timeline:
        """The last day's answers and labels by the minute, and the held-out figures."""
        return monitor.timeline()

    return router


def teaching(live: Callable[[], LiveModel], reading: dict[str, Any]) -> APIRouter:
    """`live` refuses where there is no model to teach. `reading` is for a model's first lesson."""
    router = APIRouter(tags=["teaching"])
    described = bodies.described(schemas.Lesson)

    @router.post("/learn", openapi_extra=described)
    async def learn(request: Request, key: Key = None) -> schemas.Outcome:
        """Teach one lesson. Without a key, the very rows of an earlier lesson are left out."""
        target = live()
        body, inputs = await bodies.read(request, schemas.Lesson)

        def making(model: Model) -> object:
            data = Inline(bodies.with_pictures(inputs, ServedModel(target).summary()))
            options = {} if model.state else reading
            source = _whole(model.read(data, body.labels, "required", teaching=True, **options))
            # Two requests with two keys are two customers, however alike they look.
            adds_up = body.force or (key is not None and not source.description.identifies_rows)
            return model.learn(source, force=adds_up)

        return outcome_of(
            await target.change(making, receipt_of(key, "learn", inputs, body.labels))
        )

    @router.post("/undo", openapi_extra=described)
    async def undo(request: Request, key: Key = None) -> schemas.Outcome:
        """Subtract an earlier lesson exactly."""
        target = live()
        body, inputs = await bodies.read(request, schemas.Lesson)

        def making(model: Model) -> object:
            data = Inline(bodies.with_pictures(inputs, ServedModel(target).summary()))
            return model.undo(_whole(target.taught.read(data, body.labels)), force=body.force)

        return outcome_of(await target.change(making, receipt_of(key, "undo", inputs, body.labels)))

    @router.post("/classes/rename")
    async def rename(body: schemas.Renaming, key: Key = None) -> schemas.Outcome:
        """Give a class another name, or pool it with another class."""
        making = partial(Model.rename, old=body.old, new=body.new, pool=body.pool)
        return outcome_of(await live().change(making, receipt_of(key, "rename", body)))

    @router.post("/classes/drop")
    async def drop(body: schemas.Dropping, key: Key = None) -> schemas.Outcome:
        """Stop a class from being predicted."""
        making = partial(Model.drop, label=body.label)
        return outcome_of(await live().change(making, receipt_of(key, "drop", body)))

    return router


def receipt_of(key: str | None, *request: object) -> str | None:
    hashes = (hashlib.blake2b(ascii(part).encode(), digest_size=10) for part in (key, request))
    return key and ":".join(one.hexdigest() for one in hashes)


def outcome_of(done: Done) -> schemas.Outcome:
    state = done.after
    return schemas.Outcome(
        repeated=done.repeated or not done.changes,
        classes=len(state.predicted) if state else 0,
        examples=state.examples if state else 0,
        notices=done.notices,
    )


def _whole(source: Source) -> Source:
    """A request's rows, all of which must be usable."""
    with noticing() as notices:
        runs = list(source.rows())
    usable = [bool(one) for rows in runs for one in rows.usable]
    if not all(usable):
        raise unusable(usable.index(False), notices)
    for notice in notices:
        warnings.warn(notice, PerdureWarning, stacklevel=1)
    return replace(source, name=LESSON_NAME, rows=lambda: iter(runs))
