"""What the files in deploy/ say."""

import json
import os
import re
import shutil

import yaml

from tests.support.pages import ROOT, commands, run

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
OBJECTS = [
    found
    for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for found in yaml.safe_load_all(path.read_text())
]
RULES = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]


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
