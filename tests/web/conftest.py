import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

import dynapoll
from dynapoll.web.viewer import Viewer
from tests.conftest import need
from tests.support.browser import launch


@pytest.fixture(scope="module")
def browser():
    """For one module, since Playwright keeps an event loop running on this thread."""
    need(shutil.which("chromium"), "Chromium: apt-get install chromium")
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield browser


@pytest.fixture
def page(browser, isolated):
    """An error in one of its scripts fails the test."""
    errors = []
    with browser.new_context(timezone_id="UTC", locale="en-GB") as context:
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert errors == []


@pytest.fixture
def make_viewer(stack):
    def make(**settings):
        viewer = stack.enter_context(Viewer(dynapoll.load_config(**{"interval": 0.05} | settings)))
        threading.Thread(target=viewer.serve_forever, args=[0.02]).start()
        stack.callback(viewer.shutdown)
        return viewer

    return make
