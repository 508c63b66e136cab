"""The files in deploy/ use the product's real settings, commands and metrics."""

import json
import re
import subprocess
import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from django.core import checks
from prometheus_client.parser import text_string_to_metric_families

from batchline.cli import main
from batchline.codecs.native.errors import STATUS
from batchline.store.membership import Membership, WorkerReport
from batchline.store.telemetry.counters import add_counts
from inference.observability.metrics import exposition
from tests.deploy.files import DEPLOY, RULES, SERVICES, TARGETS
from tests.support.pages import ROOT, commands

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def test_every_setting_is_real():
    real = set(re.findall(r"BATCHLINE_\w+", (ROOT / "docs/reference/settings.md").read_text()))
    guides = [ROOT / f"docs/howto/{name}.md" for name in ("production", "monitor", "back-up")]
    for path in [*DEPLOY.glob("**/*.yaml"), DEPLOY / "Dockerfile", ROOT / "SECURITY.md", *guides]:
        uncommented = re.sub(r"(?m)^ *# .*", "", path.read_text())
        assert set(re.findall(r"BATCHLINE_\w+", uncommented)) <= real, path


def test_every_command_line_parses():
    lines = [s["command"] for s in SERVICES.values() if s["image"] == "batchline"]
    lines += map(json.loads, re.findall(r"(?m)^CMD (.*)", DOCKERFILE))
    assert len(lines) == 5
    for name, *arguments in lines:
        main.get_command(None, name).make_context(name, arguments)


def test_the_image_asks_for_real_extras_and_is_sent_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = ",".join(re.findall(r"(?m)^ARG EXTRAS=(.*)", DOCKERFILE)).split(",")
    assert set(extras) <= set(project["project"]["optional-dependencies"])
    sent = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    assert set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]) <= set(sent)


def test_queries_use_real_metrics_labels_and_codes(db, stack, redis_client):
    counts = Counter({"items:ok": 1, "refused:unavailable": 1, "tokens:prompt": 1})
    add_counts(redis_client, {"iris@1": counts})
    on_gpu = Membership(redis_client, "gpu.1")
    on_gpu.register("gpu", {})
    on_gpu.renew(WorkerReport("gpu", "host", 1, "gpu", "cuda:0", 1, True, gpu_used_bytes=1))
    # The session's server has the default pool's worker, which this process lacks.
    served = exposition(lambda _: True).decode(), stack.http.get("/metrics").text
    labels = defaultdict(set)
    for text in served:
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels[sample.name] |= set(sample.labels)

    queries = [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES]
    for query, text in queries + [(t["expr"], t["legendFormat"]) for t in TARGETS]:
        names = set(re.findall(r"batchline_\w+", query))
        assert names
        assert names <= set(labels), query
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        used += re.findall(r'(\w+)(?:=~|!=|=)"', query) + re.findall(r"(\w+) ?}}", text)
        assert all(set(used) <= labels[name] for name in names), query
        for codes in re.findall(r'(?:outcome|code)[=!~]+"(.*?)"', query):
            assert set(codes.split("|")) <= {"ok", *STATUS}


def test_the_guide_lists_every_alert():
    listed = re.findall(r"`(Batchline\w+)`", (ROOT / "docs/howto/monitor.md").read_text())
    assert listed == [rule["alert"] for rule in RULES]


def test_the_deploy_check_is_clean_with_the_guides_settings(make_stack):
    env = make_stack(start=False).env
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    (script,) = commands("production", "TLS")
    result = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "no issues" in result.stdout


@pytest.mark.parametrize(("hosts", "ids"), [(["*"], ["batchline.W002"]), (["a.example.com"], [])])
def test_the_deploy_check_asks_for_host_names(settings, hosts, ids):
    settings.ALLOWED_HOSTS = hosts
    found = checks.run_checks(tags=["security"], include_deployment_checks=True)
    assert [message.id for message in found if message.id.startswith("batchline")] == ids
