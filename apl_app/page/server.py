"""The labelling page's server: a socket on loopback only, and the checks that keep other sites and accounts out.

Only the page itself may send requests: no other site, no other name for this machine, and no tab without the secret.
"""

import contextlib
import os
import re
import secrets
import socket
from collections.abc import Awaitable, Callable, Collection

import uvicorn
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp

from apl_app.page.address import sign
from apl_gym.errors import InputError

HOST, DEFAULT_PORT = "127.0.0.1", 8765
MAX_BODY_BYTES = 16_384
_LARGER_BODIES = {"/api/answers": 262_144}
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


def listen(port: int | None, last_port: int | None = None) -> socket.socket:
    """Open a listening socket on loopback.

    Args:
        port: The port, or 0 for any free one. With None, `last_port` and the default port are tried first.
        last_port: Where a tab that is still open looks for the server.

    Raises:
        InputError: If the given port is in use.
    """
    if port is None:
        for usual in filter(None, (last_port, DEFAULT_PORT)):
            with contextlib.suppress(OSError):
                return socket.create_server((HOST, usual))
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


class Guard:
    """The app's middleware: it refuses other hosts, origins and accounts, and adds security headers.

    A tab never sends the secret, since another account can listen on the port while the server is stopped. It sends a
    proof instead: the signature of a challenge that is new at each start, and comes with every refusal.

    Args:
        secret: The secret in the page's address.
        public_paths: The paths that need no proof. All others do.
    """

    def __init__(self, secret: str, public_paths: Collection[str]) -> None:
        self.challenge = secrets.token_hex(16)
        self._proof, self._public_paths = sign(secret, self.challenge).encode(), public_paths

    async def __call__(self, request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        """Answer a request."""
        response = _check_request(request) or self._check_proof(request) or await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def _check_proof(self, request: Request) -> Response | None:
        proof = request.headers.get("x-proof") or request.query_params.get("proof", "")  # an <img> sets no header
        if request.scope["path"] in self._public_paths or secrets.compare_digest(proof.encode(), self._proof):
            return None
        message = (
            "This tab lacks the secret for these images. Open the whole address that `apl label` printed, with the "
            "part after #. If the tab was for other images, start `apl label` on those again."
        )
        return JSONResponse({"error": message, "challenge": self.challenge}, 401)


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
        limit = _LARGER_BODIES.get(request.scope["path"], MAX_BODY_BYTES)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > limit:
            return error_response(413, f"A request must state its length, and the limit is {limit:,} bytes.")
    return None
