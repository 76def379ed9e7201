import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.oracles.required import missing
from tests.support.scripted import scripted_runtime, serving

WAIT_MS = 60_000  # only a failing test waits this long
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    # No name is ever looked up. This one stands for a stranger's, pointed at this machine.
    "--host-resolver-rules=MAP rebound.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="package")  # Playwright's event loop would break other folders' asyncio.run
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        missing("needs chromium on PATH")
    expect.set_options(timeout=WAIT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as launched,
    ):
        yield launched


@pytest.fixture
def tab(browser):
    """A blank tab, which fails the test if a script in it throws."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(WAIT_MS)
        opened, errors = context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert not errors


@pytest.fixture(scope="package")
def scripted():
    runtime, backend = scripted_runtime(context=8192)
    with closing(runtime), serving(runtime, keep_alive_seconds=0.1) as url:
        yield url, runtime, backend


@pytest.fixture
def url(scripted):
    return scripted[0]


@pytest.fixture
def runtime(scripted):
    return scripted[1]


@pytest.fixture
def model(scripted):
    scripted[2].say("")
    return scripted[2]


@pytest.fixture
def page(tab, url):
    tab.goto(url)
    expect(tab.locator("#model")).to_have_value("scripted")
    return tab
