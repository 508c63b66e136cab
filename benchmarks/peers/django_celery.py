"""The usual way to serve a model from Django: field serializers, and a Celery task a request.

It is spared what a real project would add: middleware, a key check and a database.
PEER_REDIS_URL is Celery's broker and result store.
"""

import functools
import os
import secrets
from typing import Any

from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.urls import path

from benchmarks.peers.model import PEER, Model, to_array

settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    SECRET_KEY=secrets.token_hex(),
    DATA_UPLOAD_MAX_MEMORY_SIZE=None,
    REST_FRAMEWORK={
        "DEFAULT_AUTHENTICATION_CLASSES": [],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        "UNAUTHENTICATED_USER": None,
    },
)

# DRF reads the settings as it is imported.
from rest_framework import serializers  # noqa: E402
from rest_framework.decorators import api_view  # noqa: E402
from rest_framework.request import Request  # noqa: E402
from rest_framework.response import Response  # noqa: E402

app = Celery(broker=os.environ["PEER_REDIS_URL"], backend=os.environ["PEER_REDIS_URL"])
_model = functools.cache(Model)


@app.task(name="run")
def run(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    x = to_array({"x": [item["inputs"]["x"] for item in items]})
    return [{"outputs": {"y": y}} for y in _model().run(x).tolist()]


def _field(shape: list[int]) -> Any:
    if not shape:
        return serializers.FloatField() if "float" in PEER.dtype else serializers.IntegerField()
    return serializers.ListField(child=_field(shape[1:]), min_length=shape[0], max_length=shape[0])


class Inputs(serializers.Serializer):  # type: ignore[type-arg]
    x = _field(PEER.shape)


class Item(serializers.Serializer):  # type: ignore[type-arg]
    inputs = Inputs()


class Body(serializers.Serializer):  # type: ignore[type-arg]
    items = Item(many=True)


@api_view(["POST"])
def predict(request: Request) -> Response:
    body = Body(data=request.data)
    body.is_valid(raise_exception=True)
    return Response({"results": run.delay(body.validated_data["items"]).get(timeout=60)})


urlpatterns = [path("predict", predict)]
application = get_wsgi_application()
