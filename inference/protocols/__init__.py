"""Other servers' HTTP routes, each a thin edge over `submit`."""

from inference.protocols import djl, eas, openai, kserve_v1
from inference.protocols.v2 import rest, generate

ROUTES = [*rest.ROUTES, *generate.ROUTES, *kserve_v1.ROUTES, *openai.ROUTES, *djl.ROUTES, *eas.ROUTES]
