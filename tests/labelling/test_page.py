"""The page in headless Chromium, with quick and doubled input and a slow server."""

import csv
import queue
import threading
import webbrowser

import numpy as np
import pytest
from commands import apl
from labelling.colours import CLASSES, swatch, truth
from labelling.driving import (
    answer_truly,
    asked,
    burst,
    command,
    double_tap,
    held,
    in_a_thread,
    ready,
    saved,
    served,
    slow_double_click,
)
from playwright.sync_api import expect
from support import made_up_bank

from apl_app.page.address import opened_in_browser
from apl_gym.data.junk import NONE_OF_THESE
from apl_gym.labelling.accuracy import Accuracy


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        faults = []
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield context.new_page()
    assert faults == []


def test_label_two_batches_kill_resume_and_export(page, start, photos, tiny_clip, tmp_path, monkeypatch):
    start(backbone=tiny_clip, store=tmp_path / "other.sqlite").ask()  # fills the cache: a server then starts sooner
    words = (photos, "--classes", "red,green,blue", "--backbone", tiny_clip, "--query-size", 4)
    with command(*words, "--port", 0) as address:
        page.goto(address)
        given = answer_truly(page, 9)
        saved(page)
        asked(page)  # its picture has come
    given |= answer_truly(page, 1)
    expect(page.locator("#saving")).to_have_text("1 not saved")
    expect(page.locator(".tile.saved")).to_have_count(1)
    next_image = page.locator("#file").text_content()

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
        for keys in ("/brulee\n", "/<scr\t2\n", "/sea lion\n\v", "n", "s"):
            names.append(asked(page))
            expect(page.locator(".choice")).to_have_count(10)
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            search, *later = keys.split("\t")
            page.keyboard.type(search.rstrip("\v"))
            if search.endswith("\v"):  # a new class is chosen, and then confirmed
                for key in ("ArrowDown", "Enter", "1"):
                    page.keyboard.press(key)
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

        page.get_by_title("Look through green").click()
        expect(page.locator("#grid-note")).to_contain_text("images, the latest first")
        ready(page)
        page.keyboard.press("Control+a")
        page.keyboard.type(" \n")  # neither is a second look at a label
        page.keyboard.press("r")
        expect(page.locator("#prompt")).to_have_text("Is this really “green”?")
        assert asked(page) == "red-3.png"
        page.keyboard.press("s")
        saved(page)
        assert labeller.labels()["red-3.png"] == "green"
        ready(page)
        page.keyboard.press("1")
        expect(page.locator("#batch-note")).to_have_text("1 of 1 checked")
        assert labeller.labels()["red-3.png"] == "red"

        page.get_by_title(f"Look through {NONE_OF_THESE}").press("Enter")
        expect(page.locator("#file")).to_have_text(name)
        ready(page)
        page.keyboard.press("3")
        expect(page.locator(".cell.corrected")).to_have_text("blue")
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


def test_doubled_held_and_early_input_answers_no_second_image(page, start):
    labeller = start([*CLASSES, "pink", "grey", "brown"], query_size=6)
    with served(labeller) as address:
        page.goto(address)
        given = {asked(page): "red"}
        slow_double_click(page, page.locator(".choice").first, lambda: asked(page))
        given[asked(page)] = "green"
        burst(page, "2231")
        expect(page.locator("#toast")).to_contain_text("not counted")
        given[asked(page)] = "blue"
        page.keyboard.down("3")
        asked(page)
        page.keyboard.down("3")  # the keyboard repeats it
        page.keyboard.up("3")
        name = asked(page)
        for typed in ("nuns1", "navy", "snow", "rat"):  # names, typed without the slash
            page.keyboard.press("Escape")
            burst(page, typed)
            assert (asked(page), page.locator("#new-class:focus").count()) == (name, 0)
        saved(page)
        assert (labeller.labels(), labeller.progress().skipped) == (given, 0)

        double_tap(page, page.locator("#undo"))
        given.popitem()
        saved(page)
        page.keyboard.press("Escape")
        for _ in range(3):
            page.keyboard.down("z")
        page.keyboard.up("z")
        given.popitem()
        expect(page.locator(".tile.open")).to_have_count(5)
        saved(page)
        assert labeller.labels() == given

        slow_double_click(
            page, page.get_by_title("Remove pink"), lambda: expect(page.locator(".count")).to_have_count(5)
        )
        saved(page)
        assert labeller.classes == (*CLASSES, "grey", "brown")


