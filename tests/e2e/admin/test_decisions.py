"""A click does only what it says, and a page shows what a decision needs."""

import re

import pytest
from playwright.sync_api import expect

from tests.inference.pipelines.served import add_model, manage, ready
from tests.support import models
from tests.support.browser import open_model, refresh
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def api(stack, tmp_path_factory):
    """Calls the management API on a model whose third version refuses an x above 10."""
    file = models.scale_onnx(tmp_path_factory.mktemp("decided"))
    strict = {"signature": {"inputs": [models.tensor("x", max=10)]}}
    for config in (None, None, strict):
        ready(stack, add_model(stack, "decided", file, config))

    def call(method, path, **body):
        reply = manage(stack, method, f"models/decided/{path}", **body)
        assert reply.is_success, reply.text
        return reply.content and reply.json()

    return call


def press(page, name, role="button", within="main"):
    page.locator(within).get_by_role(role, name=name).first.click()


def test_each_action_says_what_it_would_do_and_the_history_keeps_why(page, api):
    said = page.locator("#consequences")
    api("PUT", "aliases/live/canary", version=2, percent=10)
    open_model(page, "decided")
    page.get_by_label("New alias").fill("live")
    page.locator("#new-alias").get_by_label("Version").select_option("2")
    press(page, "Add alias")
    expect(said).to_contain_text("The canary of decided@live, version 2 at 10%, ends.")
    assert api("GET", "aliases/live")["version"] == 1

    page.get_by_label("Reason").fill("Retrained in May")
    press(page, "Promote version 2")
    expect(page.locator("#move .badge.done")).to_be_visible()
    open_model(page, "decided")
    expect(page.locator("#alias-live option")).to_have_text(["version 3", "version 1"])
    press(page, "Protect", "link")
    expect(said).to_contain_text("takes a second person too")
    press(page, "Cancel", "link")

    press(page, "Roll back to 1", "link")
    page.get_by_label("Reason").fill("Too many false alarms")
    page.keyboard.press("Enter")
    history = page.locator("#history")
    expect(page.locator("#alias-live")).to_contain_text("decided@1")
    expect(history).to_contain_text("Too many false alarms")
    expect(history).to_contain_text(re.compile("canary ended.*The alias moved to version 2", re.S))
    assert not api("GET", "aliases/live")["protected"]


def test_a_canary_stands_beside_its_champion_and_apart_from_an_earlier_shadow(page, stack, api):
    api("PUT", "aliases/trial", version=1)
    api("PUT", "aliases/trial/shadow", version=3, percent=100)
    stack.predict("decided@trial", *[{"x": 1}] * 300)
    wait_until(lambda: api("GET", "comparisons/1/3")["items"] == 300, "every row")
    api("DELETE", "aliases/trial/shadow")
    api("PUT", "aliases/trial/canary", version=3, percent=50, allow_breaking=True)
    refused = sum(stack.predict("decided@trial", {"x": 11}).status_code == 422 for _ in range(30))

    def counted():
        arms = api("GET", "aliases/trial/canary")["arms"].values()
        return sum(arm["requests"] for arm in arms) == 30

    wait_until(counted, "both arms")
    open_model(page, "decided")
    page.locator("#alias-trial").get_by_label("Version").select_option("3")
    press(page, "Promote", within="#alias-trial")
    rows = page.locator("#canary tbody tr")
    expect(rows.nth(0).locator("td")).to_have_text(["Requests", f"{30 - refused}", f"{refused}"])
    expect(rows.nth(1)).to_contain_text(f"{refused} invalid_input")
    expect(page.locator("#comparison h2 .badge")).to_have_text(["an earlier shadow"])

    press(page, "Delete this comparison", "link")
    expect(page.locator("#consequences")).to_contain_text("deleted for good")
    assert api("GET", "comparisons/1/3")["items"] == 300
    press(page, "Delete comparison")
    expect(page.locator("#comparison")).to_contain_text("Nothing to compare yet")

    press(page, "Change the canary", "link")
    page.get_by_label("Version").select_option("2")
    press(page, "Change canary")
    expect(page.locator("#consequences")).to_contain_text("version 3 at 50%, ends")
    assert api("GET", "aliases/trial/canary")["version"] == 3
    press(page, "Change canary")
    expect(page.locator("#canary-trial")).to_contain_text("decided@2")
    api("DELETE", "aliases/trial")


def test_search_and_a_tag_lead_to_the_model(page, api):
    api("PATCH", "", tags={"valley": "Rhône"})
    page.goto("/admin/registry/registeredmodel/")
    page.get_by_role("textbox", name="Search").fill("decided@2 RHÔNE")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("q="))
    expect(page.locator("#result_list tbody th")).to_have_text(["decided"])
    press(page, "valley Rhône", "link", "#result_list")
    expect(page).to_have_url(re.compile("tag="))
    expect(page.locator("#result_list tbody th")).to_have_text(["decided"])


def test_look_up_knows_the_ids_that_the_admin_shows(page, stack, api):
    def look_up(text):
        page.goto("/admin/lookup/")
        page.get_by_label("Id to look up").fill(text)
        page.keyboard.press("Enter")

    id = stack.predict("decided@1", {"x": "oops"}, {"x": 1}).json()["id"]
    page.goto("/admin/failures/")
    short = page.locator("#failures").get_by_role("link", name=id[:8])
    wait_until(lambda: refresh(page) or short.count(), "the failure to be listed")
    look_up(short.inner_text())
    expect(page.locator("#request")).to_contain_text(id)

    files = {"file": ("rows.csv", "x\n1\n")}
    job = stack.http.post("/api/v1/jobs", data={"model": "decided@1"}, files=files).json()["id"]
    look_up(job[:8])
    expect(page.get_by_role("heading", name=f"Job {job[:8]}")).to_be_visible()
