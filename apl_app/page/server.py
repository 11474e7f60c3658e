"""The labelling page's server: a socket on loopback only, and the checks that keep other web sites out.

Only the page itself may send requests: no other site, and no other name for this machine.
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

HOST, DEFAULT_PORT = "127.0.0.1", 8765
MAX_BODY_BYTES = 16_384
# Any port, since a tunnel may change it. A site that points its own name at 127.0.0.1 fails here.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def listen(port: int | None) -> socket.socket:
    """Open a listening socket on loopback.

    Args:
        port: The port, or 0 for any free one. With None the default port is tried first, so that a tab that is still
            open finds the server again after a restart.

    Raises:
        InputError: If the given port is in use.
    """
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((HOST, DEFAULT_PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port."
        ) from None


def make_server(app: ASGIApp) -> uvicorn.Server:
    """Make a quiet server for the app, which trusts no proxy's headers."""
    config = uvicorn.Config(
        app, log_level="warning", ws="none", lifespan="off", proxy_headers=False, timeout_graceful_shutdown=2
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listening: socket.socket) -> None:
    """Serve the app on a socket from `listen`, until the process is interrupted."""
    make_server(app).run([listening])


def error_response(status: int, message: str) -> JSONResponse:
    """Make an error reply, whose message the page shows."""
    return JSONResponse({"error": message}, status)


async def guard(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Refuse requests from other hosts and origins, and add security headers. It is the app's middleware."""
    response = _check_request(request) or await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _check_request(request: Request) -> Response | None:
    """Return the error for a request that must be refused, or None."""
    headers = request.headers
    if not _LOOPBACK.fullmatch(host := headers.get("host", "")):
        return error_response(403, "The page is served as 127.0.0.1 or localhost only.")
    is_link = request.method == "GET" and request.scope["path"] == "/"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("same-origin", "none") and not is_link
    if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
        return error_response(403, "Requests from other sites are refused.")
    if request.method == "POST":
        if headers.get("content-type", "").partition(";")[0] != "application/json":
            return error_response(415, "Send application/json.")
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return error_response(413, f"A request must state its length, and the limit is {MAX_BODY_BYTES:,} bytes.")
    return None
