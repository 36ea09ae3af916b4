import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        # It is to reach nothing but the page under test.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline])


@pytest.fixture
def page(browser):
    """Fails the test if a script fails. `page.requested` has the addresses that it asked for."""
    opened = browser.new_page(viewport={"width": 1280, "height": 800})
    opened.set_default_timeout(120_000)
    errors, opened.requested = [], []
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("console", lambda said: "Content Security" in said.text and errors.append(said.text))
    opened.on("request", lambda request: opened.requested.append(request.url))
    yield opened
    opened.close()
    assert not errors


@pytest.fixture
def screenshot(page):
    """Saves the page, light and dark, in the folder that SCREENSHOTS names, if any."""

    def save(name):
        for scheme in ("light", "dark") if "SCREENSHOTS" in os.environ else ():
            page.emulate_media(color_scheme=scheme)
            path = Path(os.environ["SCREENSHOTS"], f"{name}-{scheme}.png")
            page.screenshot(path=path, full_page=True)

    return save
