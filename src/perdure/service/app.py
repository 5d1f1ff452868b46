"""The application: its parts, their start and stop, and every error as a plain answer."""

import copy
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike as OsPath
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.errors import PerdureError
from perdure.model import Model
from perdure.service import routes
from perdure.service.background import GoOn, Worker
from perdure.service.batching import Batcher
from perdure.service.bodies import causes
from perdure.service.cascade import LATE_FACTOR, Cascade
from perdure.service.explaining import explaining
from perdure.service.guards import Access, Guard, refusal
from perdure.service.held_out import HeldOut
from perdure.service.label_studio import ml_backend
from perdure.service.labelling import Labelling, Pixels, add_page
from perdure.service.limits import Refusal
from perdure.service.live import LiveModel
from perdure.service.monitoring import Metrics, Monitor
from perdure.service.notices import without_flags
from perdure.service.schemas import Refused
from perdure.service.served import Served
from perdure.service.tenants import Loaded, Tenants
from perdure.storage import PathLike
from perdure.store.model_file import require_file
from perdure.teacher.client import Teacher

WATCH_SECONDS = 0.25


def create_app(
    path: PathLike | Sequence[PathLike],
    *,
    pool: PathLike | None = None,
    check: PathLike | None = None,
    new: Model | None = None,
    read_only: bool = False,
    closed: bool = False,
    learning: int = 2,
    teacher: str | None = None,
    teacher_model: str | None = None,
    budget: int | None = None,
    agreement: float = 0.96,
    teacher_timeout: float = 10,
    access: Access | None = None,
    device: str = "cpu",
    pixels: tuple[int, int, float] | None = None,
    label_studio: str | None = None,
    **reading: Any,
) -> FastAPI:
    """The service as an ASGI application. Its lifespan runs the background work and the last fold.

    Args:
        path: a model file or a bundle's folder, or several. Each is under `/models/NAME/`, by its
            name without the ending. A single one is also at the root.
        pool: unlabelled data for the page.
        check: labelled, held-out data on which the model is measured and its calibration renewed.
        new: the untaught model to start from if there is no file. With a pool, the default one.
        read_only: whether to refuse every change.
        closed: whether to refuse a label that is no class.
        learning: how many of several models keep their sums in memory, to learn at once.
        teacher, teacher_model, budget: as for `Model.learn`. It answers where the model doubts.
        agreement: the share of all answers that are to be what the teacher would have said.
        teacher_timeout: the seconds that an answer waits for the teacher.
        access: whom to answer. By default this machine alone, with no token.
        device: `cpu`, `cuda` or `auto`.
        pixels: a height, a width and the brightest value, if rows of numbers are grey pictures.
        label_studio: the address of a Label Studio, whose ML backend is at `/label-studio`.
        reading: as for `Model.learn`, for `pool`, `check` and a new model's first lesson.
    """
    paths, metrics = _by_name(path), Metrics()
    grey = pixels and Pixels(height=pixels[0], width=pixels[1], brightest=pixels[2])
    has_teacher, is_alone = bool(teacher or teacher_model) or budget is not None, len(paths) == 1
    if (pool or check or has_teacher) and not is_alone:
        raise PerdureError("A pool, a check or a teacher goes with one model, not with several.")
    if has_teacher and read_only:
        raise PerdureError("A read-only service cannot learn from a teacher.")
    for one in paths.values():
        if one.is_dir() and (pool or check or has_teacher or label_studio):
            raise PerdureError("A bundle only answers. Serve its model file to do more.")
        if not one.is_dir() and (read_only or one.exists() or not (new or pool or label_studio)):
            require_file(one)

    def load(path: Path) -> Loaded:
        monitor, live, labelling, held_out = metrics.monitor(path.stem), None, None, None
        cascade = None
        if not path.is_dir():
            untaught = copy.copy(new) or Model(device=device)
            live = LiveModel(path, untaught, device, read_only, not is_alone, closed, reading)
            monitor.follow(live)
            labelling = Labelling(live, pool, reading, grey) if pool else None
            held_out = HeldOut(live, check, reading, monitor) if check else None
            if has_teacher:
                asked = Teacher(teacher, teacher_model, budget, LATE_FACTOR * teacher_timeout)
                cascade = Cascade(live, asked, agreement, teacher_timeout, monitor)
        served = Served(path, live)

        def to_teach() -> LiveModel:
            if not live or read_only:
                raise Refusal(403, "This service is read-only, so it cannot be taught or copied.")
            return live

        app, batcher = _bare_app(), Batcher(served.scores)
        app.include_router(routes.answering(served, batcher, monitor, cascade))
        app.include_router(routes.teaching(to_teach, reading))
        add_page(app, served, to_teach, labelling, held_out, grey)
        app.include_router(explaining(served, batcher, labelling))
        if live and label_studio:
            app.include_router(ml_backend(live, label_studio, reading, monitor))
        app.add_middleware(_Timing, monitor=monitor)
        work = [(served, WATCH_SECONDS), (labelling, 0.02), (held_out, 0.5)]
        repeated: list[tuple[Callable[[GoOn], None], float]] = [
            (x.work, pause) for x, pause in work if x
        ]
        repeated += [(labelling.learn_from_pool, WATCH_SECONDS)] if labelling else []
        return app, _running(repeated, [batcher, cascade, live]), live

    running: AbstractContextManager[object]
    if is_alone:
        ((name, only),) = paths.items()
        app, running, _ = load(only)
        app.mount(f"/models/{name}", app.router)
        loaded = {name: True}.copy
    else:
        app, tenants = _bare_app(), Tenants(paths, load, learning)
        app.mount("/models/{name}", tenants)
        running, loaded = _running([(tenants.work, WATCH_SECONDS)], [tenants]), tenants.loaded

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with running:
            yield

    @app.get("/models", tags=["operating"])
    async def models() -> dict[str, dict[str, bool]]:
        """Each model's name, and whether it is in memory."""
        return {name: {"loaded": is_loaded} for name, is_loaded in loaded().items()}

    @app.get("/metrics", tags=["operating"], response_class=Response)
    def scrape(request: Request) -> Response:
        """Every model's figures, for Prometheus."""
        body, kind = metrics.scraped(request.headers.get("accept", ""))
        return Response(body, media_type=kind)

    app.router.lifespan_context = lifespan
    app.add_middleware(Guard, access=access or Access())
    return app


