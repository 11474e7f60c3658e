"""Serving the page, and working it as a person does: with care, or in haste."""

import contextlib
import re
import subprocess
import sys
import threading
import time

from labelling.colours import CLASSES, truth
from playwright.sync_api import expect

from apl_app.page.api import make_app
from apl_app.page.server import listen, make_server

expect.set_options(timeout=60_000)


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


def ready(page):
    """Wait until the page takes an answer."""
    expect(page.locator("#prompt")).to_have_text(re.compile(r"^(?!Learning|One moment)."))


def burst(page, keys):
    """Press digits or letters 30 ms apart by the events' own clock, however slow this machine is."""
    devtools, start = page.context.new_cdp_session(page), time.time()
    for number, key in enumerate(keys):
        event = {"key": key, "code": f"Digit{key}" if key.isdigit() else f"Key{key.upper()}"}
        for kind in ("keyDown", "keyUp"):
            devtools.send("Input.dispatchKeyEvent", {"type": kind, "timestamp": start + 0.03 * number, **event})


def middle(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def double_tap(page, locator):
    """Two clicks that the browser does not count as a pair, as on some phones."""
    devtools, (x, y), start = page.context.new_cdp_session(page), middle(locator), time.time()
    for delay in (0, 0.2):
        for kind in ("mousePressed", "mouseReleased"):
            event = {"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1, "timestamp": start + delay}
            devtools.send("Input.dispatchMouseEvent", event)


def slow_double_click(page, locator, between):
    """A double click whose second half comes only after `between()`, when the page has moved on."""
    page.mouse.click(*middle(locator))
    between()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


@contextlib.contextmanager
def held(page, pattern):
    """A server that answers these requests only when the block ends."""
    waiting, is_over = [], False
    page.route(pattern, lambda route: route.continue_() if is_over else waiting.append(route))
    yield
    is_over = True
    for route in waiting:
        route.continue_()
