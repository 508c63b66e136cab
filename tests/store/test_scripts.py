"""Checks the includes. Lua would notice a missing one only on the path that uses it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from batchline.store import scripts
from batchline.store.epoch import read_epoch

LUA = Path(scripts.__file__).with_name("lua")
FILES = sorted(str(path.relative_to(LUA)) for path in LUA.rglob("*.lua"))


def code(text):
    return re.sub(r"--.*|'[^'\n]*'", "", text)


def defined(text):
    return set(re.findall(r"^local (?:function )?(\w+)", text, re.MULTILINE))


def used(text):
    """Return the functions that the text calls and the constants that it reads."""
    return set(re.findall(r"(?<![.:\w])(\w+(?=\()|[A-Z_]+\b)", code(text)))


LIBRARIES = {name: defined((LUA / name).read_text()) for name in FILES if name.startswith("lib/")}


@pytest.mark.parametrize("name", FILES)
def test_file_includes_exactly_the_libraries_that_it_uses(name):
    text = (LUA / name).read_text()
    needed = {library for library, names in LIBRARIES.items() if names & used(text)}
    included = set(re.findall(r"^--#include (lib/.*)", text, re.MULTILINE))
    assert included == needed - {name, "lib/prelude.lua"}


@pytest.mark.parametrize("name", [path.stem for path in sorted(LUA.glob("*.lua"))])
def test_script_compiles_and_defines_each_function_once(redis_client, name):
    source = scripts.Script(name).source
    redis_client.script_load(source)
    functions = re.findall(r"^local function (\w+)", source, re.MULTILINE)
    assert len(functions) == len(set(functions))


def test_script_runs_after_redis_has_forgotten_it(redis_client):
    epoch = read_epoch(redis_client)
    redis_client.script_flush()
    assert read_epoch(redis_client) == epoch


FORKED_MEANWHILE = """
import os, signal, threading
from batchline.store import scripts

reading, lines = threading.Event(), scripts._lines

def never_done(*_):
    reading.set()
    threading.Event().wait()

scripts._lines = never_done
threading.Thread(target=scripts.SWEEP.command, args=[{}], daemon=True).start()
reading.wait()
if not os.fork():
    signal.alarm(20)
    scripts._lines = lines
    scripts.CLAIM.command({})
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_child_that_is_forked_while_a_thread_reads_a_script_can_read_its_own():
    subprocess.run([sys.executable, "-c", FORKED_MEANWHILE], check=True)
