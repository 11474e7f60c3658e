"""The labelling page's address, whose secret keeps the machine's other accounts out.

The secret is in the address's fragment, which browsers put in no request or referrer. There is no cookie, since the
servers on all of localhost's ports would get it. A project keeps its port and its secret, so that an open tab survives
a restart. Both are stored for the account, and not with the images or in the cache, which others may share.
"""

import contextlib
import hmac
import html
import json
import os
import secrets
import tempfile
import threading
import warnings
import webbrowser
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from apl_gym.errors import AplError
from apl_gym.utils.files import atomic_write

_REDIRECT_SECONDS = 60


def sign(key: str, message: str) -> str:
    """Return the HMAC-SHA256 of a message, in hex. The page's script computes the same."""
    return hmac.new(key.encode(), message.encode(), "sha256").hexdigest()


class AddressRecord:
    """What this account keeps of a project's address.

    Args:
        project: The id of the project's store.

    Attributes:
        port: The port of its last server, or None.
    """

    def __init__(self, project: str) -> None:
        self._file = platformdirs.user_state_path("apl-gym") / "pages" / f"{sign('project', project)[:32]}.json"
        try:
            stored = json.loads(self._file.read_bytes())
            self._key, port = str(stored["key"]), int(stored["port"])
        except (OSError, ValueError, KeyError, TypeError):  # a new secret loses nothing
            self._key, port = secrets.token_hex(), 0
        self.port = port or None

    def secret_for(self, port: int) -> str:
        """Store the port, and return the secret. That depends on the port, so a tab on another is of no use to relay.

        If it cannot be stored where other accounts are kept out, the secret is new, and lasts for this start only.
        """
        try:
            self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._file.parent.chmod(0o700)
            atomic_write(self._file, json.dumps({"key": self._key, "port": port}).encode())
        except (OSError, AplError) as error:
            self._key = secrets.token_hex()
            warnings.warn(
                f"The page's secret cannot be stored, so a restart will give another address. {error} "
                "On Linux, set $XDG_STATE_HOME to a folder of your own.",
                stacklevel=2,
            )
        return sign(self._key, str(port))[:32]


@contextlib.contextmanager
def opened_in_browser(address: str) -> Iterator[None]:
    """Open an address through a private file that redirects to it, since all accounts see a process's arguments.

    The file is in the home folder, because a browser in a snap can read neither /tmp nor hidden folders. It is removed
    after a minute, or when the block ends.
    """
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):  # the address is printed too
            handle, name = tempfile.mkstemp(".html", "apl-label-", Path.home())
            cleanup.callback(Path(name).unlink, missing_ok=True)
            with os.fdopen(handle, "w", encoding="utf-8") as file:
                file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(address)}">')
            timer = threading.Timer(_REDIRECT_SECONDS, Path(name).unlink, kwargs={"missing_ok": True})
            cleanup.callback(timer.cancel)
            timer.start()
            threading.Thread(target=webbrowser.open, args=(Path(name).as_uri(),), daemon=True).start()
        yield
