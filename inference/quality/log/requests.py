"""Decides what the log is told of a request that `dispatch` has finished."""

from batchline.core.data.items import Items
from batchline.core.errors import Cancelled
from inference.quality.log.buffer import BUFFER
from inference.quality.log.entry import LogEntry
from inference.serving.dispatch_request import DispatchRequest

_HUNG_UP = Cancelled("the caller hung up")


def log_request(request: DispatchRequest, hung_up: bool = False) -> None:
    """Log the items that have results, if the version keeps a log. Call it once for a request.

    If its caller `hung_up`, the other items are logged as cancelled.
    """
    version, root = request.version, request.root or request
    log, identity, source = version.config.log, root.identity, root.origin.logged_as
    if request.root and source != "shadow":
        source = "step"
    if not (log and identity and source):
        return
    # Copies, since the request's own may yet change.
    results = Items(identity.count, [*request.results.blocks], dict(request.results.errors))
    if hung_up:
        waiting = {index for block in request.items.blocks for index in block.indexes}
        waiting.difference_update(results.errors, *(block.indexes for block in results.blocks))
        results.errors.update(dict.fromkeys(waiting, _HUNG_UP))
    entry = LogEntry(
        identity.request_ids,
        identity.count,
        # Here, only the invalid items of a stored request have results.
        () if request.record else request.items.blocks,
        results,
        identity.time,
        source,
        request.key,
        identity.item_ids,
        identity.client_ids,
        str(root.version) if request.root else None,
        request.step or None,
        request.private_inputs,
        log.percent,
    )
    BUFFER.add(version.uid, str(version), entry)
