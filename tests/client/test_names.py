"""The public names are a promise, and docs/reference/python.md is its text."""

import inspect
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

import batchline

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "python.md").read_text()


def listed(start, end, column=0):
    """What stands in backticks in one column of a table."""
    rows = re.findall(r"^\|(.*)\|$", PAGE[PAGE.index(start) : PAGE.index(end)], re.MULTILINE)
    return [name for row in rows for name in re.findall("`(.*?)`", row.split("|")[column])]


def written(name, function):
    bare = [
        parameter.replace(default=parameter.empty, annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
    ]
    return f"{name}{inspect.Signature(bare)}"


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def test_the_page_lists_exactly_the_public_names():
    assert sorted(listed("| Names", "## The client")) == batchline.__all__
    assert all(getattr(batchline, name) for name in batchline.__all__)


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_the_page_lists_exactly_the_calls_with_their_arguments(kind):
    client = getattr(batchline, kind)("http://127.0.0.1", "key")
    names = {*public(client), *(f"jobs.{name}" for name in public(client.jobs))} - {"jobs"}
    calls = [written(name, attrgetter(name)(client)) for name in names]
    assert {written("Client", type(client)), *calls} == set(listed("| Call |", "### Inputs"))


def test_the_page_lists_exactly_what_results_have():
    kinds = batchline.Results, batchline.Result, batchline.Token
    names = [name for kind in kinds for name in {*public(kind), *kind.__annotations__}]
    own = [name for name in names if not name.startswith("_") and name not in ("count", "index")]
    documented = [name.partition("(")[0] for name in listed("| Of |", "### Retries", 1)]
    assert sorted(documented) == sorted(own)


def test_a_client_loads_nothing_of_the_server(tmp_path):
    code = (
        "import sys, batchline; batchline.Client('http://127.0.0.1', 'key'); "
        "print({'django', 'celery', 'redis', 'registry', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    home = {"BATCHLINE_HOME": str(tmp_path / "home")}
    done = subprocess.run([sys.executable, "-c", code], env=home, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set()\n", "")
    assert list(tmp_path.iterdir()) == []
