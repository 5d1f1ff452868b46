"""The application: its parts, their start and stop, and every error as a plain answer."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service import routes
from perdure.service.background import Worker
from perdure.service.batching import Batcher
from perdure.service.bodies import causes
from perdure.service.desk import Desk
from perdure.service.guards import Access, Guard, refusal
from perdure.service.held_out import HeldOut
from perdure.service.limits import Refusal
from perdure.service.live import LiveModel
from perdure.service.page_routes import add_page
from perdure.service.page_schemas import Pixels
from perdure.service.schemas import Problem
from perdure.service.served import Served, ServedBundle
from perdure.store.model_file import PathLike
from perdure.store.tensor_file import require_file

WATCH_SECONDS = 0.25


def create_app(
    path: PathLike,
    *,
    pool: PathLike | None = None,
    check: PathLike | None = None,
    new: Model | None = None,
    read_only: bool = False,
    access: Access | None = None,
    device: str = "cpu",
    pixels: tuple[int, int, float] | None = None,
    **reading: Any,
) -> FastAPI:
    """The service as an ASGI application. Its lifespan runs the background work and the last fold.

    Args:
        path: a model file, or a bundle's folder.
        pool: unlabelled data for the page.
        check: labelled, held-out data on which the page follows the accuracy.
        new: the untaught model to start from if there is no file. With a pool, the default one.
        read_only: whether to refuse every change.
        access: whom to answer. By default this machine alone, with no token.
        device: `cpu`, `cuda` or `auto`.
        pixels: a height, a width and the brightest value, if rows of numbers are grey pictures.
        reading: as for `Model.learn`, for `pool`, `check` and a new model's first lesson.
    """
    path, live, desk, held_out = Path(path).expanduser(), None, None, None
    grey = pixels and Pixels(height=pixels[0], width=pixels[1], brightest=pixels[2])
    served: Served
    if path.is_dir():
        if pool or check:
            raise PerdureError(
                "A bundle only answers. For a pool or a check, serve its model file."
            )
        served = ServedBundle(path)
    else:
        if read_only or path.exists() or not (new or pool):
            require_file(path)
        served = live = LiveModel(path, new or Model(device=device), device, read_only)
        desk = Desk(live, pool, reading, grey) if pool else None
        held_out = HeldOut(live, check, reading) if check else None
    batcher = Batcher(served.answers)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as stack:
            stack.callback(batcher.close)
            if live:
                stack.callback(live.close)
            for part, pause in ((live, WATCH_SECONDS), (desk, 0.02), (held_out, 0.5)):
                if part:
                    stack.enter_context(Worker(part.work, pause))
            yield

    def to_teach() -> LiveModel:
        if not live or read_only:
            raise Refusal(403, "This service is read-only, so it cannot be taught.")
        return live

    app = FastAPI(
        title="Perdure",
        summary="A classifier that learns while it answers.",
        version=version("perdure"),
        docs_url=None,  # These two pages load their scripts from another site.
        redoc_url=None,
        lifespan=lifespan,
        responses={"4XX": {"model": Problem, "description": "The request was refused."}},
    )
    app.include_router(routes.answering(served, batcher))
    app.include_router(routes.teaching(to_teach, reading))
    add_page(app, served, to_teach, desk, held_out, grey)
    for kind in (PerdureError, RequestValidationError, ClientDisconnect, OSError):
        app.add_exception_handler(kind, _answer_to)
    app.add_middleware(Guard, access=access or Access())
    return app


async def _answer_to(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return refusal(422, causes(error.errors()))
    if isinstance(error, OSError):
        return refusal(503, f"Nothing was changed, since a file could not be used: {error}")
    return refusal(error.status if isinstance(error, Refusal) else 422, str(error))
