"""The page in headless Chromium, by keyboard alone."""

import contextlib
import csv
import queue
import re
import shutil
import subprocess
import sys
import threading
import webbrowser

import pytest
from commands import apl
from labelling.colours import CLASSES, swatch, truth
from playwright.sync_api import expect, sync_playwright

from apl_app.page.address import opened_in_browser
from apl_app.page.api import make_app
from apl_app.page.server import listen, make_server
from apl_gym.data.junk import NONE_OF_THESE

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no `chromium` on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        faults = []
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield context.new_page()
    assert faults == []


@contextlib.contextmanager
def command(*words):
    """`apl label` as a process, which is killed at the end."""
    words = [sys.executable, "-m", "apl_app", "label", *map(str, words), "--no-browser"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stdout if (found := re.search(r"http://\S+", line)))
        finally:
            process.kill()


@contextlib.contextmanager
def in_a_thread(web_app, socket):
    server = make_server(web_app)
    thread = threading.Thread(target=server.run, args=([socket],))
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def served(labeller, secret="0123abcd"):
    web_app = make_app(labeller, secret=secret, title="<i>photos</i>", export_command="apl export photos")
    with listen(0) as socket, in_a_thread(web_app, socket):
        yield f"http://127.0.0.1:{socket.getsockname()[1]}/#{secret}"


def asked(page):
    """The name of the image, once one is waiting for an answer."""
    expect(page.locator("#prompt")).to_contain_text("Is this")
    return page.locator("#file").text_content()


def answer_truly(page, count):
    given = {}
    for _ in range(count):
        name = asked(page)
        given[name] = truth(name)
        is_guessed = f"“{truth(name)}”" in page.locator("#prompt").text_content()
        page.keyboard.press("Enter" if is_guessed else str(1 + CLASSES.index(truth(name))))
    return given


def saved(page):
    expect(page.locator("#saving")).to_have_text("All saved")


def test_label_two_batches_kill_resume_and_export(page, start, photos, tiny_clip, tmp_path, monkeypatch):
    start(backbone=tiny_clip, store=tmp_path / "other.sqlite").ask()  # fills the cache: a server then starts sooner
    words = (photos, "--classes", "red,green,blue", "--backbone", tiny_clip, "--query-size", 4)
    with command(*words, "--port", 0) as address:
        page.goto(address)
        given = answer_truly(page, 9)
        saved(page)
    given |= answer_truly(page, 1)
    expect(page.locator("#saving")).to_have_text("1 not saved")
    expect(page.locator(".tile.saved")).to_have_count(1)
    next_image = asked(page)

    def go_on(web_app, socket):
        with in_a_thread(web_app, socket):
            saved(page)
            expect(page.locator("#picture")).to_be_visible()
            page.reload()
            expect(page.locator("#labelled")).to_have_text("10")
            assert asked(page) == next_image
            given.update(answer_truly(page, 2))
            saved(page)

    monkeypatch.setattr("apl_app.page.server.serve", go_on)  # the same command again, now in this process
    apl("label", *map(str, words), "--no-browser")

    apl("export", str(photos), "--out", str(tmp_path / "out"))
    with (tmp_path / "out" / "labels.csv").open(encoding="utf-8-sig") as file:
        assert {row["path"]: row["label"] for row in csv.DictReader(file)} == given
    assert len(given) == 12


