"""Models whose outputs the page draws, and a user to try them as."""

import io
import os

from PIL import Image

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
    folder = python_model(stack.folder / f"{name}-source", _DETECT, parameters=True)
    stack.register(name, folder, {"signature": signature}, trust_code=True)
    return name
