from workers.scheduling.batch_sizing import BACKGROUND_SECONDS, QUICK_SECONDS, quick_items


def test_only_a_quick_model_takes_several_batches_and_never_too_many():
    batches = (0.004, 0.0005, 0.00001)
    assert [quick_items(64, 64, each, QUICK_SECONDS) for each in batches] == [32, 256, 1024]
    assert [quick_items(64, 64, each, BACKGROUND_SECONDS) for each in batches] == [400, 1024, 1024]