def _by_name(given: PathLike | Sequence[PathLike]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for one in [given] if isinstance(given, str | OsPath) else given:
        path = Path(one).expanduser()
        path = path if path.stem else path.resolve()
        if paths.setdefault(path.stem, path) != path:
            raise PerdureError(
                f"{paths[path.stem]} and {path} would both be served as {path.stem!r}. Rename one."
            )
    return paths


def _bare_app() -> FastAPI:
    app = FastAPI(
        title="Perdure",
        summary="A classifier that learns while it answers.",
        version=version("perdure"),
        docs_url=None,  # These two pages load their scripts from another site.
        redoc_url=None,
        responses={"4XX": {"model": Refused, "description": "The request was refused."}},
    )

    @app.get("/health", tags=["operating"])
    @app.head("/health", include_in_schema=False)
    async def health() -> dict[str, str]:
        """It needs no token."""
        return {"status": "ok"}

    for kind in (PerdureError, RequestValidationError, ClientDisconnect, OSError):
        app.add_exception_handler(kind, _answer_to)
    return app


async def _answer_to(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return refusal(422, causes(error.errors()))
    if isinstance(error, OSError):
        return refusal(503, f"Nothing was changed, since a file could not be used: {error}")
    return refusal(error.status if isinstance(error, Refusal) else 422, without_flags(str(error)))


@contextmanager
def _running(
    work: list[tuple[Callable[[GoOn], None], float]], to_close: list[Any]
) -> Iterator[None]:
    """Repeat each piece of `work`, with its pause. Once all has stopped, close the parts."""
    with ExitStack() as stack:
        for part in filter(None, reversed(to_close)):
            stack.callback(part.close)
        for one, pause in work:
            stack.enter_context(Worker(one, pause))
        yield


@dataclass(frozen=True)
class _Timing:
    app: ASGIApp
    monitor: Monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def timed(message: Message) -> None:
            route = scope.get("route")
            is_due = message["type"] == "http.response.start" and scope["method"] == "POST"
            if is_due and isinstance(route, APIRoute):
                self.monitor.timed(route.path, message["status"], time.perf_counter() - started)
            await send(message)

        await self.app(scope, receive, timed)
