"""A GGUF version in a whole installation, with llama.cpp's real server."""

import json
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support.generation import openai_client, streaming, text_of
from tests.support.processes import is_running, wait_until
from tests.support.tiny_gguf import CONTEXT, END, tiny_gguf

# The worker may first download the server.
pytestmark = [pytest.mark.heavy, pytest.mark.servers, pytest.mark.timeout(900)]

MIB = 2**20
# Its KV cache takes 128 bytes a token, so 128 MiB. The budget has room for one such version.
LARGE = {"runtime_options": {"slots": 32, "context_tokens": CONTEXT, "threads": 1}}
SMALL = {"runtime_options": {"slots": 1, "context_tokens": CONTEXT, "threads": 1}}
SHORT = {"parameters": {"max_new_tokens": 8}}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def site(make_module_stack):
    stack = make_module_stack(BATCHLINE_WORKER_MEMORY_BYTES=330 * MIB)
    stack.file = tiny_gguf(stack.folder / "tiny.gguf")
    stack.register("chat", stack.file, SMALL | {"batching": {"run_timeout_ms": 4000}})
    return stack


def servers(stack):
    found = []
    for process in stack.worker.children():
        with suppress(psutil.Error):
            found += [process] if process.name() == "llama-server" and is_running(process) else []
    return found


def text(stack, ref="chat", prompt="abc"):
    reply = stack.predict(ref, {"prompt": prompt}, **SHORT)
    assert reply.status_code == 200, reply.text
    return reply.json()["results"][0]["outputs"]["text"]


def test_openais_client_streams_a_forced_call_and_sees_only_its_own_cache(site):
    client = openai_client(site)
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tool = {"type": "function", "function": {"name": "lamp", "parameters": schema}}
    choice = {"type": "function", "function": {"name": "lamp"}}
    asked = {"model": "chat", "messages": HELLO, "temperature": 0, "logit_bias": {END: 100}}
    chunks = client.chat.completions.create(**asked, tools=[tool], tool_choice=choice, stream=True)
    parts = [call.function for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(part.name or "" for part in parts) == "lamp"
    assert json.loads("".join(part.arguments or "" for part in parts)).keys() == {"on"}

    def cached(key):
        reply = client.with_options(api_key=key).chat.completions.create(**asked)
        return reply.usage.prompt_tokens_details.cached_tokens

    cached(site.key)
    assert (cached(site.key) > 20, cached(site.manage_key)) == (True, 0)


def test_stored_requests_and_jobs_give_what_a_call_does(site):
    expected, body = text(site), {"items": [{"inputs": {"prompt": "abc"}}], **SHORT}
    stored = site.http.post("/api/v1/models/chat/requests", json=body).headers["Location"]
    (result,) = site.http.get(stored, params={"wait": 60}).json()["results"]
    assert result["outputs"]["text"] == expected
    fields = {"model": "chat", "parameters": json.dumps(SHORT["parameters"])}
    rows = {"file": ("rows.csv", "prompt\nabc\nabc\n")}
    job = site.http.post("/api/v1/jobs", data=fields, files=rows).headers["Location"]
    wait_until(lambda: site.http.get(job).json()["status"] == "done", "the job")
    lines = site.http.get(f"{job}/output").text.splitlines()
    assert [json.loads(line)["outputs"]["text"] for line in lines] == [expected] * 2


def test_hanging_up_frees_the_only_slot(site):
    (server,) = servers(site)
    with streaming(site, "chat", "abc", max_new_tokens=CONTEXT) as events:
        next(events)
    assert len(text(site)) == 8
    # The whole text would take it several times as long.
    assert sum(server.cpu_times()[:2]) < 5


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_stream_goes_on_after_its_server_fails(site, fault):
    text(site)
    (server,) = servers(site)
    with streaming(site, "chat", "abc", max_new_tokens=3000) as events:
        first = next(events)
        server.send_signal(fault)
        *rest, done = events
    whole = done["data"]["results"][0]["outputs"]["text"]
    assert (text_of([first, *rest]), len(whole)) == (whole, 3000)
    assert len(text(site)) == 8
    assert not is_running(server)


def test_the_log_says_why_a_server_ended_and_quotes_no_caller(site):
    # llama.cpp prints the text that it cannot read, which is not UTF-8 here.
    parameters = {"max_new_tokens": 9, "logit_bias": {0xFF: 100, ord("Q"): 99}}
    reply = site.predict("chat", {"prompt": "x"}, parameters=parameters | {"presence_penalty": 2})
    assert "invalid_output" in reply.text
    schema = {"type": "string", "pattern": "^SECRET(.{999}){999}$"}
    site.predict("chat", {"messages": [["user", "SECRET"]]}, parameters={"json_schema": schema})
    servers(site)[0].terminate()
    wait_until(lambda: "llama.cpp's server exited" in site.worker.log, "the server's end")
    assert "llama.cpp's server exited" in site.cli("logs", "chat@1").stdout
    assert not [word for word in ("SECRET", "parse input", "httpx") if word in site.worker.log]


def test_it_can_be_a_canary(site):
    site.register("chat", site.file, SMALL)
    site.cli("alias", "set", "chat", "live", 1)
    site.cli("canary", "set", "chat", "live", 2, "--percent", 50)
    answered = set()

    def both_answered():
        answered.add(site.predict("chat@live", {"prompt": "a"}, **SHORT).json()["version"])
        return answered == {1, 2}

    wait_until(both_answered, "both arms")


def test_a_servers_memory_counts_and_an_eviction_ends_it(site):
    upload = {"file": ("tiny.gguf", site.file.read_bytes()), "config": ("c", json.dumps(LARGE))}
    path = "/api/v1/models/first/versions"
    assert site.http.post(path, files=upload, headers=site.manage_headers).is_success
    wait_until(lambda: site.predict("first", {"prompt": "a"}, **SHORT).is_success, "its load")
    (first,) = [s for s in servers(site) if s.memory_info().rss > 128 * MIB]
    site.register("second", site.file, LARGE)
    assert not is_running(first)


def test_no_server_outlives_a_worker_that_is_killed(site):
    text(site)
    running = servers(site)
    site.worker.kill()
    assert running
    wait_until(lambda: not any(map(is_running, running)), "the servers' end")
