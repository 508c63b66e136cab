"""The retrieve-and-rerank example, run as its README says, on real models."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "retrieve-and-rerank"


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_questions_get_their_passages(make_stack, tmp_path):
    pytest.importorskip("transformers")
    stack = make_stack()
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    [commands] = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = stack.env | {"URL": stack.url, "KEY": stack.key, "PATH": path, "no_proxy": "127.0.0.1"}
    ran = subprocess.run(
        ["sh", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    tea, pan, chess = json.loads(ran.stdout.splitlines()[-1])["results"]
    assert "80 degrees" in tea["outputs"]["answer"]
    assert "cast-iron" in pan["outputs"]["answer"]
    assert chess["error"]["code"] == "no_output"
