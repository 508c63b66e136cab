"""Schemas, tool calls and reasoning in the built-in loop, with scripted tokens."""

import json
import select
import socket
import threading
from functools import cache

import jsonschema
import pytest

from batchline.core.data.generation import joined_calls
from batchline.core.errors import ItemError
from tests.support.scripted import FAMILIES, Scripted
from workers.generation.generator import Generation, Sampling
from workers.generation.scheduler import Scheduler
from workers.generation.structured import matching

model = cache(Scripted)

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"$ref": "#/$defs/age"}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 1}},
}
ADA = '{"name": "Ada", "age": 36}'
# Its braces, quotes and marker must not end the call.
ODD = {"city": 'a}} "b\\ </tool_call> [TOOL_CALLS]'}
TAUGHT = ("no-tools", "other-calls")
SEVERAL = [family for family in FAMILIES if family not in ("llama", "no-tools")]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("get", CITY, strict=True), tool("get-all"), tool("add.person", PERSON)]


def written(family, *calls):
    """The calls as the family writes them. A model that knows no tools is taught Qwen's way."""
    write = FAMILIES["qwen" if family in TAUGHT else family][0]
    return write([{"id": "a1b2c3d4e", "function": {"name": n, "arguments": a}} for n, a in calls])


def item(script, earlier=(), tokens=400, **sampling):
    return Generation([*earlier, {"role": "user", "content": script}], Sampling(tokens, **sampling))


def run(generator, *generations):
    def explain(error):
        assert isinstance(error, ItemError), error
        return error

    scheduler = Scheduler(generator, 8, explain)
    for generation in generations:
        scheduler.add(generation)
    while scheduler:
        scheduler.tick()
    return generations[0]


def ask(family, script, opening="", **options):
    return run(model(family, opening), item(script, **options))


def said(generation):
    """The text, the reasoning, the calls and the finish reason."""
    assert generation.error is None
    pieces = generation.pieces
    return (
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [(call.name, call.arguments) for call in joined_calls(pieces)],
        pieces[-1].finish_reason,
    )


def called(generation):
    text, _, calls, reason = said(generation)
    assert (text, reason) == ("", "tool_calls")
    return [(name, json.loads(arguments)) for name, arguments in calls]


