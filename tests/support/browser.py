"""A page in Chromium that may neither fetch anything nor complain."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def watched_page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        page, troubles = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: request.url.startswith("file:") or troubles.append(request.url))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(error))
        yield page
        assert not troubles
