"""Try it, in a real browser and against a real worker."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

import batchline.demo
from tests.inference.try_it.models import (
    HTML,
    add_user,
    photo,
    register_detector,
    register_reranker,
    register_transcriber,
)
from tests.support.browser import open_browser
from tests.support.generation import ENDLESS, register_letters

expect.set_options(timeout=60_000)

AWKWARD = 'it\'s "$HOME" `id` \\n; é,😀'


@pytest.fixture(scope="module")
def logged_in(stack):
    user = add_user(stack, "trier", "view_modelversion", "change_modelversion")
    with open_browser() as browser:
        page = browser.new_page(base_url=stack.url)
        page.set_default_timeout(60_000)
        page.goto("/admin/login/?next=/admin/password_change/")
        page.get_by_label("Username").fill(user["username"])
        page.get_by_label("Password").fill(user["password"])
        page.get_by_role("button", name="Log in").click()
        expect(page.get_by_role("button", name="Log out")).to_be_visible()
        problems = []
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(stack.url) or problems.append(r.url))
        yield page, problems


@pytest.fixture
def page(logged_in):
    """Fails its test if a script raises or is smuggled in, or anything comes from elsewhere."""
    page, problems = logged_in
    problems.clear()
    yield page
    assert not problems
    assert page.evaluate("window.hacked") is None


@pytest.fixture(scope="module")
def iris(stack):
    demo = Path(batchline.demo.__file__).parent
    stack.register("try-iris", demo / "model", demo / "config.yaml")
    return "try-iris"


def run(page, outcome="answered", button="Run"):
    page.get_by_role("button", name=button).click()
    result = page.locator(f"#result.{outcome}")
    expect(result).to_be_visible()
    return result


def copied(page, stack, folder):
    """What the page's curl and its Python print."""
    env = {"PATH": os.environ["PATH"], "BATCHLINE_API_KEY": stack.key}
    commands = (
        ["sh", "-c", page.locator("#curl").text_content()],
        [sys.executable, "-c", page.locator("#python").text_content()],
    )
    done = [
        subprocess.run(c, env=env, cwd=folder, capture_output=True, text=True) for c in commands
    ]
    assert [d.stderr for d in done if d.returncode] == []
    return [d.stdout for d in done]


def test_an_example_fills_the_form_and_a_try_becomes_one(page, stack, iris, tmp_path):
    page.goto(f"/admin/try/{iris}/?example=2")
    expect(page.get_by_label("measurements")).to_have_value("[5.7, 2.8, 4.1, 1.3]")
    expect(run(page).locator("dd")).to_have_text("versicolor")

    page.get_by_label("measurements").fill("[7, 3, 6]")
    expect(run(page, "failed")).to_contain_text("measurements: expected shape [4], got [3]")
    expect(page.locator(".wrong textarea")).to_be_visible()

    page.get_by_label("measurements").fill("[7, 3, 6, 2]")
    expect(run(page).locator("dd")).to_have_text("virginica")
    assert all("virginica" in text for text in copied(page, stack, tmp_path))
    assert stack.key not in page.content()

    page.get_by_role("button", name="Save as example").click()
    expect(page.get_by_text("Saved as example 4")).to_be_visible()
    version = stack.http.get(f"/api/v1/models/{iris}/versions/1", headers=stack.manage_headers)
    saved = version.json()["config"]["examples"][3]
    assert saved["inputs"] == {"measurements": [7, 3, 6, 2]}
    assert saved["outputs"]["label"] == "virginica"

    page.get_by_role("button", name="Fill at random").click()
    run(page)


def test_boxes_lie_on_the_uploaded_image_and_labels_stay_text(page, stack, tmp_path):
    file = tmp_path / "it's a; b,c.png"
    file.write_bytes(photo())
    page.goto(f"/admin/try/{register_detector(stack, 'try-boxes')}/")
    page.get_by_label("image").set_input_files(file)
    page.get_by_label("suffix").fill(HTML + AWKWARD)
    note_bar = "() => (window.bar = document.querySelector('#form-status progress'))"
    page.evaluate(f"document.addEventListener('uploading', {note_bar})")
    result = run(page)
    assert page.evaluate("[bar.value, bar.isConnected]") == [1, False]
    expect(result.locator(".box")).to_have_text(f"{len(photo())}{HTML}{AWKWARD}")
    expect(result.locator("img")).to_have_js_property("naturalWidth", 400)
    image, box = (result.locator(part).bounding_box() for part in ("img", ".box"))
    half = image["width"] / 2
    assert box == pytest.approx(image | {"x": image["x"] + half, "width": half}, abs=1)
    for text in copied(page, stack, tmp_path):
        assert f"{len(photo())}<img" in text
        assert "$HOME" in text


