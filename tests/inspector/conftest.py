"""Headless Chromium, pointed at the inspector of a test's own server."""

import os
import shutil

import pytest
from inspecting import DESKTOP, Inspector
from playwright.sync_api import expect, sync_playwright

from support.server import PATIENCE_SECONDS

NAMES = ["chromium", "chromium-browser", "google-chrome"]
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


# Playwright keeps an event loop running in this thread, so it must stop before other tests start theirs.
@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("WS_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not path:
        pytest.skip("there is no chromium on PATH, and WS_CHROMIUM names none")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def inspect(browser):
    """Opens a server's inspector. A script error, a breach of the page's policy or an outside request fails."""
    context = browser.new_context(viewport=DESKTOP)
    context.set_default_timeout(PATIENCE_SECONDS * 1000)
    opened = []

    def open_page(server) -> Inspector:
        opened.append(Inspector(context.new_page(), server.url))
        return opened[-1]

    yield open_page
    context.close()
    assert not [fault for inspector in opened for fault in inspector.faults]
