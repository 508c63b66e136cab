import re
import shlex
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from batchline.cli import main
from scripts.cli_reference import PAGE, contexts, render


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "batchline.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Usage: batchline ")
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"django", "numpy", "celery", "redis", "httpx", "uvicorn", "onnxruntime"}


@pytest.mark.parametrize("context", [*contexts()], ids=lambda context: context.command_path)
def test_every_command_has_an_example_that_uses_its_real_options(context):
    examples = re.findall(rf"^ +.*\b({context.command_path}\b.*)$", context.get_help(), re.M)
    assert re.search(r"Examples?:", context.get_help())
    assert examples
    if not isinstance(context.command, click.Group):
        known = {name for option in context.command.params for name in option.opts}
        for example in examples:
            words = shlex.split(example) if example.count("`") == 0 else []
            assert {word for word in words if word.startswith("--")} <= known


def test_commands_that_list_take_json():
    commands = {c.command_path: c.command for c in contexts() if not hasattr(c.command, "commands")}
    listing = [
        path
        for path, command in commands.items()
        if path.endswith(" list") or command.help.startswith(("List ", "Show "))
    ]
    assert "batchline status" in listing
    assert [p for p in listing if not any("--json" in o.opts for o in commands[p].params)] == []


def test_the_reference_is_current():
    assert PAGE.read_text() == render(), "run: python scripts/cli_reference.py"


@pytest.mark.parametrize("name", ["nothing", "_options", "__main__", "../up"])
def test_an_unknown_command_is_a_usage_error(name):
    result = CliRunner().invoke(main, [name])
    assert result.exit_code == 2
    assert "No such command" in result.stderr
