"""The files in deploy/ pass the tools that need no container engine."""

import json

import pytest
import yaml

from tests.deploy.files import DEPLOY, RULES, TARGETS, environment, prepare_compose, tool

pytestmark = pytest.mark.heavy

# For each alert, series on which it fires and series on which it must not, a sample a minute.
ITEMS = 'batchline_items_total{model="m",version="1",outcome="%s"}'
OLDEST = 'batchline_queue_oldest_seconds{model="m",version="1",lane="%s"}'
REFUSED = 'batchline_refused_total{model="m",version="1",code="%s"}'
WORKERS, QUEUED = 'batchline_workers{pool="p"}', 'batchline_pool_items{pool="p"}'
SLEEPING = 'batchline_pool_sleeping{pool="p"}'
SERIES = {
    "BatchlineDown": ({WORKERS: "1 stale"}, {WORKERS: "0x30"}),
    "BatchlineNoWorker": (
        {WORKERS: "0x30", QUEUED: "5x30", SLEEPING: "0x30"},
        {WORKERS: "0x30", QUEUED: "5x30", SLEEPING: "1x30"},
    ),
    "BatchlineCallersWait": ({OLDEST % "live": "11x30"}, {OLDEST % "background": "11x30"}),
    "BatchlineItemsFail": (
        {ITEMS % "ok": "0+90x30", ITEMS % "model_error": "0+10x30"},
        {ITEMS % "ok": "0+90x30", ITEMS % "invalid_input": "0+10x30"},
    ),
    "BatchlineOverloaded": (
        {REFUSED % "unavailable": "0+60x30"},
        {REFUSED % "rate_limited": "0+60x30"},
    ),
    "BatchlineBacklog": ({OLDEST % "background": "4000x30"}, {OLDEST % "background": "60x30"}),
}


def test_the_dockerfile_passes_hadolint():
    tool("hadolint", DEPLOY / "Dockerfile")


def test_compose_reads_its_file_and_publishes_only_tls(tmp_path):
    variables = prepare_compose(tmp_path / "deploy")
    config = tool("docker-compose", "config", "--format", "json", cwd=tmp_path / "deploy")
    services = json.loads(config)["services"]
    assert [name for name, service in services.items() if "ports" in service] == ["nginx"]
    assert (
        services["worker"]["environment"]["BATCHLINE_REDIS_URL"]
        == (environment("worker", variables)["BATCHLINE_REDIS_URL"])
    )


def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": "q", "expr": t["expr"].replace("$__rate_interval", "5m")} for t in TARGETS]
    groups = [{"name": str(number), "rules": [rule]} for number, rule in enumerate(rules)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    tool("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": text} for name, text in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{rule["alert"]}",alertstate="firing"}})',
                    "eval_time": "25m",
                    "exp_samples": [{"labels": "{}", "value": 1}] if fires else [],
                }
            ],
        }
        for rule in RULES
        for series, fires in zip(SERIES[rule["alert"]], (True, False), strict=True)
    ]
    unit = {"rule_files": [str(DEPLOY / "monitoring/alerts.yaml")], "tests": tests}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(unit))
    tool("promtool", "test", "rules", tmp_path / "tests.yaml")
