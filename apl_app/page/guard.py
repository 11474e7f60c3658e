"""Only the page itself may talk to the server: no other site, and no other name for this machine."""

import re
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import JSONResponse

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
