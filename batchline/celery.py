"""Configures the Celery app. It carries only the drain task; items travel on Redis streams."""

import os
from typing import Any
from urllib.parse import quote

from celery import Celery
from django.conf import settings
from redis.connection import parse_url

from batchline.store.connection import parse_sentinel_url
from batchline.store.keys import CELERY_PREFIX

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "batchline.settings")
# Django's checks would import every view into the worker.
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")


def broker_settings(url: str) -> dict[str, Any]:
    """Convert a Redis URL to Celery's broker settings."""
    transport: dict[str, Any] = {
        "global_keyprefix": CELERY_PREFIX,
        "socket_connect_timeout": 1,
        "socket_timeout": 5,
    }
    sentinel = parse_sentinel_url(url)
    options: dict[str, Any] = sentinel.options if sentinel else dict(parse_url(url))  # type: ignore[no-untyped-call]
    user, password = (quote(options.get(name, ""), safe="") for name in ("username", "password"))
    login, database = f"{user}:{password}@" if password else "", options.get("db", 0)

    def address(scheme: str, host: str, port: int) -> str:
        return f"{scheme}://{login}{f'[{host}]' if ':' in host else host}:{port}/{database}"

    if sentinel:
        broker = ";".join(address("sentinel", *pair) for pair in sentinel.sentinels)
        transport |= {"master_name": sentinel.service, "sentinel_kwargs": sentinel.sentinel_options}
    elif "path" in options:
        broker = f"redis+socket://{login}{options['path']}?virtual_host={database}"
    else:
        broker = address("redis", options.get("host", "localhost"), options.get("port", 6379))
    tls = {"ssl_cert_reqs": "required"} | {k: v for k, v in options.items() if k.startswith("ssl_")}
    return {
        "broker_url": broker,
        "broker_transport_options": transport,
        "broker_use_ssl": url.startswith("rediss") and tls,
    }


app = Celery("batchline", include=["workers.tasks"])
app.conf.update(
    broker_settings(settings.BATCHLINE_REDIS_URL),
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    broker_channel_error_retry=True,
    accept_content=["json"],
    # It is unused, and needs a Redis user with the right to channels.
    worker_enable_remote_control=False,
    task_ignore_result=True,
    task_publish_retry=False,
    # Only prefork replaces a process that a model has killed. Frameworks load after the fork.
    worker_pool="prefork",
    worker_concurrency=1,
    worker_disable_prefetch=True,
    worker_lost_wait=0.1,
    worker_cancel_long_running_tasks_on_connection_loss=False,
    worker_redirect_stdouts=False,
)
