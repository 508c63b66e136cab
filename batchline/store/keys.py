"""Lists every Redis key with what bounds it, and builds the names that Python code uses.

Each key starts with `PREFIX`. Q is a queue's name, `uid:lane`. `lua/lib/volatile.lua` says which
keys do not outlive Redis. A pool's own Redis has the keys of its queues, consumers and requests,
and an epoch. Its counts and failures stay only until `lua/hand_over.lua` takes them.

Key                 What it holds                                 What bounds it
queue:Q             stream of entry bodies                        admission; deleted when idle
queue:Q:entries     hash: entry id -> its state, as JSON          the same
queue:Q:state       hash: counts, pool, virtual time, drain rate  the same
queue:Q:returned    list of entry ids to claim first              the same
queues              set of Q                                      the same
blob:T              a large tensor of an entry, or a large reply  deleted with it; expires
pool:P:ready:LANE   zset of Q with waiting entries, by time used  the number of queues
pool:P:waking       since when work waits for a first worker      expires
pool:P:clock        hash: lane -> virtual time                    expires
pool:P:waiting      hash: idle consumer -> uids it cannot take    leases
consumers           zset of consumers, by the end of their lease  leases
consumer:C          hash: pool, what its heartbeat reports        leases
consumer:C:loaded   hash: uid -> items to claim at once           leases
consumer:C:held     set of Q that it has claimed from             leases
wake:C              list that an idle consumer blocks on          leases
web:A, replies:A    a web process's presence, and its replies     expire
request:ID          hash: a stored request and its results        expires
callback:ID         hash: its URL, and its items by outcome       deleted when told; expires
callbacks           zset of those IDs, by when to look            the same
tokens:S            list of the pieces of a request's items       their limits; expires
tokens:S:writers    hash: item index -> who may add to it         the same
idempotency:K       a request's id and its body's digest          expires with the request
rate:K              when a key's allowance is next full           expires
counters:V, counted a version's metrics; the set of V             expire
fresh:V, unfolded   counts that are in no series yet; zset of V   folded each second; expire
fresh:V:bins        list: the bins of its latest durations        the same; 500 items
usage, usage:batch  hashes: keys' use that the database lacks     taken each 30 s; expire
series:V, active    a version's rings of points; zset of V        300 points; expire
failures:M:CODE     list: a model's latest failures of one code   100 entries; expires
failing             zset of M:CODE, by its latest failure         200 lists; expires
log:UID             stream: the latest lines of a version's log   2,000 lines; expires
logs, logs:bytes    zset of UID, by its latest line; their sizes  32 MiB of lines; expire
canary:U            hash: a canary's tally, in two windows        expires
canary:U:arms       hash: the counts of its two sides             expires
comparison:A:B...   a shadow's sums, 25 cases and their inputs    expire
isolated:UID        set if a version may have killed a worker     expires
refused:UID         set if no worker could load a version         expires
processes           zset of announcements, by the end of a lease  leases
restored            exists only in a copy; see lua/presence.lua   one key
probe:T             shows that two URLs name one Redis            expires
sweeping            the lease on the next pass of upkeep          expires
log-upkeep          the lock on upkeep of the prediction log      expires
epoch               see epoch.py                                  one key
celery:*            drain tasks                                   expire
"""

from typing import Literal

# The format version of the key layout. lua/lib/prelude.lua has it too.
FORMAT = 1
PREFIX = f"bl{FORMAT}:"
PROCESSES = f"{PREFIX}processes"
COUNTED = f"{PREFIX}counted"
LOG_UPKEEP = f"{PREFIX}log-upkeep"
CELERY_PREFIX = f"{PREFIX}celery:"

Lane = Literal["live", "background", "shadow"]


def queue_name(uid: str, lane: Lane) -> str:
    return f"{uid}:{lane}"


def entries(queue: str) -> str:
    return f"{PREFIX}queue:{queue}:entries"


def ready(pool: str, lane: Lane) -> str:
    return f"{PREFIX}pool:{pool}:ready:{lane}"


def blob(token: str) -> str:
    return f"{PREFIX}blob:{token}"


def request(request_id: str) -> str:
    return f"{PREFIX}request:{request_id}"


def idempotency(name: str) -> str:
    return f"{PREFIX}idempotency:{name}"


def replies(address: str) -> str:
    return f"{PREFIX}replies:{address}"


def wake(consumer: str) -> str:
    return f"{PREFIX}wake:{consumer}"


def counters(version: str) -> str:
    return f"{PREFIX}counters:{version}"


def refused(uid: str) -> str:
    return f"{PREFIX}refused:{uid}"


def probe(token: str) -> str:
    return f"{PREFIX}probe:{token}"


def isolated(uid: str) -> str:
    return f"{PREFIX}isolated:{uid}"
