"""What holds for the looks of every page. Links lead to the pages, so a new one is covered."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest
from django.urls import resolve
from playwright.sync_api import Error, expect

from tests.support.models import scale_onnx
from tests.support.processes import wait_until

FAULTS = Path(__file__).with_name("layout_faults.js").read_text()
# The longest name, with no place to break it.
LONG = ("wide" * 16)[:63]
ROWS = f"""
from django.contrib.auth.models import User
from registry.auth.keys import create_key
from registry.models import RegisteredModel, Webhook
from registry.models.delivery import Delivery
from registry.releases import aliases, approvals
from registry.versions.tags import set_tags
name = {LONG!r}
reason = "Retrained on the data of May, after the complaints about " + name
model = RegisteredModel.objects.get(name=name)
model.set_description(reason)
for row in (model, *model.versions.all()):
    set_tags(row, {{"team": name, name: "yes"}})
approvals.protect(name, name, name)
aliases.request_move(name, name, 2, name, reason=reason)
create_key(name, models=[name], owner=name)
User.objects.create_user(name)
url = "https://hooks.invalid/" + name
Webhook.objects.create(name=name, url=url, model_names=["no-such-model"], created_by=name)
sent = Delivery.objects.create(url=url, event="job.done", subject=name, body=name, status="failed")
sent.attempts.create(started_at=sent.created_at, milliseconds=1, error=reason)
"""
# Those about the long name come first.
LINKS = """(name) => [...document.querySelectorAll("a[href], form[method=get][action]")]
    .map((to) => [to.href ?? to.action, (to.closest("tr") ?? to).textContent.includes(name)])
    .sort((a, b) => b[1] - a[1]).map(([url]) => url)"""
# Django's own pages that are like others, and addresses that lead to another page.
LEFT_OUT = """
    login app_list auth_group_add auth_group_history auth_group_delete auth_user_password_change
    registry_registeredmodel_add registry_alias_change registry_webhook_change
"""
MUST_BE_FOUND = """
    index failures lookup model_compare try challenger_set registry_alias_promote
    registry_registeredmodel_change registry_modelversion_change registry_modelversion_edit
    registry_aliasmove_change registry_apikey_change registry_delivery_change inference_job_change
"""


@pytest.fixture(scope="module")
def crowded(stack, tmp_path_factory):
    """A model with the longest name, and one of everything that the admin shows about it."""
    folder = tmp_path_factory.mktemp("crowded")
    for factor in (2, 3):
        scale_onnx(folder, factor, name=f"{factor}.onnx")
    commands = [
        *(f"register {LONG} {folder}/{factor}.onnx" for factor in (2, 3)),
        f"alias set {LONG} {LONG} 1",
        f"canary set {LONG} live 2 --percent 50 --max-p95-ms 60000 --reason {LONG}",
        f"shadow set {LONG} live 2 --percent 100 --keep-inputs-hours 1",
    ]
    lines = [f"main({command.split()!r}, standalone_mode=False)" for command in commands]
    stack.python("\n".join(["from batchline.cli import main", *lines, ROWS]))
    for _ in range(8):
        stack.predict(LONG, {"x": 1}, {LONG: 1})
    files = {"file": (f"{LONG}.csv", f"x\n1\n{LONG}\n")}
    job = (
        stack.http.post("/api/v1/jobs", data={"model": LONG}, files=files).raise_for_status().json()
    )
    wait_until(
        lambda: stack.http.get(f"/api/v1/jobs/{job['id']}").json()["status"] == "done", "it is done"
    )


def crawl(page):
    """Open one page of each view that links lead to, and yield the view's name."""
    waiting = [f"/admin/registry/registeredmodel/?q={LONG}"]
    seen = {resolve(urlsplit(waiting[0]).path).url_name, *LEFT_OUT.split()}
    while waiting:
        url = waiting.pop(0)
        try:
            assert page.goto(url).ok, url
        except Error as error:
            if "Download is starting" in error.message:
                continue
            raise
        yield resolve(urlsplit(url).path).url_name
        for link in page.evaluate(LINKS, LONG):
            path = urlsplit(link).path
            if path.startswith("/admin/") and resolve(path).url_name not in seen:
                seen.add(resolve(path).url_name)
                waiting.append(link)