class TestSchemas:
    def test_each_item_of_a_batch_has_its_own(self):
        schemas = [PERSON, None, {"enum": ["yes"]}, {"type": "object"}, {"type": "integer"}]
        items = [item("Hello", json_schema=schema) for schema in schemas]
        run(model("qwen"), *items)
        assert said(items.pop(1)) == ("Hello", "", [], "eos_token")
        for each in items:
            text, *_, reason = said(each)
            jsonschema.validate(json.loads(text), each.sampling.json_schema)
            assert reason == "eos_token"

    def test_a_prompt_takes_one(self):
        generation = Generation(ADA + " and so on", Sampling(99, json_schema=PERSON))
        assert said(run(model("qwen"), generation))[0] == ADA

    @pytest.mark.parametrize("options", [{"stop": ("Ada",)}, {"ignore_eos": True}])
    def test_an_option_that_would_break_it_is_refused(self, options):
        error = ask("qwen", ADA, json_schema=PERSON, **options).error
        assert (error.code, error.path) == ("invalid_input", f"parameters.{next(iter(options))}")

    def test_a_stop_sequence_that_does_not_occur_changes_nothing(self):
        generation = ask("qwen", ADA, json_schema=PERSON, stop=("Adam", "}\n"))
        assert said(generation) == (ADA, "", [], "eos_token")

    @pytest.mark.parametrize(
        ("schema", "wrong", "right"),
        [
            ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0, 0.5),
            ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, -1, -1.001),
            ({"type": "string", "format": "date"}, "2023-02-29", "2024-02-29"),
            ({"type": "string", "format": "date"}, "1900-02-29", "2000-02-29"),
            ({"format": "date-time"}, "2023-02-29T10:00:00Z", "2023-12-29T10:00:00Z"),
        ],
    )
    def test_what_llguidance_alone_would_allow_is_kept_out(self, schema, wrong, right):
        schema = {"type": "object", "properties": {"enum": schema}}
        for value in (wrong, right):
            script = json.dumps({"enum": value})
            text = said(ask("qwen", script, json_schema=schema, tokens=50))[0]
            assert (text == script) == (value == right)

    def test_one_that_ends_with_the_last_token_allowed_is_not_cut_off(self):
        count = ask("qwen", ADA, json_schema=PERSON).generated_tokens
        assert said(ask("qwen", ADA, json_schema=PERSON, tokens=count))[3] == "eos_token"
        assert said(ask("qwen", ADA, json_schema=PERSON, tokens=count - 1))[3] == "length"

    def test_logprobs_are_the_models_own(self):
        pieces = ask("qwen", "no", json_schema={"const": 1}, logprobs=True, top_logprobs=1).pieces
        assert (pieces[0].token, pieces[0].top[0][0]) == ("1", "n")
        assert pieces[0].logprob == pytest.approx(pieces[0].top[0][1] - 7, abs=1e-4)

    @pytest.mark.parametrize("space", [" ", "\n"])
    def test_whitespace_is_bounded_whatever_the_schema_asks(self, space):
        schema = {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}
        assert space * 2 not in said(ask("qwen", "{" + space * 99, json_schema=schema))[0]

    def test_a_string_may_spell_a_control_token(self):
        text = said(ask("qwen", "", json_schema={"const": "a<end><think>b"}))[0]
        assert json.loads(text) == "a<end><think>b"

    @pytest.mark.parametrize(
        ("schema", "why"),
        [
            ({"type": "array", "uniqueItems": True}, "uniqueItems"),
            ({"items": {"enum": [[2**53 + 1]]}}, "rounded"),
            ({"type": "object", "minProperties": 2}, "repeating a key"),
            ({"not": {}, "x-guidance": {"lenient": True}}, "not"),
            ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
            ({"type": "string", "pattern": "(?=a)"}, "look-around"),
            ({"type": "wrong"}, "wrong"),
            (PERSON | {"$defs": {"age": {"$ref": "#/$defs/age"}}}, "no text can go on"),
            ({"patternProperties": {f"^{n}$": {} for n in range(65)}}, "over 64"),
            ({"allOf": [{"anyOf": [CITY, {"required": ["a"]}]}] * 30}, "too large"),
        ],
    )
    def test_one_that_cannot_be_enforced_fails_alone_and_says_why(self, schema, why):
        good = item(ADA, json_schema=PERSON)
        error = run(model("qwen"), item("", json_schema=schema), good).error
        assert (error.code, error.path) == ("invalid_input", "parameters.json_schema")
        assert why in str(error)
        assert said(good)[0] == ADA

    def test_a_remote_reference_is_not_fetched(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
            assert url in str(ask("qwen", "", json_schema={"$ref": url}).error)
            assert not select.select([server], [], [], 0)[0]

    def test_the_batch_does_not_wait_for_one_that_is_slow_to_compile(self, monkeypatch):
        done, build = threading.Event(), matching.GrammarCompiler._build
        monkeypatch.setattr(matching, "MAX_COMPILE_SECONDS", 0.01)
        monkeypatch.setattr(
            matching.GrammarCompiler, "_build", lambda *a: done.wait() and build(*a)
        )
        free = item("Hello")
        error = run(model("qwen"), item("", json_schema=PERSON), free).error
        done.set()
        assert ("over 0.01 s to compile" in str(error), said(free)[0]) == (True, "Hello")

    def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_schemas(self):
        generator, free = Scripted("qwen"), item("Hello")
        generator.vocabulary.compiler = matching.GrammarCompiler("{}", [0])
        error = run(generator, item("", json_schema=PERSON), free).error
        assert ("cannot read its tokenizer" in str(error), said(free)[0]) == (True, "Hello")


@pytest.mark.parametrize("family", FAMILIES)
class TestEachFamily:
    def test_a_call_is_streamed(self, family):
        generation = ask(family, written(family, ("get", ODD)), tools=TOOLS)
        assert called(generation) == [("get", ODD)]
        first, *rest = [part for piece in generation.pieces for part in piece.calls]
        assert (first.name, first.id[:5], len(rest) > 20) == ("get", "call_", True)
        assert not any(part.id or part.name for part in rest)

    def test_text_stays_text(self, family):
        for text in (' Hi <tool [TOOL {"name": "get"}\n', '{"name": "Ada", "parameters": {}}', ""):
            assert said(ask(family, text, tools=TOOLS)) == (text, "", [], "eos_token")

    @pytest.mark.parametrize("choice", ["required", "add.person"])
    def test_a_forced_call_is_made_by_a_model_that_would_rather_talk(self, family, choice):
        ((name, arguments),) = called(ask(family, "Hello", tools=TOOLS[2:], tool_choice=choice))
        assert name == "add.person"
        jsonschema.validate(arguments, PERSON)

    def test_a_named_choice_allows_no_other(self, family):
        script = written(family, ("get", ODD))
        assert called(ask(family, script, tools=TOOLS, tool_choice="get-all")) == [("get-all", {})]

    def test_wrong_arguments_cannot_be_written(self, family):
        ((_, arguments),) = called(ask(family, written(family, ("get", {"city": 1})), tools=TOOLS))
        jsonschema.validate(arguments, CITY)

    def test_none_makes_no_call(self, family):
        generation = ask(family, written(family, ("get", ODD)), tools=TOOLS, tool_choice="none")
        assert said(generation)[2:] == ([], "eos_token")
        assert "add.person" not in model(family, "").vocabulary.rendered

    def test_with_a_schema_the_reply_is_a_call_or_fits(self, family):
        both = {"tools": TOOLS, "json_schema": PERSON}
        assert called(ask(family, written(family, ("get", ODD)), **both)) == [("get", ODD)]
        for name in ("get", written("no-tools", ("get", {})).replace("«", "").replace("»", "")):
            answer = json.dumps({"name": name, "age": 3})
            assert said(ask(family, answer, **both)) == (answer, "", [], "eos_token")
        jsonschema.validate(json.loads(said(ask(family, '{"x', **both))[0]), PERSON)

    def test_a_call_that_is_cut_off_loses_nothing(self, family):
        script, arguments = written(family, ("get", {"city": "Oslo"})), '{"city": "Oslo"}'
        for count in range(1, ask(family, script, tools=TOOLS).generated_tokens):
            generation = ask(family, script, tools=TOOLS, tokens=count)
            text, _, calls, reason = said(generation)
            raw = "".join(piece.token for piece in generation.pieces)
            assert reason == "length"
            if calls:
                start = raw.find('{"c')
                assert arguments.startswith(calls[0][1])
                assert start < 0 or calls[0][1] == raw[start : start + len(arguments)]
            else:
                assert text == raw

    def test_the_model_is_told_of_tools_calls_and_results(self, family):
        calls = [
            {"id": f"call_{n}", "type": "function", "function": {"name": "get", "arguments": text}}
            for n, text in enumerate(['{"city":"Oslo"}', '{"city": "Ro'])
        ]
        earlier = [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "content": "Snow", "tool_call_id": "call_0"},
            {"role": "tool", "content": "Sun", "tool_call_id": "call_1"},
        ]
        before = json.dumps(earlier)
        assert said(ask(family, "Cold", earlier=earlier, tools=TOOLS))[0] == "Cold"
        prompt = model(family, "").vocabulary.rendered
        for text in ("add.person", "minimum", '{"city": "Oslo"}', "Ro", "Snow", "Sun", "Weather?"):
            assert text in prompt
        assert ("You can call these tools" in prompt) == (family in TAUGHT)
        assert json.dumps(earlier) == before