def test_with_a_slow_server_a_key_answers_only_the_image_that_it_was_meant_for(page, start):
    labeller = start(query_size=2)
    with served(labeller) as address:
        with held(page, "**/images/*"):
            page.goto(address, wait_until="commit")
            expect(page.locator("#file")).to_contain_text(".png")
            page.keyboard.press("1")
        given = {}
        for _ in range(2):  # within a batch, and at its end
            given[name := asked(page)] = "blue"
            with held(page, "**/api/answer"):
                page.keyboard.type("1z3")
                expect(page.locator("#saving")).to_have_text("Saving…")
                if len(given) == 2:
                    page.keyboard.press("2")  # there is no next image yet
            saved(page)
            assert labeller.labels() == given

        asked(page)
        page.keyboard.press("z")  # back into the last batch
        assert asked(page) == name
        saved(page)
        page.reload()
        asked(page)
        with held(page, "**/api/undo"):  # an answer from before the reload: where it leads is not known yet
            page.keyboard.type("z1")
        assert asked(page) == next(iter(given))
        assert labeller.labels() == {}

        page.keyboard.type("/gree")
        labeller.tell(asked(page), "blue")  # as from another tab
        expect(page.locator("#prompt")).to_have_text("Labelled “blue”")
        page.keyboard.press("Enter")
        expect(page.locator("#toast")).to_contain_text("changed meanwhile")
        assert list(labeller.labels().values()) == ["blue"]


CARS = [f"Chevrolet Silverado 1500 Classic Extended Cab {year}" for year in (2007, 2012)]
SEARCHES = {
    "malbu": "Chevrolet Malibu",
    "mailbu": "Chevrolet Malibu",
    "pasture": "Pasture Land",
    "pastureland": "Pasture Land",
    "silverdo 2012": CARS[1],
    "lake": "SeaLake",
    "RED": "red",
    "silverado": None,  # two fit as well
    "silverado 2011": None,
    "bat": None,
    "ant": None,
    "house": None,
}


def test_search_forgives_slips_and_a_class_is_made_only_on_purpose(page, start):
    classes = ["red", "red fox", "Chevrolet Malibu", "Pasture Land", *CARS, "SeaLake", "cat", "elephant", "mouse"]
    labeller = start(classes, query_size=6)
    with served(labeller) as address:
        page.goto(address)
        given = {asked(page): "Chevrolet Malibu"}
        page.keyboard.type("/malbu\n")
        asked(page)
        for typed, meant in SEARCHES.items():
            page.locator("#search").fill(typed)
            assert page.locator('.choice[aria-selected="true"] .name').all_text_contents() == ([meant] if meant else [])
        page.keyboard.type("\n\n")
        page.keyboard.press("Escape")
        page.keyboard.type("apasture\n\n")
        expect(page.locator("#ask")).to_contain_text("You already have “Pasture Land”")
        page.keyboard.press("Escape")
        saved(page)
        assert (labeller.labels(), list(labeller.classes)) == (given, classes)

        page.keyboard.type("aCloud, Snow\n")
        page.get_by_text("Add 2 classes").click()
        expect(page.locator(".count")).to_have_count(12)
        assert labeller.classes[10:] == ("Cloud", "Snow")
        assert page.locator(".choice .name").all_text_contents() == [*classes, "Cloud", "Snow"]
        given[asked(page)] = CARS[1]
        page.keyboard.press("6")
        saved(page)
        assert labeller.labels() == given

        page.set_viewport_size({"width": 360, "height": 740})
        is_cut = "e => e.scrollWidth > e.clientWidth + 1 || e.scrollHeight > e.clientHeight + 2"
        assert page.locator(".name, .tile span").evaluate_all(f"all => all.filter({is_cut}).length") == 0


