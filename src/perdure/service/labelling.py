"""The page and its routes: labelling a pool, and reviewing the labels that its items have."""

import copy
import io
import mimetypes
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from fastapi import APIRouter, FastAPI, Query, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from perdure.analysis.answers import as_cell, header_of, write_sheet
from perdure.core.changes import Part, Teach
from perdure.core.record import Entries, names_of
from perdure.core.state import HistoryEntry, State
from perdure.data.labels import ClassNames, label_text
from perdure.data.options import IMAGE_OPTIONS, TEXT_OPTIONS, ReadOptions
from perdure.data.rows import Request, Source
from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service.background import GoOn
from perdure.service.held_out import HeldOut
from perdure.service.limits import MAX_INPUTS, MAX_POOL_ITEMS, Refusal
from perdure.service.live import LiveModel
from perdure.service.pool import Places, Sampler, SelfTraining, ServedPool
from perdure.service.routes import Key, outcome_of, receipt_of
from perdure.service.schemas import AnswerReply, Body, ChangeReply, HeldOutState, Ranked, Summary
from perdure.service.served import Served, scored
from perdure_runtime.cells import column_key

PAGE = Path(__file__).with_name("page")
SOURCE = "the page"
RANKED = 5
_SKIPPED = "skipped"
_ENCODER_OPTIONS = ("encoder", *TEXT_OPTIONS, *IMAGE_OPTIONS)


class Chosen(Body):
    items: list[str] = Field(min_length=1, max_length=MAX_INPUTS, description="The items' ids.")


class Labelled(Chosen):
    labels: list[str] | None = Field(description="The class that they all have. Null skips them.")
    source: str = Field(SOURCE, description="Who gives the label.")


class Filter(BaseModel):
    """Which of the labelled and skipped items are meant."""

    model_config = ConfigDict(extra="forbid")
    search: str = Field("", description="Words, each of which is in its cells or its label.")
    source: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


class Listing(Filter):
    count: int = Field(50, ge=0, le=MAX_POOL_ITEMS)


class Item(BaseModel):
    """An item of the pool, with the model's guess and with what it was taught as."""

    id: str
    text: str | None = None
    picture: str | None = Field(default=None, description="Its name.")
    pixels: list[float] | None = None
    cells: list[tuple[str, str]] = []
    label: str | list[str] | None = None
    novelty: float | None = None
    ranking: list[Ranked] = []
    labels: Sequence[str] | None = None
    time: str | None = None
    source: str | None = None


class Items(BaseModel):
    items: list[Item]
    total: int = Field(description="How many there are, of which these are the first.")


class LabelledItems(Items):
    sources: list[str] = Field(description="Of all the pool's labels, whatever the filter.")


class Pixels(BaseModel):
    """Rows of numbers are grey pictures of digits, of this size."""

    height: int
    width: int
    brightest: float


class Progress(BaseModel):
    name: str
    ready: bool = False
    encoded: float = Field(description="From 0 to 1.")
    error: str | None = None
    size: int = 0
    labelled: int = 0
    skipped: int = 0


class Overview(Summary):
    """All that the page shows of the model and the pool."""

    read_only: bool
    version: int | None
    pixels: Pixels | None
    pool: Progress | None
    held_out: HeldOutState | None


class _View(NamedTuple):
    """The pool as one state of the model has it. `taught` and `is_skipped` are [items]."""

    pool: ServedPool
    sampler: Sampler
    state: State
    skips: object
    taught: Entries
    is_skipped: np.ndarray

    @property
    def is_open(self) -> np.ndarray:
        return np.asarray((self.taught.label == 0) & ~self.is_skipped)

    def labels(self, place: int) -> tuple[str, ...] | None:
        label = self.taught.label[place]
        return self.state.record.labels[label].now if label else None


