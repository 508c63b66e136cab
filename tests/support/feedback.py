"""Makes versions that log, sends them labels, and reads their metrics, without a server."""

from inference.quality.feedback import labels, refresh
from inference.quality.feedback.describe import describe_quality
from tests.support.models import tensor
from tests.support.prediction_log import bare_version, log_items


def classifier(name="m", classes=("no", "yes"), **log):
    outputs = [
        tensor("label", "STRING", classes=list(classes)),
        tensor("probabilities", "FP64", [len(classes)]),
    ]
    return bare_version(name, {"inputs": [tensor("x")], "outputs": outputs}, **log)


def regressor(name="r", **log):
    signature = {"inputs": [tensor("x")], "outputs": [tensor("prediction", "FP64")]}
    return bare_version(name, signature, **log)


def answer(version, said, **fields):
    """Log these answers of a classifier of no and yes, and return their requests' ids."""
    scores = [[0.2, 0.8] if each == "yes" else [0.8, 0.2] for each in said]
    return log_items(version, {}, {"label": said, "probabilities": scores}, **fields)


def send(version, request_ids, values, id="0", key=""):
    items = [
        {"request_id": request_id, "id": id, "label": value}
        for request_id, value in zip(request_ids, values, strict=True)
    ]
    assert labels.take_items(version.model, items, key)["failed"] == 0


def quality(version):
    refresh.compute(version.model)
    return describe_quality(version.model, may_read_log=True)