def test_the_grid_answers_many_at_once_and_only_those_that_were_seen(page, start, photos):
    size = 3000
    names = np.array([f"{row}/../red-0.png" for row in range(size)])  # one file serves for all
    pool = made_up_bank().pool[np.arange(size) % 120] + np.random.default_rng(0).normal(0, 0.01, (size, 1))
    bank = made_up_bank(pool=pool.astype(np.float32), pool_names=names, pool_views=None, pool_labels=None)
    labeller = start(["thing 0", "thing 1"], bank, images=photos, learner="residual")
    order = [each.path for each in labeller.predictions_by_class()["thing 0"]]

    def cell(place):
        found = page.get_by_title(order[place], exact=True)
        expect(found.locator("img")).to_have_js_property("naturalWidth", 16)
        return found

    def answers(places, label="thing 0"):
        return {order[place]: label for place in places}

    page.set_viewport_size({"width": 800, "height": 600})  # four columns
    with served(labeller) as address:
        page.goto(address)
        asked(page)
        page.keyboard.press("p")
        expect(page.locator("#grid-note")).to_have_text(f"{len(order):,} images, the surest first")
        cell(1).dblclick()
        page.keyboard.press("2")
        ready(page)
        for place in range(6):
            cell(place)
        cell(0).click()
        cell(5).click(modifiers=["Shift"])
        expect(page.locator("#prompt")).to_have_text("Are all 5 “thing 0”?")
        labeller.tell(order[3], NONE_OF_THESE)  # as from another tab
        burst(page, "11")
        expect(page.locator(".cell.saved")).to_have_count(4)
        others = answers([1], "thing 1") | answers([3], NONE_OF_THESE)
        assert labeller.labels() == others | answers([0, 2, 4, 5])
        expect(cell(3)).to_contain_text(NONE_OF_THESE)

        with held(page, "**/api/undo"):
            page.keyboard.type("z")
            expect(page.locator("#prompt")).to_have_text("Are all 5 “thing 0”?")
        saved(page)
        assert labeller.labels() == others

        page.keyboard.press("Escape")
        page.locator("#grid").evaluate("grid => (grid.scrollTop = grid.scrollHeight)")
        cell(-1).click(modifiers=["Shift"])
        expect(page.locator("#toast")).to_contain_text("have not been on the screen")
        assert page.locator(".cell").count() < 50
        page.keyboard.press("Enter")
        saved(page)
        places = {order.index(name) for name in labeller.labels()}
        assert len(order) - 1 in places
        assert all(place < 20 or place >= len(order) - 20 for place in places)


def test_the_estimate_the_embedding_and_a_guess_of_junk_are_shown(page, start, monkeypatch):
    labeller = start()
    by_class = {"red": Accuracy(estimate=0.7, low=0.5, high=0.9, images=9, answers=3)}
    history = [
        Accuracy(estimate=share, low=share - 0.06, high=share + 0.04, answers=count, images=30, by_class=by_class)
        for count, share in ((20, 0.6), (40, 0.8), (80, 0.87))
    ]
    monkeypatch.setattr(labeller, "accuracy_history", lambda: history)
    labeller.questions.add_batch({labeller.find("red-0.png"): ((NONE_OF_THESE, 0.8), ("red", 0.2))})
    labeller.predictions()
    monkeypatch.setattr(type(labeller.embeddings), "ready", 30)
    with served(labeller) as address:
        page.goto(address)
        for text in ("87% probably 81% to 91%", "Up 7 points over the last 40", "80 answers", "30 of 36 images"):
            expect(page.locator("#figures")).to_contain_text(text)
        expect(page.locator("#prompt")).to_have_text("Is this “none of these”?")
        page.keyboard.press("Enter")
        saved(page)
        assert labeller.labels() == {"red-0.png": NONE_OF_THESE}
        page.get_by_text("See it by class").click()
        expect(page.get_by_title("Look through red").locator(".accuracy")).to_have_text("70%50–90")
        expect(page.locator("#counts")).to_contain_text(NONE_OF_THESE)

        history[-1] = Accuracy(estimate=0.8, low=0.5, high=1, answers=80, images=5)
        labeller.tell_many(list(labeller.collection.ids)[5:], "red")
        page.reload()
        expect(page.locator("#advice")).to_contain_text("So few images are left")


def test_the_page_says_that_it_waits_for_images_and_that_embedding_has_failed(page, start, model, monkeypatch):
    may_fail, encode = threading.Event(), model.encode_images

    def encode_four(batch):
        if model.images >= 4 and may_fail.wait(60):
            raise MemoryError("No room.")
        return encode(batch)

    monkeypatch.setattr(model, "encode_images", encode_four)
    monkeypatch.setattr("apl_agents.labeller._LEAST_CANDIDATES", 4)
    labeller = start(background=True, learner="residual")
    for question in labeller.ask():
        labeller.tell(question, truth(question.name))

    def shows(element, text):
        page.evaluate("dispatchEvent(new Event('focus'))")  # it then looks at once
        expect(page.locator(element)).to_contain_text(text)

    with served(labeller) as address, pytest.warns(UserWarning, match="Embedding has stopped"):  # noqa: PT031
        with page.expect_request("**/api/batch"):
            page.goto(address)
        shows("#empty", "Waiting until more images are ready")
        may_fail.set()
        shows("#empty", "No room. Your answers are saved. Stop the command and run it again")
        shows("#embedding.failed", "4 of 36 images are ready. Embedding has stopped with 32 images to go")
        shows("#advice", "Every image that is ready has an answer.")
