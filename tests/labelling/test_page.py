"""`sbmtl label` in its own process, with Chromium at the keyboard."""

import csv
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from sbmtl_jax.cli.main import main
from tests import tiny

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
NAMES = {"class0": "<img src=x>", "class1": "=1+1", "class2": "é猫"}
expect.set_options(timeout=120_000)


@pytest.fixture
def server(photos, anyway_file):
    process = tiny.start("label", photos, f"--model={anyway_file}", "--nobrowser")
    yield process
    process.kill()
    process.communicate()


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=CHROMIUM).new_context()
        context.set_default_timeout(120_000)
        yield context


def label_by_keyboard(page):
    expect(page.locator("#file")).to_be_visible()
    shown = page.locator("#file").inner_text()
    page.keyboard.press("n")
    page.keyboard.insert_text(NAMES[shown[:6]])
    page.keyboard.press("Enter")
    expect(page.locator("#file")).not_to_have_text(shown)


def test_a_folder_is_sorted_by_keyboard_and_a_kill_loses_nothing(server, browser, photos, capsys):
    def saved():
        text = photos.with_name("photos.labels.csv").read_text(encoding="utf-8")
        return list(csv.DictReader(text.splitlines()))

    def until(count, where):
        expect(where.locator("#counts")).to_contain_text(f"{count} labelled")
        assert sum(bool(row["label"]) for row in saved()) == count

    address, page, errors = server.stdout.readline().split()[1], browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda x: x.url.startswith(address) or errors.append(x.url))
    page.goto(address)
    expect(page.locator("#counts")).to_contain_text("60 left")
    for _ in range(7):
        label_by_keyboard(page)
    until(7, page)
    assert set(page.locator("#classes b").all_inner_texts()) == set(NAMES.values())
    page.reload()
    expect(page.locator("#file")).to_be_visible()
    page.keyboard.press("u")
    until(6, page)
    page.keyboard.press("z")
    expect(page.locator("#zoom-nearest figure")).to_have_count(5)
    page.keyboard.press("Escape")
    assert main(["label", str(photos)]) == 2 and "Another run" in capsys.readouterr().err

    second = browser.new_page()
    second.goto(address)
    until(6, second)
    second.keyboard.press("t")
    expect(second.locator("#single-note")).to_contain_text("Random")
    label_by_keyboard(second)
    until(7, page)
    expect(page.locator("#interval")).to_contain_text("errors")

    page.keyboard.press("c")
    expect(page.locator("#grid small").first).to_contain_text("%")
    for key in ("Shift+ArrowRight", "Enter"):
        page.keyboard.press(key)
    until(9, page)
    page.locator("#grid figure").first.click()
    page.locator("#classes button").nth(1).click()
    until(10, page)
    page.keyboard.press("r")
    page.keyboard.insert_text("renamed")
    held = []
    page.route("**/images/guessed?*", lambda route: held.append(route))
    with page.expect_request("**/images/guessed?*"):
        page.keyboard.press("Enter")
    expect(page.locator("#classes b").first).to_have_text("renamed")

    # The renamed class's images arrive late, and must not take the view back.
    page.keyboard.press("f")
    expect(page.locator("#strict")).to_be_focused()
    with page.expect_request_finished(lambda request: "images/guessed" in request.url):
        held[0].continue_()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#written")).to_contain_text("photos.sorted")
    assert len(list(photos.with_name("photos.sorted").glob("*/*/*.png"))) == 60

    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2 and not errors
    server.kill()
    expect(page.locator("#alert")).to_contain_text("has stopped")
    assert [row["how"] for row in saved()].count("audit") == 1 and len(saved()) == 10
