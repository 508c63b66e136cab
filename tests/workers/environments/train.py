"""Runs under old releases. Saves models into a folder, with their own libraries' answers."""

import json
import pickle
import sys
from pathlib import Path

import joblib
from sklearn.datasets import load_iris
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

folder, kind = Path(sys.argv[1]), sys.argv[2]
x, y = load_iris(return_X_y=True)
rows = x[5::13] + 0.25
forest = RandomForestClassifier(20, min_samples_leaf=5, random_state=0).fit(x, y)
answers = {"rows": rows, "forest": forest.predict_proba(rows)}

if kind == "pickles":
    boosting = GradientBoostingClassifier(n_estimators=10, random_state=0).fit(x, y)
    answers["boosting"] = boosting.predict_proba(rows)
    joblib.dump(forest, folder / "forest.joblib", compress=3)
    (folder / "boosting.pkl").write_bytes(pickle.dumps(boosting))
elif kind == "others":
    import lightgbm
    import mlflow
    import skops.io
    import xgboost

    class Scaled(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return forest.predict_proba(model_input) * 100

    skops.io.dump(forest, folder / "forest.skops")
    joblib.dump(forest, folder / "lz4.joblib", compress="lz4")
    signature = mlflow.models.infer_signature(rows, answers["forest"])
    mlflow.sklearn.save_model(forest, folder / "flavour", signature=signature)
    mlflow.pyfunc.save_model(
        folder / "pyfunc", python_model=Scaled(), signature=signature, input_example=rows
    )
    answers["pyfunc"] = mlflow.pyfunc.load_model(folder / "pyfunc").predict(rows)
    for name, model in {
        "xgboost": xgboost.XGBClassifier(n_estimators=5),
        "lightgbm": lightgbm.LGBMClassifier(n_estimators=5, verbose=-1),
    }.items():
        answers[name] = model.fit(x, y).predict_proba(rows)
        if name == "xgboost":
            model.save_model(folder / "model.ubj")
        else:
            model.booster_.save_model(folder / "model.lgb")

(folder / "answers.json").write_text(json.dumps({k: v.tolist() for k, v in answers.items()}))
