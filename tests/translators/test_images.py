import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from batchline import InvalidInput
from batchline.core.errors import InvalidConfig
from tests.support.executors import executor_for, run, specs
from tests.support.inspected import loaded
from tests.support.models import echo_onnx

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(image, orientation, kind="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(image, kind, exif=exif)


def echo(*spec, folder=None, **options):
    """A model that returns the tensor that it was given."""
    spec = spec or ("UINT8", -1, -1, 3)
    translator = {"name": "image", "options": options}
    return executor_for(
        lambda inputs: {"y": inputs["x"]},
        specs(x=spec),
        specs(y=spec),
        translator=translator,
        folder=folder,
    )


def seen(executor, data):
    (result,) = run(executor, {"image": data})
    return np.array(result["y"])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_turned_upright(kind, orientation):
    data = turned(NOISE, orientation, kind)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((40, 30) if orientation < 5 else (30, 40))
    np.testing.assert_array_equal(seen(echo(), data), upright)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("L", (2, 2), 90)), [90] * 3),
        (saved(Image.new("1", (2, 2), 1)), [255] * 3),
        (saved(Image.new("I;16", (2, 2), 90 * 257)), [90] * 3),
        (saved(Image.new("LA", (2, 2), (90, 255))), [90] * 3),
        (saved(Image.new("RGBA", (2, 2), (1, 2, 3, 255))), [1, 2, 3]),
        (saved(Image.new("RGB", (2, 2), (200, 10, 50)).quantize(4)), [200, 10, 50]),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), [255, 0, 0]),
        (saved(Image.new("L", (8, 8), 90), "JPEG", progressive=True), [90] * 3),
        (saved(Image.new("L", (8, 8), 90), "JPEG", exif=b"Exif\0\0damaged"), [90] * 3),
    ],
    ids="grey 1-bit 16-bit grey-alpha alpha palette cmyk progressive bad-exif".split(),  # noqa: SIM905
)
def test_every_colour_mode_becomes_rgb(data, colour):
    assert seen(echo(), data)[0, 0].tolist() == colour


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_drawing_on_a_transparent_image_is_seen(mode, ink, paper):
    for strokes in (np.eye(3, dtype=bool), np.tri(3, dtype=bool)):
        drawing = Image.new("L", (3, 3), ink).convert(mode)
        drawing.putalpha(Image.fromarray(strokes))
        assert (
            seen(echo(), saved(drawing))[..., 0].tolist() == np.where(strokes, ink, paper).tolist()
        )


def test_transparent_pixels_can_be_laid_on_a_background():
    half = saved(Image.new("RGBA", (1, 1), (0, 100, 200, 128)))
    assert seen(echo(alpha="white"), half).tolist() == [[[127, 177, 227]]]
    assert seen(echo(alpha="drop"), half).tolist() == [[[0, 100, 200]]]
    palette = saved(Image.new("RGB", (1, 1), "red").quantize(2), transparency=0)
    assert seen(echo(alpha="black"), palette).tolist() == [[[0, 0, 0]]]


def test_resize_crop_normalise_and_layout():
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    executor = echo(
        "FP32", 3, 8, 10, resize=[12], crop=[8, 10], resample="bicubic", mean=mean, std=std
    )
    cropped = np.array(NOISE.resize((16, 12), Image.Resampling.BICUBIC))[2:10, 3:13]
    expected = ((cropped / 255 - mean) / std).transpose(2, 0, 1)
    np.testing.assert_allclose(seen(executor, saved(NOISE)), expected, atol=1e-6)


def test_size_layout_and_channels_come_from_the_model():
    small = NOISE.resize((6, 5), Image.Resampling.BILINEAR)
    bgr = seen(echo("UINT8", 5, 6, 3, channels="BGR"), saved(NOISE))
    np.testing.assert_array_equal(bgr, np.array(small)[..., ::-1])
    grey = np.array(NOISE.convert("L")) / 255
    np.testing.assert_allclose(seen(echo("FP32", 30, 40), saved(NOISE)), grey, atol=1e-6)
    np.testing.assert_allclose(seen(echo("FP32", 1, 30, 40), saved(NOISE))[0], grey, atol=1e-6)


