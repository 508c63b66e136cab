"""`batchline up` with its default settings, API keys on, and one ONNX Runtime thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import stacks
from benchmarks.servers import Route, Server
from benchmarks.wires import NATIVE, V2, V2_BINARY
from benchmarks.workloads import Prepared

ROWS = {
    "drf": "batchline, DRF route",
    "v2": "batchline, `/v2`",
    "drf-unbatched": "batchline, DRF route, `max_items: 1`",
    "v2-unbatched": "batchline, `/v2`, `max_items: 1`",
}
CONFIG: dict[str, Any] = {"runtime_options": {"threads": 1}}


@contextmanager
def serve(rows: Sequence[str], workloads: Sequence[Prepared], folder: Path) -> Iterator[Server]:
    with stacks.up(folder) as stack:
        headers = {"Authorization": f"Bearer {stack.key}"}
        routes, registered = [], set()
        for each in workloads:
            for row in rows:
                protocol, _, unbatched = row.partition("-")
                if unbatched and each.name != "wide":
                    continue
                model = each.name + unbatched
                if model not in registered:
                    batching = {"batching": {"max_items": 1}} if unbatched else {}
                    stack.register(model, each.model, CONFIG | batching)
                    registered.add(model)
                if protocol == "drf":
                    path, wire = f"/api/v1/models/{model}/predict", NATIVE
                else:
                    path = f"/v2/models/{model}/infer"
                    wire = V2_BINARY if each.workload.binary else V2
                routes.append(Route(row, each.name, stack.url + path, wire, headers))
        yield Server(routes, [stack.up.pid])
