"""Only the page itself may talk to the server: no other site, and no other name for this machine.

The socket, which is on loopback only, and the server on it.
"""

import contextlib
import os
import re
import socket
from collections.abc import Awaitable, Callable

import uvicorn
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp

from apl_gym.errors import InputError

MAX_BODY_BYTES = 16_384
# Any port, since a tunnel may change it. A site that points its own name at 127.0.0.1 fails here.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def refusal(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message}, status)


async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    response = _objection(request) or await call_next(request)
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _objection(request: Request) -> Response | None:
    headers = request.headers
    if not _LOOPBACK.fullmatch(host := headers.get("host", "")):
        return refusal(403, "The page is served as 127.0.0.1 or localhost only.")
    is_link = request.method == "GET" and request.scope["path"] == "/"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not is_link
    if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
        return refusal(403, "Requests from other sites are refused.")
    if request.method == "POST":
        if headers.get("content-type", "").partition(";")[0] != "application/json":
            return refusal(415, "Send application/json.")
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return refusal(413, f"A request must state its length, and the limit is {MAX_BODY_BYTES:,} bytes.")
    return None


HOST, USUAL_PORT = "127.0.0.1", 8765


def listen(port: int | None) -> socket.socket:
    """The usual port is tried first, so that a tab that is still open finds the server again after a restart."""
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((HOST, USUAL_PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_level="warning", ws="none", lifespan="off", proxy_headers=False, timeout_graceful_shutdown=2
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listening: socket.socket) -> None:
    server_for(app).run([listening])
