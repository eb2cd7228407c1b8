"""Opens reports in headless Chromium, in a small window."""

import shutil

import pytest

import trtregions


@pytest.fixture(scope="package")
def browser():
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not executable:
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def show(browser, tmp_path):
    page, problems = browser.new_page(viewport={"width": 1280, "height": 600}), []
    page.set_default_timeout(20_000)
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request))

    def show(result):
        trtregions.save_html(result, tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert problems == []


def assert_fits_a_laptop(page, first_card):
    """The headline, the figures, a card and a row of the table show in 1366x768, unscrolled."""
    page.set_viewport_size({"width": 1366, "height": 768})
    for selector in ("h1", ".figure", f"{first_card} b", ".kernels tbody td"):
        is_seen = """(element) => {
          const { left, top } = element.getBoundingClientRect();
          return element.contains(document.elementFromPoint(left + 3, top + 10));
        }"""
        assert page.locator(selector).first.evaluate(is_seen), selector
