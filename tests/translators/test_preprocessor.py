"""A preprocessor_config.json gives the pixels that transformers gives, or is refused by name."""

import json

import numpy as np
import pytest
from PIL import Image

from batchline.core.errors import InvalidConfig
from batchline.translators.vision.preprocessor import FILE, PROCESSORS
from tests.support.models import write_files
from tests.translators.test_images import NOISE, echo, saved, seen

SPARSE = {"size": 260, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def reading(folder, settings, model_type=None, **options):
    files = {FILE: json.dumps(settings), "config.json": json.dumps({"model_type": model_type})}
    write_files(folder, files if model_type else {FILE: files[FILE]})
    return echo("FP32", 3, -1, -1, folder=folder, **options)


@pytest.mark.parametrize(
    ("more", "model_type", "named"),
    [
        ({"use_square_size": True}, None, "use_square_size"),
        ({"ensure_multiple_of": 14}, "dpt", "ensure_multiple_of"),
        ({"image_processor_type": "LevitImageProcessor"}, None, "the image processor of Levit"),
        ({}, "levit", "the image processor of levit"),
        ({}, None, "a size of one number with no image_processor_type"),
    ],
)
def test_what_is_not_understood_is_refused_for_a_new_version(tmp_path, more, model_type, named):
    stored = reading(tmp_path, SPARSE | more, model_type)
    with pytest.raises(InvalidConfig, match=f"{named} is not supported; set the translator's"):
        stored.translator.check_declared()
    own = {"resize": [8, 8], "scale": 1, "mean": [0], "std": [1]}
    reading(tmp_path, SPARSE | more, model_type, **own).translator.check_declared()


def test_keys_that_are_left_out_take_the_processors_defaults(tmp_path):
    pixels = seen(reading(tmp_path, SPARSE, "mobilevit"), saved(Image.new("RGB", (9, 9), "red")))
    assert (pixels.shape, pixels[:, 0, 0].tolist()) == ((3, 256, 256), [0, 0, 1])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("processor", "model_type"),
    [(name, None) for name in PROCESSORS]
    + [(None, kind) for kind in ("vit", "resnet", "swin", "dinov2", "mobilenet_v2")],
)
def test_pixels_are_the_librarys(tmp_path, processor, model_type):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    named = {"image_processor_type": f"{processor}ImageProcessor"} if processor else {}
    if processor == "RTDetr":
        named["size"] = {"height": 64, "width": 96}
    ours = reading(tmp_path, SPARSE | named, model_type)
    ours.translator.check_declared()
    theirs = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    theirs.save_pretrained(tmp_path / "saved")
    resaved = echo("FP32", 3, -1, -1, folder=tmp_path / "saved")
    resaved.translator.check_declared()
    for image in (NOISE, NOISE.resize((20, 130))):
        expected = theirs(image)["pixel_values"][0]
        for executor in (ours, resaved):
            np.testing.assert_allclose(seen(executor, saved(image)), expected, atol=1e-4)
