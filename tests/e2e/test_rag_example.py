"""The RAG example, run as its README says, on real models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pages import ROOT

EXAMPLE = ROOT / "examples" / "rag"


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_question_is_answered_from_its_paragraph(make_stack):
    pytest.importorskip("transformers")
    stack = make_stack()
    [commands] = re.findall(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.DOTALL)
    env = stack.env | {
        "BATCHLINE_URL": stack.url,
        "BATCHLINE_API_KEY": stack.manage_key,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
    }
    ran = subprocess.run(
        ["sh", "-ec", commands], cwd=EXAMPLE, env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    answer, sources = ran.stdout.split("\n\nSources:\n")
    assert "25 euros" in answer
    assert sources.startswith("- A membership costs 25 euros")