def test_preprocessor_config_is_read_and_options_win(tmp_path):
    config = {"size": 14, "crop_pct": 0.875, "resample": 3, "image_mean": 0.5, "image_std": 0.5}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    cropped = np.array(NOISE.resize((21, 16), Image.Resampling.BICUBIC))[1:15, 3:17]
    got = seen(echo("FP32", -1, -1, 3, folder=tmp_path, std=[1.0]), saved(NOISE))
    np.testing.assert_allclose(got, cropped / 255 - 0.5, atol=1e-6)

    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config | {"do_thumbnail": True}))
    with pytest.raises(InvalidConfig, match="do_thumbnail is not supported"):
        echo(folder=tmp_path)


def claiming(width, height):
    """A PNG whose header alone is large."""
    data = bytearray(saved(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "expected a JPEG, PNG or WebP file, got 0 bytes"),
        (saved(NOISE, "GIF"), "expected a JPEG, PNG or WebP file"),
        (b"iVBORw0KGgo=", "got its base64 text"),
        (saved(NOISE, "JPEG")[:900], "the file is damaged"),
        (saved(NOISE)[:900], "the file is damaged"),
        (claiming(9000, 8000), "more than 64000000 pixels"),
        (claiming(90000, 80000), "more than 64000000 pixels"),
        (saved(Image.new("L", (1, 60000))), "1x60000 is too narrow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_image_fails_alone(data, message):
    executor = echo(resize=[64], crop=[2])
    first, bad, last = run(executor, *({"image": d} for d in (saved(NOISE), data, saved(NOISE))))
    assert isinstance(bad, InvalidInput)
    assert bad.path == "image"
    assert message in bad.message
    assert first == last == run(executor, {"image": saved(NOISE)})[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_damage_anywhere_is_never_the_models_fault(kind):
    random, files = np.random.default_rng(1), []
    for _ in range(150):
        data = bytearray(turned(NOISE.resize((8, 8)), 6, kind))
        data[random.integers(len(data))] = random.integers(256)
        files.append({"image": bytes(data)})
    results = run(echo(resize=[2, 2], max_pixels=10_000), *files)
    assert {type(result) for result in results} == {dict, InvalidInput}


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (("FP32", 3, 8, 8), {"resize": [9, 9]}, r"resize: gives \[9, 9\]"),
        (("FP32", 3, 8, 8), {"resize": [9]}, "crop: is needed"),
        (("FP32", 3, 8, 8), {"channels": "L"}, "channels: L does not fit"),
        (("FP32", -1, -1, -1), {}, "layout: say whether"),
        (("UINT8", 3, 8, 8), {"mean": [128]}, "scale: the pixels do not fit"),
        (("FP32", 8), {}, "expected a model that takes one image"),
        (("FP32", 3, 8, 8), {"std": [0]}, r"std\[0\]: expected a number above 0"),
    ],
)
def test_options_that_cannot_work_fail_the_load(spec, options, message):
    with pytest.raises(InvalidConfig, match=message):
        echo(*spec, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"options\.mean: no preprocessor_config.json says .* `mean: \[0\], std: \[1\]`"),
        ({"mean": [0.5]}, r"options\.std: no preprocessor_config.json"),
        ({"mean": [123.7], "std": [58.4]}, "add `scale: 1`"),
    ],
)
def test_normalisation_is_not_guessed_for_a_new_version(tmp_path, options, message):
    file = echo_onnx(tmp_path, shape=[3, 2, 2])
    with pytest.raises(InvalidConfig, match=message):
        loaded(file, {"translator": {"name": "image", "options": options}})
    assert seen(echo("FP32", 3, 2, 2, **options), saved(NOISE)).shape == (3, 2, 2)


def test_model_of_integers_needs_no_normalisation(tmp_path):
    version = loaded(echo_onnx(tmp_path, ["UINT8"], [30, 40, 3]), {"translator": "image"})
    (row,) = version.run({"image": saved(NOISE)})
    np.testing.assert_array_equal(*row.values(), NOISE)


def classifier(folder=None, **options):
    return executor_for(
        lambda inputs: {"logits": inputs["x"].mean((2, 3))},
        specs(x=("FP32", 3, 2, 2)),
        specs(logits=("FP32", 3)),
        translator={"name": "image-classification", "options": options},
        folder=folder,
    )


