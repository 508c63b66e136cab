"""The benchmark must give no figure unless the slow neighbour really was at work."""

import pytest

from benchmarks import BenchmarkFailed
from benchmarks.side_by_side.neighbours import check_busy


@pytest.mark.parametrize(
    ("manner", "runs", "complaint"),
    [
        ("sleep", [[9, 12, 0], [14, 17, 0]], "busy for only 50%"),
        ("sleep", [[14, 17, 0]], "busy for only 0%"),
        ("spin", [[9, 12, 0.3], [12, 15, 0.3]], "only 10% of a core"),
    ],
)
def test_a_neighbour_that_idled_fails_the_run(manner, runs, complaint):
    check_busy(manner, [[9, 12, 3], [12.01, 15.01, 3]], 10, 14)
    with pytest.raises(BenchmarkFailed, match=complaint):
        check_busy(manner, runs, 10, 14)
