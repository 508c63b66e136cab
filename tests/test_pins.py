"""The pins are whole and current. `scripts/pin` writes them again."""

import re
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
BASE, EXTRAS = "requirements.txt", "requirements-extras.txt"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def lines(name):
    return re.findall(r"(?m)^[^#\n].*", (ROOT / name).read_text().replace("\\\n", ""))


def releases(*names):
    pinned = defaultdict(list)
    for line in [line for name in names for line in lines(name)]:
        package, release = line.split()[0].split("==")
        pinned[package].append(release)
    return pinned


def unmet(requirements, pinned):
    def met(required):
        found = pinned[canonicalize_name(required.name)]
        return found and all(release in required.specifier for release in found)

    wanted = map(Requirement, requirements)
    return [str(each) for each in wanted if each.name != "batchline" and not met(each)]


@pytest.mark.parametrize("name", [BASE, EXTRAS])
def test_every_pin_has_hashes_and_nothing_names_a_host(name):
    pin = r"[a-z0-9-]+==[\w.]+( ; [^-/]+)?( +--hash=sha256:[0-9a-f]{64})+"
    assert [line[:80] for line in lines(name) if not re.fullmatch(pin, line)] == []


def test_every_declared_requirement_has_a_pin_that_fits():
    assert unmet(PROJECT["project"]["dependencies"], releases(BASE)) == []
    others = [
        *(each for extra in PROJECT["project"]["optional-dependencies"].values() for each in extra),
        *PROJECT["dependency-groups"]["dev"],
        *PROJECT["build-system"]["requires"],
        *lines("scripts/heavy-requirements.txt"),
    ]
    assert unmet(others, releases(BASE, EXTRAS)) == []


def test_both_builds_of_onnx_runtime_are_one_release():
    pinned = releases(BASE, EXTRAS)
    assert pinned["onnxruntime-gpu"] == pinned["onnxruntime"] != []
