"""Runs the Open Inference Protocol's infer call, for both REST and gRPC."""

from collections.abc import Callable, Sequence

from batchline.codecs.oip import common
from batchline.codecs.tensors import binding, json_items
from batchline.codecs.tensors.elements import BadElement
from batchline.core.data.checks import check_output_names
from batchline.core.data.tensors import datatype_of
from batchline.core.versions import Version
from inference.experiments.traffic_split import Routing
from inference.http.routes import LIMITS
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.submit import CheckedRequest, submit


async def infer(
    token: str,
    ref: str,
    read: Callable[[Version], common.InferRequest],
    size: int,
    routing: Routing,
    disconnected: DisconnectWaiter | None = None,
    deadline_ms: int | None = None,
) -> tuple[common.InferRequest, Version, list[common.InferOutput]]:
    """Run a request, and return it with the version that answered and the output tensors.

    `read` decodes the request once the version is known. If any item fails, the first item's error
    is raised, since the protocol has no place for one item's error.
    """
    request: common.InferRequest

    def prepare(version: Version) -> CheckedRequest:
        nonlocal request
        try:
            request = read(version)
        except BadElement as error:
            raise binding.at_row(version, error) from None
        return check_request(version, request, deadline_ms, [request.id or None])

    answer = await submit(
        token, ref, prepare, disconnected=disconnected, size=size, routing=routing
    )
    request.steps = answer.steps
    stacked = not answer.version.whole_tensors
    tensors = binding.gather(answer.results, stacked)
    return request, answer.version, common.present(request, tensors, stacked)


def check_request(
    version: Version,
    request: common.InferRequest,
    timeout_ms: int | None,
    client_ids: Sequence[str | None],
) -> CheckedRequest:
    """Check a decoded request against the version, and split its tensors into items."""
    signature = version.signature
    outputs: tuple[str, ...] = ()
    if request.outputs:
        outputs = check_output_names(signature, list(request.outputs))
    request.check_outputs(signature)
    parameters = request.parameters
    if parameters:
        parameters = common.declared_parameters(signature, parameters)
        if asked_ms := request.timeout_ms():
            timeout_ms = min(asked_ms, timeout_ms or asked_ms)
    tensors = request.tensors
    if len(tensors) == 1 and request.parameters.get("content_type") in ("np", "str"):
        # MLServer's encoders make up a name for a request's only input, and its models ignore it.
        ((name, array),) = tensors.items()
        known = name in [spec.name for spec in signature.inputs]
        if not known and (main := json_items.main_input(signature)):
            tensors = {main.name: array}
    for name in json_items.encoded_files(version):
        if name in tensors and datatype_of(tensors[name]) == "STRING":
            tensors[name] = common.from_base64(tensors[name], name)
    items = binding.bind_by_first_axis(version, tensors, LIMITS, parameters)
    binding.raise_first_error(items)
    return CheckedRequest(items, outputs, timeout_ms, client_ids=client_ids)
