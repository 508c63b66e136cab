"""A throw-away S3 server on loopback: SeaweedFS, which conda-forge has as `seaweedfs`."""

import json
import secrets
import shutil
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlencode

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import Process, free_ports

MISSING = "needs SeaweedFS's `weed` on PATH (conda-forge: seaweedfs)"
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def find_weed():
    return shutil.which("weed")


@contextmanager
def s3_bucket(folder):
    """Gives `url`, for BATCHLINE_STORAGE_URL, and the bucket's `name` with a boto3 `client`."""
    access, secret = secrets.token_hex(8), secrets.token_hex(16)
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": access, "secretKey": secret}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    arguments = [f"-{name}={value}" for name, value in options.items()]
    where = {"endpoint_url": f"http://127.0.0.1:{ports['s3.port']}", "region_name": "us-east-1"}
    client = boto3.client(
        "s3",
        aws_access_key_id=access,
        aws_secret_access_key=secret,
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
        **where,
    )

    def takes_files():
        try:
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket="models")
            return client.put_object(Bucket="models", Key="probe", Body=b"probe")
        except (BotoCoreError, ClientError):
            return False

    server = Process([find_weed(), "server", *arguments], folder / "weed.log", cwd=folder)
    try:
        server.wait_until(takes_files, "SeaweedFS takes files")
        url = f"s3://{access}:{secret}@models/artifacts?{urlencode(where)}"
        yield SimpleNamespace(url=url, name="models", client=client, port=ports["s3.port"])
    finally:
        server.kill()
