"""Other servers' HTTP routes, each a thin edge over `submit`."""

from inference.protocols import djl, eas, openai, v1, v2, v2_generate

ROUTES = [*v2.ROUTES, *v2_generate.ROUTES, *v1.ROUTES, *openai.ROUTES, *djl.ROUTES, *eas.ROUTES]
