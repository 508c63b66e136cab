"""Other servers' HTTP routes, each a thin edge over `submit`."""

from inference.protocols import djl, eas, v1, v2

ROUTES = [*v2.ROUTES, *v1.ROUTES, *djl.ROUTES, *eas.ROUTES]
