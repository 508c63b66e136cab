"""Reads a tracking server's registry through MLflow's own client. It changes nothing there."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from batchline.core.config.requirements import without_credentials
from batchline.core.errors import BatchlineError, NotFound

PAGE_SIZE = 200

# What the user's own variables leave open. By default, MLflow reports its use to its makers, and
# goes on trying a wrong address for minutes.
_VARIABLES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}
_CREDENTIALS = "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN"


@contextmanager
def connect(url: str) -> Iterator["TrackingServer"]:
    """Point MLflow at a server for the length of a `with` block.

    Its client resolves some addresses of artifacts through the process's own settings, so those are
    changed, and put back afterwards.
    """
    if "://" not in url and url not in ("databricks", "databricks-uc"):
        raise BatchlineError(f"expected an address such as http://host:5000, got {url[:80]!r}")
    with ExitStack() as undo:
        for name in _VARIABLES.keys() - os.environ.keys():
            os.environ[name] = _VARIABLES[name]
            undo.callback(os.environ.pop, name, None)
        try:
            import mlflow
        except ImportError:
            raise BatchlineError("needs MLflow's client: pip install mlflow-skinny") from None
        tracking = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        registry = mlflow.get_registry_uri()
        # A registry that was never set follows the tracking address.
        follows = registry == mlflow.get_tracking_uri()
        undo.callback(mlflow.set_registry_uri, None if follows else registry)
        undo.callback(mlflow.set_tracking_uri, tracking)
        with _errors(url):
            mlflow.set_tracking_uri(url.replace("databricks-uc", "databricks", 1))
            mlflow.set_registry_uri(url)
            server = TrackingServer(url, mlflow.MlflowClient())
        yield server


class TrackingServer:
    """An MLflow server's models, versions and files. Models and versions are MLflow's objects."""

    def __init__(self, url: str, client: Any) -> None:
        self.url = without_credentials(url)
        self._client = client
        self._run = cache(client.get_run)
        # The client of MLflow 2 has no such method, and its server no logged models.
        self._logged_model = cache(lambda id: client.get_logged_model(id))

    def model_names(self) -> list[str]:
        search = partial(self._client.search_registered_models, order_by=["name ASC"])
        with _errors(self.url):
            return list(dict.fromkeys(model.name for model in _pages(search)))

    def model(self, name: str) -> Any:
        with _errors(self.url):
            return self._client.get_registered_model(name)

    def versions(self, name: str) -> list[Any]:
        """Return a model's versions, oldest first."""
        # A filter has no way to escape a quote.
        quote = next((mark for mark in "'\"" if mark not in name and "\\" not in name), None)
        search = partial(self._client.search_model_versions, quote and f"name={quote}{name}{quote}")
        with _errors(self.url):
            found = {int(each.version): each for each in _pages(search) if each.name == name}
        return [found[number] for number in sorted(found)]

    def metrics_and_params(self, version: Any) -> tuple[dict[str, float], dict[str, str]]:
        """Return the latest metrics and the params of a version's run and of its logged model.

        Raise NotFound if MLflow no longer has them.
        """
        with _errors(self.url):
            own_id = re.search(r"\bmodels:?/(m-[0-9a-f]{32})\b", version.source or "")
            own = self._logged_model(own_id[1]) if own_id else None
            run_id = version.run_id or (own and own.source_run_id)
            metrics, params = {}, {}
            if run_id:
                run = self._run(run_id)
                metrics, params = dict(run.data.metrics), dict(run.data.params)
                # The run also lists the metrics of the other models that it logged.
                for logged in self._logged_by(run):
                    if own is None and version.source == f"runs:/{run_id}/{logged.name}":
                        own = logged
                    elif own is None or logged.model_id != own.model_id:
                        for metric in logged.metrics or ():
                            metrics.pop(metric.key, None)
            if own:
                # By default `log_model` ties a model to the run's first step, where a curve starts.
                metrics |= _latest(
                    metric
                    for metric in own.metrics or ()
                    if metric.step
                    or metric.run_id != run_id
                    or metric.key not in metrics
                    or metric.dataset_name
                )
                params |= own.params
            return metrics, params

    def download(self, version: Any, folder: Path) -> Path:
        """Download a version's files into `folder`, and return the folder that holds them."""
        from mlflow.artifacts import download_artifacts

        with _errors(self.url):
            uri = self._client.get_model_version_download_uri(version.name, version.version)
            address = urlparse(uri)
            # The server names the path, so only a model's folder is taken from this disk.
            local = address.scheme in ("", "file")
            if local and not Path(url2pathname(address.path), "MLmodel").is_file():
                raise NotFound(
                    f"MLflow keeps its files at {uri}, where this machine has no model; run the "
                    "import on a machine that has that folder"
                )
            return Path(download_artifacts(uri, dst_path=str(folder)))

    def _logged_by(self, run: Any) -> Iterator[Any]:
        """Yield the models that a run of MLflow 3 logged, except those that were deleted."""
        outputs = getattr(run, "outputs", None)
        for output in outputs.model_outputs if outputs else ():
            try:
                with _errors(self.url):
                    logged = self._logged_model(output.model_id)
            except NotFound:
                continue
            yield logged


def _latest(history: Iterable[Any]) -> dict[str, float]:
    """Return each metric's last value. One that several data sets have is named `data set/key`."""
    ordered = sorted(history, key=lambda metric: (metric.step, metric.timestamp))
    last = {(metric.key, metric.dataset_name): metric.value for metric in ordered}
    keys = [key for key, _ in last]
    return {
        f"{dataset}/{key}" if dataset and keys.count(key) > 1 else key: value
        for (key, dataset), value in last.items()
    }


def _pages(search: Callable[..., Any]) -> Iterator[Any]:
    token = None
    while True:
        page = search(max_results=PAGE_SIZE, page_token=token)
        yield from page
        if not (token := page.token):
            return


@contextmanager
def _errors(url: str) -> Iterator[None]:
    """Raise what MLflow, or the library of an artifact store, raises as a BatchlineError."""
    try:
        yield
    except BatchlineError:
        raise
    except Exception as error:
        code = getattr(error, "error_code", "")
        cause = " ".join(without_credentials(str(error) or type(error).__name__).split())[:400]
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED"):
            cause = f"it refused the credentials; {_CREDENTIALS}"
        kind = NotFound if code == "RESOURCE_DOES_NOT_EXIST" else BatchlineError
        raise kind(f"MLflow at {without_credentials(url)}: {cause}") from None
