from django.urls import re_path

from registry.api import aliases, keys, models, versions
from registry.api.base import NoSuchRoute

_MODEL = r"models/(?P<model>[^/]+)"
_ALIAS = rf"{_MODEL}/aliases/(?P<alias>[^/]+)"

ROUTES = {
    "models": models.Models,
    _MODEL: models.Model,
    rf"{_MODEL}/versions": versions.Versions,
    rf"{_MODEL}/versions/(?P<number>[0-9]{{1,9}})": versions.Version,
    rf"{_MODEL}/aliases": aliases.Aliases,
    _ALIAS: aliases.Alias,
    rf"{_ALIAS}/rollback": aliases.Rollback,
    rf"{_MODEL}/moves": aliases.Moves,
    "keys": keys.Keys,
    r"keys/(?P<name>.+?)": keys.Key,
}

urlpatterns = [
    *(re_path(rf"^{route}/?$", view.as_view()) for route, view in ROUTES.items()),
    re_path("", NoSuchRoute.as_view()),
]
