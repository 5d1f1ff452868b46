"""The page, and the routes behind it."""

import mimetypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from perdure.service import page_schemas
from perdure.service.desk import Desk
from perdure.service.held_out import HeldOut
from perdure.service.limits import Refusal
from perdure.service.live import LiveModel
from perdure.service.routes import Key, outcome_of, receipt_of
from perdure.service.schemas import Outcome
from perdure.service.served import Served, ServedModel

PAGE = Path(__file__).with_name("page")
RECENT_GUESSES = 30


def add_page(
    app: FastAPI,
    served: Served,
    to_teach: Callable[[], LiveModel],
    desk: Desk | None,
    held_out: HeldOut | None,
    pixels: page_schemas.Pixels | None,
) -> None:
    """`to_teach` refuses where there is no model to teach."""
    live = served.live if isinstance(served, ServedModel) else None

    def to_label() -> Desk:
        if not desk:
            raise Refusal(404, "This service was started without a pool.")
        return desk

    @app.get("/overview", tags=["answering"])
    def overview() -> page_schemas.Overview:
        """All that the page shows of the model and the pool."""
        guesses = []
        return page_schemas.Overview(
            **dict(served.summary()),
            read_only=not live or live.read_only,
            pixels=pixels,
            recent=guesses[-RECENT_GUESSES:],
            pool=desk.state() if desk else None,
            held_out=held_out.state() if held_out else None,
        )

    @app.get("/", include_in_schema=False)
    def page() -> FileResponse:
        return FileResponse(PAGE / "index.html")

    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may call it plain text.
    app.mount("/page", StaticFiles(directory=PAGE))
    app.include_router(_pool(to_teach, to_label))


def _pool(live: Callable[[], LiveModel], desk: Callable[[], Desk]) -> APIRouter:
    """`desk` refuses where there is no pool."""
    router = APIRouter(prefix="/pool", tags=["the pool"])

    def file_of(kind: str) -> dict[str, Any]:
        return {"response_class": Response, "responses": {200: {"content": {kind: {}}}}}

    @router.get("/next")
    def next_items(first: str | None = None) -> page_schemas.Items:
        """The items that are most worth labelling. `first` puts one before the others."""
        return desk().next([first] if first else [])

    @router.get("/groups")
    def groups() -> page_schemas.Groups:
        """Groups of unfamiliar items, each with its most typical ones."""
        return desk().groups()

    @router.post("/label")
    async def label(body: page_schemas.Verdict, key: Key = None) -> Outcome:
        """Teach items as one class, or skip them."""
        making = partial(desk().labelling, verdict=body)
        return outcome_of(await live().change(making, receipt_of(key, "label", body)))

    @router.get("/items/{item}/picture", **file_of("image/jpeg"))
    def picture(item: str) -> Response:
        return Response(desk().pool.picture(item), media_type="image/jpeg")

    @router.get("/labels.csv", **file_of("text/csv"))
    def labels() -> Response:
        """The items that have been labelled."""
        return _csv(desk().labels_csv())

    @router.get("/predictions.csv", **file_of("text/csv"))
    def predictions() -> Response:
        """What `perdure predict` prints for the pool."""
        return _csv(desk().predictions_csv())

    return router


def _csv(text: str) -> Response:
    """Without the byte order mark, Excel would misread any letter beyond ASCII."""
    return Response(text.encode("utf-8-sig", "backslashreplace"), media_type="text/csv")
