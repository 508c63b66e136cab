"""The demo's loop of evaluation, log, drift and feedback, by docs/howto/check-quality.md."""

import re

import duckdb

from tests.e2e.test_quickstart import ROOT, shell

PAGE = (ROOT / "docs/howto/check-quality.md").read_text()
LOGGED = "until batchline lookup flower-300 >/dev/null 2>&1; do sleep 1; done"


def test_the_demo_drifts_and_loses_accuracy_as_the_page_says(make_stack):
    stack = make_stack(start=False)
    stack.start_up("--demo")
    script = "printf '\\f'\n".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S))
    printed = shell(stack, script.replace("sleep 5", LOGGED)).split("\f")
    _, evaluated, _, _, _, drift, quality, _ = printed
    assert re.search(r"^accuracy +0\.9900$", evaluated, re.M)
    assert '"measurements": [6.2, 2.9, 5.1, 1.3]' in drift
    assert re.findall(r"^(\S+) +input .* yes", drift, re.M) == ["petal_length"]
    assert re.search(r"^label +output .* yes", drift, re.M)
    assert re.search(r"^1 +all( +300){3} +0 +0\.80* ", quality, re.M)
    served = duckdb.read_parquet(str(stack.home / "demo/served.parquet"))
    assert served.aggregate("count(distinct id)").fetchall() == [(300,)]
    row = served.filter("id = 'flower-2'").select("label, round(petal_length * 10)")
    assert row.fetchall() == [("versicolor", 51)]
