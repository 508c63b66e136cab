"""Says which of the types in a skops file need no trust."""

import re
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

# What ordinary estimators hold beyond skops' own list. None of it runs a command or opens a file.
_PLAIN_TYPES = frozenset(
    {
        "catboost.core.CatBoostClassifier",
        "catboost.core.CatBoostRegressor",
        "collections.OrderedDict",
        "functools.partial",
        "lightgbm.basic.Booster",
        "lightgbm.sklearn.LGBMClassifier",
        "lightgbm.sklearn.LGBMRanker",
        "lightgbm.sklearn.LGBMRegressor",
        "numpy.dtype",
        "numpy.mean",
        "numpy.median",
        "scipy._lib.array_api_compat.numpy._aliases.asarray",
        "scipy.interpolate._bsplines.BSpline",
        "scipy.sparse._csr.csr_matrix",
        "sklearn.calibration._CalibratedClassifier",
        "sklearn.calibration._SigmoidCalibration",
        "sklearn.compose._column_transformer._RemainderColsList",
        "sklearn.compose._column_transformer.make_column_selector",
        "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
        "sklearn.feature_selection._univariate_selection.chi2",
        "sklearn.feature_selection._univariate_selection.f_classif",
        "sklearn.feature_selection._univariate_selection.f_regression",
        "sklearn.feature_selection._mutual_info.mutual_info_classif",
        "sklearn.feature_selection._mutual_info.mutual_info_regression",
        "sklearn.gaussian_process._gpc._BinaryGaussianProcessClassifierLaplace",
        "sklearn.metrics._scorer._PassthroughScorer",
        "sklearn.metrics._scorer._PredictScorer",
        "sklearn.metrics._scorer._Scorer",
        "sklearn.metrics._scorer._passthrough_scorer",
        "sklearn.neighbors._ball_tree.BallTree",
        "sklearn.neighbors._kd_tree.KDTree",
        "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
        "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
        "sklearn.tree._tree.Tree",
        "sklearn.utils.validation.check_array",
        "xgboost.core.Booster",
        "xgboost.sklearn.XGBClassifier",
        "xgboost.sklearn.XGBRFClassifier",
        "xgboost.sklearn.XGBRFRegressor",
        "xgboost.sklearn.XGBRegressor",
    }
)
# Losses, the measures and splits of a search, distances and kernels.
_PLAIN_FAMILIES = re.compile(
    r"sklearn\._loss\.(loss\.Half\w+|_loss\.CyHalf\w+|link\.(\w+Link|Interval|MultinomialLogit))"
    r"|sklearn\.ensemble\._gb_losses\.\w+(Deviance|Error|Loss|LossFunction)"
    r"|sklearn\.metrics\._(classification|ranking|regression)\.\w+_(score|error|loss)"
    r"|sklearn\.model_selection\._split\.\w*(KFold|ShuffleSplit|TimeSeriesSplit)"
    r"|sklearn\.metrics\._dist_metrics\.(Euclidean|Manhattan|Chebyshev|Minkowski)Distance(64)?"
    r"|sklearn\.gaussian_process\.kernels\."
    r"(ConstantKernel|DotProduct|Matern|Product|RBF|RationalQuadratic|Sum|WhiteKernel)"
)


def needing_trust(types: Iterable[str]) -> list[str]:
    """Return those of skops' untrusted types that are not known to be harmless."""
    return [
        name for name in types if name not in _PLAIN_TYPES and not _PLAIN_FAMILIES.fullmatch(name)
    ]


def import_skops() -> Any:
    """Return `skops.io`, without the seconds and the memory that importing PyTorch takes.

    skops walks all of scikit-learn's packages, and one of them imports PyTorch if it is installed.
    """
    adapter = "sklearn.externals.array_api_compat.torch"
    modules: dict[str, Any] = sys.modules
    modules.setdefault(adapter, None)
    try:
        return import_module("skops.io")
    finally:
        # Another thread may have removed it already.
        if modules.get(adapter) is None:
            modules.pop(adapter, None)
