"""Defines the requests that a worker sends to a model's process, and the replies.

Versions and parameters travel as JSON, as they are stored, since MessagePack has no large integers.
"""

from collections.abc import Sequence

import msgspec

from batchline.core.data.generation import Piece
from batchline.core.data.items import Block
from batchline.core.data.transcription import Recording
from batchline.core.errors import BatchlineError, encodable, error_from_code
from batchline.store.queue.messages import PackedTensor, pack, unpack
from workers.generation.generator import Prompt
from workers.runtimes.remote.access import Grant


class Message(msgspec.Struct, tag=True, array_like=True):
    """The base of every request and reply."""


class PackedBlock(msgspec.Struct, array_like=True, gc=False):
    """A block of items or of results, with its tensors as bytes."""

    indexes: list[int]
    tensors: list[PackedTensor]
    parameters: bytes


class Failure(Message):
    """An error: the reply to a request that failed, or the result of one item."""

    code: str
    message: str
    path: str | None

    @classmethod
    def of(cls, error: BatchlineError) -> "Failure":
        return cls(error.code, encodable(str(error.message)), error.path and encodable(error.path))

    def error(self) -> BatchlineError:
        return error_from_code(self.code, self.message, self.path)


class Calling(Message):
    """A sign, before the reply, that a call of the model begins. Its time limit starts afresh."""

    # How long it may take, if less than the version's `run_timeout_ms`.
    seconds: float = 0


class Inspect(Message):
    """A request to inspect a version. The process ends after its last `Inspected`."""

    version: bytes
    path: str
    device: str
    # Only test its batching again: the version is ready, and its config is complete.
    retest: bool
    # Its training sample, as JSON.
    sample: bytes = b"null"


class Inspected(Message):
    """A report of an inspection, as JSON."""

    outcome: bytes


class Load(Message):
    """A request to load a ready version. It comes first, and once."""

    version: bytes
    path: str
    device: str


class Loaded(Message):
    """The reply to `Load`. A rolling batch has `limits`: cache tokens and bytes, prefill tokens."""

    batches_a_claim: int
    limits: tuple[int, int, int] | None


class ListModules(Message):
    """A request for the names of the top-level modules that the process has imported."""


class Modules(Message):
    """The reply to `ListModules`."""

    names: list[str]


class Run(Message):
    """A request to run items. `version` is given if it was edited since the last request."""

    blocks: list[PackedBlock]
    max_items: int
    version: bytes


class Ran(Message):
    """The reply to `Run`: the results, each call's size and seconds, and the time used."""

    blocks: list[PackedBlock]
    errors: dict[int, Failure]
    calls: list[tuple[int, float]]
    cpu_seconds: float
    seconds: float


class Open(Message):
    """A request to open a generation, which later requests name by `number`."""

    number: int
    prompt: Prompt
    sampling: bytes
    pieces: list[Piece]
    owner: str
    alone: bool
    recording: Recording | None


class Advance(Message):
    """A request for one tick: each generation's number, with how many tokens to read."""

    steps: list[tuple[int, int]]


class Close(Message):
    """A request to free a generation. It has no reply."""

    number: int


class Progress(msgspec.Struct, array_like=True, gc=False):
    """How far one generation has got. `pieces` holds only the new ones."""

    pieces: list[Piece]
    error: Failure | None
    prompt_tokens: int
    generated_tokens: int
    cache_tokens: int
    unread: int
    cached_tokens: int
    reasoning_tokens: int


class Advanced(Message):
    """The reply to `Open` and to `Advance`, in the order of the request's generations."""

    generations: list[Progress]
    cpu_seconds: float


class Convert(Message):
    """A request to load a ready version for a converter. It comes first, and once."""

    version: bytes
    path: str
    device: str
    # The converter's module, and folders with the packages that it needs.
    converter: str
    packages: list[str]
    # Items for it to try the model on.
    blocks: list[PackedBlock]
    allow_loss: bool
    # Whether no error may quote those items.
    private: bool


class Offered(Message):
    """The reply to `Convert`: whether each candidate is lossy, and the converter's probes."""

    lossy: dict[str, bool]
    probes: list[PackedBlock]
    # Why there is no candidate, if the converter says.
    unfit: str


class WriteCandidate(Message):
    """A request to write a candidate's files into an empty folder."""

    name: str
    path: str


class Written(Message):
    """The reply to `WriteCandidate`: the candidate's config as JSON, and notes on it."""

    config: bytes
    notes: tuple[str, ...]


# A remote version's process is sent its `Grant` before all else.
Request = (
    Grant | Inspect | Load | ListModules | Run | Open | Advance | Close | Convert | WriteCandidate
)
Reply = Failure | Calling | Inspected | Loaded | Modules | Ran | Advanced | Offered | Written


def pack_blocks(blocks: Sequence[Block]) -> list[PackedBlock]:
    return [
        PackedBlock(
            b.indexes, pack(b.tensors), msgspec.json.encode(b.parameters) if b.parameters else b""
        )
        for b in blocks
    ]


def unpack_blocks(packed: Sequence[PackedBlock]) -> list[Block]:
    return [
        Block(
            b.indexes, unpack(b.tensors), msgspec.json.decode(b.parameters) if b.parameters else {}
        )
        for b in packed
    ]
