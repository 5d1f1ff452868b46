"""Several models in one service. Each is loaded at its first request, and unloaded when idle."""

import asyncio
import ctypes
import gc
import platform
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from perdure.errors import PerdureError
from perdure.service.background import GoOn
from perdure.service.limits import Refusal
from perdure.service.live import LiveModel

IDLE_SECONDS = 600


Loaded = tuple[FastAPI, AbstractContextManager[object], LiveModel | None]
"""A model's application, what keeps its background work running, and the model unless a bundle."""


@dataclass
class _Tenant:
    path: Path
    app: FastAPI | None = None
    live: LiveModel | None = None
    running: ExitStack = field(default_factory=ExitStack)
    requests: int = 0
    used: float = 0.0
    taught: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Tenants:
    """An ASGI application, to mount at a path that has the parameter `name`.

    A model's sums are many times larger than what it needs to answer. So only the `learning`
    models that were taught last keep theirs, and any that has a request under way.
    """

    def __init__(
        self, paths: Mapping[str, Path], load: Callable[[Path], Loaded], learning: int
    ) -> None:
        self._tenants = {name: _Tenant(path) for name, path in paths.items()}
        self._load, self._learning = load, learning

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = scope["path_params"]["name"]
        if not (tenant := self._tenants.get(name)):
            raise Refusal(404, f"There is no model {name!r}. GET /models lists them.")
        tenant.requests += 1
        try:
            app = await asyncio.to_thread(self._app_of, tenant)
            if scope["method"] == "POST" and not scope["path"].endswith("/predict"):
                tenant.taught = time.monotonic()
                await asyncio.to_thread(self._release_sums)
            await app(scope, receive, send)
        finally:
            tenant.used = time.monotonic()
            tenant.requests -= 1

    def loaded(self) -> dict[str, bool]:
        return {name: bool(tenant.app) for name, tenant in self._tenants.items()}

    def _app_of(self, tenant: _Tenant) -> FastAPI:
        with tenant.lock:
            if not tenant.app:
                try:
                    app, running, tenant.live = self._load(tenant.path)
                except PerdureError as error:  # The fault is the file's, and not the request's.
                    raise Refusal(503, str(error)) from error
                tenant.running.enter_context(running)
                tenant.app = app
            return tenant.app

    def _release_sums(self) -> None:
        for tenant in sorted(self._tenants.values(), key=lambda x: -x.taught)[self._learning :]:
            if (live := tenant.live) and live.holds_sums and not tenant.requests:
                with tenant.lock, suppress(PerdureError, OSError):  # Its own requests will say so.
                    if tenant.live is live:
                        live.release()
                        _free_memory()

    def work(self, _: GoOn) -> None:
        self._release_sums()
        self._unload(lambda one: not one.requests and time.monotonic() - one.used > IDLE_SECONDS)

    def close(self) -> None:
        self._unload(lambda _: True)

    def _unload(self, is_due: Callable[[_Tenant], bool]) -> None:
        """A request that comes meanwhile waits for the lock, and loads the model again."""
        for tenant in self._tenants.values():
            with tenant.lock:
                if tenant.app and is_due(tenant):
                    tenant.app = tenant.live = None
                    tenant.running.close()
                    gc.collect()  # Its parts refer to each other.
                    _free_memory()


def _free_memory() -> None:
    """glibc keeps what a thread has freed for that thread, and each model has its own."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
