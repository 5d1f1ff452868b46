"""The page, in real Chromium."""

import csv
import os
import re
import shutil
import threading
import time
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.datasets import load_digits

from perdure.model import Model
from perdure.service import Access
from perdure.service.pool import Sampler, SelfTraining
from service.serving import blobs, picture_folder, post, running, text_model

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
MARKUP = '<img src=x onerror="document.title=1"><b>'
RELEASED = Path(__file__).parents[1] / "released"
PHONE = {"width": 360, "height": 700}

pytestmark = [
    pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="No Chromium."),
    pytest.mark.filterwarnings("ignore:Cut texts", "ignore:The encoder does not know the script"),
]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    """Any error in a script, and anything that the page may not load, fails the test."""
    with browser.new_context() as context:
        page, trouble = context.new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and trouble.append(said))
        yield page
    assert trouble == []


@pytest.fixture(autouse=True)
def steady_answers(monkeypatch):
    """Learning from the pool moves them at any moment. test_pool.py covers it."""
    monkeypatch.setattr(SelfTraining, "renew", lambda *_: None)


def visit(page, screen):
    page.get_by_role("navigation").get_by_role("link", name=screen).press("Enter")
    expect(page.locator("nav [aria-current]")).to_have_text(screen)


def shown(page):
    """The id of the item to label, once the page is ready for a key."""
    return page.locator('.label[aria-busy="false"] .stage').get_attribute("data-item")


def press(page, key, typed=""):
    before = shown(page)
    page.keyboard.type(typed)
    page.keyboard.press(key)
    expect(page.locator(".stage")).not_to_have_attribute("data-item", before)
    shown(page)
    return before


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Download {name}").press("Enter")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def settled(page):
    expect(page.locator('[aria-busy="true"]')).to_have_count(0)


def take_back(page, said):
    expect(page.locator(".way-back")).to_contain_text(said)
    page.get_by_role("button", name="Take back").click()
    expect(page.locator(".way-back")).to_have_text("Taken back.")
    settled(page)