class Labelling:
    """A pool beside a live model. It is opened at once, and `work` encodes it."""

    def __init__(
        self,
        live: LiveModel,
        data: str | PathLike[str],
        reading: dict[str, Any],
        pixels: Pixels | None = None,
    ) -> None:
        self._live, self._data, self._reading, self._pixels = live, data, reading, pixels
        self._ready: tuple[ServedPool, Sampler] | None = None
        self._encoded, self._error = 0.0, ""
        self._seen: _View | None = None
        self._source = self._opened(reading)
        self._input, self._self_training = self._source.description, SelfTraining(live)
        live.expect(self._input)

    def _opened(self, reading: dict[str, Any]) -> Source:
        reader = copy.copy(self._live.model)
        reader.progress = self._progress
        return reader.read(self._data, None, "ignored", teaching=True, **reading)

    def _progress(self, activity: str, done: float, total: float) -> None:
        self._encoded = min(done / max(total, 1), 1)

    def work(self, go_on: GoOn) -> None:
        """Keep the pool's scores up to date. Encode it first, and again after an `upgrade`."""
        state = self._live.model.state
        assert state is not None  # The pool has settled the model's input.
        try:
            if state.description.difference(self._input):
                self._ready, self._encoded, self._error = None, 0.0, ""
                self._input = state.description
                given = self._reading.items()
                self._source = self._opened({k: x for k, x in given if k not in _ENCODER_OPTIONS})
            if self._ready:
                self._ready[1].rescore()
            elif not self._error:
                pool = ServedPool(self._source, Path(self._data).expanduser(), go_on)
                sampler = Sampler(pool.features, state)
                while sampler.stale and go_on():
                    sampler.rescore()
                self._ready = pool, sampler
        except (PerdureError, OSError) as error:
            self._error = str(error)
            raise

    def learn_from_pool(self, _: GoOn) -> None:
        if (ready := self._ready) and not self._live.read_only:
            self._self_training.renew(ready[0])

    @property
    def pool(self) -> ServedPool:
        return self._view().pool

    def _view(self, model: Model | None = None) -> _View:
        state, ready, seen = (model or self._live.model).state, self._ready, self._seen
        if self._error:
            raise Refusal(409, self._error)
        if not (state and ready) or state.description.difference(ready[0].description):
            raise Refusal(429, "The pool is still being encoded. Try again soon.")
        pool, skips = ready[0], self._live.notes.get(_SKIPPED, ())
        if not seen or seen.state is not state or seen.pool is not pool or seen.skips != skips:
            taught, is_skipped = state.record.taught(pool.keys), np.zeros(len(pool.keys), bool)
            is_skipped[[pool.places[one] for one in skips if one in pool.places]] = True
            seen = self._seen = _View(
                *ready, state, skips, taught, is_skipped & (taught.label == 0)
            )
        return seen

    # Showing

    def progress(self) -> Progress:
        name = self._source.name.encode(errors="replace").decode()
        try:
            view = self._view()
        except Refusal as error:
            why = None if error.status == 429 else str(error)
            return Progress(name=name, encoded=self._encoded, error=why)
        return Progress(
            name=name,
            ready=True,
            encoded=1,
            size=len(view.is_skipped),
            labelled=int(np.count_nonzero(view.taught.label)),
            skipped=int(np.count_nonzero(view.is_skipped)),
        )

    def next(self, first: list[str]) -> Items:
        view = self._view()
        places = view.sampler.next(view.state, view.is_open, view.pool.find(first))
        return Items(items=self.items(places), total=int(np.count_nonzero(view.is_open)))

    def groups(self) -> list[Items]:
        view = self._view()
        found = view.sampler.groups(view.state, view.is_open)
        return [Items(items=self.items(places), total=size) for size, places in found]

    def labels(self, wanted: Listing) -> LabelledItems:
        view = self._view()
        places = self._found(view, wanted)
        lessons = np.unique(view.taught.lesson[view.taught.label > 0])
        sources = sorted({view.state.history[lesson].origin for lesson in lessons})
        return LabelledItems(
            items=self.items(places[: wanted.count]), total=len(places), sources=sources
        )

    def _found(self, view: _View, wanted: Filter) -> list[int]:
        """The labelled items, newest first, and then the skipped ones, which have no time."""

        def fits(event: HistoryEntry) -> bool:
            time = datetime.fromisoformat(event.time)
            is_within = (wanted.since or time) <= time and not (
                wanted.until and wanted.until <= time
            )
            return is_within and wanted.source in (None, event.origin)

        def has_words(place: int) -> bool:
            text = " ".join([*view.pool.cells(place), *(view.labels(place) or [_SKIPPED])])
            return all(word in text.casefold() for word in wanted.search.casefold().split())

        places = np.flatnonzero(view.taught.label)
        lessons = view.taught.lesson[places].astype(np.int64)
        kept = np.isin(lessons, [x for x in np.unique(lessons) if fits(view.state.history[x])])
        found = places[kept][np.argsort(-lessons[kept], kind="stable")].tolist()
        if not (wanted.source or wanted.since or wanted.until):
            found += np.flatnonzero(view.is_skipped).tolist()
        return list(filter(has_words, found) if wanted.search else found)

    def items(self, places: Places) -> list[Item]:
        view, items = self._view(), []
        pool = view.pool
        guesses: Sequence[AnswerReply | None] = [None] * len(places)
        if view.state.predicted:
            guesses = [one.answer(RANKED) for one in scored(view.state, pool.source(places))]
        for place, guess in zip(places, guesses, strict=True):
            shown = pool.shown(place) | dict(guess or ())
            if self._pixels:
                shown |= {"pixels": pool.features[place].tolist(), "cells": []}
            if (labels := view.labels(place)) is not None:
                event = view.state.history[view.taught.lesson[place]]
                shown |= {"labels": labels, "time": event.time, "source": event.origin}
            items.append(Item(**shown))
        return items

    def taught(self, model: Model) -> list[int]:
        """The items that `model` holds."""
        return [int(place) for place in np.flatnonzero(self._view(model).taught.weight > 0)]

    def write_labels(self, file: io.StringIO) -> None:
        """CSV that `learn` takes: each labelled item's cells and its label, oldest first."""
        view, header = self._view(), self._source.header
        column = self._source.description.label or "label"
        kept = [column_key(name) != column_key(column) for name in header]
        rows = (
            [*compress(view.pool.cells(place), kept), as_cell(labels) or "[]"]
            for place in np.argsort(view.taught.lesson, kind="stable")
            if (labels := view.labels(place)) is not None
        )
        write_sheet(file, header_of(list(compress(header, kept)), [column]), rows)

    def write_predictions(self, file: io.StringIO) -> None:
        model = self._live.taught
        model.answers(self._view(model).pool.source()).write_csv(file)

    # Changing

    def label(self, model: Model, body: Labelled, notes: dict[str, Any]) -> object:
        view = self._view(model)
        pool, state, places = view.pool, view.state, sorted(view.pool.find(body.items))
        if body.labels is None:
            return notes.update({_SKIPPED: dict.fromkeys(body.items, True)})
        notes.update(self._unskipped(body.items))
        if len(body.labels) != 1 and not state.multi_label:
            raise PerdureError(f"This model takes one label for an item, not {len(body.labels)}.")
        label = self._classes_meant(body.labels, state)
        # Rows of mere numbers add up in a lesson, but an item of the pool has one label.
        adds_up = not state.description.identifies_rows
        if adds_up and (held := [one for one in places if view.taught.weight[one] > 0]):
            were = [view.labels(place) or () for place in held]
            rows = pool.features[held], view.taught.weight[held], pool.keys[held]
            event = HistoryEntry.now("learn", self._source.name, body.source)
            model.apply(Teach([Part(*rows, [label] * len(held), were)], event=event))
            places = sorted({*places} - {*held})
        lesson = pool.source(places, labels=[label] * len(places))
        return model.learn(lesson, source=body.source, force=adds_up) if places else None

    def _classes_meant(self, labels: list[str], state: State) -> tuple[str, ...]:
        """As in a file, another spelling or an old name of a class means that class."""
        options = ReadOptions(spellings=self._reading.get("spellings"))
        request = Request(options, state.description, "required", classes=state.spellings)
        names = ClassNames(SOURCE, request)
        (meant,) = names([names_of(label_text(one, "The request") for one in labels)])
        names.finish(request.notices)
        request.notices.warn()
        return names_of(meant or ())

    def reopen(self, model: Model, which: Chosen | Filter, notes: dict[str, Any]) -> None:
        """Take out the items' labels, and forget that they were skipped."""
        view = self._view(model)
        places = (
            view.pool.find(which.items) if isinstance(which, Chosen) else self._found(view, which)
        )
        notes.update(self._unskipped([f"{key:016x}" for key in view.pool.keys[places]]))
        if held := sorted(place for place in places if view.taught.weight[place] > 0):
            # Of rows that only look alike, just the one that is listed goes.
            listed = {"labels": [*map(view.labels, held)], "weights": view.taught.weight[held]}
            columns = {} if view.state.description.identifies_rows else listed
            model.undo(view.pool.source(held, **columns), source=SOURCE)

    def _unskipped(self, items: list[str]) -> dict[str, Any]:
        skips = self._live.notes.get(_SKIPPED, {})
        return {_SKIPPED: dict.fromkeys(one for one in items if one in skips)}


