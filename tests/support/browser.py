"""The browser, and the steps that the tests in tests/e2e/admin share."""

import shutil
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import sync_playwright

# The first is the same engine without the browser's own interface, and takes far less time.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")


@contextmanager
def open_browser():
    if not CHROMIUM:
        pytest.skip("needs `chromium-headless-shell` or `chromium` on PATH")
    # Otherwise it draws every frame on an emulated GPU.
    options = {"executable_path": CHROMIUM, "args": ["--disable-gpu"]}
    with sync_playwright() as playwright, closing(playwright.chromium.launch(**options)) as browser:
        yield browser


def upload(page, name, *files, code_config=None):
    page.goto("/admin/registry/registeredmodel/add/")
    page.get_by_role("textbox", name="Name").fill(name)
    page.get_by_label("Files", exact=True).set_input_files(files)
    if code_config:
        page.get_by_label("Config file").set_input_files(code_config)
        page.get_by_label("Trust its code").check()
    page.get_by_role("button", name="Upload and register").click()


def refresh(page):
    """Have the page refresh now, as when the user comes back to its tab, and wait for the end."""
    page.wait_for_function("document.getElementById('live').dataset.htmxPowered")
    # The first may be one that was already under way.
    for _ in range(2):
        page.evaluate("""() => new Promise((resolve) => {
            const poller = document.getElementById("live");
            poller.addEventListener("htmx:finally:request", () => resolve(), { once: true });
            document.dispatchEvent(new Event("visibilitychange"));
        })""")


def open_model(page, name):
    page.goto(f"/admin/registry/registeredmodel/?q={name}")
    page.locator("#result_list").get_by_role("link", name=name, exact=True).click()
    page.wait_for_load_state()
