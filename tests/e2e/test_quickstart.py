"""A first run and a second, by docs/quickstart.md and by what `up` prints."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.processes import is_running

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/quickstart.md").read_text(), re.S)


def shell(stack, script):
    """This environment stands in for `uv run`."""
    env = stack.env | {"PATH": f"{Path(sys.executable).parent}:{stack.env['PATH']}"}
    script = script.replace("uv run ", "").replace("http://127.0.0.1:8000", stack.url)
    command = ["sh", "-ec", script]
    return subprocess.check_output(command, env=env | {"no_proxy": "*"}, cwd=ROOT, text=True)


def printed(up, pattern):
    return re.search(pattern, up.log, re.M)[1]


def logs_in(address, user, password):
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as browser:
        page = browser.get(address)
        form = {"username": user, "password": password, "next": "/admin/"}
        browser.post(page.url, data=form | {"csrfmiddlewaretoken": browser.cookies["csrftoken"]})
        return "sessionid" in browser.cookies


def test_the_quickstart_and_a_second_run(make_stack):
    stack = make_stack(start=False)
    (_, first), *steps = BLOCKS
    assert first.startswith("uv run batchline up ")
    up = stack.start_up(*first.split()[4:], bare=True)

    reply = json.loads(shell(stack, printed(up, r"^ +(curl .*)")))
    assert reply["results"][0]["outputs"]["label"] == "setosa"
    password, key = printed(up, r"^Password: +(\S+)"), printed(up, r"^API key: +(\S+)")
    assert logs_in(printed(up, r"^Admin: +(\S+)"), printed(up, r"^User: +(\S+)"), password)

    # One shell for all, since a step exports the key. A form feed ends each step's output.
    commands = [text for kind, text in steps if kind == "sh"]
    results = iter(shell(stack, "printf '\\f'\n".join(commands)).split("\f"))
    for kind, text in steps:
        if kind == "sh":
            result = next(results)
        elif kind == "json":
            assert json.loads(result) | {"id": "…"} == json.loads(text)
        else:
            assert result == text

    children = up.children()
    assert up.terminate(signal.SIGINT) == 0
    assert not list(filter(is_running, children))
    assert "Traceback" not in up.log

    again = stack.start_up("--demo")
    assert password not in again.log
    assert key not in again.log
    new_key = printed(again, r"^For a new key: +(.*)")
    reply = json.loads(
        shell(stack, f"{new_key.replace('NAME', 'new')}\n" + printed(again, "(curl .*)"))
    )
    assert (reply["version"], reply["errors"]) == (1, 0)
    assert stack.predict("iris-demo@2", {}).status_code == 404
