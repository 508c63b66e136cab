"""The Helm chart passes its linter and the schemas, and fits the product."""

import json
import re

import pytest

from batchline.cli import main
from tests.deploy.files import CHART, DEPLOY, container, find, render, tool

pytestmark = [pytest.mark.heavy, pytest.mark.servers]

KEDA = "keda.sh/v1alpha1"
LONG = "a_" * 31
GPU = {
    "image": "example.com/batchline:cuda",
    "resources": {"limits": {"nvidia.com/gpu": 1}},
    "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1},
    "liveSeconds": 0.5,
    "settings": {"BATCHLINE_CACHE_BYTES": 2**35},
    "nodeSelector": {"gpu": "yes"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "podAnnotations": {"a": "b"},
}
EVERYTHING = {
    "serviceAccountName": "batchline",
    "imagePullSecrets": [{"name": "registry"}],
    "volumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    "settings": {"BATCHLINE_SHUTDOWN_SECONDS": 100, "OTHER": 'a: "$(HOME)"'},
    "pools": {"gpu": GPU, LONG: {}, "fixed": {"minReplicas": 3, "maxReplicas": 3}},
}


@pytest.fixture(scope="module")
def objects():
    return render(EVERYTHING)


def settings_of(found):
    return {each["name"]: each["value"] for each in container(found)["env"]}


def test_it_passes_helm_lint():
    values = json.dumps({"image": "a", **EVERYTHING})
    tool("helm", "lint", "--strict", CHART, "--values", "-", input=values)


def test_every_object_fits_its_schema(objects):
    import kubernetes_validate
    from cloudcoil.models.keda import v1alpha1

    (oldest,) = re.findall(r'kubeVersion: ">=(\d+\.\d+)', (CHART / "Chart.yaml").read_text())
    for each in objects:
        assert re.fullmatch(r"[a-z]([a-z0-9-]{0,52}[a-z0-9])?", each["metadata"]["name"])
        if each["apiVersion"] == KEDA:
            kind = getattr(v1alpha1, each["kind"])
            # A field that the schema lacks is dropped, and one of another type is converted.
            read = kind.model_validate(each).model_dump(by_alias=True, exclude_unset=True)
            assert read == each
        else:
            for release in (oldest, kubernetes_validate.latest_version()):
                kubernetes_validate.validate(each, release, strict=True)


def test_every_command_line_parses_and_every_setting_is_real(objects):
    documented = (DEPLOY.parent / "docs/reference/settings.md").read_text()
    pods = [each for each in objects if each["kind"] in ("Deployment", "Job")]
    assert len(pods) == 6
    for pod in pods:
        name, *arguments = container(pod)["args"]
        main.get_command(None, name).make_context(name, arguments)
        assert all(f"`{name}`" in documented for name in settings_of(pod).keys() - {"OTHER"})


def test_each_selector_finds_the_pods_of_one_deployment(objects):
    pods = [each for each in objects if each["kind"] in ("Deployment", "Job")]
    for each in objects:
        if selector := each["spec"].get("selector"):
            wanted = selector.get("matchLabels", selector).items()
            (found,) = (
                p for p in pods if wanted <= p["spec"]["template"]["metadata"]["labels"].items()
            )
            assert found["metadata"]["name"] in (each["metadata"]["name"], "batchline-web")


def test_a_pool_has_its_own_values_over_the_shared_ones(objects):
    gpu = find(objects, "Deployment", "batchline-worker-gpu")
    assert container(gpu)["image"] == GPU["image"]
    assert container(gpu)["resources"]["limits"] == {"memory": "4Gi", "nvidia.com/gpu": 1}
    assert gpu["spec"]["strategy"]["rollingUpdate"] == GPU["rollingUpdate"]
    assert settings_of(gpu)["BATCHLINE_CACHE_BYTES"] == str(2**35)
    web = find(objects, "Deployment", "batchline-web")
    assert settings_of(web)["BATCHLINE_CACHE_BYTES"] == str(2**34)
    assert settings_of(web)["OTHER"] == 'a: "$$(HOME)"'
    assert settings_of(web)["BATCHLINE_SCALE_TO_ZERO_POOLS"] == f"{LONG},gpu"
    assert web["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 120


def test_only_keda_or_only_the_chart_sets_a_pools_size(objects):
    scaled = {e["spec"]["scaleTargetRef"]["name"] for e in objects if e["kind"] == "ScaledObject"}
    deployments = {e["metadata"]["name"]: e["spec"] for e in objects if e["kind"] == "Deployment"}
    assert scaled == {name for name, spec in deployments.items() if "replicas" not in spec}
    assert (len(scaled), deployments["batchline-worker-fixed"]["replicas"]) == (3, 3)
    fixed = render({"pools": {"default": {"maxReplicas": 1}}})
    assert not [each for each in fixed if each["apiVersion"] == KEDA]


def test_keda_reads_each_figure_under_the_path_prefix(objects):
    prefixed = render({"settings": {"BATCHLINE_PATH_PREFIX": "api/"}})
    for found, prefix in ((objects, ""), (prefixed, "/api")):
        triggers = find(found, "ScaledObject", "batchline-worker-default")["spec"]["triggers"]
        url = f"http://batchline.batchline.svc:8000{prefix}/api/v1/pools/default?recent=15"
        read = {each["metadata"]["valueLocation"]: each["metadata"]["url"] for each in triggers}
        assert read == dict.fromkeys(("backlog_seconds", "busy_workers", "live_seconds"), url)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"image": ""}, "name the image"),
        ({"pools": {"gpu": {"maxReplica": 1}}}, "maxReplica"),
        ({"pools": {"GPU": {}}}, "GPU"),
        ({"pools": {"gpu": {"minReplicas": 21}}}, "pools.gpu: minReplicas is above"),
    ],
)
def test_wrong_values_are_refused(values, reason):
    with pytest.raises(AssertionError, match=reason):
        render(values)
