"""Which release saved a model is read from its file, and one that does not fit is refused."""

import pickle
import re

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from batchline.core.errors import BatchlineError
from tests.support.inspected import loaded
from tests.support.models import tensor
from tests.workers.runtimes.frames import pickled, stored
from workers.runtimes.tabular import releases
from workers.runtimes.tabular.releases import saved_by

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle")

X, Y = [[1.0], [2.0], [3.0]], [2.0, 4.0, 6.0]
BOTH = rf"saved by scikit-learn 0\.24\.2 and would run on {sklearn.__version__}.*environment.*==0"


@pytest.fixture
def save(tmp_path, monkeypatch):
    def save(release, model=None):
        with monkeypatch.context() as patch:
            patch.setattr("sklearn.base.__version__", release)
            return pickled(model or Ridge().fit(X, Y), tmp_path)

    return save


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
@pytest.mark.parametrize("method", [0, "zlib", "gzip", "bz2", "xz", "lzma"])
def test_release_is_read_from_a_pickle_however_it_was_packed(tmp_path, protocol, method):
    model = Ridge().fit(X, Y)
    model.bulk_ = np.zeros(2**18)
    joblib.dump(model, tmp_path / "m", compress=method and (method, 1), protocol=protocol)
    assert saved_by(tmp_path / "m")["scikit-learn"] == sklearn.__version__


def test_release_is_found_wherever_a_chunk_or_a_frame_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "_CHUNK_BYTES", 2**16)
    model = Ridge()
    for size in range(2**16 - 300, 2**16):
        model.bulk_ = "a" * size
        (tmp_path / "m").write_bytes(pickle.dumps(model, 4))
        assert saved_by(tmp_path / "m") == {"scikit-learn": sklearn.__version__}


@pytest.mark.parametrize(
    "content", [b"", b"x", b"PK", b"BZ", b"\x1f\x8bno", b'{"version": [9, 0, 0]}', b"sklearn."]
)
def test_other_files_record_nothing(tmp_path, content):
    (tmp_path / "m").write_bytes(content)
    assert saved_by(tmp_path / "m") == {}


def test_file_is_unpacked_only_so_far(tmp_path, monkeypatch):
    model = Ridge()
    model.bulk_ = np.zeros(2**20)
    joblib.dump(model, tmp_path / "m", compress=9)
    assert saved_by(tmp_path / "m")["scikit-learn"] == sklearn.__version__
    monkeypatch.setattr(releases, "_FREE_BYTES", 0)
    assert saved_by(tmp_path / "m")["scikit-learn"] == ""


def test_another_release_fails_new_and_stored_versions_and_names_both(save):
    file = save("0.24.2")
    with pytest.raises(BatchlineError, match=BOTH):
        loaded(file)
    with pytest.raises(BatchlineError, match=BOTH):
        stored(file, [tensor("x", "FP64", [1])], [tensor("prediction", "FP64")]).executor()


def test_pickle_that_does_not_load_names_both_releases(save):
    file = save("0.24.2")
    file.write_bytes(file.read_bytes().replace(b"._ridge", b"._gone_"))
    with pytest.raises(BatchlineError, match=BOTH):
        loaded(file)


def test_release_that_the_bytes_do_not_show_is_noticed_as_it_loads(save):
    model = Ridge().fit(X, Y)
    # A pickle writes a string once, and refers back to it after that.
    model.made_with_ = release = "0.24.2"
    file = save(release, model)
    assert saved_by(file)["scikit-learn"] == ""
    with pytest.raises(BatchlineError, match=BOTH):
        loaded(file)


def test_another_patch_release_is_served(save):
    version = loaded(save(sklearn.__version__.rpartition(".")[0] + ".77"))
    assert version.run({"x": [2.0]})[0]["prediction"] == pytest.approx(4)


@pytest.mark.heavy
@pytest.mark.small
@pytest.mark.parametrize("suffix", ["json", "ubj", "joblib", "skops"])
def test_model_of_a_newer_xgboost_is_refused_and_of_an_older_one_served(tmp_path, suffix):
    import skops.io
    import xgboost

    model, file = xgboost.XGBRegressor(n_estimators=2).fit(X, Y), tmp_path / f"model.{suffix}"
    config = {"runtime": "xgboost", "runtime_options": {"file": file.name}}
    if suffix in ("json", "ubj"):
        model.save_model(file)
    else:
        config = None
        (joblib if suffix == "joblib" else skops.io).dump(make_pipeline(model), file)
    assert saved_by(file)["xgboost"] == xgboost.__version__
    served = loaded(file, config).run({"x": X[0]})[0]["prediction"]
    assert served == pytest.approx(model.predict(X)[0])

    saved = re.escape(xgboost.__version__)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xgboost, "__version__", "99.0.0")
        loaded(file, config)
        patch.setattr(xgboost, "__version__", "1.6.2")
        with pytest.raises(BatchlineError, match=rf"xgboost {saved} and would run on 1\.6\.2"):
            loaded(file, config)
