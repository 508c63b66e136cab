"""Throw-away Redis servers on loopback, as an operator runs them: password, TLS and Sentinel."""

import secrets
import subprocess
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from batchline.home import Home
from batchline.launch.embedded_redis import redis_answers, redis_command
from batchline.launch.redis_program import fetch_program, installed_programs
from tests.support.processes import Process, free_port, wait_until

SERVICE = "main"


class RedisServers:
    """A context manager. Its servers share one password and, with `tls`, one certificate."""

    def __init__(self, folder, tls=False):
        self._folder = folder
        self._program = (next(installed_programs(), None) or fetch_program()).path
        self._processes = []
        # With the characters that a URL has to escape.
        self.password = f"p@ss/w:rd%?{secrets.token_hex(4)}"
        self._sentinel_password = f"s&t={secrets.token_hex(4)}"
        self.certificate = make_certificate(folder / "server") if tls else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()

    def start(self, *lines):
        """A server, with its `port`, its `url` and a `client`."""
        lines = [f'masterauth "{self.password}"', "repl-diskless-sync-delay 0", 'save ""', *lines]
        server = self._start(self.password, lines)
        server.url = self._url("", [server], "0")
        return server

    def start_with_sentinels(self):
        """Sets `primary`, `replica` and `sentinels`. Returns their URL once they can fail over."""
        self.primary = self.start()
        self.replica = self.start(f"replicaof 127.0.0.1 {self.primary.port}")
        wait_until(lambda: self.replica.client.info()["master_link_status"] == "up", "the replica")
        lines = [
            f"sentinel monitor {SERVICE} 127.0.0.1 {self.primary.port} 2",
            f'sentinel auth-pass {SERVICE} "{self.password}"',
            f"sentinel down-after-milliseconds {SERVICE} 1500",
            f"sentinel failover-timeout {SERVICE} 5000",
        ]
        self.sentinels = [
            self._start(self._sentinel_password, lines, "--sentinel") for _ in range(3)
        ]

        def knows_all(sentinel):
            state = sentinel.client.sentinel_master(SERVICE)
            return state["num-other-sentinels"] == 2 and state["num-slaves"] == 1

        wait_until(lambda: all(map(knows_all, self.sentinels)), "the sentinels to meet")
        return self._url(
            "+sentinel", self.sentinels, f"{SERVICE}/0", sentinel_password=self._sentinel_password
        )

    def _url(self, kind, servers, path, **query):
        if self.certificate:
            query["ssl_ca_certs"] = self.certificate
        scheme = "rediss" if self.certificate else "redis"
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
        url = f"{scheme}{kind}://:{quote(self.password, safe='')}@{hosts}/{path}"
        return f"{url}?{urlencode(query)}" if query else url

    def _start(self, password, lines, *flags):
        port = free_port()
        folder = self._folder / f"redis-{port}"
        folder.mkdir()
        lines = ["bind 127.0.0.1", f'requirepass "{password}"', f"port {port}", *lines]
        options = {"password": password, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
        if self.certificate:
            options |= {"ssl": True, "ssl_ca_certs": str(self.certificate)}
            lines += [
                "port 0",
                f"tls-port {port}",
                f'tls-cert-file "{self.certificate}"',
                f'tls-ca-cert-file "{self.certificate}"',
                f'tls-key-file "{self.certificate.with_suffix(".key")}"',
                "tls-auth-clients no",
                "tls-replication yes",
            ]
        (folder / "conf").write_text("\n".join(lines))
        server = Process([self._program, folder / "conf", *flags], folder / "log", cwd=folder)
        self._processes.append(server)
        server.port, server.client = port, redis.Redis("127.0.0.1", port, **options)

        def answers():
            try:
                return server.client.ping()
            except redis.RedisError:
                return False

        server.wait_until(answers, "Redis answers")
        return server


class DurableRedis:
    """A server as `batchline up` runs it, which can be killed and started again with its data."""

    def __init__(self, folder):
        folder.mkdir(mode=0o700)
        self._home = Home(folder)
        self.url = f"unix://{self._home.redis_socket}"
        self.start()

    def start(self):
        self.process = Process(redis_command(self._home), self._home.path / "redis.out")
        self.process.wait_until(lambda: redis_answers(self._home), "Redis answers")

    def close(self):
        self.process.kill()


def make_certificate(stem):
    """A certificate for 127.0.0.1 that signs itself. Its key is beside it."""
    certificate = stem.with_suffix(".crt")
    options = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    )
    files = ["-keyout", stem.with_suffix(".key"), "-out", certificate]
    subprocess.run(["openssl", *options.split(), *files], check=True, capture_output=True)
    return certificate