def test_text_is_shown_as_it_is_generated_and_can_be_stopped(page, stack, tmp_path):
    page.goto(f"/admin/try/{register_letters(stack, 'try-letters')}/")
    page.get_by_role("link", name="Each input").click()
    page.get_by_label("prompt").fill(f"slow{HTML}")
    page.get_by_label("max_new_tokens").fill(str(ENDLESS))
    expect(run(page, "streaming")).to_contain_text(f"slow{HTML}slow")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#result")).to_contain_text("Stopped.")
    stack.up.wait_until(
        lambda: all(q["version"] != "try-letters@1" for q in queues(stack)), "it is cancelled"
    )

    page.get_by_label("prompt").fill("ab")
    page.get_by_label("max_new_tokens").fill("5")
    expect(run(page).locator(".prose")).to_have_text("ababa")
    assert all("ababa" in text for text in copied(page, stack, tmp_path))


def test_a_chat_remembers_its_answered_turns(page, stack, tmp_path):
    def send(message, tokens, outcome="answered"):
        page.get_by_label("Message").fill(message)
        page.get_by_label("max_new_tokens").fill(str(tokens))
        return run(page, outcome, "Send")

    page.goto(f"/admin/try/{register_letters(stack, 'try-chat')}/")
    page.get_by_text("Parameters", exact=True).click()
    page.get_by_label("System prompt").fill("s")
    # The model repeats all that it was sent.
    expect(send(HTML, 8).locator(".prose")).to_have_text("system:s")
    expect(page.get_by_label("Message")).to_have_value("")
    send("lost", 0, "failed")
    expect(page.get_by_label("Message")).to_have_value("lost")
    sent = f"system:s;user:{HTML};assistant:system:s;user:b;"
    expect(send("b", len(sent)).locator(".prose")).to_have_text(sent)
    expect(page.locator(".turn")).to_have_text([HTML, "system:s", "b"])
    assert sent in copied(page, stack, tmp_path)[1]

    page.get_by_role("link", name="New chat").click()
    page.get_by_text("Parameters", exact=True).click()
    expect(send("c", 8).locator(".prose")).to_have_text("user:c;u")


def test_documents_are_ranked(page, stack, tmp_path):
    page.goto(f"/admin/try/{register_reranker(stack, 'try-rerank')}/")
    page.get_by_label("Query").fill("green tea")
    page.get_by_label("Documents").fill(f"black tea\n\n{HTML}\ngreen tea\n")
    cells = run(page).locator(".bars > span:not(.bar)")
    expect(cells).to_have_text(["green tea", "1.0000", "black tea", "0.0000", HTML, "-1.0000"])
    assert [text.count("score") for text in copied(page, stack, tmp_path)] == [3, 3]


def test_a_recording_is_shown_as_its_text_and_segments(page, stack, tmp_path):
    (tmp_path / "talk.wav").write_text(f"Hello. {HTML}")
    page.goto(f"/admin/try/{register_transcriber(stack, 'try-speech')}/")
    page.get_by_label("audio").set_input_files(tmp_path / "talk.wav")
    result = run(page)
    expect(result.locator(".prose")).to_have_text(f"Hello. {HTML}")
    expect(result.locator("dt").first).to_have_text("0.00 to 1.50 s")


def queues(stack):
    return stack.http.get("/api/v1/status").json()["queues"]


def test_the_api_docs_draw_the_whole_api_and_one_version(page, iris):
    page.goto("/api/docs/")
    # Of a long list, Swagger UI draws only the routes that are on the screen.
    expect(page.get_by_text("/api/v1/models/{ref}/predict", exact=True)).to_be_visible()
    page.goto(f"/admin/try/{iris}/")
    page.get_by_role("link", name="API docs of").click()
    page.get_by_text(f"/api/v1/models/{iris}/predict", exact=True).click()
    expect(page.locator(".opblock-body")).to_contain_text("measurements")
