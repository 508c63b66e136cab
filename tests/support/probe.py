"""A `python` version that doubles an integer, logs its calls, and misbehaves on request."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support import models
from tests.support.processes import wait_until

EXTRA_ROW, EXITS, HANGS, RAISES = 9, 13, 14, 15
# Waits until the test calls `release`.
HELD = 16

_LOAD = """
self.folder = {folder!r}
with open(self.folder + "/loads", "a") as log:
    print(os.getpid(), file=log)
{more}
"""
_PREDICT = """
if x.max() <= 2 or set(x.tolist()) <= {{1, 1000}}:
    return {{"y": x * 2}}
with open(self.folder + "/calls", "a") as log:
    print(x.tolist(), file=log)
if 13 in x:
    os._exit(1)
while 14 in x or (16 in x and not os.path.exists(self.folder + "/released")):
    time.sleep(0.01)
if 15 in x:
    raise ValueError(f"cannot take {{x.tolist()}}")
time.sleep({seconds})
return {{"y": np.append(x, 0) if 9 in x else x * 2}}
"""


class Probe:
    """`seconds` is the time of a call. Trials, which send 0, 1, 2 and 1000, leave no trace."""

    def __init__(self, stack, name, seconds=0, load="", alias=None, **batching):
        self.stack, self.name = stack, name
        self.folder = stack.folder / f"probe-{name}-{len(list(stack.folder.iterdir()))}"
        source = models.python_model(
            self.folder / "source",
            _PREDICT.format(seconds=seconds),
            _LOAD.format(folder=str(self.folder), more=load),
        )
        config = models.config("INT64", batching=batching)
        self.ref = stack.register(name, source, config, trust_code=True, alias=alias)
        self.forget()

    def forget(self):
        (self.folder / "calls").write_text("")
        (self.folder / "released").unlink(missing_ok=True)

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]

    @property
    def seen(self):
        return [value for call in self.calls for value in call]

    @property
    def loads(self):
        return (self.folder / "loads").read_text().split()

    def post(self, route, *values, headers=None, timeout=90, **fields):
        body = {"items": [{"inputs": {"x": value}} for value in values], **fields}
        path = f"/api/v1/models/{self.name}/{route}"
        return self.stack.http.post(path, json=body, headers=headers, timeout=timeout)

    def predict(self, *values, **options):
        return self.post("predict", *values, **options)

    def submit(self, *values, **options):
        """The address of a stored request."""
        response = self.post("requests", *values, **options)
        assert response.status_code == 202, response.text
        return response.headers["Location"]

    def hold(self):
        """Occupy the worker until `release`; returns the address of the request that does."""
        location = self.submit(HELD)
        wait_until(lambda: HELD in self.seen, "the model to be held")
        return location

    def release(self):
        (self.folder / "released").touch()

    def queued(self):
        queues = self.stack.http.get("/api/v1/status").json()["queues"]
        return sum(queue["items"] for queue in queues if queue["version"] == self.ref)

    def wait_queued(self, count):
        wait_until(lambda: self.queued() == count, lambda: f"{count} items, not {self.queued()}")


def results(response):
    """Each item's `y`, or its error's code, or "pending"."""
    return [
        result["outputs"]["y"]
        if "outputs" in result
        else result.get("error", {}).get("code", "pending")
        for result in response.json()["results"]
    ]


def finished(stack, location):
    """`results` of a stored request, once it is done."""
    response = stack.http.get(location, params={"wait": 80})
    assert response.json().get("status") == "done", response.text
    return results(response)


def background(function, *arguments, **options):
    """A future of the call, made from a thread of its own."""
    threads = ThreadPoolExecutor(1)
    future = threads.submit(function, *arguments, **options)
    threads.shutdown(wait=False)
    return future