def test_search_add_skip_none_and_undo_on_a_narrow_window(page, start, tmp_path):
    (folder := tmp_path / "odd").mkdir()
    for number in range(5):
        swatch("red", number).save(folder / f"<img src=x onerror=alert({number})>{'long' * 30}.png")
    markup = "<script>alert(1)</script>" + " wide" * 20
    labeller = start([*(f"kind {number}" for number in range(300)), "Crème brûlée", markup], folder, query_size=5)
    page.set_viewport_size({"width": 360, "height": 740})
    with served(labeller) as address:
        page.goto(address)
        names = []
        # The second search loses the focus: the digit then chooses nothing, and Enter still takes what is marked.
        for keys in ("/brulee\n", "/<scr\t2\n", "/sea lion\n", "n", "s"):
            names.append(asked(page))
            expect(page.locator(".choice")).to_have_count(10)
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            search, *later = keys.split("\t")
            page.keyboard.type(search)
            for rest in later:
                page.locator("#file").click()
                page.keyboard.type(rest)
            expect(page.locator(".tile.open")).to_have_count(5 - len(names))
        expect(page.locator("#empty")).to_contain_text("You skipped 1")
        assert labeller.labels() == dict(zip(names, ["Crème brûlée", markup, "sea lion", NONE_OF_THESE], strict=False))
        expect(page.locator("#counts")).to_contain_text(markup)
        expect(page.locator("#title")).to_have_text("<i>photos</i>")

        page.keyboard.type("zz")
        expect(page.locator(".tile.open")).to_have_count(2)
        assert asked(page) == names[3]
        page.keyboard.type("awalrus\n")
        expect(page.locator(".frame")).to_be_in_viewport(ratio=0.9)
        page.keyboard.type("ss")
        expect(page.locator("#empty")).to_contain_text("You skipped 2")
        expect(page.locator("#counts")).to_contain_text("walrus")
        page.keyboard.press("b")
        expect(page.locator(".tile.open")).to_have_count(2)
        assert (len(labeller.labels()), len(labeller.classes)) == (3, 304)


def test_review_and_a_second_tab(page, start):
    labeller = start()
    for name in list(labeller.collection.ids)[2:]:
        labeller.tell(name, "green" if name == "red-3.png" else truth(name))
    with served(labeller) as address:
        page.goto(address)
        name = asked(page)
        expect(page.locator("#doubts")).to_have_text("1")
        other = page.context.new_page()
        other.goto(address)
        assert asked(other) == name
        other.keyboard.press("n")
        expect(page.locator(".tile.aside")).to_have_count(1)
        other.close()

        page.keyboard.press("r")
        expect(page.locator("#prompt")).to_have_text("Is this really “green”?")
        assert asked(page) == "red-3.png"
        page.keyboard.press("s")
        saved(page)
        assert labeller.labels()["red-3.png"] == "green"
        page.keyboard.press("1")
        expect(page.locator("#batch-note")).to_have_text("1 of 1 checked")
        assert labeller.labels()["red-3.png"] == "red"

        page.get_by_title(f"Look through {NONE_OF_THESE}").press("Enter")
        expect(page.locator("#file")).to_have_text(name)
        page.keyboard.press("3")
        expect(page.locator(".tile.saved")).to_have_count(1)
        assert labeller.labels()[name] == "blue"


def test_a_tab_needs_its_own_secret_and_never_sends_or_stores_it(page, start, tmp_path, monkeypatch):
    mine, other = start(), start(store=tmp_path / "other.sqlite")
    opened, requests = queue.Queue(), []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", opened.put)
    page.context.on("request", lambda request: requests.append(request))
    with served(mine, "my-secret") as address, served(other, "other-secret") as other_address:
        with opened_in_browser(address):
            page.goto(opened.get(timeout=60), wait_until="commit")
            expect(page.locator("#picture")).to_be_visible()
        tab = page.context.new_page()
        for wrong in ("", "#my-secret"):
            tab.goto("about:blank")
            tab.goto(other_address.partition("#")[0] + wrong)
            expect(tab.locator("#trouble")).to_contain_text("Open the whole address that `apl label` printed")
            expect(tab.locator("#stage")).to_be_hidden()
        tab.goto(other_address)  # only the fragment changes, so the page is not loaded again
        given = [answer_truly(tab, 2), answer_truly(page, 1)]
        for each in (tab, page):
            saved(each)
            expect(each.locator("#trouble")).to_be_hidden()
        assert [other.labels(), mine.labels()] == given
        sent = [(each.url.partition("#")[0], each.headers, each.post_data) for each in requests]
        assert "-secret" not in str([sent, page.context.storage_state()])
