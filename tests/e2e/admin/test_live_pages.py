"""Pages that stay open while things change."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_model, refresh
from tests.support.models import scale_onnx


@pytest.fixture(scope="module")
def versions(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    scale_onnx(folder)
    for _ in range(2):
        stack.register("watched", folder / "model.onnx")


@pytest.fixture
def command(stack, versions):
    """Runs a command, as someone else would. Each test begins with version 1 live."""

    def run(line):
        stack.python(f"from batchline.cli import main; main({line.split()!r})")

    stack.python("""
from registry.models import Alias, ModelVersion
first = ModelVersion.objects.get(model__name="watched", number=1)
Alias.objects.filter(model=first.model).update(version=first)
""")
    return run


def test_a_comparison_follows_its_shadow_from_the_first_item_to_its_end(page, stack, command):
    open_model(page, "watched")
    page.locator(".tabs").get_by_role("link", name="Compare").click()
    comparison = page.locator("#comparison")
    command("shadow set watched live 2 --percent 100")
    refresh(page)
    expect(comparison).to_contain_text("has been copied yet")
    stack.predict("watched", *[{"x": 1}] * 4)
    # The page's own timer brings this.
    expect(comparison).to_contain_text(re.compile(r"Items compared\s*4(?!\d)"))
    stack.predict("watched", *[{"x": 1}] * 6)
    command("shadow stop watched live")
    refresh(page)
    expect(comparison).to_contain_text(re.compile(r"Items compared\s*10(?!\d)"))
    expect(page.locator("#shadow-live")).to_have_count(0)


def test_a_refresh_updates_all_of_a_page_and_keeps_what_the_user_is_doing(page, command):
    command("alias set watched live 2")
    page.set_viewport_size({"width": 1280, "height": 500})
    open_model(page, "watched")
    page.add_style_tag(content="#versions { height: 40px }")
    page.get_by_text("Change the description, tags and other names").click()
    page.get_by_label("Description").press_sequentially("half a sent")
    page.keyboard.press("ArrowLeft")
    page.evaluate("document.getElementById('versions').scrollTop = 30")
    place = page.locator("#about").bounding_box()["y"]

    command("alias rollback watched live")
    refresh(page)
    expect(page.locator("#lineage")).to_contain_text("Of the live version, 1")
    expect(page.locator("#alias-live").get_by_label("Version")).to_have_value("2")
    expect(page.locator(".outdated")).to_have_count(0)
    assert page.evaluate("document.getElementById('versions').scrollTop") == 30
    assert page.locator("#about").bounding_box()["y"] == pytest.approx(place, abs=50)
    page.keyboard.type("a")
    expect(page.get_by_label("Description")).to_have_value("half a senat")

    page.evaluate("""() => {
        const text = document.querySelector("#lineage h2 span").firstChild;
        getSelection().setBaseAndExtent(text, 7, text, 11);
    }""")
    command("alias set watched live 2")
    refresh(page)
    expect(page.locator("#lineage")).to_contain_text("Of the live version, 2")
    assert page.evaluate("getSelection().toString()") == "live"


def test_a_search_being_typed_outlives_a_refresh(page, versions):
    for url, box in (("/admin/", ".lookup input"), ("/admin/registry/modelversion/", "#searchbar")):
        page.goto(url)
        page.locator(box).first.fill("ab")
        refresh(page)
        page.keyboard.type("c")
        expect(page.locator(box).first).to_have_value("abc")


def test_a_press_that_spans_a_refresh_is_not_lost(page, command):
    open_model(page, "watched")
    page.locator("#alias-live").get_by_role("button", name="Promote").hover()
    page.mouse.down()
    # Its row would push the button away from the pointer.
    command("alias set watched earlier 1")
    refresh(page)
    page.mouse.up()
    expect(page).to_have_url(re.compile("/promote/"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("to live")
    command("alias remove watched earlier")


def test_a_refresh_does_not_change_what_a_form_will_do(page, stack, command, tmp_path):
    open_model(page, "watched")
    menu = page.locator("#alias-live").get_by_label("Version")
    chosen = menu.input_value()
    scale_onnx(tmp_path)
    stack.register("watched", tmp_path / "model.onnx")
    refresh(page)
    expect(menu.locator("option[value='3']")).to_have_count(1)
    expect(menu).to_have_value(chosen)

    menu.select_option("3")
    page.locator("#alias-live").get_by_role("button", name="Promote").click()
    agreed = page.locator("[name=agreed]").input_value()
    command("alias set watched live 2")
    refresh(page)
    expect(page.get_by_role("row").filter(has_text="Now")).to_contain_text("watched@2")
    expect(page.locator("[name=agreed]")).to_have_value(agreed)
    expect(page.locator(".outdated")).to_contain_text("things have changed since")
    page.get_by_role("button", name="Promote").click()
    expect(page.locator("#refusal")).to_contain_text("Nothing was done")
    assert stack.predict("watched", {"x": 1}).json()["version"] == 2


def test_a_decided_request_says_so_and_keeps_a_comment_being_typed(visitor, stack, command):
    move = stack.python("""
