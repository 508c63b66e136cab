"""Other servers' HTTP routes, each a thin edge over `submit`."""

from inference.protocols import djl, eas, kserve_v1, openai
from inference.protocols.v2 import generate, rest

ROUTES = [
    *rest.ROUTES,
    *generate.ROUTES,
    *kserve_v1.ROUTES,
    *openai.ROUTES,
    *djl.ROUTES,
    *eas.ROUTES,
]
