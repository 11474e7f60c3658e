"""The socket, which is on loopback only, and the server on it."""

import contextlib
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from apl_gym.errors import InputError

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
