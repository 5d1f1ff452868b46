"""Trying an input: the model's own guess, and what `perdure explain` finds for it."""

from contextlib import suppress
from threading import BoundedSemaphore

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from perdure.data.memory_source import Inline
from perdure.errors import PerdureError
from perdure.service import bodies
from perdure.service.batching import Batcher
from perdure.service.labelling import RANKED, Item, Labelling
from perdure.service.limits import too_many
from perdure.service.notices import noticing
from perdure.service.schemas import Input, Inputs, Predictions
from perdure.service.served import Served

MAX_EXPLAINED = 10
MAX_AT_ONCE = 4
"""An input takes many passes through the encoder, which answers would have to wait for."""


class ReasonReply(BaseModel):
    column: str
    name: str = Field(description="A word, a region of a picture, or a column.")
    weight: float = Field(description="How far the answer's lead falls without it.")
    spans: list[tuple[int, int]] = Field(description="Where the text has the word, in code points.")
    box: tuple[float, ...] | None = Field(description="Left, top, right and bottom, from 0 to 1.")


class Example(Item):
    weight: float = Field(description="How far the lead would fall, had it not been taught.")


class ExplanationReply(BaseModel):
    label: str | list[str] | None
    confidence: float | list[float] | None
    best: str | None = Field(description="The most probable class, which is the one explained.")
    rival: str | None = Field(description="The runner-up. There is none with several labels.")
    because: list[str]
    reasons: list[ReasonReply]
    examples: list[Example]


class ExplainReply(BaseModel):
    explanations: list[ExplanationReply]
    notices: list[str]


def explaining(served: Served, batcher: Batcher, labelling: Labelling | None) -> APIRouter:
    router, places = APIRouter(tags=["answering"]), BoundedSemaphore(MAX_AT_ONCE)

    @router.post("/guess", openapi_extra=bodies.described(Inputs))
    async def guess(request: Request) -> Predictions:
        """As `/predict`, but no teacher is asked and no metric counts it."""
        _, inputs = await bodies.read(request, Inputs)
        scores, notices = await batcher.scores(bodies.with_pictures(inputs, served.summary()))
        return Predictions(answers=[one.answer(RANKED) for one in scores], notices=notices)

    @router.post("/explain", openapi_extra=bodies.described(Inputs))
    async def explain(request: Request) -> ExplainReply:
        """The parts of each input that favour its answer, and the pool's items that pushed it."""
        _, inputs = await bodies.read(request, Inputs)
        if len(inputs) > MAX_EXPLAINED:
            raise PerdureError(f"At most {MAX_EXPLAINED} inputs can be explained at once.")
        if not places.acquire(blocking=False):
            raise too_many("explanations", MAX_AT_ONCE)
        try:
            inputs = bodies.with_pictures(inputs, served.summary())
            return await run_in_threadpool(_explained, served, labelling, inputs)
        finally:
            places.release()

    return router


def _explained(served: Served, labelling: Labelling | None, inputs: list[Input]) -> ExplainReply:
    model, explanations = served.live.taught if served.live else served.model, []
    found, items = None, dict[int, Item]()
    with noticing() as notices:
        # There are no examples before the pool is encoded, nor if the learner cannot trace them.
        with suppress(PerdureError):
            if labelling and (taught := labelling.taught(model)):
                found = [*model.explain(Inline(inputs), examples=labelling.pool.source(taught))]
                rows = [example.row for one in found for example in one.examples]
                items = dict(zip(rows, labelling.items([taught[row] for row in rows]), strict=True))
        found = found or [*model.explain(Inline(inputs))]
    for one in found:
        shown = {
            "because": one.because,
            "reasons": [reason._asdict() for reason in one.reasons],
            "examples": [Example(**dict(items[x.row]), weight=x.weight) for x in one.examples],
        }
        explanations.append(ExplanationReply.model_validate(vars(one) | shown))
    return ExplainReply(explanations=explanations, notices=notices)
