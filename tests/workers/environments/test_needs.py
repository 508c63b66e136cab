"""What batchline adds to a version's own requirements."""

import pytest
from packaging.requirements import Requirement

from batchline.core.config.version_config import parse_config
from workers.environments.needs import ceilings, needs


@pytest.mark.parametrize(
    ("runtime", "model", "translator", "more"),
    [
        ("python", "model.py", None, set()),
        ("python", "model.py", "image", {"pillow"}),
        ("sklearn", "m.pkl", None, {"scikit-learn", "pandas"}),
        ("sklearn", "M.SKOPS", "table", {"scikit-learn", "pandas", "skops"}),
    ],
)
def test_a_version_needs_only_what_it_uses(runtime, model, translator, more):
    wanted = needs(parse_config({"translator": translator}), runtime, model)
    assert {Requirement(line).name for line in wanted} == {"numpy", "msgspec", "ml-dtypes", *more}


@pytest.mark.parametrize(
    ("pins", "limits"),
    [
        ("scikit-learn==1.2.2 numpy==2.4.0", ["numpy<2"]),
        ("scikit-learn==1.4.2 numpy==2.4.0", []),
        ("xgboost-cpu==2.1.1 numpy==2.4.0", []),
        ("xgboost-cpu==2.1.1 scikit_learn==1.9.1", ["scikit-learn<1.6"]),
        ("mlflow==2.9.2", ["setuptools<81"]),
    ],
)
def test_old_releases_get_the_limits_that_they_do_not_state(pins, limits):
    assert ceilings(pins.split()) == limits