def classes(path):
    return Model.load(path).info()["classes"]


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.fixture
def texts(tmp_path):
    lines = [f"{word} {n} {MARKUP}" for word in ("card lost", "money", "cafe") for n in range(9)]
    with (tmp_path / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([line] for line in ["text", *lines])
    return tmp_path / "texts.csv"


def test_texts_by_keyboard_from_no_model(page, path, texts, text_encoder):
    with running(path, pool=texts, encoder=str(text_encoder), new=Model(width=64)) as client:
        page.goto(str(client.base_url))
        expect(page.locator(".stage")).to_contain_text(MARKUP)
        press(page, "Enter", "lost_card")
        press(page, "Enter", MARKUP)
        assert classes(path) == {"lost_card": 1, MARKUP: 1}
        page.keyboard.type("CARD")
        page.keyboard.press("ArrowDown")
        press(page, "Enter")
        assert classes(path) == {"lost_card": 2, MARKUP: 1}
        before = Model.load(path).predict_proba(texts)

        shown(page)
        guess = page.locator('[aria-selected="true"] .name').inner_text()
        page.locator(".stage").click()  # The field loses the focus, and the keys still work.
        accepted, skipped = press(page, "Enter"), press(page, "ArrowRight")
        assert classes(path)[guess] == {"lost_card": 3, MARKUP: 2}[guess]
        waiting = shown(page)
        page.reload()
        assert shown(page) == waiting
        expect(page.locator(".progress")).to_contain_text("4of 27, 1 skipped")
        for item in (skipped, accepted):
            press(page, "ArrowLeft")
            assert shown(page) == item
        assert np.allclose(Model.load(path).predict_proba(texts), before, atol=1e-6)

        expect(page.locator(".recent")).to_contain_text("of the last 2")

        visit(page, "Discover")
        group = page.locator(".group").first
        group.get_by_role("checkbox").first.click()
        ticked = group.get_by_role("checkbox").count() - 1
        page.keyboard.type("card")  # It goes to the field, and is only a part of a class's name.
        group.get_by_role("button", name="Teach").click()
        expect(group).to_contain_text(f"Taught {ticked} items as card")
        assert classes(path) == {"lost_card": 2, MARKUP: 1, "card": ticked}
        group.get_by_role("button", name="Take back").click()
        expect(group.get_by_role("combobox")).to_be_focused()
        assert np.allclose(Model.load(path).predict_proba(texts), before, atol=1e-6)
        group.get_by_role("combobox").fill("found")
        page.keyboard.press("Enter")
        expect(group).to_contain_text("as found")
        expect(page.locator("#totals")).to_contain_text("3 classes")
        assert classes(path)["found"] == ticked

        visit(page, "Try")
        page.keyboard.type("where is the cafe")
        expect(page.locator(".verdict .figure")).to_have_text(
            Model.load(path).predict(["where is the cafe"])
        )
        expect(page.locator(".novelty")).to_contain_text(re.compile(r"[01]\.\d\d"))
        page.keyboard.press("Tab")
        taught = classes(path)
        page.keyboard.type("cafe\n")
        expect(page.locator("#totals")).to_contain_text("4 classes")
        take_back(page, "Taught as cafe")
        page.get_by_label("Text").fill(client.get("/pool/labels").json()["items"][0]["text"])
        page.get_by_role("combobox").fill("other")
        page.keyboard.press("Enter")
        take_back(page, "Taught as other")  # That text had a label, which it gets back.
        assert classes(path) == taught

        visit(page, "Classes")
        page.get_by_label("Rename lost_card").press("Enter")
        page.keyboard.type("card\n")
        page.get_by_label("Pool card").press("Enter")
        page.get_by_role("dialog").get_by_role("combobox").select_option("found")
        page.get_by_role("dialog").get_by_role("button", name="Pool").press("Enter")
        take_back(page, "Pooled card into found")
        assert classes(path) == {"card": 2, MARKUP: 1, "found": ticked}
        page.get_by_label("Pool card").press("Enter")
        page.get_by_role("dialog").get_by_role("combobox").select_option("found")
        page.get_by_role("dialog").get_by_role("button", name="Pool").press("Enter")
        expect(page.locator("#totals")).to_contain_text("2 classes")
        page.get_by_label(f"Drop {MARKUP}").press("Enter")
        page.get_by_role("dialog").get_by_role("button", name="Drop").press("Enter")
        expect(page.locator(".classes").first).to_contain_text(f"Dropped: {MARKUP}")
        assert classes(path) == {"found": ticked + 2}
        labels = [row["label"] for row in downloaded(page, "labels")]
        assert labels == ["found", MARKUP, *["found"] * (ticked + 1)]
        assert len(downloaded(page, "predictions")) == 27
        take_back(page, "Dropped")
        assert classes(path) == {"found": ticked + 2, MARKUP: 1}
        visit(page, "Review")
        expect(page.locator(".labelled > li").last).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
        expect(page).to_have_title("m.perdure · Perdure")


def test_pictures_on_a_phone(page, path, tmp_path, picture_encoder):
    pool = picture_folder(tmp_path / "pool")
    for picture in list(pool.iterdir()):
        (folder := tmp_path / "held" / picture.stem[:-1]).mkdir(parents=True, exist_ok=True)
        shutil.copy(picture, folder)
    page.set_viewport_size(PHONE)
    options = {"encoder": str(picture_encoder), "new": Model(width=64), "check": tmp_path / "held"}
    with running(path, pool=pool, **options) as client:
        page.goto(str(client.base_url))
        for _ in range(5):
            before = shown(page)
            expect(page.locator(".stage img")).to_have_js_property("naturalWidth", 32)
            page.get_by_role("combobox").fill(page.locator(".stage img").get_attribute("alt")[:-5])
            page.get_by_role("button", name="Accept").click()
            expect(page.locator(".stage")).not_to_have_attribute("data-item", before)
        assert_fits(page)

        visit(page, "Discover")
        group = page.locator(".group").first
        colour = group.locator("img").first.get_attribute("alt")[:-5]
        for stray in group.locator(f'label:not(:has([alt^="{colour}"]))').all():
            stray.click()
        group.get_by_role("combobox").fill(colour)
        assert_fits(page)
        group.get_by_role("button", name="Teach").click()
        expect(group).to_contain_text(f"as {colour}")

        visit(page, "Try")
        page.get_by_label("Picture").set_input_files(pool / "red0.png")
        guess = Model.load(path).predict([pool / "red0.png"])
        expect(page.locator(".verdict .figure")).to_have_text(guess)
        expect(page.locator(".regions i")).to_have_count(16)
        assert_fits(page)
        files = page.evaluate_handle(
            """bytes => {
                const transfer = new DataTransfer();
                transfer.items.add(new File([new Uint8Array(bytes)], "x.png", {type: "image/png"}));
                return transfer;
            }""",
            list(b"no picture"),
        )
        page.locator(".drop").dispatch_event("drop", {"dataTransfer": files})
        expect(page.locator(".verdict")).to_contain_text("cannot be used")

        visit(page, "Classes")
        right = np.array(Model.load(path).predict(files := sorted(pool.iterdir()))) == [
            file.stem[:-1] for file in files
        ]
        expect(page.locator(".held-out .figure")).to_contain_text(f"{right.mean():.1%}")
        assert_fits(page)
        labels = downloaded(page, "labels")
        assert all(row["path"].startswith("pool/" + row["label"]) for row in labels)
        paths = {row["path"] for row in downloaded(page, "predictions")}
        assert {row["path"] for row in labels} < paths == {f"pool/{file.name}" for file in files}
        for screen, part in (("Review", ".labelled img"), ("Metrics", ".chart")):
            visit(page, screen)
            expect(page.locator(part).first).to_be_visible()
            assert_fits(page)


def test_progress_then_a_lost_server_then_a_token(page, numbers, tmp_path, monkeypatch):
    np.savez(pool := tmp_path / "pool.npz", x=blobs(30, 4)[0])
    go_on, rescore = threading.Event(), Sampler.rescore
    monkeypatch.setattr(Sampler, "rescore", lambda self: go_on.wait(60) and rescore(self))
    with running(numbers, pool=pool) as client:
        page.goto(str(client.base_url))
        expect(page.get_by_role("progressbar")).to_be_visible()
        go_on.set()
        press(page, "Enter")
        shown(page)
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    token = "sixteen-letters-or-more"
    with running(numbers, client.base_url.port, pool=pool, access=Access(token=token)):
        page.get_by_label("Token", exact=True).fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("#totals")).to_contain_text("32 examples")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_a_table_has_a_form(page, path, tmp_path):
    (pool := tmp_path / "fruit.csv").write_text("size,skin\n1,soft\n2,soft\n8,hard\n9,hard\n")
    with running(path, pool=pool) as client:
        page.goto(str(client.base_url))
        elsewhere = shown(page)  # Someone else skips it, and takes that back.
        post(client, "/pool/label", items=[elsewhere], labels=None)
        expect(page.locator(".stage")).not_to_have_attribute("data-item", elsewhere)
        post(client, "/pool/reopen", items=[elsewhere])
        expect(page.locator(".next li")).to_have_count(3)
        for _ in range(4):
            shown(page)
            press(page, "Enter", "plum" if "soft" in page.inner_text(".stage") else "melon")
        expect(page.get_by_text("Every item has been labelled")).to_be_visible()
        page.keyboard.press("Enter")
        shown(page)
        assert classes(path) == {"plum": 2, "melon": 2}
        visit(page, "Try")
        page.get_by_label("size").fill("8.5")
        page.get_by_label("skin").fill("hard")
        expect(page.locator(".verdict .figure")).to_have_text("melon")
        expect(page.locator(".why .options li")).to_have_count(2)


