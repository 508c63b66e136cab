"""A remote version in front of llama.cpp's real server, with a tiny model."""

import json
import subprocess

import httpx
import pytest

from batchline.core.config.remote_options import RemoteOptions
from batchline.core.data.checks import check_rows
from tests.support.processes import free_port, wait_until
from tests.support.tiny_gguf import END, TOOL_CALL, tiny_gguf
from workers.environments.llama_server import provide_server
from workers.environments.steps import Steps
from workers.generation.generator import read_item
from workers.generation.runtime import Rolling
from workers.runtimes.remote.openai import OpenAIGenerator, remote_server

# The first one to run may download the server.
pytestmark = [pytest.mark.heavy, pytest.mark.servers, pytest.mark.timeout(900)]

HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": UNIT}} for n in ("a", "b")]
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content or '' }}{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model, port = tiny_gguf(tmp_path_factory.mktemp("llama") / "m.gguf", TEMPLATE), free_port()
    options = "--host", "127.0.0.1", "--port", port, "-c", 2048, "-np", 1, "-t", 1, "--offline"
    command = [provide_server("cpu", Steps(print)), "-m", model, "--no-webui", *options]
    url = f"http://127.0.0.1:{port}"

    def ready():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(list(map(str, command))) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchline.settings.BATCHLINE_ALLOWED_URLS", [url])
        try:
            wait_until(ready)
            yield f"{url}/v1"
        finally:
            server.kill()


def asker(base, **options):
    options = RemoteOptions(f"{base}/models/m", "openai", **options)
    runtime = Rolling(OpenAIGenerator(remote_server(options)))

    def ask(given=HELLO, **parameters):
        row = {"prompt" if isinstance(given, str) else "conversation": given}
        (item,) = check_rows(
            runtime.signature, [row], [{"max_new_tokens": 200} | parameters]
        ).blocks
        generation = read_item(item.row(0), item.parameters)
        generation.owner = "one"
        runtime.generate([generation])
        if generation.error:
            return generation.error
        return {name: array.tolist() for name, array in generation.outputs().items()}

    # As a load does.
    ask("The sea", max_new_tokens=4)
    return ask


@pytest.fixture(scope="module")
def ask(base):
    return asker(base)


@pytest.mark.parametrize("given", [HELLO, "Hello"])
def test_schema_is_enforced(ask, given):
    outputs = ask(given, json_schema=UNIT, logit_bias={END: 100})
    assert json.loads(outputs["text"]) in ({"unit": "C"}, {"unit": "F"})


@pytest.mark.parametrize("name", "ab")
def test_named_tool_is_called_and_its_result_is_taken(ask, name):
    outputs = ask(
        tools=TOOLS, tool_choice=name, logit_bias={TOOL_CALL: 100, END: 99}, frequency_penalty=2
    )
    ((id, called, arguments),) = outputs["tool_calls"]
    assert (called, outputs["finish_reason"]) == (name, "tool_calls")
    assert json.loads(arguments).keys() == {"unit"}
    call = {"id": id, "function": {"name": called, "arguments": arguments}}
    turns = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": id, "content": "x" * 100}]
    again = ask(turns, tools=TOOLS, max_new_tokens=1)
    assert again["prompt_tokens"] > outputs["prompt_tokens"] + 100


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 100}]
)
def test_bias_and_penalties_change_the_text(ask, penalty):
    assert ask(logit_bias={ord("z"): 100}, max_new_tokens=3)["text"] == "zzz"
    assert ask(**penalty)["text"] != ask()["text"]


def test_prefix_is_reused_only_if_keys_may_share_it(ask, base):
    assert ["cached_tokens" in ask(max_new_tokens=1) for _ in range(2)] == [False, False]
    sharing = asker(base, share_prefixes=True)
    assert [sharing(max_new_tokens=1) for _ in range(2)][1]["cached_tokens"] > 10


def test_image_reaches_the_server_which_says_that_it_cannot_see(ask):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert "image input is not supported" in ask([{"role": "user", "content": [image]}]).message
