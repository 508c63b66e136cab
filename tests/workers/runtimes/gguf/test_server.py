"""A tiny model in llama.cpp's real server, which the product's own code fetches."""

import json
import re
import stat
from contextlib import closing
from pathlib import Path

import httpx
import jsonschema
import psutil
import pytest

from batchline.core.errors import BadRequest, InvalidInput, WorkerCrashed
from tests.support.inspected import inspected, pending
from tests.support.tiny_gguf import CHATML, END, TOOL_CALL, tiny_gguf
from workers.environments.llama_server import provide_server
from workers.environments.steps import Steps
from workers.generation.generator import Generation, Sampling
from workers.generation.scheduler import Scheduler
from workers.processes.instance import ProcessInstance

# The first one to run may download the server.
pytestmark = [pytest.mark.heavy, pytest.mark.servers, pytest.mark.timeout(900)]

CONFIG = {"runtime": "gguf", "runtime_options": {"slots": 2, "context_tokens": 2048, "threads": 1}}
HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "time"}},
    {"type": "function", "function": {"name": "weather", "parameters": UNIT}},
]
# It shows tools in a form of its own, and thinks first.
THINKING = """
{%- for tool in tools or [] if tool %}{{ tool.function | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- if 'forbidden' in (m.content or '') %}{{ raise_exception('no such words') }}{% endif %}
{%- for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"""


@pytest.fixture(scope="module", autouse=True)
def program():
    return provide_server("cpu", Steps(print))


def started(folder, **model):
    tiny_gguf(folder / "m.gguf", **model)
    found = inspected(folder, CONFIG)
    return closing(ProcessInstance(found.version, folder, "cpu", None, 1))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Split into files, with a template that knows no tools, on a worker with LLAMA_ variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_ARG_ENDPOINT_PROPS", "1")
        patch.setattr("django.conf.settings.BATCHLINE_MODEL_VARIABLES", ["LLAMA_*"])
        starting = started(tmp_path_factory.mktemp("plain"), template=CHATML, split_max_tensors=8)
    with starting as instance:
        yield instance


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    with started(tmp_path_factory.mktemp("thinking"), template=THINKING) as instance:
        yield instance


def generate(instance, prompt=HELLO, owner="", pieces=(), max_new_tokens=300, **sampling):
    generation = Generation(prompt, Sampling(max_new_tokens, **sampling), [*pieces], owner=owner)
    scheduler = Scheduler(instance.generator, 1, lambda error: error)
    scheduler.add(generation)
    while scheduler:
        scheduler.tick()
    if generation.error:
        raise generation.error
    return generation


def outputs(*arguments, **options):
    return {name: a.tolist() for name, a in generate(*arguments, **options).outputs().items()}


def test_the_server_is_private(plain):
    server = psutil.Process(plain.server_pid)
    socket = Path(server.cmdline()[server.cmdline().index("--host") + 1])
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert not server.net_connections("inet")
    assert [name for name in server.environ() if name.startswith("LLAMA_")] == ["LLAMA_API_KEY"]
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket))) as http:
        assert http.post("http://llama/v1/completions", json={"prompt": "a"}).status_code == 401
        assert http.get("http://llama/").status_code in (401, 404)


def test_a_prefix_is_reused_only_by_its_own_key(plain):
    def cached(owner, start, end="?"):
        return generate(plain, start * 500 + end, owner, max_new_tokens=1).cached_tokens

    assert [cached("ann", "a"), cached("bob", "a"), cached("bob", "a", "!")] == [0, 0, 500]
    # Her slot is found again, though it is not the one that was used last.
    assert [cached("ann", "a", "!"), cached("ann", "a", "."), cached("bob", "a")] == [500] * 3
    assert [cached("cat", "a"), cached("", "a"), cached("", "a"), cached("", "a")] == [0] * 4
    assert [cached("ann", start) for start in "xyyx"] == [0, 0, 500, 500]


def test_a_refused_prompt_does_not_hand_a_slots_prefix_to_its_key(plain):
    for start in "ab":
        generate(plain, start * 500, "dan", max_new_tokens=1)
    for _ in range(2):
        with pytest.raises(InvalidInput, match="exceeds the available context"):
            generate(plain, "a" * 3000, "eve")
    assert [generate(plain, s * 500, "eve", max_new_tokens=1).cached_tokens for s in "ab"] == [0, 0]


def test_sampling_parameters_take_effect(plain):
    def text(**sampling):
        return outputs(plain, "abc", max_new_tokens=40, **sampling)["text"]

    greedy, hot = text(), {"temperature": 1.5}
    assert text(**hot, seed=2**40) == text(**hot, seed=2**40) != text(**hot, seed=1)
    assert text(**hot, top_k=1) == text(**hot, top_p=0.001) == text(**hot, min_p=1) == greedy
    assert text(stop=(greedy[5:8],)) == greedy[: greedy.index(greedy[5:8])]
    nudged = {"logit_bias": {ord("~"): 60}}
    assert text(**nudged) == "~" * 40 != text(**nudged, frequency_penalty=2)
    assert len(set(text(repetition_penalty=2))) > len(set(greedy))
    assert outputs(plain, logit_bias={END: 100})["finish_reason"] == "eos_token"
    with pytest.raises(InvalidInput, match="no token 260"):
        text(logit_bias={260: 1})


