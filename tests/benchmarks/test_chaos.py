from benchmarks import chaos
from benchmarks.proof.cluster import KINDS


def test_no_item_is_lost_doubled_or_crossed_while_processes_are_killed(tmp_path):
    outcome = chaos.run(tmp_path, items=12_000, kills=len(KINDS), seed=1)
    assert outcome.ledger.clean, str(outcome.ledger)
    assert outcome.ledger.sent >= 12_000
    assert sorted(outcome.kills) == sorted(KINDS)
    assert outcome.retries, "no caller noticed a kill"
