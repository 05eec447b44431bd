"""The HTML report, in a real browser."""

import os
import shutil

import pytest

from moecheck import Case, Report
from tests.recording import NASTY, Kernel, judged, nasty_run, record

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def opened(browser):
    """Opens a run's page offline. It must ask for nothing, and raise nothing."""
    page, trouble = browser.new_page(offline=True), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, trouble.append)
    page.on("request", lambda request: request.url.endswith("/report.html") or trouble.append(request.url))

    def open_page(folder):
        (folder / "report.html").write_text(Report.of(folder, planted=False).html(), encoding="utf-8")
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


def wrong_in_the_tail_or_in_a_slot(p):
    out = Kernel(p)(p)
    if p.hidden % 64:
        out[:, 128:] *= 2
    else:
        out[p.token_slot == 2] *= 2
    return out


def test_a_tail_and_a_slot_stand_out_and_the_table_sorts_and_filters(opened, tmp_path):
    cases = [Case(24, 160, 32, 4, 2), Case(24, 64, 32, 4, 2, ranks=(4,) * 4), Case(8, 64, 32, 4, 2, "float16")]
    page = opened(record(tmp_path, judged(wrong_in_the_tail_or_in_a_slot, cases)))
    hot = page.locator("#map .over title").all_text_contents()
    assert {int(text.split("column ")[1].split("-")[0]) for text in hot} == set(range(128, 160, 2))
    page.click("#cases a:has-text('L=4')")
    assert [text[:2] for text in page.locator("#slots .over title").all_text_contents()] == ["2:"]
    assert page.locator("#scatter circle").count() == 3

    statuses = page.locator("#cases td:first-child")
    assert statuses.all_text_contents() == ["fail", "fail", "pass"]
    page.click("#cases th:has-text('budget used')")
    assert statuses.all_text_contents() == ["pass", "fail", "fail"]
    page.fill("#filter", "fail H=64")
    assert statuses.all_text_contents() == ["fail"]


def test_it_follows_the_systems_theme_and_the_button(opened, tmp_path):
    page = opened(record(tmp_path, []))

    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    assert not is_dark()


def test_outside_text_is_shown_and_not_run(opened, tmp_path):
    page = opened(nasty_run(tmp_path, NASTY))
    assert page.locator("img").count() == 0
    assert NASTY[:50] in page.inner_text("header")
    assert NASTY[:50] in page.inner_text("#cases")