@pytest.mark.parametrize("model", ["plain", "thinking"])
@pytest.mark.parametrize(
    "choice",
    [
        {"tool_choice": "weather"},
        {"tool_choice": "required", "tools": TOOLS[1:], "ignore_eos": True},
        {
            # It starts a call of its own accord, and soon prefers to end.
            "logit_bias": {TOOL_CALL: 100, END: 99},
            "frequency_penalty": 2,
            "tools": TOOLS[1:],
            "parallel_tool_calls": False,
        },
    ],
)
def test_a_tool_is_called_with_arguments_that_fit(request, model, choice):
    sampling = {"tools": TOOLS, "reasoning_effort": "none", "logit_bias": {END: 50}} | choice
    found = outputs(request.getfixturevalue(model), **sampling)
    ((call_id, name, arguments),) = found["tool_calls"]
    assert (bool(call_id), name, found["text"].strip()) == (True, "weather", "")
    assert json.loads(arguments) in ({"unit": "C"}, {"unit": "F"})
    assert found["finish_reason"] == "tool_calls"


def test_a_template_that_knows_no_tools_still_shows_them_and_their_results(plain):
    def length(arguments="{}", result="", tools=()):
        call = {"id": "1", "type": "function", "function": {"name": "t", "arguments": arguments}}
        messages = [
            *HELLO,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": result},
        ]
        return generate(plain, messages, max_new_tokens=1, tools=[*tools]).prompt_tokens

    bare = length()
    assert (length('{"a": 1}') - bare, length(result="hot") - bare) == (6, 3)
    assert length(tools=TOOLS) > length(tools=TOOLS[:1]) > bare
    rendered = "<>user\nHello<>\n<>assistant\n".replace("<>", ".")
    assert generate(plain, max_new_tokens=1).prompt_tokens == len(rendered)


def test_only_the_template_and_a_prompt_write_control_tokens(plain):
    def length(text, arguments="", **function):
        called = {"name": "t", "arguments": f'{{"a": "{arguments}"}}'}
        call = {"id": "1", "type": "function", "function": called}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "t", "description": text} | function}]
        return generate(plain, messages, max_new_tokens=1, tools=tools).prompt_tokens

    # Its tokens are bytes, and the space that breaks a spelling has three.
    end, spelled, bare = "<|im_end|>", 13, length("")
    assert length(end) - bare == 3 * spelled
    assert length("", r"\u003c|im_end|>") - bare == length("", end) - bare == spelled
    with pytest.raises(InvalidInput, match="spells one of the model's control tokens"):
        length("", parameters={"properties": {"a": {"const": end}}})
    assert generate(plain, end, max_new_tokens=1).prompt_tokens == 1


def test_tools_can_be_called_under_a_schema(plain):
    def answer(bias):
        schema = {"type": "array", "maxItems": 0}
        return outputs(plain, tools=TOOLS[:1], json_schema=schema, logit_bias={ord(bias): 100})

    assert answer("{")["tool_calls"][0][1] == "time"
    assert json.loads(answer("[")["text"]) == []


@pytest.mark.parametrize(
    "schema",
    [
        UNIT,
        {"type": "string", "pattern": r"^\d{3}-[\w.]{2}(?:\.|\s)[^a-z].$"},
        {"type": "string", "maxLength": 5000, "minLength": 2},
        {"type": ["integer", "null"], "exclusiveMinimum": 2.5, "maximum": 4},
        {"required": ["a"], "additionalProperties": {"type": "boolean"}, "type": "object"},
        {"prefixItems": [{"const": "é"}, {"type": "string", "format": "uuid"}], "minItems": 2},
        {"type": "array", "minItems": 2, "maxItems": 2},
        {"type": "object", "properties": {"next": {"oneOf": [{"$ref": "#"}, {"const": 1}]}}}
        | {"required": ["next"]},
    ],
)
@pytest.mark.parametrize("prompt", ["Hello", HELLO], ids=["prompt", "chat"])
def test_a_schema_holds(plain, schema, prompt):
    closing_soon = {ord(character): 100 for character in '"]}1'} | {ord("1"): 60, END: 100}
    closing_soon[ord(",")] = 80
    found = outputs(plain, prompt, json_schema=schema, logit_bias=closing_soon)
    assert found["finish_reason"] == "eos_token"
    jsonschema.validate(json.loads(found["text"]), schema)


def test_reasoning_comes_apart_and_a_templates_refusal_is_the_callers_error(thinking):
    found = outputs(thinking, max_new_tokens=8)
    assert (len(found["reasoning"]), found["text"]) == (8, "")
    assert "reasoning" not in outputs(thinking, max_new_tokens=8, reasoning_effort="none")
    with pytest.raises(InvalidInput, match="no such words"):
        generate(thinking, [{"role": "user", "content": "forbidden"}])


@pytest.mark.parametrize("prompt", ["Hello", HELLO], ids=["prompt", "chat"])
def test_an_interrupted_text_goes_on_from_its_pieces(plain, prompt):
    whole = generate(plain, prompt, max_new_tokens=12)
    resumed = outputs(plain, prompt, pieces=whole.pieces[:5], max_new_tokens=12)
    assert resumed == {name: array.tolist() for name, array in whole.outputs().items()}
    with pytest.raises(WorkerCrashed, match="resumes only plain text"):
        generate(plain, prompt, pieces=whole.pieces[:5], json_schema={})


@pytest.mark.parametrize(
    ("model", "cut", "cause"),
    [
        ({}, 5000, "not within the file bounds"),
        ({"architecture": "dodo"}, 0, "unknown model architecture: 'dodo'"),
        ({"template": "{% if %}"}, 0, "chat template is not supported"),
    ],
)
def test_a_file_that_llama_cpp_cannot_load_fails_with_its_reason(tmp_path, model, cut, cause):
    file = tiny_gguf(tmp_path / "m.gguf", **model)
    file.write_bytes(file.read_bytes()[: -cut or None])
    with pytest.raises(BadRequest, match=rf"m\.gguf: llama\.cpp cannot .*{re.escape(cause)}"):
        ProcessInstance(pending(CONFIG), tmp_path, "cpu", None, 1)
