"""Does one piece of work for `child`. The order comes on stdin, and the reply goes to stdout."""

import os
import sys
from pathlib import Path
from typing import Any

import django
import msgspec

from batchline.codecs.native.errors import error_fields
from batchline.core.errors import BatchlineError
from batchline.core.system.startup import importing

# Live requests come first.
_NICENESS = 5


def main(order: dict[str, Any]) -> dict[str, Any]:
    """Store the labels of the file at `path` or, without one, compute the model's metrics."""
    os.nice(_NICENESS)
    with importing():
        django.setup()
        from inference.quality.feedback import label_files, refresh
        from registry.versions.resolve import find_model
    try:
        model = find_model(order.pop("model"))
        if "path" in order:
            path = Path(order.pop("path"))
            return {"result": label_files.take_file(model, path, scratch=path.parent, **order)}
        refresh.bring_up_to_date(model)
        return {"result": None}
    except BatchlineError as error:
        return {"error": error_fields(error)}


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(main(msgspec.json.decode(sys.stdin.buffer.read()))))