def add_page(
    app: FastAPI,
    served: Served,
    to_teach: Callable[[], LiveModel],
    labelling: Labelling | None,
    held_out: HeldOut | None,
    pixels: Pixels | None,
) -> None:
    """`to_teach` refuses where there is no model to teach."""
    live = served.live
    router = APIRouter(prefix="/pool", tags=["the pool"])

    def pooled() -> Labelling:
        if not labelling:
            raise Refusal(404, "This service was started without a pool.")
        return labelling

    async def change(how: Callable[..., object], body: BaseModel, key: str | None) -> ChangeReply:
        notes: dict[str, Any] = {}
        receipt = receipt_of(key, how.__name__, body)
        done = await to_teach().change(lambda model: how(model, body, notes), receipt, notes)
        return outcome_of(done)

    def file_of(kind: str) -> dict[str, Any]:
        return {"response_class": Response, "responses": {200: {"content": {kind: {}}}}}

    @app.get("/overview", tags=["answering"])
    def overview() -> Overview:
        """All that the page shows of the model and the pool."""
        state = live.model.state if live else None
        return Overview(
            **dict(served.summary()),
            read_only=not live or live.read_only,
            version=state.version if state else None,
            pixels=pixels,
            pool=labelling.progress() if labelling else None,
            held_out=held_out.state() if held_out else None,
        )

    @router.get("/next")
    def next_items(first: str | None = None) -> Items:
        """The items that are most worth labelling. `first` puts one before the others."""
        return pooled().next([first] if first else [])

    @router.get("/groups")
    def groups() -> list[Items]:
        """Groups of unfamiliar items, each with its most typical ones."""
        return pooled().groups()

    @router.get("/labels")
    def labels(wanted: Annotated[Listing, Query()]) -> LabelledItems:
        """The labelled items, newest first, and then the skipped ones."""
        return pooled().labels(wanted)

    @router.post("/label")
    async def label(body: Labelled, key: Key = None) -> ChangeReply:
        """Teach items as one class, in place of any label that they have, or skip them."""
        return await change(pooled().label, body, key)

    @router.post("/reopen")
    async def reopen(body: Chosen, key: Key = None) -> ChangeReply:
        """Take out the labels of these items, and forget that they were skipped."""
        return await change(pooled().reopen, body, key)

    @router.post("/labels/remove")
    async def remove(body: Filter, key: Key = None) -> ChangeReply:
        """The same for all the items that `/pool/labels` lists under this filter."""
        if not any(dict(body).values()):
            raise PerdureError("Say which labels to remove: give words, a source or a time.")
        return await change(pooled().reopen, body, key)

    @router.get("/items/{item}/picture", **file_of("image/jpeg"))
    def picture(item: str) -> Response:
        return Response(pooled().pool.picture(item), media_type="image/jpeg")

    @router.get("/labels.csv", **file_of("text/csv"))
    def labels_file() -> Response:
        """The items that have been labelled."""
        return _csv(pooled().write_labels)

    @router.get("/predictions.csv", **file_of("text/csv"))
    def predictions_file() -> Response:
        """What `perdure predict` prints for the pool."""
        return _csv(pooled().write_predictions)

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may call it plain text.
    app.mount("/page", StaticFiles(directory=PAGE))
    app.include_router(router)


def _csv(write: Callable[[io.StringIO], None]) -> Response:
    """Without the byte order mark, Excel would misread any letter beyond ASCII."""
    write(file := io.StringIO())
    return Response(file.getvalue().encode("utf-8-sig", "backslashreplace"), media_type="text/csv")
