"""These tests need JupyterLab and Chromium. scripts/test-browser.sh installs both, and runs them."""

import os
import shutil
from pathlib import Path

import pytest

from tests.kernel import PATIENCE

collect_ignore_glob = [] if os.environ.get("NBGPU_TEST_BROWSER") else ["*.py"]

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    from tests.browser.lab import Server

    server = Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.close()


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install Chromium, or set CHROMIUM to its path."
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # As root, Chromium refuses its sandbox.
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=FLAGS, chromium_sandbox=not is_root
        )
        yield browser
        browser.close()


@pytest.fixture
def lab(browser, server, tmp_path, request):
    """A tab of JupyterLab. Its screenshots go to NBGPU_SCREENSHOTS, if that names a folder."""
    from tests.browser.lab import Lab

    scale = 1.5 if "NBGPU_SCREENSHOTS" in os.environ else 1
    page = browser.new_page(viewport={"width": 1000, "height": 1000}, device_scale_factor=scale)
    page.set_default_timeout(PATIENCE * 1000)
    lab = Lab(page, server, Path(os.environ.get("NBGPU_SCREENSHOTS", tmp_path)))
    yield lab
    lab.photograph(request.node.name)
    lab.close()


@pytest.fixture
def release(lab):
    """Ends a cell's `wait_for(name)`."""
    return lambda name: (lab.server.folder / name).touch()
