"""Who may talk to the service, decided before a request's body is read."""

import base64
import ipaddress
import re
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure.errors import PerdureError
from perdure.service.limits import MAX_BODY_BYTES, Refusal

MIN_TOKEN_CHARACTERS = 16
_TOO_LARGE = f"The body is larger than the limit of {MAX_BODY_BYTES:,} bytes. Send less at a time."
_WITHOUT_TOKEN = re.compile(r"(/models/[^/]+)?(/?|/health|/page/[\w.]+)")
_FORWARDED = re.compile("forwarded|via|x-forwarded-.*|x-real-ip|(cf-connecting|true-client)-ip")
_ON_EVERY_ANSWER = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Access:
    """Where the service listens, and whom it answers.

    Attributes:
        host: the address to listen on. Any but this machine's loopback needs a token.
        token: what every client must send, as `Authorization: Bearer TOKEN`.
        names: further host names by which clients reach it, such as a proxy's.
    """

    host: str = "127.0.0.1"
    token: str | None = None
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.token is None and not _is_loopback(self.host):
            raise PerdureError(
                f"Other machines could reach {self.host!r}, so the service needs a token. Give "
                "one with --token, or in PERDURE_TOKEN."
            )
        is_sound = re.fullmatch(f"[!-~]{{{MIN_TOKEN_CHARACTERS},}}", self.token or "")
        if self.token is not None and not is_sound:
            raise PerdureError(
                f"A token needs at least {MIN_TOKEN_CHARACTERS} ASCII characters, with no space."
            )

    def check(self, path: str, headers: Headers) -> None:
        """Raise a `Refusal` unless this request may go on."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_own(_name_in(host)):
            raise Refusal(
                403,
                f"The request's Host, {host!r}, is not among the names that the service was "
                "started with.",
            )
        if origin is None:  # A browser sends none with a link, a picture or a script.
            is_link = re.fullmatch("(/models/[^/]+)?/?", path)
            is_foreign = (
                headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
            )
        else:
            site = origin.partition("://")[2]
            is_foreign = site.lower() != host.lower() and not self._is_listed(_name_in(site))
        if is_foreign:
            raise Refusal(403, "Requests from another site's pages are refused.")
        if _WITHOUT_TOKEN.fullmatch(path):
            return
        if self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            sent = given.encode() if scheme.lower() == "bearer" else b""
            if scheme.lower() == "basic":  # As the password, which is all that Label Studio sends.
                with suppress(ValueError):
                    sent = base64.b64decode(given).partition(b":")[2]
            if not secrets.compare_digest(sent, self.token.encode()):
                raise Refusal(401, "Send the service's token, as `Authorization: Bearer TOKEN`.")
        elif any(map(_FORWARDED.fullmatch, headers)):  # It only seems to come from this machine.
            raise Refusal(
                403,
                "A request that a proxy forwarded needs the token, and the service has none. "
                "Start it with one in PERDURE_TOKEN.",
            )

    def _is_listed(self, name: str) -> bool:
        return bool(name) and name in map(_name_in, self.names)

    def _is_own(self, name: str) -> bool:
        if _is_loopback(name) or self._is_listed(name):
            return True
        # Another site can point its name at this machine, but it cannot own a bare address.
        own_names = (self.host.lower(), socket.gethostname().lower())
        return not _is_loopback(self.host) and (_address(name) is not None or name in own_names)


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def refusal(status: int, message: str) -> JSONResponse:
    advice = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    # The message may quote half a character, which UTF-8 cannot write.
    detail = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"detail": detail}, status, advice.get(status))


@dataclass(frozen=True)
class Guard:
    """Middleware that applies an `Access` and the limit on a body's size."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0

        async def limited() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_ON_EVERY_ANSWER)
            await send(message)

        headers = Headers(scope=scope)
        try:
            self.access.check(scope["path"].removeprefix(scope.get("root_path", "")), headers)
            if "\0" in scope["path"]:  # No file has such a name, and asking for one raises.
                raise Refusal(404, "Not Found")
            if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise Refusal(413, _TOO_LARGE)
        except Refusal as refused:
            return await refusal(refused.status, str(refused))(scope, receive, marked)
        return await self.app(scope, limited, marked)
