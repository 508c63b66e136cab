"""Models whose outputs the page draws, and a user to try them as."""

import io
import os

from PIL import Image

from batchline.core.config.options import to_data
from batchline.core.data.transcription import transcribing_signature
from tests.support.models import python_model, tensor

HTML = '<img src=x onerror="window.hacked=1">'
_USER = """
from django.contrib.auth.models import Permission, User
user = User.objects.create_user({!r}, password={!r}, is_staff=True)
user.user_permissions.set(Permission.objects.filter(codename__in={!r}))
"""
# One box over the right half of a photo of 400 by 200, labelled with `note` or the photo's length.
_DETECT = """
notes = [note or str(len(image)) for image, note in zip(inputs["image"], inputs["note"])]
return {
    "boxes": [np.float32([[200, 0, 400, 200]]) for _ in notes],
    "labels": [np.array([note + parameters["suffix"]], object) for note in notes],
    "scores": [np.float32([0.75]) for _ in notes],
}
"""
# The words in common, less one.
_RERANK = """
pairs = zip(inputs["query"], inputs["text"])
return {"score": np.float32([len({*a.split()} & {*b.split()}) - 1 for a, b in pairs])}
"""
# It hears the file's own text.
_TRANSCRIBE = """
texts = np.array([audio.decode(errors="replace") for audio in inputs["audio"]], object)
ends = np.full((len(texts), 1), 1.5)
return {
    "text": texts,
    "language": ["en"] * len(texts),
    "duration": ends[:, 0],
    "segment_starts": ends * 0,
    "segment_ends": ends,
    "segment_texts": texts[:, None],
}
"""


def photo(size=(400, 200), kind="PNG", **options):
    file = io.BytesIO()
    Image.linear_gradient("L").resize(size).save(file, kind, **options)
    return file.getvalue()


def add_user(stack, name, *permissions):
    password = os.urandom(12).hex()
    stack.python(_USER.format(name, password, permissions))
    return {"username": name, "password": password}


def register_detector(stack, name):
    signature = {
        "inputs": [tensor("image", "BYTES"), tensor("note", "STRING", default="")],
        "outputs": [
            tensor("boxes", "FP32", [-1, 4]),
            tensor("labels", "STRING", [-1]),
            tensor("scores", "FP32", [-1]),
        ],
        "parameters": [{"name": "suffix", "type": "string", "default": ""}],
    }
    return _register(stack, name, _DETECT, signature)


def register_reranker(stack, name):
    signature = {
        "inputs": [tensor("query", "STRING"), tensor("text", "STRING")],
        "outputs": [tensor("score")],
    }
    return _register(stack, name, _RERANK, signature)


def register_transcriber(stack, name):
    return _register(stack, name, _TRANSCRIBE, to_data(transcribing_signature(["en"])))


def _register(stack, name, code, signature):
    folder = python_model(stack.folder / f"{name}-source", code, parameters=True)
    stack.register(name, folder, {"signature": signature}, trust_code=True)
    return name
