"""Recognises the signature of a reranker, whatever its runtime and translator."""

from batchline.core.data.signature import Signature


def reranks(signature: Signature) -> bool:
    """Return whether the signature takes `query` and `text`, and gives `score`."""
    inputs, outputs = (
        {spec.name for spec in side} for side in (signature.inputs, signature.outputs)
    )
    return inputs >= {"query", "text"} and "score" in outputs
