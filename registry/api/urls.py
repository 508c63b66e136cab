from django.urls import re_path

from registry.api import (
    aliases,
    artifacts,
    challengers,
    deliveries,
    keys,
    models,
    versions,
    webhooks,
)
from registry.api.base import NoSuchRoute

_MODEL = r"models/(?P<model>[^/]+)"
_ALIAS = rf"{_MODEL}/aliases/(?P<alias>[^/]+)"
_VERSION = rf"{_MODEL}/versions/(?P<number>[0-9]{{1,9}})"
_MOVE = rf"{_MODEL}/moves/(?P<number>[0-9]{{1,9}})"

ROUTES = {
    "models": models.Models,
    _MODEL: models.Model,
    rf"{_MODEL}/versions": versions.Versions,
    _VERSION: versions.Version,
    rf"{_VERSION}/lineage": versions.VersionLineage,
    rf"{_MODEL}/aliases": aliases.Aliases,
    _ALIAS: aliases.Alias,
    rf"{_ALIAS}/rollback": aliases.Rollback,
    rf"{_ALIAS}/protect": aliases.Protect,
    rf"{_ALIAS}/unprotect": aliases.Unprotect,
    rf"{_ALIAS}/canary": challengers.Canary,
    rf"{_ALIAS}/shadow": challengers.Shadow,
    rf"{_MODEL}/comparisons/(?P<champion>[^/]+)/(?P<challenger>[^/]+)": challengers.Comparison,
    rf"{_MODEL}/moves": aliases.Moves,
    _MOVE: aliases.Move,
    rf"{_MOVE}/approve": aliases.Approve,
    rf"{_MOVE}/reject": aliases.Reject,
    rf"{_MOVE}/withdraw": aliases.Withdraw,
    "artifacts/collect": artifacts.Collect,
    "webhooks": webhooks.Webhooks,
    r"webhooks/(?P<name>[^/]+)": webhooks.Webhook,
    "deliveries": deliveries.Deliveries,
    "deliveries/secret": deliveries.Secret,
    r"deliveries/(?P<id>[^/]+)": deliveries.Delivery,
    r"deliveries/(?P<id>[^/]+)/retry": deliveries.Retry,
    "keys": keys.Keys,
    r"keys/(?P<name>.+)/rotate": keys.Rotate,
    r"keys/(?P<name>.+?)": keys.Key,
}

urlpatterns = [
    *(re_path(rf"^{route}/?$", view.as_view()) for route, view in ROUTES.items()),
    re_path("", NoSuchRoute.as_view()),
]
