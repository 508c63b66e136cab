"""The usual way to serve a model from Django: field serializers, and a Celery task a request.

It is spared what a real project would add: middleware, a key check and a database.
PEER_REDIS_URL is Celery's broker and result store; PEER_MODELS describes the models in JSON.
"""

import functools
import json
import os
import secrets
from typing import Any

import numpy as np
from celery import Celery
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.urls import path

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

MODELS = json.loads(os.environ["PEER_MODELS"])
app = Celery(broker=os.environ["PEER_REDIS_URL"], backend=os.environ["PEER_REDIS_URL"])


@functools.cache
def _session(model: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(MODELS[model]["path"], options)


@app.task(name="run")
def run(model: str, items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    inputs = {
        name: np.array([item["inputs"][name] for item in items], dtype)
        for name, (dtype, _) in MODELS[model]["inputs"].items()
    }
    names = [output.name for output in _session(model).get_outputs()]
    rows = zip(*(array.tolist() for array in _session(model).run(names, inputs)), strict=True)
    return [{"outputs": dict(zip(names, row, strict=True))} for row in rows]


def _field(dtype: str, shape: list[int]) -> Any:
    if not shape:
        return serializers.FloatField() if "float" in dtype else serializers.IntegerField()
    child = _field(dtype, shape[1:])
    return serializers.ListField(child=child, min_length=shape[0], max_length=shape[0])


@functools.cache
def _serializer(model: str) -> Any:
    fields = {name: _field(*spec) for name, spec in MODELS[model]["inputs"].items()}
    inputs = type("Inputs", (serializers.Serializer,), fields)
    item = type("Item", (serializers.Serializer,), {"inputs": inputs()})
    return type("Body", (serializers.Serializer,), {"items": item(many=True)})


@api_view(["POST"])
def predict(request: Request, model: str) -> Response:
    body = _serializer(model)(data=request.data)
    body.is_valid(raise_exception=True)
    return Response({"results": run.delay(model, body.validated_data["items"]).get(timeout=60)})


urlpatterns = [path("models/<model>/predict", predict)]
application = get_wsgi_application()
