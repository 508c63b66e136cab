"""LangChain and the OpenAI Agents SDK, unmodified, against the model of tests/support/actor.py."""

import asyncio
import os
from functools import reduce
from operator import add

import agents
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

ADDRESS = {"base_url": f"{os.environ['SERVER_URL']}/v1", "api_key": os.environ["SERVER_KEY"]}
MODEL = "agents-actor"

agents.set_tracing_disabled(True)


class Trip(pydantic.BaseModel):
    """A trip."""

    to: str
    days: int


def weather(city: str) -> str:
    """Return a city's weather."""
    return f"sun in {city}"


def price(nights: int) -> str:
    """Return the price of a stay."""
    return f"{nights * 80} euros"


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def responses(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


@pytest.fixture
def llm(responses):
    return ChatOpenAI(model=MODEL, use_responses_api=responses, stream_usage=True, **ADDRESS)


def test_langchain_tool_loop(llm, streamed):
    tools = {"weather": tool(weather), "price": tool(price)}
    bound = llm.bind_tools(list(tools.values()))

    def ask(messages):
        return reduce(add, bound.stream(messages)) if streamed else bound.invoke(messages)

    question = HumanMessage("hi")
    reply = ask([question])
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [
        ("weather", {"city": "Paris"}),
        ("price", {"nights": 3}),
    ]
    assert reply.usage_metadata["input_token_details"]["cache_read"] == 4
    results = [tools[call["name"]].invoke(call) for call in reply.tool_calls]
    assert ask([question, reply, *results]).text == "Heard sun in Paris and 240 euros."


def test_langchain_forced_choice(llm):
    reply = llm.bind_tools([weather, price], tool_choice="price").invoke("hi")
    assert [call["name"] for call in reply.tool_calls] == ["price"]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(llm, method, streamed):
    structured = llm.with_structured_output(Trip, method=method)
    trip = list(structured.stream("hi"))[-1] if streamed else structured.invoke("hi")
    assert trip == Trip(to="Paris", days=3)


def test_langchain_json_mode(llm):
    assert llm.with_structured_output(method="json_mode").invoke("hi") == {}


@pytest.mark.parametrize(
    ("output_type", "expected"),
    [(None, "Heard sun in Paris and 240 euros."), (Trip, Trip(to="Paris", days=3))],
)
def test_agent_runs_its_tools_and_answers(responses, streamed, output_type, expected):
    async def run():
        async with openai.AsyncOpenAI(**ADDRESS) as client:
            kind = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
            agent = agents.Agent(
                name="Guide",
                instructions="Be brief.",
                model=kind(MODEL, client),
                tools=[agents.function_tool(weather), agents.function_tool(price)],
                output_type=output_type,
            )
            if not streamed:
                first = await agents.Runner.run(agent, "hi")
            else:
                first = agents.Runner.run_streamed(agent, "hi")
                assert [event async for event in first.stream_events()]
            # A further turn sends back every item of the first.
            history = [*first.to_input_list(), {"role": "user", "content": "again"}]
            return first, await agents.Runner.run(agent, history)

    first, second = asyncio.run(run())
    assert first.final_output == expected
    outputs = [i.output for i in first.new_items if isinstance(i, agents.ToolCallOutputItem)]
    assert outputs == ["sun in Paris", "240 euros"]
    assert second.final_output


def test_agent_hands_off(responses, streamed):
    async def run():
        async with openai.AsyncOpenAI(**ADDRESS) as client:
            kind = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
            planner = agents.Agent(name="Planner", model=kind(MODEL, client), output_type=Trip)
            desk = agents.Agent(name="Desk", model=kind(MODEL, client), handoffs=[planner])
            if not streamed:
                return await agents.Runner.run(desk, "hi")
            result = agents.Runner.run_streamed(desk, "hi")
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (result.last_agent.name, result.final_output) == ("Planner", Trip(to="Paris", days=3))
