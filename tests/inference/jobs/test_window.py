from batchline.core.config.version_config import Batching
from inference.jobs.window import JobWindow


def test_a_job_of_recordings_leaves_half_of_a_rolling_batch_to_live_items():
    window = JobWindow(Batching(max_items=64), 0)
    assert window.rows == 128
    window.leaves_room = True
    window.observe(1000, 1)
    assert (window.rows, window.piece_rows) == (32, 32)
