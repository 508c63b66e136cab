from types import SimpleNamespace

from batchline.client.mlflow_import.tracking import TrackingServer


def test_the_client_of_mlflow_2_which_knows_no_logged_models_gives_a_runs_metrics():
    run = SimpleNamespace(data=SimpleNamespace(metrics={"auc": 0.9}, params={"depth": "6"}))
    server = TrackingServer("http://mlflow", SimpleNamespace(get_run=lambda id: run))
    version = SimpleNamespace(source="runs:/1/model", run_id="1")
    assert server.metrics_and_params(version) == ({"auc": 0.9}, {"depth": "6"})
