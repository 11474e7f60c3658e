import io
import socket
import sys

import numpy as np
import pytest
from fastapi.testclient import TestClient
from labelling.colours import CLASSES, answer_batch, swatch
from PIL import Image
from support import made_up_bank
from typer.testing import CliRunner

from apl_app.cli import app
from apl_app.page import server
from apl_app.page.address import sign
from apl_app.page.api import make_app
from apl_gym.bank.npz import save_bank

ORIGIN = "http://127.0.0.1:8765"


def client_of(labeller):
    client = TestClient(make_app(labeller, secret="s", title="photos", export_command="apl export"), base_url=ORIGIN)
    client.headers["X-Proof"] = sign("s", client.get("/api/state").json()["challenge"])
    return client


@pytest.fixture
def client(start):
    return client_of(start())


def post(client, path, **body):
    return client.post(f"/api/{path}", json=body)


def counts(response):
    return {name: count for name, count in response.json()["progress"]["counts"] if count}


def test_a_repeated_request_does_nothing_more(client):
    one, two = (item["id"] for item in post(client, "batch").json()["batch"][:2])
    assert post(client, "batch").json()["batch"][0]["id"] == one
    post(client, "answer", id="a", image=one, label="red")
    for _ in range(2):
        assert counts(post(client, "answer", id="b", image=two, label="blue")) == {"red": 1, "blue": 1}
    for _ in range(2):
        assert counts(post(client, "undo", id="b")) == {"red": 1}
    assert counts(post(client, "answer", id="b", image=two, label="blue")) == {"red": 1}  # arrives after its undo
    for _ in range(2):
        assert len(post(client, "add-class", name="yellow").json()["progress"]["counts"]) == 4
    for _ in range(2):
        assert len(post(client, "remove-class", name="yellow").json()["progress"]["counts"]) == 3


def test_a_stale_tab_does_not_overwrite_an_answer_that_it_has_not_seen(client):
    image = post(client, "batch").json()["batch"][0]["id"]
    post(client, "answer", id="a", image=image, label="red")
    stale = post(client, "answer", id="b", image=image, label="blue")
    assert (stale.status_code, counts(client.get("/api/state"))) == (409, {"red": 1})
    assert counts(post(client, "answer", id="c", image=image, label="blue", replacing="red")) == {"blue": 1}
    other = client.post("/api/undo", json={"id": "c"}, headers={"X-Project": "another folder's"})
    assert (other.status_code, counts(client.get("/api/state"))) == (410, {"blue": 1})


def test_many_answers_are_all_or_none_safe_to_repeat_and_spare_another_tabs(start):
    client = client_of(labeller := start())
    one, two, three, four = (labeller.find(f"red-{number}.png") for number in range(4))
    post(client, "answer", id="b-1", image=one, label="blue")
    post(client, "answer", id="b0", image=two, label="green")
    too_many = [f"{number:032}" for number in range(2001)]
    for status, label, images in ((404, "red", [three, "0"]), (400, "rde", [three]), (400, "red", too_many)):
        assert post(client, "answers", id="b", label=label, images={"": images}).status_code == status
    for _ in range(2):
        reply = post(client, "answers", id="b", label="red", images={"": [one, three, four], "green": [two]})
        assert (counts(reply), reply.json()["kept"], reply.json()["labels"][one]) == ({"red": 3, "blue": 1}, 1, "blue")
    assert [post(client, "undo", id=reply.json()["last"]["id"]).json()["undone"] for _ in range(2)] == [3, 0]
    late = post(client, "answers", id="b", label="red", images={"": [three]})
    assert counts(late) == {"green": 1, "blue": 1}


def test_a_list_is_whole_and_keeps_its_order_while_it_is_answered(start):
    labeller = start(None, made_up_bank(), learner="residual")
    client = client_of(labeller)

    def items(listing):
        return client.get("/api/page", params={"listing": listing["id"], "number": 0}).json()["items"]

    before = items(listing := client.get("/api/predicted").json())
    labeller.tell_many(list(labeller.collection.ids), "thing 1")
    assert items(listing) == [item | {"label": "thing 1"} for item in before] != []
    assert client.get("/api/predicted").json()["size"] == 0
    assert len(items(client.get("/api/labelled?label=thing 1").json())) == len(labeller.answered("thing 1")) == 120
    assert client.get("/api/page?listing=earlier&number=0").status_code == 404
    assert client.get("/api/predicted?label=walrus").status_code == 400


