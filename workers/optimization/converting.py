"""Runs a converter inside a model's process, and answers the requests of `conversion.py`."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from traceback import extract_tb
from typing import NoReturn, TypeVar

import msgspec

from batchline.core.data.batchifiers import split
from batchline.core.data.checks import check_rows, with_nulls
from batchline.core.data.items import Block, without
from batchline.core.data.signature import Signature
from batchline.core.data.values import to_plain
from batchline.core.errors import BatchlineError, printable
from batchline.core.versions import Version
from workers.lifecycle.loading import explained, load_version
from workers.optimization.interface import Candidate, Converter, Inputs, Original, Unfit
from workers.processes import messages
from workers.processes.channel import Channel

T = TypeVar("T")

_BATCH_ITEMS = 16
_MAX_PROBES, _MAX_PROBE_CELLS = 20_000, 1_000_000


def serve(request: messages.Convert, channel: Channel) -> NoReturn:
    """Load the original and name its candidates. Then write each that is asked for."""
    # They come last, so that none can take the place of a package of the version's.
    sys.path += request.packages
    original = _load(request)
    guard = partial(_guarded, private=request.private)
    converter: Converter = guard(lambda: import_module(request.converter))
    candidates, unfit = guard(partial(_candidates, converter, original))
    probes = guard(partial(_probes, converter, original)) if candidates else []
    lossy = {name: candidate.lossy for name, candidate in candidates.items()}
    channel.send(messages.Offered(lossy, messages.pack_blocks(probes), unfit))
    while True:
        asked: messages.WriteCandidate = channel.receive()
        try:
            written = guard(partial(candidates[asked.name].write, Path(asked.path)))
        except BatchlineError as error:
            channel.send(messages.Failure.of(error))
        else:
            channel.send(messages.Written(msgspec.json.encode(written.config), written.notes))


def _load(request: messages.Convert) -> Original:
    path, version = Path(request.path), msgspec.json.decode(request.version, type=Version)
    with explained(path):
        executor = load_version(version, path, request.device)
    blocks = messages.unpack_blocks(request.blocks)
    # A model may write to its inputs.
    copies = [
        Block(b.indexes, {name: array.copy() for name, array in b.tensors.items()}, b.parameters)
        for b in blocks
    ]
    if not (blocks := without(blocks, set(executor.run(copies).errors))):
        raise BatchlineError("the original answers none of the rows; give --data that it does")
    rows = [row for block in blocks for row in _as_sent(version.signature, block)]
    batches = [each for part in split(blocks, _BATCH_ITEMS) for each in executor.batches_of(part)]
    return Original(version, path, request.device, executor, rows, batches, request.allow_loss)


def _as_sent(signature: Signature, block: Block) -> list[Inputs]:
    """Return a block's items as JSON would hold them, with None for each gap."""
    nullable = {spec.name for spec in signature.inputs if spec.nullable and not spec.shape}
    columns = {
        name: [None if cell == "NaN" else cell for cell in to_plain(array)]
        if name in nullable and array.dtype.kind == "f"
        else to_plain(array)
        for name, array in block.tensors.items()
    }
    gaps = dict.fromkeys(with_nulls(signature, block).tensors)
    return [gaps | {name: cells[at] for name, cells in columns.items()} for at in range(len(block))]


def _candidates(converter: Converter, original: Original) -> tuple[dict[str, Candidate], str]:
    """Return the candidates by name or, if the converter does not fit the model, the reason."""
    try:
        return {each.name: each for each in converter.candidates(original)}, ""
    except Unfit as error:
        return {}, printable(error, 1000)


def _probes(converter: Converter, original: Original) -> Sequence[Block]:
    signature = original.version.signature
    most = min(_MAX_PROBES, _MAX_PROBE_CELLS // len(signature.inputs))
    return check_rows(signature, [*islice(converter.probes(original), most)]).blocks


def _guarded(call: Callable[[], T], private: bool) -> T:
    """Call a converter. Turn what it raises into an error that quotes no private row."""
    try:
        return call()
    except Unfit as error:
        raise BatchlineError(printable(error, 1000)) from None
    except Exception as error:
        frame = extract_tb(error.__traceback__)[-1]
        place = f"{'/'.join(Path(frame.filename).parts[-2:])}, line {frame.lineno}"
        quotes = private and not isinstance(error, ImportError)
        detail = "" if quotes else f": {printable(error, 300)}"
        problem = f"the converter raised {type(error).__name__} in {place}{detail}"
        raise BatchlineError(problem) from None
