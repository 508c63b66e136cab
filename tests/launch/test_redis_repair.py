"""Files as a full disk or a power cut leaves them, with a real Redis as the judge."""

import pytest

from batchline.home import Home
from batchline.launch.redis_repair import repair_files
from batchline.store.append_only import Gap, listed_files, sync_files

# A caller's tensor may hold anything.
LOOKS_LIKE_A_GAP = bytes(64) + b"*1\r\n$8\r\nFLUSHALL\r\n"


@pytest.fixture
def written(make_stack):
    """A stopped Redis's stack, its file, and the file's bytes for each of three transactions."""
    stack = make_stack(start=False)
    server, client = stack.start_redis(), stack.redis_client()
    [file] = stack.home.glob("redis/appendonlydir/*.incr.aof")
    pieces = []
    for name in "abc":
        client.pipeline().set(f"{name}1", LOOKS_LIKE_A_GAP).set(
            f"{name}2", LOOKS_LIKE_A_GAP
        ).execute()
        pieces.append(file.read_bytes()[sum(map(len, pieces)) :])
    server.kill()
    return stack, file, pieces


def keys_after_repair(stack):
    assert repair_files(Home(stack.home).redis_folder)
    assert not repair_files(Home(stack.home).redis_folder)
    stack.start_redis()
    client = stack.redis_client()
    assert set(client.mget(client.keys())) == {LOOKS_LIKE_A_GAP}
    return b" ".join(sorted(client.keys()))


def test_what_follows_a_gap_is_kept(written):
    stack, file, (a, b, c) = written
    file.write_bytes(a + bytes(1) + b + bytes(70_000) + c + bytes(9))
    assert keys_after_repair(stack) == b"a1 a2 b1 b2 c1 c2"
    assert not list(file.parent.glob("*.damaged*"))


def test_a_transaction_that_is_cut_short_goes_whole_and_the_file_is_kept_aside(written):
    stack, file, (a, b, c) = written
    file.write_bytes(damaged := a + b[:-20] + bytes(100) + c)
    assert keys_after_repair(stack) == b"a1 a2"
    assert [backup.read_bytes() for backup in file.parent.glob("*.damaged*")] == [damaged]


def test_a_second_repair_keeps_what_the_first_set_aside(written):
    stack, file, (a, b, c) = written
    damaged = {a + b[:-20] + c, a + c[:-20]}
    for content in damaged:
        file.write_bytes(content)
        assert repair_files(Home(stack.home).redis_folder)
    assert {backup.read_bytes() for backup in file.parent.glob("*.damaged*")} == damaged


def test_a_new_homes_first_rewrite_is_not_taken_for_a_gap(make_stack):
    stack = make_stack(start=False)
    stack.start_redis()
    client, folder = stack.redis_client(), Home(stack.home).redis_folder
    client.set("a", 1)
    client.config_set("rdb-key-save-delay", 60_000_000)
    client.bgrewriteaof()
    client.set("b", 2)
    sync_files(client, folder)
    assert client.info("persistence")["aof_rewrite_in_progress"]
    with listed_files(folder)[-1].open("ab") as file:
        file.write(bytes(1))
    with pytest.raises(Gap):
        sync_files(client, folder)
