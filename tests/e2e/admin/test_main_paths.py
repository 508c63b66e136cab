"""The admin's main paths in a real browser, against a real worker."""

import json
import re

import numpy as np
from playwright.sync_api import expect

from tests.support.browser import upload
from tests.support.models import linear, linear_onnx, python_model, scale_onnx, tensor, write_files

MARKUP = "<img src=x onerror=fail()>"


def test_upload_try_shadow_compare_approve_promote_and_roll_back(page, visitor, stack, tmp_path):
    def label_of(x):
        reply = stack.predict("walked", {"x": x}).json()
        return reply["version"], reply["results"][0]["outputs"]["label"]

    def tab(name):
        page.locator(".tabs").get_by_role("link", name=name).click()

    outputs = [tensor("label", "STRING")]
    config = json.dumps({"signature": {"inputs": [tensor("x")], "outputs": outputs}})
    for limit in (10, 20):
        source = f'return {{"label": [{MARKUP!r} if one > {limit} else "small" for one in x]}}'
        folder = write_files(python_model(tmp_path / str(limit), source), {"config.json": config})
        upload(page, "walked", folder / "model.py", code_config=folder / "config.json")
        expect(page.locator("#status")).to_have_text("ready")

    page.get_by_role("link", name="Try it").click()
    page.get_by_label("x", exact=True).fill("25")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#result.answered")).to_contain_text(MARKUP)
    expect(page.locator("#result")).to_contain_text("walked@2")

    tab("Compare")
    page.get_by_role("link", name="Start a shadow").click()
    page.get_by_label("Share").fill("100")
    page.get_by_role("button", name="Start shadow").click()
    expect(page.locator("#shadow-live")).to_contain_text("walked@2")
    reply = stack.predict("walked", *({"x": x} for x in (5, 6, 15, 25))).json()
    assert (reply["version"], reply["errors"]) == (1, 0)
    comparison = page.locator("#comparison")
    expect(comparison).to_contain_text(re.compile(r"Items compared\s*4.*Labels agree\s*75%", re.S))
    expect(comparison.get_by_role("row").filter(has_text="other label")).to_contain_text(MARKUP)

    tab("Overview")
    page.locator("#alias-live").get_by_role("link", name="Protect").click()
    page.get_by_role("button", name="Protect").click()
    page.locator("#alias-live").get_by_role("button", name="Promote").click()
    expect(comparison).to_contain_text("75%")
    page.get_by_label("Reason").fill("Fewer false alarms")
    page.get_by_role("button", name="Ask for approval").click()
    expect(page.locator("#move")).to_contain_text("awaiting")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    assert label_of(15) == (1, MARKUP)

    second = visitor("browser-approver")
    second.goto("/admin/")
    second.locator("#problems").get_by_role("link", name="walked").click()
    second.get_by_role("link", name="Review").click()
    expect(second.locator("#move")).to_contain_text("Fewer false alarms")
    second.get_by_role("button", name="Approve").click()
    expect(second.locator("#move .badge.done")).to_be_visible()
    assert label_of(15) == (2, "small")

    page.get_by_role("link", name="Back to walked").click()
    page.get_by_role("link", name="Roll back to 1").click()
    page.get_by_role("button", name="Roll back").click()
    expect(page.locator("#alias-live")).to_contain_text("walked@1")
    assert label_of(15) == (1, MARKUP)
    expect(page.locator("#history")).to_contain_text("2 → 1 (rollback)")
    expect(page.locator("#traffic").get_by_role("img")).to_have_count(5)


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

    def open_key():
        page.get_by_role("link", name="Done").click()
        page.locator("#result_list").get_by_role("link", name="from-browser").click()

    open_key()
    page.get_by_role("link", name="Rotate").click()
    expect(page.get_by_label("Grace, in hours")).to_have_value("24")
    page.get_by_role("button", name="Rotate key").click()
    rotated = f"Bearer {page.locator('#key').inner_text()}"
    assert rotated != headers["Authorization"]
    assert predict().status_code == 200
    headers["Authorization"] = rotated
    assert predict().status_code == 200

    open_key()
    expect(page.get_by_text("works until")).to_be_visible()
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
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.get_by_role("heading", name="released@2")).to_be_visible()
    expect(page.locator("#status")).to_have_text("ready")
    assert stack.predict("released", {"x": 11}).status_code == 200

    page.get_by_role("button", name="Release").click()
    expect(page.get_by_text("The input x must now be at most 10")).to_be_visible()
    page.get_by_label("Go ahead, although this breaks callers").check()
    page.get_by_role("button", name="Promote").click()
    page.get_by_role("link", name="Back to released").click()
    expect(page.locator("#alias-live")).to_contain_text("released@2")
    assert stack.predict("released", {"x": 11}).status_code == 422
    page.get_by_role("link", name="Roll back to 1").click()
    page.get_by_role("button", name="Roll back").click()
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