def test_each_item_gets_its_own_top_k_in_one_batch():
    executor = classifier(labels=["red", "green", "blue"], top_k=2)
    item = {"image": saved(Image.new("RGB", (4, 4), (0, 51, 255)))}
    asked = [{"top_k": 1}, {}, {"top_k": 9}, {"top_k": 0}, {"top_k": "1"}, {"topk": 1}]
    one, usual, every, *bad = run(executor, *[item] * 6, parameters=asked)
    assert (one["labels"], usual["labels"]) == (["blue"], ["blue", "green"])
    expected = np.exp([1, 0.2, 0]) / np.exp([1, 0.2, 0]).sum()
    np.testing.assert_allclose(every["scores"], expected, rtol=1e-6)
    assert [error.path for error in bad] == ["parameters.top_k"] * 2 + ["parameters.topk"]
    assert len(executor.runtime.calls) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["rød\ngrøn\nblå", "rød \r\ngrøn\r\nblå\r\n\r\n", "rød\rgrøn\rblå"]
)
def test_labels_file_as_editors_save_it(tmp_path, encoding, text):
    (tmp_path / "labels.txt").write_bytes(text.encode(encoding))
    (result,) = run(classifier(tmp_path), {"image": saved(Image.new("RGB", (1, 1), (9, 5, 1)))})
    assert result["labels"] == ["rød", "grøn", "blå"]


def test_wrong_number_of_labels_fails_the_load():
    with pytest.raises(InvalidConfig, match="there are 2 labels, but logits has 3 classes"):
        classifier(labels=["a", "b"])


def detector(outputs, folder=None, **options):
    arrays = {name: np.array(value) for name, value in outputs.items()}
    return executor_for(
        lambda inputs: {name: [array] * len(inputs["x"]) for name, array in arrays.items()},
        specs(x=("FP32", 3, 20, 20)),
        specs(**{name: ("FP32", *array.shape) for name, array in arrays.items()}),
        folder=folder,
        translator={"name": "object-detection", "options": {"labels": ["cat", "dog"], **options}},
    )


def test_boxes_are_in_each_upright_images_own_pixels():
    logits = [[0, 2, 0], [9, 0, 0], [0, 0, 9]]
    executor = detector({"logits": logits, "pred_boxes": [[0.25, 0.75, 0.5, 0.5]] * 3})
    images = [{"image": data} for data in (saved(NOISE), turned(NOISE, 6), saved(NOISE))]
    wide, tall, none = run(executor, *images, parameters=[{}, {"threshold": 0.9}, {"threshold": 1}])
    assert (wide["labels"], wide["boxes"]) == (["cat", "dog"], [[0, 15, 20, 30]] * 2)
    assert (tall["labels"], tall["boxes"]) == (["cat"], [[0, 20, 15, 40]])
    assert none == {"boxes": [], "labels": [], "scores": []}


def test_detr_is_not_scored_by_sigmoids_because_no_object_has_a_label(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    with pytest.raises(InvalidConfig, match="labels: leave out the last"):
        detector({"logits": [[0, 2]], "pred_boxes": [[0.5] * 4]}, tmp_path)


def test_boxes_allow_for_the_crop():
    outputs = {"boxes": [[0, 0, 10, 20]], "labels": [1], "scores": [0.75]}
    (result,) = run(detector(outputs, resize=[30, 80], crop=[20]), {"image": saved(NOISE)})
    assert result == {"boxes": [[15, 5, 20, 25]], "labels": ["dog"], "scores": [0.75]}


def test_yolo_boxes_are_thinned_by_class_and_allow_for_the_bars():
    candidates = [[10, 10, 10, 5, 0.8, 0], [10, 10, 10, 6, 0.9, 0], [10, 10, 10, 20, 0, 0.7]]
    executor = detector({"output0": np.transpose(candidates)}, letterbox=True)
    (result,) = run(executor, {"image": saved(NOISE.resize((40, 20)))})
    assert result["labels"] == ["cat", "dog"]
    assert result["boxes"] == [[10, 4, 30, 16], [10, 0, 30, 20]]


def test_new_yolo_version_must_say_whether_it_letterboxes():
    outputs = {"output0": np.zeros((6, 1))}
    with pytest.raises(InvalidConfig, match="add `letterbox: true`"):
        detector(outputs).translator.check_declared()
    for letterbox in (True, False):
        detector(outputs, letterbox=letterbox).translator.check_declared()


def test_detectors_logits_are_not_passed_off_as_scores():
    (result,) = run(detector({"output0": [[9], [9], [4], [4], [3], [-2]]}), {"image": saved(NOISE)})
    assert "-2 to 3, which are not probabilities" in str(result)
