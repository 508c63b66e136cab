"""The admin's forms lose nothing that was typed, and undo nothing that another saved."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import open_model, upload
from tests.support.models import scale_onnx

KEYS = "/admin/registry/apikey/"
UPLOAD = "/admin/registry/modelversion/add/"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def create_key(page, name):
    """Create a key, and return the address of its page."""
    page.goto(f"{KEYS}add/")
    page.get_by_label("Name").fill(name)
    press(page, "Create key")
    page.get_by_role("link", name="Done").click()
    return page.locator("#result_list").get_by_role("link", name=name).get_attribute("href")


def posts_of(page):
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    return sent


@pytest.fixture(scope="module")
def model(logged_in, tmp_path_factory):
    """The model `formed`, with a batch size of 8. Returns the page of its first version."""
    folder = tmp_path_factory.mktemp("formed")
    scale_onnx(folder, factor=3)
    (folder / "config.yaml").write_text("batching: {max_items: 8}")
    with logged_in("browser").new_page() as page:
        page.goto(UPLOAD)
        page.get_by_role("textbox", name="Name").fill("Not a name")
        page.get_by_label("Files", exact=True).set_input_files(folder / "model.onnx")
        page.get_by_label("Config file").set_input_files(folder / "config.yaml")
        press(page, "Upload and register")
        expect(page.locator(".wrong")).to_contain_text("lower-case letter")
        page.get_by_role("textbox", name="Name").fill("formed")
        press(page, "Upload and register")
        expect(page.locator("#status")).to_have_text("ready")
        return page.url


def test_a_refused_upload_keeps_its_files_and_the_next_version_starts_from_its_settings(
    page, model
):
    page.goto(model)
    expect(page.locator("dl.figures")).to_contain_text(re.compile(r"Max items\s*8"))
    page.get_by_role("link", name="Upload a new version").click()
    expect(page.get_by_label("Max items")).to_be_visible()
    expect(page.get_by_label("Max items")).to_have_value("8")
    expect(page.locator("#signature-inputs tbody tr")).to_have_count(0)


def test_a_failed_version_is_corrected_and_tried_again(page, tmp_path):
    (tmp_path / "junk.onnx").write_bytes(b"not a model")
    scale_onnx(tmp_path)
    page.goto(UPLOAD)
    page.get_by_role("textbox", name="Name").fill("corrected")
    page.get_by_label("Files", exact=True).set_input_files(tmp_path / "junk.onnx")
    page.get_by_text("The model's signature").click()
    inputs = page.locator("#signature-inputs")
    inputs.get_by_role("button", name="Add a row").click()
    for label, text in {"Name": "x", "Shape": "[]", "Max": "10"}.items():
        inputs.get_by_label(label, exact=True).fill(text)
    inputs.get_by_label("Datatype").select_option("FP32")
    expect(inputs.get_by_label("Tensor")).to_be_hidden()
    inputs.get_by_label("Show all columns").check()
    inputs.get_by_label("Tensor").fill("x")
    page.get_by_role("button", name="Upload and register").dblclick()

    page.get_by_role("link", name="Correct it and try again").click()
    expect(page.locator("#correcting")).to_contain_text("ONNX")
    expect(inputs.get_by_label("Tensor")).to_be_visible()
    expect(inputs.get_by_label("Zone")).to_be_hidden()
    expect(page.locator("#signature-on_request")).to_have_count(0)
    page.get_by_label("Files", exact=True).set_input_files(tmp_path / "model.onnx")
    press(page, "Upload and register")
    expect(page.locator("#status")).to_have_text("ready")
    expect(page.get_by_role("heading", name="corrected@2")).to_be_visible()
    expect(page.locator(".signature")).to_contain_text("at most 10")


def test_a_half_filled_date_is_refused_and_a_doubtful_key_is_warned_of(page, model):
    sent = posts_of(page)
    page.goto(f"{KEYS}add/")
    page.get_by_label("Name").fill("half-filled")
    page.get_by_label("Expires").press_sequentially("01022099")
    press(page, "Create key")
    expect(page.get_by_role("alert")).to_contain_text("both the date and the time")
    assert not sent

    page.get_by_label("Expires").fill("2001-02-03T04:05:06")
    page.get_by_role("textbox", name="Models").fill("fromed")
    press(page, "Create key")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("mean formed.*in the past", re.S))
    page.get_by_label("Go ahead").check()
    press(page, "Create key")
    page.get_by_role("link", name="Done").click()

    page.get_by_role("link", name="half-filled").click()
    page.get_by_label("Expires").press("Backspace")
    press(page, "Save limits")
    expect(page.get_by_role("alert")).to_contain_text("both the date and the time")
    assert len(sent) == 2


def test_two_tabs_keep_both_changes_and_a_clash_is_asked_about(visitor, model):
    first, second, third = visitor(), visitor(), visitor()
    address = create_key(first, "two-tabs")
    for tab in (first, second, third):
        tab.goto(address)
    for tab, label, text in ((first, "Models", "formed"), (second, "Rate", "5")):
        tab.get_by_role("textbox", name=label).fill(text)
        press(tab, "Save limits")
        expect(tab.get_by_text("Saved the limits")).to_be_visible()
    expect(second.get_by_role("textbox", name="Models")).to_have_value("formed")

    third.get_by_label("Rate").fill("7")
    press(third, "Save limits")
    expect(third.get_by_role("alert")).to_contain_text("is now “5”")
    third.get_by_label("Go ahead").check()
    press(third, "Save limits")
    expect(third.get_by_text("Saved the limits")).to_be_visible()
    expect(third.get_by_label("Rate")).to_have_value("7")
    expect(third.get_by_role("textbox", name="Models")).to_have_value("formed")


def test_a_key_whose_reply_was_lost_is_made_once_and_its_secret_is_shown(page, stack):
    page.goto(f"{KEYS}add/")
    page.get_by_label("Name").fill("lost-reply")
    page.route(f"**{KEYS}add/", lambda route: (route.fetch(), route.abort()), times=1)
    press(page, "Create key")
    expect(page.locator("#form-status")).to_contain_text("still here")

    sent = posts_of(page)
    page.get_by_role("button", name="Create key").dblclick()
    headers = {"Authorization": f"Bearer {page.locator('#key').inner_text()}"}
    assert stack.http.get("/api/schema/?model=nothing", headers=headers).status_code == 404
    assert len(sent) == 1


def test_an_upload_shows_progress_and_outlasts_a_dead_server_and_a_log_out(page, model, tmp_path):
    rows = tmp_path / "rows.csv"
    # Larger than the server takes from someone who is not logged in.
    rows.write_text("x,note\n" + f"1,{'n' * 1000}\n" * 100)
    page.goto("/admin/inference/job/add/?model=formed@1")
    page.get_by_label("File", exact=True).set_input_files(rows)
    status, held = page.locator("#form-status"), []

    page.route("**/job/add/**", lambda route: held.append(route))
    page.route("**/jsi18n/", lambda route: route.abort())
    press(page, "Start job")
    expect(status.get_by_role("progressbar")).to_be_visible()
    while not held:
        page.wait_for_timeout(20)
    held[0].abort()
    expect(status).to_contain_text("cannot be reached")
    page.unroute_all()

    session = [cookie for cookie in page.context.cookies() if cookie["name"] == "sessionid"]
    page.context.clear_cookies()
    try:
        press(page, "Start job")
        expect(status).to_contain_text("logged out")
    finally:
        # As after a new log-in, the page's own token is no longer valid.
        page.context.add_cookies(
            [*session, session[0] | {"name": "csrftoken", "value": "t" * 32, "httpOnly": False}]
        )
    press(page, "Start job")
    expect(page.get_by_role("heading", name=re.compile("^Job "))).to_be_visible()
    expect(page.locator("#content")).to_contain_text("rows.csv")


def test_enter_and_promote_do_what_was_last_chosen(page, stack, tmp_path):
    scale_onnx(tmp_path)
    upload(page, "chosen", tmp_path / "model.onnx")
    for number in (2, 3):
        expect(page.locator("#status")).to_have_text("ready")
        page.get_by_role("link", name="Edit").click()
        page.get_by_label("Max items").fill("many")
        press(page, "Save as a new version")
        page.locator(".wrong input").fill(str(number))
        page.keyboard.press("Enter")
        expect(page.get_by_text(f"Made chosen@{number} from")).to_be_visible()
    expect(page.locator("#status")).to_have_text("ready")

    open_model(page, "chosen")
    page.locator("#alias-live").get_by_label("Version").select_option("2")
    page.locator("#alias-live").get_by_role("button", name="Promote").click()
    page.get_by_label("Reason").fill("Typed first")
    page.get_by_label("Version", exact=True).select_option("3")
    page.get_by_role("button", name="Promote").click()
    expect(page.locator("#move .badge.done")).to_be_visible()
    expect(page.locator("#move")).to_contain_text("Typed first")
    assert stack.predict("chosen", {"x": 1}).json()["version"] == 3


def test_djangos_user_form_keeps_passwords_its_pickers_and_anothers_change(visitor):
    first, second = visitor(), visitor()
    first.goto("/admin/auth/user/add/")
    first.get_by_label("Username").fill("not a name")
    for field in ("#id_password1", "#id_password2"):
        first.locator(field).fill("a long password")
    press(first, "Save and continue editing")
    expect(first.locator(".errornote")).to_be_visible()
    first.get_by_label("Username").fill("browser-edited")
    first.keyboard.press("Enter")
    expect(first.get_by_label("First name")).to_be_visible()

    second.goto(first.url)
    first.locator("#id_groups_from").get_by_role("option", name="viewer").dblclick()
    press(first, "Save")
    expect(first.get_by_text("changed successfully")).to_be_visible()

    second.get_by_label("Email address").fill("no address")
    press(second, "Save and continue editing")
    expect(second.locator(".errornote")).to_be_visible()
    second.locator("#id_groups_from").get_by_role("option", name="approver").dblclick()
    second.get_by_label("Email address").fill("")
    second.keyboard.press("Enter")
    expect(second.get_by_text("changed successfully")).to_be_visible()
    expect(second.locator("#id_groups_to option")).to_have_text(["approver", "viewer"])
