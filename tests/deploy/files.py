"""What the files in deploy/ say."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.support.pages import ROOT, commands, run

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
CHART = DEPLOY / "helm"
RULES = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]


def tool(name, *arguments, **options):
    if not shutil.which(name):
        pytest.skip(f"needs {name} on PATH")
    result = subprocess.run([name, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render(values):
    """The objects that the chart makes of these values, when it is installed as the guide says."""
    arguments = ["batchline", CHART, "--namespace", "batchline", "--values", "-"]
    given = json.dumps({"image": "example.com/batchline:1"} | values)
    return list(filter(None, yaml.safe_load_all(tool("helm", "template", *arguments, input=given))))


def find(objects, kind, name):
    (found,) = (e for e in objects if (e["kind"], e["metadata"]["name"]) == (kind, name))
    return found


def container(workload):
    (only,) = workload["spec"]["template"]["spec"]["containers"]
    return only


def prepare_compose(folder):
    """A copy of deploy/ in which the guide's first step has run. Returns what .env sets."""
    shutil.copytree(DEPLOY, folder, ignore=shutil.ignore_patterns(".env", "tls"))
    run(commands("production", "Compose")[0], os.environ, folder)
    return dict(line.split("=") for line in (folder / ".env").read_text().split())


def environment(service, variables):
    """As Compose fills it in."""

    def value(match):
        name, kind, default = match.groups()
        return variables[name] if kind == "?" else variables.get(name, default)

    given = SERVICES[service]["environment"]
    return {name: re.sub(r"\$\{(\w+):([-?])(.*?)\}", value, text) for name, text in given.items()}
