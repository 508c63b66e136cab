"""Starts and stops real workers as KEDA and Kubernetes would, from the objects of the chart.

It follows KEDA 2.20: `metrics_api_scaler.go` for reading a trigger, and `scale_scaledobjects.go`
for zero and back. Between one and the maximum, it follows the HorizontalPodAutoscaler's formula and
its stabilization windows.
"""

import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.deploy.files import container, find
from tests.support.processes import free_port, wait_until

_SERVICE = "http://batchline.batchline.svc:8000"


def variables(deployment):
    """The chart's settings, less those that need a proxy in front."""
    given = {each["name"]: each["value"] for each in container(deployment)["env"]}
    return given | {"BATCHLINE_HTTPS": "0", "BATCHLINE_ALLOWED_HOSTS": "127.0.0.1"}


class Scaler:
    """Runs one ScaledObject. `secrets` has the cluster's Secrets, and `sizes` each size so far."""

    def __init__(self, stack, objects, pool, secrets):
        self.sizes, self.workers, self._leaving = [0], [], []
        self._stack, self._objects, self._secrets = stack, objects, secrets
        self._spec = find(objects, "ScaledObject", f"batchline-worker-{pool}")["spec"]
        self._target = find(objects, "Deployment", self._spec["scaleTargetRef"]["name"])
        self._active_at, self._wishes = -math.inf, []
        self._stopped = threading.Event()
        self._threads = ThreadPoolExecutor(1)
        self._running = self._threads.submit(self._run)

    def close(self):
        self._stopped.set()
        self._threads.shutdown()
        self._running.result()

    def wait_asleep(self):
        """Wait until it has scaled to zero, and every worker has ended cleanly."""
        wait_until(lambda: self._running.done() or not self.workers, "zero workers")
        assert not self._running.done(), self._running.result()
        # One that is still starting has no handler for the signal yet.
        assert {worker.wait() for worker in self._leaving} <= {0, -signal.SIGTERM}
        self.sizes = [0]

    def _run(self):
        while not self._stopped.wait(self._spec["pollingInterval"]):
            now, triggers = time.monotonic(), self._spec["triggers"]
            values = [self._read(trigger) for trigger in triggers]
            if None in values:
                continue
            floors = [float(each["metadata"].get("activationTargetValue", 0)) for each in triggers]
            if any(value > floor for value, floor in zip(values, floors, strict=True)):
                self._active_at = now
            if self._active_at == now and not self.workers:
                self._scale(1)
            elif self._active_at + self._spec["cooldownPeriod"] < now:
                self._scale(0)
            elif self.workers:
                targets = [float(trigger["metadata"]["targetValue"]) for trigger in triggers]
                wish = max(math.ceil(v / t) for v, t in zip(values, targets, strict=True))
                self._scale(min(max(self._stabilized(wish, now), 1), self._spec["maxReplicaCount"]))

    def _read(self, trigger):
        """The trigger's value, or None if the reply is not 200."""
        given = trigger["metadata"]
        assert (trigger["type"], trigger["metricType"]) == ("metrics-api", "AverageValue")
        assert (given["authMode"], given.get("format", "json")) == ("bearer", "json")
        assert given["url"].startswith(f"{_SERVICE}/")
        name = trigger["authenticationRef"]["name"]
        references = find(self._objects, "TriggerAuthentication", name)["spec"]["secretTargetRef"]
        parameters = {r["parameter"]: self._secrets[r["name"]][r["key"]] for r in references}
        headers = {"Authorization": f"Bearer {parameters['token']}", "Host": _SERVICE[7:]}
        url = self._stack.url + given["url"].removeprefix(_SERVICE)
        reply = httpx.get(url, headers=headers, trust_env=False, timeout=60)
        return reply.json()[given["valueLocation"]] if reply.status_code == 200 else None

    def _stabilized(self, wish, now):
        self._wishes.append((now, wish))
        behavior = self._spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]

        def within(direction):
            since = now - behavior[direction]["stabilizationWindowSeconds"]
            return [each for at, each in self._wishes if at >= since]

        return min(max(len(self.workers), min(within("scaleUp"))), max(within("scaleDown")))

    def _scale(self, size):
        if size != len(self.workers):
            self.sizes.append(size)
        while len(self.workers) < size:
            local = {"0.0.0.0": "127.0.0.1", "8001": free_port()}
            arguments = [local.get(word, word) for word in container(self._target)["args"]]
            worker = self._stack.start(*arguments, "--device", "cpu", **variables(self._target))
            self.workers.append(worker)
        while len(self.workers) > size:
            self._leaving.append(self.workers[-1])
            self.workers.pop().send_signal(signal.SIGTERM)
