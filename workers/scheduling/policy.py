"""Decides what a worker may start next. It is a pure function of what the worker is doing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# A turn this short holds up nothing that matters, so it never waits for a core.
BRIEF_SECONDS = 0.005
MAX_SLOTS = 256
# A version does not wait for a core for more than about this many of its own turns.
_PATIENCE = 4
# Use is measured while others compete, so counts of cores are only right to about this.
_ROUGH_CORES = 0.5


class Cost(NamedTuple):
    """How long a version's last turn took, and how many cores it kept busy."""

    seconds: float
    cores: float


class Demand(NamedTuple):
    """How many turns a version can run at once, and what each costs."""

    instances: int
    cost: Cost
    # Its config says how many to run at once, so further turns do not wait for cores.
    insists: bool = False


class Running(NamedTuple):
    """A turn that a slot is running."""

    uid: str
    lane: str
    started: float
    cost: Cost
    # It waits for more items to fill its batch, so no other turn may take them.
    filling: bool = False


class Paused(NamedTuple):
    """Claimed work between two of its turns: background slices, or a rolling batch's ticks."""

    uid: str
    rolling: bool
    # Queued work has had its chance since the last turn.
    due: bool
    # More items may join this rolling batch.
    has_room: bool = False


class Plan(NamedTuple):
    """What to do next: resume the paused work at an index or, if that is None, claim.

    The claim tries `lanes` in order, and passes over the versions in `full`. `ready` lists the
    indexes of paused work that may run once the claim has had its chance.
    """

    resume: int | None
    lanes: Sequence[str]
    full: Sequence[str] = ()
    ready: Sequence[int] = ()


def plan(
    running: Sequence[Running],
    paused: Sequence[Paused],
    demands: Mapping[str, Demand],
    lanes: Sequence[str],
    cores: int,
    now: float,
) -> Plan:
    """Return what to do next. `lanes` has the one that is owed the most time first.

    `demands` has the versions that are running or have lately had turns that were not brief. Any
    other version may start at once.
    """
    if len(running) >= MAX_SLOTS:
        return Plan(None, ())
    full = _full(running, demands, cores, now)
    ready = [at for at, work in enumerate(paused) if work.uid not in full]
    if any(not paused[at].rolling for at in ready):
        # The background lane's next work is claimed already.
        lanes = lanes[: lanes.index("background")]
    if any(turn.lane == "shadow" for turn in running):
        lanes = [lane for lane in lanes if lane != "shadow"]
    for at in ready:
        if paused[at].due or not lanes:
            return Plan(at, ())
    full += [work.uid for work in paused if work.rolling and not work.has_room]
    return Plan(None, lanes, full, ready)


def wants_instance(demand: Demand, cores: int) -> bool:
    """Return whether a version with a backlog would be faster with one more instance."""
    cost = demand.cost
    needed = (demand.instances + 1) * max(cost.cores, 1)
    return cost.seconds > BRIEF_SECONDS and needed <= cores + _ROUGH_CORES


def _full(
    running: Sequence[Running], demands: Mapping[str, Demand], cores: int, now: float
) -> list[str]:
    """Return the versions that must wait, for an instance of their own or for a core."""
    # Nothing waits for a shadow.
    computing = [turn for turn in running if turn.lane != "shadow" and not turn.filling]
    free = cores - sum(turn.cost.cores for turn in computing)
    own: dict[str, list[Running]] = {}
    for turn in running:
        own.setdefault(turn.uid, []).append(turn)
    full = [uid for uid, turns in own.items() if not _may_add(demands[uid], turns, free)]
    # A turn that has overrun is expected to run for as long again.
    waits = [
        abs(turn.cost.seconds - (now - turn.started))
        for turn in computing
        if turn.cost.cores >= _ROUGH_CORES / 2
    ]
    # Asking for all that it can use would starve a version that can use every core.
    if free >= _ROUGH_CORES or not waits:
        return full
    shortest = min(waits) / _PATIENCE
    return full + [
        uid
        for uid, (_, cost, _) in demands.items()
        if cost.seconds >= shortest and _needs_core(cost) and uid not in own
    ]


def _may_add(demand: Demand, own: Sequence[Running], free: float) -> bool:
    """Return whether a version may start a turn beside its `own`, with `free` cores."""
    if len(own) >= demand.instances or any(turn.filling for turn in own):
        return False
    cost = demand.cost
    return demand.insists or not _needs_core(cost) or free >= cost.cores - _ROUGH_CORES


def _needs_core(cost: Cost) -> bool:
    return cost.seconds > BRIEF_SECONDS and cost.cores >= _ROUGH_CORES / 2
