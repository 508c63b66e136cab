from batchline.store.telemetry import counters
from batchline.store.telemetry.counters import Counters


def counted(versions):
    buffered = Counters()
    for number in range(versions):
        buffered.of(f"m@{number}")["items:ok"] += 1
    return buffered


def test_counts_of_a_few_versions_are_taken_at_once():
    buffered = counted(10)
    assert len(buffered.take()) == 10
    assert not buffered


def test_many_versions_take_turns_and_lose_no_count(monkeypatch):
    now = [0]
    monkeypatch.setattr(counters.time, "monotonic", lambda: now[0])
    buffered, sent = counted(1000), []
    for now[0] in range(1, 11):
        taken = buffered.take()
        sent += taken
        for version in taken:
            buffered.of(version)["items:ok"] += 2
    assert sent == [f"m@{number}" for number in range(1000)]
    assert list(buffered.take(everything=True).values()) == [{"items:ok": 2}] * 1000
