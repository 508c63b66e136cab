"""Registering the model of `letters`, and reading what it streams."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import openai

# So long that only a cancellation ends it within a test.
ENDLESS = 19_000


def register_letters(stack, name, model="letters.py", **config):
    folder = stack.folder / f"{name}-source"
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name(model), folder / "model.py")
    stack.register(name, folder, config, trust_code=True)
    return name


def repeated(prompt, count):
    """What `letters` generates."""
    return (prompt.encode() * count)[:count].decode(errors="replace")


def read_events(response):
    """Each server-sent event as its fields, with the data parsed."""
    assert response.status_code == 200, response.read()
    assert response.headers["content-type"] == "text/event-stream"
    fields = {}
    for line in response.iter_lines():
        if line.startswith(":"):
            continue
        if line:
            name, _, value = line.partition(": ")
            fields[name] = json.loads(value) if name == "data" else value
        elif fields:
            yield fields
            fields = {}


@contextmanager
def streaming(stack, ref, prompt, headers=None, timeout_ms=None, **parameters):
    body = {"items": [{"inputs": {"prompt": prompt}}], "parameters": parameters}
    body |= {"timeout_ms": timeout_ms}
    path = f"/api/v1/models/{ref}/stream"
    with stack.http.stream("POST", path, json=body, headers=headers) as response:
        yield read_events(response)


def text_of(events):
    return "".join(event["data"]["text"] for event in events if event["event"] == "token")


def openai_client(stack):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{stack.url}/v1", api_key=stack.key, http_client=http)