def test_the_estimate_is_given_only_while_there_are_answers_and_images_left(start):
    client = client_of(labeller := start())
    assert client.get("/api/accuracy").json()["now"] is None
    answer_batch(labeller)
    reply = client.get("/api/accuracy").json()
    assert (reply["now"]["estimate"], reply["now"]["images"]) == (labeller.accuracy().estimate, 32)
    assert list(dict(reply["by_class"])) == CLASSES
    labeller.tell_many(labeller.collection.ids, "red")
    assert client.get("/api/accuracy").json()["now"] is None


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.com:8765"},
        {"Host": "127.0.0.1.example.com"},
        {"Origin": "http://example.com"},
        {"Origin": "http://127.0.0.1:9999"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_hosts_and_origins_are_refused(client, headers):
    image = post(client, "batch").json()["batch"][0]["id"]
    told = {"id": "a", "image": image, "label": "red"}
    assert client.post("/api/answer", json=told, headers=headers).status_code == 403
    assert {client.get(path, headers=headers).status_code for path in ("/api/state", f"/images/{image}")} == {403}
    assert counts(client.get("/api/state", headers={"Origin": ORIGIN, "Sec-Fetch-Site": "same-origin"})) == {}


def test_bad_requests_are_refused_with_a_reason(client):
    image = post(client, "batch").json()["batch"][0]["id"]
    as_json = {"Content-Type": "application/json"}
    refused = [
        (415, client.post("/api/add-class", content='{"name": "x"}', headers={"Content-Type": "text/plain"})),
        (413, post(client, "add-class", name="x" * 20_000)),
        (422, client.post("/api/answer", content="{", headers=as_json)),
        (400, client.post("/api/add-class", content='{"name": "\\ud800"}', headers=as_json)),
        (400, post(client, "answer", id="a", image=image, label="purple")),
        (400, post(client, "add-class", name="Cloud, Snow")),
        (404, post(client, "answer", id="a", image="0" * 32, label="red")),
    ]
    assert [(status, True) for status, _ in refused] == [(r.status_code, bool(r.json()["error"])) for _, r in refused]
    assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]


def test_only_the_pools_images_are_served_and_only_by_id(start, photos, tmp_path):
    labeller = start()
    client = client_of(labeller)
    swatch("red", "private").save(tmp_path / "private.png")
    paths = ["images/red-0.png", "images/0", "images/..%2Fprivate.png", "apl-labels.sqlite", "..%2Fapi.py", "docs"]
    assert {client.get(f"/{path}").status_code for path in paths} == {404}
    address = f"/images/{labeller.find('red-0.png')}"
    assert Image.open(io.BytesIO(client.get(address).content)).tobytes() == swatch("red", 0).tobytes()
    (photos / "red-0.png").unlink()
    assert client.get(address).status_code == 404
    (photos / "red-0.png").symlink_to(tmp_path / "private.png")
    assert client.get(address).status_code == 404


def test_images_are_shown_upright_in_a_format_that_browsers_know(start, photos):
    wide = Image.new("RGB", (3000, 1000), "red")
    wide.paste("blue", (0, 0, 1500, 1000))
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise, which brings the left half to the top
    wide.save(photos / "turned.jpg", exif=exif)
    Image.fromarray(np.full((8, 8), 32896, np.uint16)).save(photos / "deep.tif")
    client = client_of(labeller := start())
    turned, deep = (
        Image.open(io.BytesIO(client.get(f"/images/{labeller.find(name)}").content))
        for name in ("turned.jpg", "deep.tif")
    )
    assert (turned.format, turned.size, dict(turned.getexif())) == ("JPEG", (427, 1280), {})
    assert turned.getpixel((200, 100))[2] > 240
    small = client.get(f"/images/{labeller.find('turned.jpg')}?small=1")
    assert Image.open(io.BytesIO(small.content)).size == (75, 224)
    assert (deep.format, deep.getpixel((0, 0))) == ("PNG", (128, 128, 128))


def test_a_busy_port(photos, model, monkeypatch):
    with server.listen(0) as busy:
        host, port = busy.getsockname()
        assert host == "127.0.0.1"
        result = CliRunner().invoke(app, ["label", str(photos), "--classes", "red,blue", "--port", str(port)])
        assert (result.exit_code, model.images) == (1, 0)
        assert f"Cannot listen on port {port}" in result.stderr
        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        with server.listen(None, port) as free:
            assert (free.family, free.getsockname()[1] != port) == (socket.AF_INET, True)


def test_the_commands_flags_reach_the_labeller(start, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "serve", lambda *_: None)
    (tmp_path / "known.csv").write_text("path,label\nred-0.png,red")
    flags = ["--classes", "red,blue", "--import", tmp_path / "known.csv", "--learner", "residual", "--seed", 2]
    flags += ["--set", "herding.width=0.5", "--set", "residual.ridge=2", "--store", tmp_path / "my answers.sqlite"]
    result = CliRunner().invoke(app, list(map(str, ["label", photos, *flags, "--port", 0, "--no-browser"])))
    assert "36 images, 1 labelled" in result.stdout
    assert f"apl export {photos} --store '{tmp_path / 'my answers.sqlite'}'" in result.stdout
    labeller = start(None, store=tmp_path / "my answers.sqlite")
    assert (labeller.agent.settings.width, labeller.settings.residual.ridge, labeller.seed) == (0.5, 2, 2)


def test_what_the_command_lacks_is_named(tmp_path, monkeypatch):
    save_bank(made_up_bank(), tmp_path / "vectors.npz")
    words = ["label", str(tmp_path / "vectors.npz"), "--port", "0", "--no-browser"]
    assert "needs `pool_names`" in CliRunner().invoke(app, words).stderr
    assert "'store' is not given with --set" in CliRunner().invoke(app, [*words, "--set", "store=x.sqlite"]).stderr
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "apl-gym[label]" in CliRunner().invoke(app, words).stderr
