"""Listening on a port until the process is told to stop."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import scipy.linalg  # noqa: F401 (Its BLAS must be loaded before its threads can be limited.)
import uvicorn
from threadpoolctl import threadpool_limits

from perdure.errors import PerdureError
from perdure.service.app import create_app
from perdure.service.guards import Access
from perdure.storage import PathLike

PATIENCE_SECONDS = 20
"""How long a stop waits for the requests that are under way."""


def serve(
    path: PathLike | Sequence[PathLike],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    allow_hosts: Sequence[str] = (),
    on_ready: Callable[[str], object] = print,
    **options: Any,
) -> None:
    """Serve one or more model files or bundles until Ctrl-C or SIGTERM.

    Args:
        host, token, allow_hosts: as for `Access`.
        port: 0 takes any free one.
        on_ready: called with the page's address, once requests can be sent.
        options: as for `create_app`.
    """
    access = Access(host, token, allow_hosts)
    # BLAS's idle threads spin, and would take the cores that answers and lessons need side by side.
    with listening(host, port) as listener, threadpool_limits(1, "blas"):
        server = server_for(create_app(path, access=access, **options))
        shown = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(host, host)
        on_ready(f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}")
        with suppress(KeyboardInterrupt):  # Uvicorn raises it again after its clean stop.
            server.run([listener])


def listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2_048)
    except (OSError, OverflowError) as error:
        raise PerdureError(f"Cannot listen on {host}, port {port}: {error}.") from error
    # Connections inherit it. Without it, each answer's body waits for its header's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def server_for(app: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=PATIENCE_SECONDS,
    )
    return uvicorn.Server(config)
