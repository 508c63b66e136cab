"""The admin in a real browser, against a real worker."""

import os
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import linear, linear_onnx, scale_onnx

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs `chromium` on PATH")
expect.set_options(timeout=90_000)

USER = """
from django.contrib.auth.models import User
User.objects.create_superuser("browser", password={!r})
"""


@pytest.fixture(scope="module")
def logged_in(stack):
    password = os.urandom(12).hex()
    stack.python(USER.format(password))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(base_url=stack.url)
        page.set_default_timeout(90_000)
        page.goto("/admin/")
        page.get_by_label("Username").fill("browser")
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("button", name="Log out")).to_be_visible()
        yield page
        browser.close()


@pytest.fixture
def page(logged_in, stack):
    """Fails its test if a script raises, or if anything is loaded from elsewhere."""
    page, problems = logged_in.context.browser.new_page(**_session(logged_in, stack)), []
    page.set_default_timeout(90_000)
    page.on("pageerror", problems.append)
    page.on("request", lambda sent: sent.url.startswith(stack.url) or problems.append(sent.url))
    yield page
    page.close()
    assert not problems


def _session(page, stack):
    return {"base_url": stack.url, "storage_state": page.context.storage_state()}


def upload(page, name, *files):
    page.goto("/admin/registry/registeredmodel/add/")
    page.get_by_role("textbox", name="Name").fill(name)
    page.get_by_label("Files", exact=True).set_input_files(files)
    page.get_by_role("button", name="Upload and register").click()


def test_upload_a_model_make_a_key_and_get_a_prediction(page, stack, tmp_path):
    linear_onnx(tmp_path)
    upload(page, "from-browser", tmp_path / "model.onnx")
    expect(page.locator("#status")).to_have_text("ready")
    rows = page.locator(".signature tbody tr")
    expect(rows).to_have_text([re.compile(r"input\s*x\s*FP32\s*\[4]"), re.compile(r"y.*\[3]")])

    page.goto("/admin/registry/apikey/add/")
    page.get_by_label("Name").fill("from-browser")
    page.get_by_role("textbox", name="Models").fill("from-browser")
    page.get_by_role("button", name="Create key").click()
    headers = {"Authorization": f"Bearer {page.locator('#key').inner_text()}"}

    def predict():
        body = {"items": [{"inputs": {"x": [1, 2, 3, 4]}}]}
        return stack.http.post("/api/v1/models/from-browser/predict", json=body, headers=headers)

    outputs = predict().json()["results"][0]["outputs"]
    np.testing.assert_allclose(outputs["y"], linear([1, 2, 3, 4]), rtol=1e-5)

    page.get_by_role("link", name="Done").click()
    page.locator("#result_list").get_by_role("link", name="from-browser").click()
    page.get_by_role("link", name="Revoke").click()
    page.get_by_role("button", name="Revoke key").click()
    expect(page.get_by_text("Revoked from-browser.")).to_be_visible()
    assert predict().status_code == 401


def test_edit_the_signature_release_it_and_roll_back(page, stack, tmp_path):
    scale_onnx(tmp_path, factor=3)
    upload(page, "released", tmp_path / "model.onnx")
    expect(page.locator("#status")).to_have_text("ready")

    page.get_by_role("link", name="Edit").click()
    page.locator("#signature-inputs").get_by_label("Max").fill("10")
    examples = page.locator("#config-examples")
    for _ in range(2):
        examples.get_by_role("button", name="Add a row").click()
    examples.get_by_label("Inputs").first.fill("a row that is removed")
    examples.get_by_label("Remove this row").first.click()
    examples.get_by_label("Inputs").fill("x: 2")
    examples.get_by_label("Outputs").fill("y: 6")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("heading", name="released@2")).to_be_visible()
    expect(page.locator("#status")).to_have_text("ready")
    assert stack.predict("released", {"x": 11}).status_code == 200

    page.get_by_role("button", name="Move alias").click()
    expect(page.locator("#alias-live")).to_contain_text("released@2")
    assert stack.predict("released", {"x": 11}).status_code == 422
    page.get_by_role("button", name="Roll back to 1").click()
    expect(page.locator("#alias-live")).to_contain_text("released@1")
    assert stack.predict("released", {"x": 11}).json()["results"][0]["outputs"] == {"y": 33}


def test_a_refused_large_upload_keeps_its_file_and_a_bad_model_says_why(page, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"not a model" * 2**20)
    upload(page, "Not a name", tmp_path / "model.onnx")
    expect(page.locator(".wrong")).to_contain_text("lower-case letter")

    page.get_by_text("Lets callers send").click()
    page.get_by_label("Translator").select_option("text-embedding")
    expect(page.get_by_label("Pooling")).to_be_visible()
    page.get_by_label("Translator").select_option("")
    expect(page.get_by_label("Pooling")).to_be_hidden()

    page.get_by_role("textbox", name="Name").fill("not-a-model")
    page.get_by_role("button", name="Upload and register").click()
    expect(page.locator("#status")).to_have_text("failed")
    expect(page.get_by_role("alert")).to_contain_text("ONNX")
