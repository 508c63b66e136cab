"""The registry cache when time passes, with and without an announcement that was lost."""

import asyncio
from functools import partial

import pytest
import redis

from batchline.core.names import Ref
from batchline.store.connection import connect_async
from batchline.store.epoch import read_epoch, read_epoch_async
from inference.serving import registry_cache
from inference.serving.registry_cache import RegistryCache
from registry import changes
from registry.auth.keys import create_key, find_caller
from registry.models import ModelVersion, RegisteredModel, UnannouncedChange
from registry.versions.resolve import resolve

pytestmark = pytest.mark.django_db(transaction=True)
NAMES = ["a", "b", "c"]
REFS = [Ref(name, 1) for name in NAMES]


@pytest.fixture
def queries(monkeypatch, redis_client):
    """The functions that the cache has called, after the models were made."""
    for name in NAMES:
        model = RegisteredModel.objects.create(name=name)
        ModelVersion.objects.create(model=model, number=1, status="ready")
    called, query = [], registry_cache._query
    monkeypatch.setattr(
        registry_cache, "_query", lambda read, *args: called.append(read) or query(read, *args)
    )
    return called


@pytest.fixture
def read_after(redis_url):
    """Read values from one cache, as if some seconds had passed since the last call."""
    with asyncio.Runner() as runner:
        cache = RegistryCache(partial(read_epoch_async, connect_async(redis_url)))

        async def read(seconds, function, arguments):
            for cached in cache._values.values():
                cached.read_at -= seconds
                cached.renewable_until -= seconds
            values = [await cache.get(function, argument) for argument in arguments]
            await asyncio.gather(*cache._reading.values())
            return values

        def read_after(seconds, function=resolve, arguments=REFS):
            return runner.run(read(seconds, function, arguments))

        yield read_after
        cache.close()


@pytest.mark.parametrize("seconds", [40, 200])
def test_one_query_renews_every_version(queries, read_after, seconds):
    assert not UnannouncedChange.objects.exists()
    first = read_after(0)
    assert read_after(seconds) == read_after(20) == first
    assert queries == [resolve] * 3 + [changes.announce_pending]


def test_change_whose_announcement_was_lost_is_found_and_announced(
    queries, read_after, redis_client, monkeypatch
):
    def away(_):
        raise redis.ConnectionError

    read_after(0)
    epoch = read_epoch(redis_client)
    with monkeypatch.context() as patch:
        patch.setattr(changes, "raise_epoch", away)
        row = ModelVersion.objects.get(model__name="b")
        row.trusted = True
        row.save()
    assert not read_after(40)[1].trusted
    assert read_after(0)[1].trusted
    assert read_epoch(redis_client) != epoch
    assert not UnannouncedChange.objects.exists()


def test_change_that_left_no_announcement_is_found_within_minutes(queries, read_after):
    read_after(0)
    ModelVersion.objects.update(trusted=True)
    for _ in range(10):
        read_after(35)
    assert all(version.trusted for version in read_after(0))
    assert queries.count(resolve) == 2 * len(REFS)


def test_key_is_read_again_by_itself(queries, read_after):
    key, token = create_key("caller")
    read_after(0, find_caller, [token])
    type(key).objects.update(rate=5)
    read_after(0)
    read_after(200)
    assert read_after(0, find_caller, [token])[0].rate == 5
