from contextlib import closing

import pytest

from tests.store.queues import Queues


@pytest.fixture
def queues(redis_client, redis_url):
    with closing(Queues(redis_client, redis_url)) as queues:
        yield queues
