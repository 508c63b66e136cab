"""Reading BATCHLINE_POOL_REDIS_URLS."""

import pytest

from batchline import settings
from batchline.core.errors import BatchlineError

SENTINEL = "redis+sentinel://:p%2Cw@one:26379,two,three/main/0?sentinel_password=s"


@pytest.fixture
def read(monkeypatch):
    def read(text):
        monkeypatch.setitem(settings._variables, "BATCHLINE_POOL_REDIS_URLS", text)
        return settings._pool_urls("POOL_REDIS_URLS")

    return read


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        ("", {}),
        (f"a={SENTINEL},b=unix:///s?db=1", {"a": SENTINEL, "b": "unix:///s?db=1"}),
        (" a = redis://h ,\n b=rediss://h,", {"a": "redis://h", "b": "rediss://h"}),
    ],
)
def test_each_pool_gets_its_url(read, text, urls):
    assert read(text) == urls


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("redis://:secret@h", "entry 1 is not"),
        ("a=redis://h,redis://:secret@h", "entry 2 is not"),
        ("a=redis://h,GPU=redis://:secret@h", "entry 2 is not"),
        ("a=redis://h b=redis://:secret@h", "entry 1 is not"),
        ("a=http://:secret@h", "entry 1 is not"),
        ("a=redis://h,a=redis://:secret@h", "names the pool 'a' twice"),
    ],
)
def test_a_mistake_is_named_without_the_password(read, text, told):
    with pytest.raises(BatchlineError, match=f"^BATCHLINE_POOL_REDIS_URLS: {told}") as error:
        read(text)
    assert "secret" not in str(error.value)