from registry.models import Alias, ModelVersion
from registry.releases import aliases
first = ModelVersion.objects.get(model__name="watched", number=1)
Alias.objects.create(model=first.model, name="guarded", version=first, protected=True)
print(aliases.request_move("watched", "guarded", 2, "ann").pk)
""").strip()
    first, second = visitor(), visitor("browser-approver")
    for page in (first, second):
        page.goto(f"/admin/registry/aliasmove/{move}/change/")
    first.get_by_label("Comment").fill("I had doubts")
    second.get_by_role("button", name="Reject").click()
    expect(second.locator("#move")).to_contain_text("rejected")
    refresh(first)
    expect(first.locator("#move")).to_contain_text("rejected")
    expect(first.get_by_label("Comment")).to_have_value("I had doubts")
    expect(first.locator(".outdated")).to_be_visible()
    first.get_by_role("button", name="Approve").click()
    expect(first.locator("#refusal")).to_be_visible()
    refresh(first)
    expect(first.locator("#refusal")).to_be_visible()


def test_a_button_that_takes_the_place_of_another_ignores_the_next_click(page, versions):
    """The pages are made up, since the mechanism must hold for any."""
    open_model(page, "watched")
    original = page.request.get(page.url).text()
    shown = ["Cancel job"]

    def reply(route):
        form = f'<form method="post" action="/{shown[0]}"><input type="submit" value="{shown[0]}">'
        heading = '<div class="heading">'
        route.fulfill(body=original.replace(heading, f"{form}</form>{heading}"))

    page.route(page.url, reply)
    refresh(page)
    page.get_by_role("button", name="Cancel job").hover()
    page.evaluate("""document.addEventListener("htmx:after:swap", () => {
        window.wasDisabled ??= document.querySelector("[value=Resume]")?.disabled;
    })""")
    shown[0] = "Resume"
    refresh(page)
    assert page.evaluate("window.wasDisabled") is True
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()


def test_a_refresh_waits_for_a_post_and_a_form_that_comes_back_acts_anew(page, versions):
    open_model(page, "watched")
    original, heading = page.request.get(page.url).text(), '<div class="heading">'
    form = '<form method="post" action="/stop"><input type="submit" value="Stop it"></form>'
    shown, posts, button = [form], [], page.get_by_role("button", name="Stop it")
    page.route(page.url, lambda r: r.fulfill(body=original.replace(heading, shown[0] + heading)))
    page.route("**/stop", lambda route: posts.append(route))

    def press_and_lose_the_reply(meanwhile):
        refresh(page)
        button.click()
        shown[0] = meanwhile
        refresh(page)
        expect(page.locator(".outdated")).to_have_count(0)
        expect(button).to_be_visible()
        post = posts.pop()
        post.abort()
        expect(page.locator("#form-status")).to_contain_text("before the server answered.")
        return post.request.post_data_json["_page"]

    first = press_and_lose_the_reply(meanwhile=form)
    assert press_and_lose_the_reply(meanwhile="") == first
    refresh(page)
    expect(button).to_have_count(0)
    shown[0] = form
    assert press_and_lose_the_reply(meanwhile=form) != first


def test_a_page_that_cannot_refresh_says_why_and_since_when_and_recovers(page, versions):
    open_model(page, "watched")
    banner = page.locator("#stale")
    faults = [
        (lambda route: route.abort(), "does not answer"),
        (lambda route: route.fulfill(status=502), "answers with an error"),
        (lambda route: route.fulfill(body="a proxy's page"), "answers with an error"),
        (lambda route: route.fulfill(status=403), "may no longer see"),
        (lambda route: hung.append(route), "does not answer"),
    ]
    hung = []
    for fault, words in faults:
        if fault is faults[-1][0]:
            page.evaluate("htmx.config.defaultTimeout = 300")
        page.route(page.url, fault)
        refresh(page)
        expect(banner).to_contain_text(re.compile(r"Not updated since \d{4}-.*:\d\d UTC"))
        expect(banner).to_contain_text(words, use_inner_text=True)
        expect(page.locator("#alias-live")).to_be_visible()
        page.evaluate("htmx.config.defaultTimeout = 60000")
        while hung:
            hung.pop().abort()
        page.unroute_all()
        refresh(page)
        expect(banner).to_be_hidden()

    cookies = page.context.cookies()
    page.context.clear_cookies()
    try:
        refresh(page)
        expect(banner).to_contain_text("You were logged out", use_inner_text=True)
    finally:
        page.context.add_cookies(cookies)
    refresh(page)
    expect(banner).to_be_hidden()


def test_a_page_whose_object_is_deleted_says_so(page, stack):
    stack.python("from registry.models import RegisteredModel as M; M.objects.create(name='brief')")
    open_model(page, "brief")
    stack.python(
        "from registry.models import RegisteredModel as M; M.objects.get(name='brief').delete()"
    )
    refresh(page)
    expect(page.locator("#stale")).to_contain_text("no longer exists", use_inner_text=True)


def test_a_refresh_neither_uses_up_a_message_nor_leaves_one(page, versions):
    open_model(page, "watched")
    promote = page.locator("#alias-live form").first.get_attribute("action")
    page.request.get(f"{promote}?version=98", max_redirects=0, headers={"HX-Request": "true"})
    page.request.get(f"{promote}?version=99", max_redirects=0)
    refresh(page)
    page.reload()
    expect(page.locator(".messagelist")).to_have_text("watched has no ready version 99")
