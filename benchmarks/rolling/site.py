"""nginx, two web processes and two workers, each of which can be replaced by another release."""

import os
import re
import shutil
import signal
from pathlib import Path
from typing import Any

import psycopg

from benchmarks import BenchmarkFailed
from benchmarks.rolling.releases import ROOT
from tests.support.processes import Process, free_port, free_ports
from tests.support.stack import Stack

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
_MAIN = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    include site.conf;
}
"""


class Site:
    """Does what an operator does. `webs` holds the web processes by port. Every method blocks."""

    def __init__(self, stack: Stack, stop_signal: signal.Signals) -> None:
        self.stack = stack
        self._stop_signal = stop_signal
        stack.start_redis()
        stack.migrate()
        self.workers = [stack.start_worker(), stack.start_worker()]
        proxy, *ports = free_ports(3)
        self.webs = {port: stack.start("serve", "--port", port) for port in ports}
        for port in ports:
            self._wait_for(self.webs[port], port, "/readyz")
        self._wait_for(self._start_nginx(proxy, ports), proxy, "/readyz")
        stack.url = stack.http.base_url = f"http://127.0.0.1:{proxy}"

    def status(self) -> Any:
        return self.stack.http.get("/api/v1/status").raise_for_status().json()

    def migrate(self, release: Path) -> Any:
        return self.stack.cli("manage", "migrate", check=False, env={"PYTHONPATH": release})

    def add_worker(self, release: Path) -> set[str]:
        """Start a worker. Once it is ready, return the versions that only other workers hold."""
        port = free_port()
        options = ["--device", "cpu", "--health-port", port]
        self.workers.append(new := self.stack.start("worker", *options, PYTHONPATH=release))
        self._wait_for(new, port, "/readyz")
        loaded = {worker["pid"]: set(worker["loaded"]) for worker in self.status()["workers"]}
        return set[str]().union(*loaded.values()) - loaded[new.pid]

    def start_web(self, port: int, release: Path) -> None:
        self.webs[port] = self.stack.start("serve", "--port", port, PYTHONPATH=release)
        self._wait_for(self.webs[port], port, "/healthz")

    def stop(self, process: Process) -> None:
        if process.terminate(self._stop_signal) > 0:
            raise BenchmarkFailed(f"a process did not stop cleanly:\n{process.log[-2000:]}")
        # As a container's end does, this leaves its children no time.
        process.kill()

    def feeds_a_job(self, port: int) -> bool:
        """Return whether a running job's feeder is a child of the web process on this port."""
        with psycopg.connect(self.stack.env["BATCHLINE_DATABASE_URL"]) as database:
            rows = database.execute("SELECT lease_owner FROM inference_job WHERE status='running'")
            owners = {owner for (owner,) in rows}
        return any(owners & set(child.cmdline()) for child in self.webs[port].children())

    def _wait_for(self, process: Process, port: int, path: str) -> None:
        url = f"http://127.0.0.1:{port}"
        process.wait_until(lambda: self.stack.status_of(path, url) == 200, path)

    def _start_nginx(self, port: int, upstreams: list[int]) -> Process:
        """Start it with deploy/nginx.conf, at this run's addresses and without TLS."""
        config = (ROOT / "deploy/nginx.conf").read_text()
        servers = "".join(rf"server 127.0.0.1:{each}\1" for each in upstreams)
        config = re.sub(r"server web:8000(.*;)", servers, config)
        config = config.replace("web:50051", f"127.0.0.1:{free_port()}")
        config = re.sub(r"listen 443.*;", f"listen 127.0.0.1:{port};", config)
        (folder := self.stack.folder / "nginx").mkdir()
        (folder / "site.conf").write_text(re.sub(r"ssl_\w+ .*;", "", config))
        (folder / "main.conf").write_text(_MAIN)
        nginx = Process([NGINX, "-p", folder, "-c", "main.conf", "-e", "stderr"], folder / "log")
        self.stack.processes.append(nginx)
        return nginx
