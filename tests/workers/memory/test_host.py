import pytest

from workers.memory.host import free_bytes, memory_id

MIB = 2**20


@pytest.mark.parametrize(
    ("use", "stat"),
    [
        ("memory.current", "anon 1\nfile 99\nshmem 9\ninactive_file {}\nactive_file {}\n"),
        ("memory.usage_in_bytes", "active_file 1\ntotal_inactive_file {}\ntotal_active_file {}\n"),
    ],
)
def test_a_containers_free_memory_includes_its_cached_files(tmp_path, use, stat):
    (tmp_path / use).write_text(f"{95 * MIB}\n")
    (tmp_path / "memory.stat").write_text(stat.format(20 * MIB, 10 * MIB))
    assert free_bytes({tmp_path: 100 * MIB}) == 35 * MIB


def test_processes_share_memory_unless_a_limit_sets_them_apart(tmp_path):
    pod, first, second = tmp_path, tmp_path / "a", tmp_path / "b"
    first.mkdir()
    second.mkdir()
    assert memory_id({first: 9, pod: 5}) == memory_id({second: 9, pod: 5}) != memory_id({})
    assert memory_id({first: 2, pod: 5}) != memory_id({second: 2, pod: 5})
