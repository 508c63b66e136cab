"""Fills a tracking server as a team would. It runs in the environment that has all of MLflow.

It prints each version's answers to ROWS, as the fitted model itself gives them.
"""

import json
import sys

import mlflow
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

X, y = load_diabetes(return_X_y=True, as_frame=True)
ROWS: pd.DataFrame = X.head(20)
client = mlflow.MlflowClient()
answers = {}


def log(alpha, form="skops", name="model"):
    model = Ridge(alpha).fit(X, y)
    # MLflow 2 knows no skops, and names the folder in another argument.
    options = {"name": name, "serialization_format": form}
    info = mlflow.sklearn.log_model(
        model,
        **(options if mlflow.__version__ >= "3" else {"artifact_path": name}),
        signature=mlflow.models.infer_signature(X, y),
        pip_requirements=["scikit-learn", "tomli-w==1.2.0"][: 1 + (form == "cloudpickle")],
    )
    return info, model


def register(name, info, model):
    number = mlflow.register_model(info.model_uri, name).version
    answers[f"{name}/{number}"] = model.predict(ROWS).tolist()


def train(name, alpha, form="skops"):
    with mlflow.start_run():
        mlflow.log_params({"alpha": alpha, "solver": "auto"})
        for step, loss in enumerate((9, 5, alpha)):
            mlflow.log_metric("loss", loss, step)
        mlflow.log_metric("undefined", float("nan"))
        register(name, *log(alpha, form))


def history():
    name = "Diabetes Risk"
    for alpha, form in ((0.1, "skops"), (0.2, "skops"), (0.3, "cloudpickle"), (0.4, "skops")):
        train(name, alpha, form)
    client.delete_model_version(name, "2")
    client.update_registered_model(name, "Who is at risk")
    client.set_registered_model_tag(name, "team", "care")
    client.update_model_version(name, "1", "The first try")
    client.set_model_version_tag(name, "1", "checked by", "QA")
    client.set_registered_model_alias(name, "Champion", "4")
    client.set_registered_model_alias(name, "pickled", "3")
    client.transition_model_version_stage(name, "1", "Staging")
    # One run with two models, each with a metric of its own.
    with mlflow.start_run():
        logged = [log(alpha, name=f"model{alpha}") for alpha in (1, 2)]
        mlflow.log_metric("first_only", 1, model_id=logged[0][0].model_id)
        mlflow.log_metric("r2", 0.25, model_id=logged[1][0].model_id)
        mlflow.log_metric("r2", 0.75, model_id=logged[0][0].model_id)
        register("it's-second", *logged[1])
    with mlflow.start_run() as run:
        client.create_registered_model("broken")
        mlflow.log_text("not a model", "junk/model.onnx")
        for folder in ("junk", "absent"):
            client.create_model_version(
                "broken", f"{run.info.artifact_uri}/{folder}", run.info.run_id
            )
    for empty in ("Empty", "empty"):
        client.create_registered_model(empty)


def with_mlflow_2():
    train("old", 0.5)


globals()[sys.argv[1]]()
print(json.dumps({"rows": ROWS.to_dict("records"), "answers": answers}))
