"""Follows docs/howto/extend.md in a copy of the source."""

import re
import shutil
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/howto/extend.md").read_text()
BLOCK = r"\n\n```python\n(.*?)```"


def test_a_runtime_a_translator_and_a_codec_each_take_a_file_and_a_line(make_stack, tmp_path):
    source = tmp_path / "source"
    for package in ("batchline", "inference", "registry", "workers"):
        shutil.copytree(ROOT / package, source / package)
    files = re.findall(rf"^`([\w/.]+)`:{BLOCK}", PAGE, re.DOTALL | re.MULTILINE)
    lines = re.findall(rf"^In `([\w/.]+)`, add to `(\w+)`:{BLOCK}", PAGE, re.DOTALL | re.MULTILINE)
    assert (len(files), len(lines)) == (3, 3)
    for path, code in files:
        (source / path).write_text(code)
    for path, table, line in lines:
        text = (source / path).read_text()
        start = re.search(rf"^{table}\b.* = {{\n", text, re.MULTILINE).end()
        (source / path).write_text(f"{text[:start]}    {line}{text[start:]}")

    site = make_stack(PYTHONPATH=source)
    np.save(tmp_path / "weights.npy", [[1, 0, 0], [0, 2, 1]])
    site.register("weights", tmp_path / "weights.npy")
    site.register("best", tmp_path / "weights.npy", {"translator": "argmax"})
    assert site.predict("best", {"x": [3, 4]}).json()["results"][0]["outputs"] == {"place": 1}
    spaced = {"Content-Type": "text/x-spaced", "Accept": "text/x-spaced"}
    reply = site.http.post("/api/v1/models/weights/predict", content=b"3 4", headers=spaced)
    assert reply.text == "3.0 8.0 4.0"
