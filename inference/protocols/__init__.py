"""Serves other inference servers' protocols.

Each protocol handler decodes a request with a codec, calls `submit`, and encodes the results.
"""

from inference.protocols import djl, eas, kserve_v1, openai, rerank, tei, transcriptions
from inference.protocols.v2 import generate, rest

ROUTES = [
    *rest.ROUTES,
    *generate.ROUTES,
    *kserve_v1.ROUTES,
    *openai.ROUTES,
    *transcriptions.ROUTES,
    *rerank.ROUTES,
    *tei.ROUTES,
    *djl.ROUTES,
    *eas.ROUTES,
]