def test_several_labels_are_joined_by_bars(page, path, tmp_path):
    np.savez(pool := tmp_path / "pool.npz", x=blobs(6)[0])
    with running(path, pool=pool, multi_label=True) as client:
        page.goto(str(client.base_url))
        for typed in ("red | round", "round|", "Red|tall"):
            press(page, "Enter", typed)
        visit(page, "Review")
        expect(page.locator(".given b")).to_have_text(["red | tall", "round", "red | round"])
        page.get_by_role("button", name="Change").last.click()
        page.keyboard.type("tall\n")
        take_back(page, "Changed red | round to tall")
    assert classes(path) == {"red": 2, "round": 2, "tall": 1}


def test_no_key_is_lost_while_labels_are_saved(page, path, tmp_path):
    np.savez(pool := tmp_path / "pool.npz", x=blobs(30, 4)[0])
    with running(path, pool=pool) as client:
        page.goto(str(client.base_url))
        shown(page)
        held = []
        # A route that expired would let the held request go.
        page.route("**/pool/label", lambda one: one.continue_() if held else held.append(one))
        page.keyboard.type("a\n\nb\n")
        for key in ["ArrowRight", "ArrowRight", "ArrowLeft", *["Enter"] * 9]:
            page.keyboard.press(key)
        assert not path.exists()
        held[0].continue_()
        expect(page.locator(".progress")).to_contain_text("12of 30, 1 skipped")
        visit(page, "Classes")
        assert [row["label"] for row in downloaded(page, "labels")][:3] == ["a", "a", "b"]


