"""Evaluations of text and image classifiers, with transformers and scikit-learn as the judges."""

import pytest

pytestmark = pytest.mark.heavy


def test_a_text_classifier_is_asked_for_all_its_classes(stack, tmp_path):
    import numpy as np
    import pandas as pd
    import transformers
    from sklearn import metrics as sk

    import batchline
    from tests.support.tiny_transformers import tiny_bert

    names = list("abcdefg")
    folder = tiny_bert(tmp_path / "bert", id2label=dict(enumerate(names)))
    stack.register("eval-text", folder)
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcxyz "), 12)) + "a" for _ in range(42)]
    rows = pd.DataFrame({"text": texts, "label": np.arange(42) % 7})
    answers = transformers.pipeline("text-classification", str(folder))(texts, top_k=None)
    scores = np.array([[e["score"] for e in sorted(a, key=lambda e: e["label"])] for a in answers])
    with batchline.Client(stack.url, stack.manage_key) as client:
        with pytest.raises(batchline.BadRequest, match="option `classes`"):
            client.evaluate("eval-text", rows, label="label")
        found = client.evaluate("eval-text", rows, label="label", classes=range(7))["metrics"]
        cut = client.evaluate(
            "eval-text", rows, label="label", classes=range(7), parameters={"top_k": 2}
        )
    assert found["accuracy"] == sk.accuracy_score(rows["label"], scores.argmax(1))
    picked = scores[np.arange(42), rows["label"]]
    assert found["log_loss"] == pytest.approx(-np.log(picked).mean(), abs=1e-4)
    area = sk.roc_auc_score(rows["label"], scores, multi_class="ovr")
    assert found["roc_auc"] == pytest.approx(area, abs=1e-3)
    assert cut["metrics"]["f1"] == found["f1"]
    assert cut["undefined"].keys() == {"roc_auc", "log_loss"}


def test_images_are_labelled_by_their_folders(stack, tmp_path):
    import transformers

    import batchline
    from tests.support.tiny_transformers import noise_png, tiny_vit

    stack.register("eval-images", folder := tiny_vit(tmp_path / "vit"))
    classify, right = transformers.pipeline("image-classification", str(folder)), 0
    for at, name in enumerate(["Ant", "bee", "cat"] * 3):
        (file := tmp_path / "photos" / name / f"{at}.png").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(noise_png(32 + at, 40))
        right += classify(str(file))[0]["label"] == name.lower()
    (tmp_path / "photos" / "cat" / "broken.png").write_bytes(b"no image")
    with batchline.Client(stack.url, stack.manage_key) as client:
        found = client.evaluate("eval-images", tmp_path / "photos", label="folder")
    assert (found["rows"], found["failed"]) == (10, 1)
    assert found["metrics"]["accuracy"] == right / 9
    assert found["undefined"] == {}