def faults_of(page):
    found = []
    # A theme changes no size, and a width no colour.
    for width, theme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=theme)
        found += [f"{width} px, {theme}: {fault}" for fault in page.evaluate(FAULTS)]
    return found


@pytest.mark.timeout(600)
def test_all_of_every_page_can_be_read_at_both_widths_in_both_themes(page, crowded):
    faults = {name: faults_of(page) for name in crawl(page)}
    assert set(MUST_BE_FOUND.split()) <= set(faults)
    assert {name: found for name, found in faults.items() if found} == {}


# Notes each control that gets the focus, and whether a person can see that it has.
WATCH_FOCUS = """() => {
    for (const panel of document.querySelectorAll("details")) panel.open = true;
    window.reached = new Map();
    addEventListener("keyup", () => {
        const at = document.activeElement, style = getComputedStyle(at);
        const { top, bottom } = at.getBoundingClientRect();
        const marked = style.outlineStyle !== "none" || style.boxShadow !== "none";
        // A date's calendar button takes the focus within the same element.
        reached.set(at, reached.get(at) || (marked && bottom > 0 && top < innerHeight));
    });
    return document.querySelectorAll("a, button, input, select, textarea, summary").length;
}"""
NOT_REACHED = """() => [...document.querySelectorAll(
    "main :is(a[href], button, input:not([type=radio]), select, textarea, summary)")]
    .filter((at) => at.checkVisibility({ visibilityProperty: true }) && !at.disabled)
    .filter((at) => !reached.get(at)).map((at) => at.outerHTML.slice(0, 100))"""


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("width", [390, 1280])
def test_tab_reaches_and_marks_every_control_of_every_page(page, crowded, width):
    page.set_viewport_size({"width": width, "height": 800})
    missed = {}
    for name in crawl(page):
        # A field for a date and time has seven stops.
        for _ in range(page.evaluate(WATCH_FOCUS) + 14):
            page.keyboard.press("Tab")
        missed[name] = page.evaluate(NOT_REACHED)
    assert {name: found for name, found in missed.items() if found} == {}


def test_the_check_sees_what_is_cut_off_faint_or_unlabelled(page):
    page.set_content(f"""
        <div style="width: 50px; overflow: auto">{LONG}</div><p style="color: #aaa">faint</p>
        <input style="margin-left: 1500px"><main><button tabindex="-1"></button></main>""")
    assert page.evaluate(FAULTS) == [
        "the page scrolls sideways",
        f'div. "{LONG[:24]}" is cut off',
        'p. "faint" has a contrast of 2.3',
        'input. "" is cut off',
        '<button tabindex="-1"></button> has no label',
        """<button tabindex="-1"></button> is out of the keyboard's reach""",
    ]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_api_docs_can_be_read(page, crowded, theme):
    page.emulate_media(color_scheme=theme)
    page.goto(f"/api/docs/?model={LONG}")
    page.locator(".opblock-post .opblock-summary-control").first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.get_by_text("Server response")).to_be_visible()
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FAULTS) == []


def test_a_model_is_tried_by_keyboard_alone_on_a_phone(page, crowded):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(200):
            page.keyboard.press("Tab")
            if target.evaluate("target => target === document.activeElement"):
                expect(target).to_be_in_viewport()
                expect(target).not_to_have_css("outline-style", "none")
                return
        pytest.fail(f"Tab never reaches {target}")

    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"/admin/registry/registeredmodel/?q={LONG}")
    for name in (LONG, "Try it"):
        tab_to(page.get_by_role("link", name=name, exact=True))
        page.keyboard.press("Enter")
    tab_to(page.get_by_label("x", exact=True))
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type("7")
    page.keyboard.press("ControlOrMeta+Enter")
    expect(page.locator("#result.answered")).to_be_visible()
    assert faults_of(page) == []

    page.route("**/run/", lambda route: route.abort())
    page.keyboard.press("ControlOrMeta+Enter")
    expect(page.locator("#result")).to_contain_text("The server cannot be reached")
