import pytest

from workers.scheduling.batch_sizing import (
    BACKGROUND_SECONDS,
    QUICK_SECONDS,
    cpu_batch,
    quick_items,
)


@pytest.mark.parametrize(
    ("size", "ran", "seconds", "following"),
    [
        (64, 32, 2.0, 8),
        (64, 1, 30.0, 4),
        (2, 2, 30.0, 2),
        (8, 8, 0.6, 8),
        (8, 8, 0.1, 16),
        (8, 3, 0.1, 8),
        (40, 40, 0.1, 64),
    ],
)
def test_a_cpu_batch_shrinks_when_it_is_long_and_grows_back_when_full_and_short(
    size, ran, seconds, following
):
    assert cpu_batch(size, 64, ran, seconds) == following


def test_only_a_quick_model_takes_several_batches_and_never_too_many():
    batches = (0.004, 0.0005, 0.00001)
    assert [quick_items(64, 64, each, QUICK_SECONDS) for each in batches] == [32, 256, 1024]
    assert [quick_items(64, 64, each, BACKGROUND_SECONDS) for each in batches] == [400, 1024, 1024]