class TestCalls:
    @pytest.mark.parametrize("family", SEVERAL)
    def test_several_follow_text_unless_only_one_may(self, family):
        calls = [("get-all", {}), ("get", ODD), ("add.person", json.loads(ADA))]
        script = "Let me see." + written(family, *calls)
        text, _, made, reason = said(ask(family, script, tools=TOOLS, stop=(".!", "city")))
        assert (text, reason) == ("Let me see.", "tool_calls")
        assert [(name, json.loads(arguments)) for name, arguments in made] == calls
        single = ask(family, script, tools=TOOLS, parallel_tool_calls=False)
        assert said(single) == ("Let me see.", "", [("get-all", "{}")], "tool_calls")

    @pytest.mark.parametrize("family", ["llama", "no-tools"])
    def test_some_models_make_one_at_a_time(self, family):
        script = written(family, ("get-all", {})) * 2
        assert called(ask(family, script, tools=TOOLS)) == [("get-all", {})]

    def test_a_second_call_that_is_cut_off_in_its_name_comes_as_text(self):
        script = written("qwen", ("get-all", {})) + '\n«<tool_call>»\n{"name": "add.p'
        count = len(model("qwen", "").vocabulary.split(script))
        text, _, calls, _ = said(ask("qwen", script, tools=TOOLS, tokens=count))
        assert (text, calls) == ('<tool_call>\n{"name": "add.p', [("get-all", "{}")])

    @pytest.mark.parametrize("start", ["«<|python_tag|>»{", '{"type": "function", '])
    def test_llamas_other_spellings(self, start):
        script = start + written("llama", ("get", ODD))[1:]
        assert called(ask("llama", script, tools=TOOLS)) == [("get", ODD)]

    def test_what_only_looks_like_llamas_call_is_text(self):
        for text in (written("llama", ("unknown", {})), "\t" + written("llama", ("get", {}))):
            assert said(ask("llama", text, tools=TOOLS)) == (text, "", [], "eos_token")

    def test_a_call_that_reasoning_mentions_is_not_made(self):
        script = "<think>Use <tool_call>?</think>No"
        assert said(ask("hermes-in-text", script, tools=TOOLS))[:2] == ("No", "Use <tool_call>?")

    @pytest.mark.parametrize("family", ["qwen", "mistral", "mistral-list"])
    def test_text_that_spells_a_control_token_stays_text(self, family):
        script = "<think>[THINK]" + written(family, ("get", {"city": "Oslo"}))
        script = script.replace("«", "").replace("»", "")
        assert said(ask(family, script, tools=TOOLS)) == (script, "", [], "eos_token")

    def test_only_a_strict_tool_fails_for_a_schema_that_cannot_be_enforced(self):
        script = written("qwen", ("odd", {"city": "Oslo"}))
        for wrong in ({"not": {}}, {"type": "string", "pattern": "(?=a)"}):
            schema = {"properties": {"city": wrong}}
            tools = [*TOOLS, tool("odd", schema)]
            assert called(ask("qwen", script, tools=tools)) == [("odd", {"city": "Oslo"})]
            error = ask("qwen", script, tools=[*TOOLS, tool("odd", schema, strict=True)]).error
            assert error.path == "parameters.tools[3].function.parameters"

    def test_strict_schemas_have_a_size_in_all(self):
        large = [tool(name, CITY | {"title": "x" * 70_000}, strict=True) for name in "ab"]
        assert "over 131072 characters" in str(ask("qwen", "", tools=large).error)

    def test_an_image_is_refused(self):
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
        assert "no images" in str(ask("qwen", "", earlier=[image]).error)


