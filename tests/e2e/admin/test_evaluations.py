"""Evaluations in the admin: a failed one is corrected, and shows its confusion matrix."""

import re

from playwright.sync_api import expect

from tests.e2e.admin.test_layout import faults_of
from tests.inference.pipelines.served import add_model, ready
from tests.support.models import echo_onnx

ROWS = """x,truth,town
0.9,yes,Bern
0.2,no,Bern
0.7,no,Lima
0.6,YES,Lima
0.1,maybe,
oops,no,Lima
"""


def test_a_version_is_evaluated_from_its_model_s_page(page, stack, tmp_path):
    ready(stack, add_model(stack, "judged", echo_onnx(tmp_path)))
    (file := tmp_path / "May.csv").write_text(ROWS)
    page.goto("/admin/registry/registeredmodel/?q=judged")
    page.get_by_role("link", name="judged", exact=True).click()
    page.get_by_role("link", name="Evaluations").click()
    page.get_by_role("link", name="Evaluate a version").click()
    page.get_by_label("Or a file").set_input_files(file)
    page.get_by_label("Label column").fill("truth")
    page.get_by_label("Split by").fill("town")
    page.get_by_label("Keep the file as").fill("may")
    page.get_by_role("button", name="Evaluate").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("is a classifier, set .*“Task”"))

    page.get_by_role("link", name="Change and run again").click()
    assert faults_of(page) == []
    page.get_by_label("Or a file").set_input_files(file)
    page.get_by_label("Task").select_option("classification")
    page.get_by_role("button", name="Evaluate").click()
    cells = page.locator("#confusion tbody tr")
    expect(cells).to_have_text(["0110", "1020", "(unknown)100"])
    expect(page.locator("#metrics")).to_contain_text("accuracy0.6000")
    expect(page.locator("#failed-rows")).to_contain_text("got 'oops'")
    assert faults_of(page) == []
    page.get_by_role("link", name="Evaluations").click()
    expect(page.locator("#datasets")).to_contain_text("May.csv")
    assert faults_of(page) == []
