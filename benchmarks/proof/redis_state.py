"""What Redis has used and what it holds, by its own account."""

from dataclasses import dataclass
from typing import Any

from tests.support.stack import Stack


@dataclass(frozen=True)
class RedisState:
    """`data_bytes` leaves out the buffers of connections and of the append-only file."""

    keys: int
    data_bytes: int
    cpu_seconds: float


def redis_state(stack: Stack) -> RedisState:
    with stack.redis_client() as client:
        info: dict[str, Any] = client.info()
        keys = client.dbsize()
    buffers = info["mem_clients_normal"] + info["mem_aof_buffer"]
    # A child is a rewrite of the append-only file.
    parts = ("sys", "user", "sys_children", "user_children")
    return RedisState(
        keys, info["used_memory"] - buffers, sum(info[f"used_cpu_{part}"] for part in parts)
    )


def key_bytes(stack: Stack) -> int:
    """The memory of every key and its value. Unlike `data_bytes`, no buffer can blur it."""
    with stack.redis_client() as client:
        sizes = client.pipeline(transaction=False)
        for key in set(client.scan_iter(count=10_000)):
            sizes.memory_usage(key, samples=0)
        return sum(size or 0 for size in sizes.execute())
