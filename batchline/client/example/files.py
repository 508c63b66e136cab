"""Makes the training sample of an example that is a file."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import msgspec

from batchline.codecs.files.folders import as_one_file
from batchline.codecs.files.source_files import SourceLimits
from batchline.core.errors import BadRequest, TooLarge
from batchline.core.samples.sample import TrainingSample

# The options of a job that also say how to read an example.
READING_OPTIONS = ("sheet", "encoding", "decimal", "date_order")
_READER = "inference.jobs.example"
_READ_SECONDS = 300


class FileToSample(msgspec.Struct):
    """What the reading process is asked. `name` is the file's own, which tells its format."""

    path: str
    name: str
    keep_rows: bool
    options: dict[str, str]
    max_unpacked_bytes: int


def sample_file(
    path: Path,
    name: str = "",
    keep_rows: bool = True,
    options: Mapping[str, str | None] = {},
    max_unpacked_bytes: int = SourceLimits().max_bytes,
    scratch: Path | None = None,
) -> TrainingSample:
    """Return the sample of a file or a folder. Raise BadRequest if it cannot be read.

    As for a job, a child process reads it, so that a file that crashes its reader harms nothing.
    Its unpacked copies go in `scratch`, and are deleted even if it is killed.
    """
    if not (find_spec("inference") and find_spec("pyarrow")):
        raise BadRequest("the light client reads no files; pass a DataFrame instead", "example")
    if not path.exists():
        raise BadRequest(f"no file {str(path)[:200]!r}; give texts as a list", "example")
    given = {key: value for key in READING_OPTIONS if (value := options.get(key))}
    with as_one_file(path) as file, tempfile.TemporaryDirectory(dir=scratch) as copies:
        asked = FileToSample(str(file), name or file.name, keep_rows, given, max_unpacked_bytes)
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", _READER],
                input=msgspec.json.encode(asked),
                env=os.environ | {"TMPDIR": copies},
                capture_output=True,
                timeout=_READ_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            problem = f"reading it took over {_READ_SECONDS} s; give a part of it"
            raise TooLarge(problem, "example") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise BadRequest(f"its reader ended with status {done.returncode}: {last}", "example")
    reply: TrainingSample | str = msgspec.json.decode(done.stdout, type=TrainingSample | str)
    if isinstance(reply, str):
        raise BadRequest(reply, "example")
    return reply
