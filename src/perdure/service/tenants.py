"""Several models in one service. Each is loaded at its first request, and unloaded when idle."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from perdure.errors import PerdureError
from perdure.service.background import GoOn
from perdure.service.limits import Refusal

IDLE_SECONDS = 600


Loaded = tuple[FastAPI, AbstractContextManager[object]]
"""A model's application, and what keeps its background work running."""


@dataclass
class _Tenant:
    path: Path
    app: FastAPI | None = None
    running: ExitStack = field(default_factory=ExitStack)
    requests: int = 0
    used: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Tenants:
    """An ASGI application, to mount at a path that has the parameter `name`."""

    def __init__(self, paths: Mapping[str, Path], load: Callable[[Path], Loaded]) -> None:
        self._tenants = {name: _Tenant(path) for name, path in paths.items()}
        self._load = load

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = scope["path_params"]["name"]
        if not (tenant := self._tenants.get(name)):
            raise Refusal(404, f"There is no model {name!r}. GET /models lists them.")
        tenant.requests += 1
        try:
            app = await asyncio.to_thread(self._app_of, tenant)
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
                    app, running = self._load(tenant.path)
                except PerdureError as error:  # The fault is the file's, and not the request's.
                    raise Refusal(503, str(error)) from error
                tenant.running.enter_context(running)
                tenant.app = app
            return tenant.app

    def work(self, _: GoOn) -> None:
        self._unload(lambda one: not one.requests and time.monotonic() - one.used > IDLE_SECONDS)

    def close(self) -> None:
        self._unload(lambda _: True)

    def _unload(self, is_due: Callable[[_Tenant], bool]) -> None:
        """A request that comes meanwhile waits for the lock, and loads the model again."""
        for tenant in self._tenants.values():
            with tenant.lock:
                if tenant.app and is_due(tenant):
                    tenant.app = None
                    tenant.running.close()
