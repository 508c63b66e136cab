"""Fuzz one parser under a memory cap, keeping its corpus and any findings in FOLDER.

    uv run --with atheris python -m tests.fuzz ndlist FOLDER -max_total_time=300

Further options go to libFuzzer. The parsers are the keys of `targets.TARGETS`.
"""

import functools
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["batchline", "zipfile"]):
    from tests.fuzz import targets

name, folder, *options = sys.argv[1:]
corpus = Path(folder, name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(targets.TARGETS[name][1]()):
    (corpus / f"seed-{number}").write_bytes(seed)
caps = ["-rss_limit_mb=512", "-malloc_limit_mb=64", "-timeout=30", "-max_len=4096"]
atheris.Setup(
    [sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *caps, *options],
    functools.partial(targets.run, name),
)
atheris.Fuzz()
