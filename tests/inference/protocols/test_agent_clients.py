"""LangChain and the OpenAI Agents SDK, unmodified, against a live server."""

from types import SimpleNamespace

import pytest

from tests.inference.protocols import environments
from tests.inference.protocols.test_clients import run_checks
from tests.support.generation import register_letters

pytestmark = [pytest.mark.heavy, pytest.mark.clients]

CLIENTS = "langchain-openai==1.8.11", "openai-agents==0.30.0"


def test_langchain_and_the_agents_sdk(stack):
    register_letters(stack, "agents-actor", "actor.py")
    served = SimpleNamespace(url=stack.url, key=stack.key, grpc="")
    # Neither may send a trace anywhere, whatever this machine's environment says.
    quiet = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING_V2": "false"}
    run_checks(environments.python_with(*CLIENTS), "agent_checks.py", served, **quiet)
