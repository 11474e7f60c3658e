"""The secret in the page's address: who needs it, and where it goes."""

import queue
import re
import stat
import sys
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import platformdirs
import pytest
from commands import apl
from fastapi.testclient import TestClient
from labelling.colours import paint

from apl_app.page import server
from apl_app.page.address import sign
from apl_app.page.api import make_app

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no permission bits")


def client_of(labeller, secret="secret"):
    return TestClient(make_app(labeller, secret=secret, title="", export_command=""), base_url="http://127.0.0.1")


def proof_for(client, secret="secret"):
    return sign(secret, client.get("/api/state").json()["challenge"])


@pytest.fixture
def label(monkeypatch):
    """Runs `apl label`, and gives the address that it printed."""
    monkeypatch.setattr(server, "DEFAULT_PORT", 0)

    def label(folder, *flags, meanwhile=lambda: None):
        monkeypatch.setattr(server, "serve", lambda *_: meanwhile())
        output = apl("label", str(folder), "--classes", "red,blue", "--learner", "residual", *flags or ["--no-browser"])
        return urlsplit(re.search(r"http://\S+", output)[0])

    return label


def test_every_route_but_the_static_files_needs_a_proof_from_this_start(start):
    labeller = start()
    image = labeller.ask()[0].id
    client, earlier = client_of(labeller), client_of(labeller)
    routes = [
        (method, path.replace("{image}", image))
        for path, methods in client.app.openapi()["paths"].items()
        for method in methods
        if path not in ("/", "/{name}")
    ]
    assert {("get", f"/images/{image}"), ("get", "/api/review"), ("post", "/api/answer")} < set(routes)
    told = {"id": "a", "image": image, "label": "red", "name": "pink"}
    for wrong in ("", "secret", "é", proof_for(client, "another"), proof_for(earlier)):
        for method, path in routes:
            reply = client.request(method, path, json=told, params={"proof": wrong})
            assert (reply.status_code, set(reply.json())) == (401, {"error", "challenge"})
    assert (labeller.labels(), len(labeller.classes)) == ({}, 3)
    assert client.get("/").status_code == client.get("/main.js").status_code == 200
    reply = client.post("/api/answer", json=told, headers={"X-Proof": proof_for(client)})
    assert (len(labeller.labels()), "set-cookie" in reply.headers) == (1, False)


def test_two_projects_served_at_once_each_keep_their_address(label, photos, tmp_path):
    others, first = paint(tmp_path / "others"), label(photos)
    with server.listen(first.port):
        second = label(others)
    assert (label(others), label(photos.rename(tmp_path / "moved"))) == (second, first)
    assert len(first.fragment) == 32
    assert label(others, "--no-browser", "--port", str(first.port)).fragment not in (first.fragment, second.fragment)


@posix
def test_the_secret_is_the_accounts_own(label, photos, tmp_path, monkeypatch):
    mine = label(photos)
    [record] = platformdirs.user_state_path("apl-gym").rglob("*.json")
    assert stat.S_IMODE(record.parent.stat().st_mode) == 0o700
    record.write_text("damaged")
    renewed = label(photos, "--no-browser", "--port", str(mine.port))
    monkeypatch.setattr(platformdirs, "user_state_path", lambda _: tmp_path / "another account")
    assert len({mine, renewed, label(photos, "--no-browser", "--port", str(mine.port))}) == 3


@pytest.mark.filterwarnings("ignore:The page's secret cannot be stored")
def test_without_a_writable_home_each_start_has_its_own_secret(label, photos, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_state_path", lambda _: photos / "red-0.png")
    first = label(photos)
    assert label(photos, "--no-browser", "--port", str(first.port)).fragment != first.fragment


@posix
def test_the_browser_is_given_a_private_file_and_not_the_secret(label, photos, tmp_path, monkeypatch):
    def look():
        file = Path(url2pathname(urlsplit(argument := opened.get(timeout=60)).path))
        seen.extend([argument, file, file.read_text(), stat.S_IMODE(file.stat().st_mode)])

    opened, seen = queue.Queue(), []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", opened.put)
    address = label(photos, "--browser", meanwhile=look)
    argument, file, content, mode = seen
    assert (address.fragment in argument, address.geturl() in content) == (False, True)
    assert (mode, file.exists()) == (0o600, False)