def test_labels_are_reviewed_and_the_held_out_names_offered(page, path, tmp_path):
    x, labels = blobs(60, 4)
    np.savez(pool := tmp_path / "pool.npz", x=x[:30])
    np.savez(held := tmp_path / "held.npz", x=x[30:], y=[f"class {one}" for one in labels[30:]])
    with running(path, pool=pool, check=held, new=Model(width=32)) as client:
        page.goto(str(client.base_url))
        expect(page.get_by_role("option")).to_have_text(
            [f"Held-out classclass {x}↵" for x in "abc"]
        )
        page.keyboard.press("Enter")  # There is no guess to accept.
        for source, count in (("ana", 8), ("bo", 4)):
            page.get_by_label("Labelling as").fill(source)
            page.keyboard.press("Enter")
            for _ in range(count):
                shown(page)
                press(page, "Enter", labels[int(page.inner_text(".stage dd"))])
        taught = classes(path)

        visit(page, "Review")
        rows = page.locator(".labelled > li")
        expect(rows.locator("small")).to_contain_text(["bo · "] * 4 + ["ana · "] * 8)
        first = rows.last.locator("b").inner_text()
        rows.last.get_by_role("button", name="Change").click()
        page.keyboard.type("odd one\n")
        expect(rows.first.locator("b")).to_have_text("odd one")
        assert classes(path) == taught | {first: taught[first] - 1, "odd one": 1}
        page.keyboard.type("ONE odd")
        expect(rows).to_have_count(1)
        rows.get_by_role("button", name="Remove").click()
        expect(rows).to_have_count(0)
        assert "odd one" not in classes(path)
        take_back(page, "Removed odd one")
        expect(rows).to_have_count(1)
        page.get_by_label("Find a label").fill("")

        page.get_by_label("Day").fill("2001-02-03")
        expect(page.locator(".review")).to_contain_text("No label fits")
        page.get_by_label("Day").fill(date.today().isoformat())
        page.get_by_label("Source").select_option("bo")
        page.get_by_role("button", name="Remove 5 labels").click()
        page.get_by_role("dialog").get_by_role("button", name="Remove").click()
        expect(page.locator("#totals")).to_contain_text("7 examples")
        take_back(page, "Removed 5 labels")
        expect(rows).to_have_count(5)

        visit(page, "Classes")
        expect(page.locator(".held-out .figure")).to_contain_text("0.0%")
        expect(page.locator(".lacking .name")).to_have_text(["class a", "class b", "class c"])
        page.get_by_label("Use the name class b").click()
        page.get_by_role("dialog").get_by_role("combobox").select_option("b")
        page.get_by_role("dialog").get_by_role("button", name="Rename").click()
        expect(page.locator(".lacking .name")).to_have_text(["class a", "class c"])
        expect(page.locator(".held-out .figure")).to_contain_text(re.compile(r"^[23]\d"))

        post(client, "/guess", inputs=x[:3].tolist())
        post(client, "/predict", inputs=x[:7].tolist())
        assert sum(minute["answers"] for minute in client.get("/timeline").json()["minutes"]) == 7
        visit(page, "Metrics")
        titles = ["Answers", "Unknown", "Novelty", "Latency", "Labels", "Feedback", "Accuracy"]
        expect(page.locator(".charts h2")).to_contain_text(titles)
        assert "NaN" not in page.inner_html(".charts")

        now = time.time() // 60 * 60
        minute = {
            "answers": 8,
            "unknown": 2,
            "labels": 0,
            "agreed": 0,
            "teacher": 6,
            "agreement": 1,
        }
        minutes = [
            minute | {"time": now - 120},
            minute | {"time": now, "teacher": 2, "agreement": 0.9},
        ]
        page.route(
            "**/timeline",
            lambda one: one.fulfill(json={"minutes": minutes, "checks": [], "sources": []}),
        )
        page.reload()
        for title, figure in (("Unknown", "25%"), ("locally", "75%"), ("with the teacher", "90%")):
            card = page.locator(".charts .card", has=page.get_by_role("heading", name=title))
            expect(card.locator(".figure")).to_contain_text(figure)
            expect(card.locator(".curve")).to_have_attribute("d", re.compile("^M[^L]+L[^L]+$"))