THOUGHTS = {
    "qwen": ("«<think>»\n", "\n«</think>»\n\n"),
    "hermes-in-text": ("<think>\n", "</think>\n"),
    "mistral": ("«[THINK]»", "«[/THINK]»"),
}


@pytest.mark.parametrize("family", THOUGHTS)
@pytest.mark.parametrize("in_prompt", [False, True])
class TestReasoning:
    def think(self, family, in_prompt, answer, **options):
        opener, closer = THOUGHTS[family]
        script = f"{'' if in_prompt else opener}So é </th {{.{closer}{answer}"
        return ask(family, script, opener * in_prompt, **options)

    def test_it_is_apart_from_the_answer_and_has_no_stop(self, family, in_prompt):
        generation = self.think(family, in_prompt, "Yes. So", stop=("So",))
        assert said(generation) == ("Yes. ", "So é </th {.", [], "stop_sequence")
        assert 12 <= generation.reasoning_tokens <= generation.generated_tokens - len("Yes. So")

    def test_a_schema_starts_after_it(self, family, in_prompt):
        generation = self.think(family, in_prompt, ADA + "!", json_schema=PERSON)
        assert said(generation) == (ADA, "So é </th {.", [], "eos_token")

    def test_a_forced_call_starts_after_it(self, family, in_prompt):
        generation = self.think(family, in_prompt, "No", tools=TOOLS, tool_choice="get-all")
        assert said(generation) == ("", "So é </th {.", [("get-all", "{}")], "tool_calls")

    def test_another_worker_goes_on_from_any_token(self, family, in_prompt):
        script = "Wait. " + written(family, ("get", {"city": 1}))
        whole = self.think(family, in_prompt, script, tools=TOOLS)
        assert said(whole)[0::3] == ("Wait.", "tool_calls")
        for count in range(1, len(whole.pieces) + 1, 3):
            again = Generation(whole.prompt, whole.sampling, whole.pieces[:count])
            run(model(family, THOUGHTS[family][0] * in_prompt), again)
            assert (said(again), again.reasoning_tokens) == (said(whole), whole.reasoning_tokens)


def test_reasoning_that_is_cut_off_is_kept():
    assert said(ask("qwen", "«<think>»abcdef", tokens=4)) == ("", "abc", [], "length")


def test_reasoning_that_the_prompt_has_closed_cannot_open_again():
    generation = ask("qwen", "«<think>»a", "«<think>»\n«</think>»\n", json_schema={"const": 1})
    assert said(generation) == ("1", "", [], "eos_token")


def test_a_prompts_continuation_is_left_as_it_is():
    generation = Generation("«<think>» a «</think>» b", Sampling(99))
    assert said(run(model("qwen"), generation))[:2] == ("<think> a </think> b", "")