def test_a_releases_labels_carry_over_and_an_example_is_corrected_from_an_answer(page, tmp_path):
    folder = shutil.copytree(RELEASED / "served", tmp_path / "served")
    path, pool, reading = (
        folder / "model.perdure",
        folder / "pool.csv",
        {"encoder": str(RELEASED / "data" / "text-encoder")},
    )
    with running(path, pool=pool, **reading) as client:
        page.goto(str(client.base_url))
        expect(page.locator(".progress")).to_contain_text("3of 8, 1 skipped")
        visit(page, "Review")
        expect(page.locator(".given > :first-child")).to_have_text(
            ["funds", "coffee_shop", "coffee_shop", "Skipped"]
        )
        expect(page.locator(".given small").first).to_contain_text("the page · ")

        visit(page, "Try")
        page.keyboard.type(text := "😀 where is the cafe")
        (why,) = Model.load(path).explain([text], examples=pool, **reading)
        expect(page.locator(".why h2").first).to_have_text(f"Why {why.best}, and not {why.rival}")
        expect(page.locator(".words")).to_have_text(text)
        expect(page.locator(".words mark")).to_have_text(text.split())
        example = page.locator(".why .labelled > li").first
        expect(example.locator(".item")).to_have_text(why.examples[0].cells[0])
        example.get_by_role("button", name="Change").click()
        page.keyboard.type("funds\n")
        expect(page.locator(".way-back")).to_contain_text("Changed coffee_shop to funds")
    (row,) = Model.load(path).labels(list(why.examples[0].cells), **reading)
    assert (row.label, row.replaced) == ("funds", "coffee_shop")


def test_a_clean_digit_is_familiar(page, path, tmp_path):
    digits = load_digits()
    model = Model(scaling="rows", width=256)
    model.learn(digits.data[::7] / 16, digits.target[::7])  # From all the writers.
    model.save(path)
    np.savez(pool := tmp_path / "pool.npz", x=digits.data[300:330] / 16)

    def arc(x, y, across, up, start, stop):
        turns = np.radians(np.linspace(start, stop, 9))
        return list(zip(x + across * np.cos(turns), y - up * np.sin(turns), strict=True))

    drawings = {
        "0": [arc(50, 50, 26, 40, 90, 450)],
        "1": [[(50, 10), (50, 90)]],
        "2": [[*arc(50, 30, 24, 20, 170, -40), (25, 90), (78, 90)]],
        "3": [arc(48, 30, 24, 20, 150, -90) + arc(48, 70, 26, 20, 90, -150)],
        "4": [[(55, 10), (22, 62), (80, 62)], [(62, 30), (62, 90)]],
    }
    with running(path, pool=pool, pixels=(8, 8, 1)) as client:
        page.goto(str(client.base_url))
        expect(page.locator(".stage canvas")).to_have_js_property("height", 8)
        visit(page, "Try")
        expect(page.locator(".pad")).to_contain_text("Draw one digit")
        box = page.get_by_label("Drawing pad").bounding_box()
        for digit, strokes in drawings.items():
            page.get_by_role("button", name="Clear").click()
            for stroke in strokes:
                for at, (x, y) in enumerate(stroke):
                    page.mouse.move(box["x"] + 2 * x + 20, box["y"] + 2 * y + 50)
                    at or page.mouse.down()
                page.mouse.up()
            expect(page.locator(".verdict .figure")).to_have_text(digit)
            expect(page.locator(".novelty")).to_contain_text("Like what it was taught")


def test_read_only_offers_no_way_to_teach(page, path, text_encoder):
    with running(text_model(path, text_encoder), read_only=True) as client:
        page.goto(str(client.base_url))
        page.get_by_label("Text").fill("my card is lost")
        expect(page.locator(".verdict li")).to_have_count(2)
        expect(page.get_by_role("combobox")).to_be_hidden()
        visit(page, "Label")
        expect(page.locator("main")).to_contain_text("read-only")
        visit(page, "Classes")
        expect(page.locator(".classes li")).to_have_count(2)
        expect(page.get_by_role("button")).to_have_count(0)
