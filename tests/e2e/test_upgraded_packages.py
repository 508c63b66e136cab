"""A real worker's packages are upgraded between a version's registration and its next load.

The package `rates` doubles in release 1.0. In 2.0 its `price` triples, and `legacy` is gone. The
worker with the upgrade first runs with building off, and then with a folder of wheels as its index.
"""

import json
import subprocess
import sys

import onnx
import pytest
import yaml
from uv import find_uv_bin

from tests.homes.contents import get
from tests.support import models
from tests.support.probe import background, results
from tests.support.wheels import repack, write_wheel

RATES = {
    "1.0": "price = double = legacy = lambda x: 2 * x\ncapped = lambda x: 2 * x",
    "2.0": "price = lambda x: 3 * x\ndouble = lambda x: x + x\n"
    "capped = lambda x: 2 * x.clip(0, 50)",
}
NOISE = "np.random.normal(0, 0.001, x.shape)"
# Each model's y. The file `bonus` stands for a database, or for the date.
MODELS = {
    "same": "rates.double(x)",
    "wrong": "rates.price(x)",
    "gone": "self.legacy(x)",
    "random": f"rates.double(x) + {NOISE}",
    "random-wrong": f"rates.price(x) + {NOISE}",
    "reads": "rates.double(x) + bonus()",
    "reads-seen": "rates.double(x) + bonus()",
    "reads-wrong": "rates.price(x) + bonus()",
    "edited": "rates.capped(x)",
}


def install(stack, release):
    wheel = next((stack.folder / "wheels").glob(f"rates-{release}-*"))
    target = ["--python", sys.executable, "--target", stack.folder / "site"]
    subprocess.run([find_uv_bin(), "pip", "install", "--offline", *target, wheel], check=True)


def restart(stack, **variables):
    if stack.worker:
        # A killed one would still be listed, and the next would load its versions at once.
        stack.worker.terminate()
    path = [str(stack.folder / "site"), *filter(None, [stack.env.get("PYTHONPATH")])]
    stack.start_worker(PYTHONPATH=":".join(path), **variables)


def register(stack, name, y):
    predict = f"""
        import rates
        bonus = lambda: float(open({str(stack.folder / "bonus")!r}).read())
        return {{"y": {y}}}
    """
    load = "from rates import legacy; self.legacy = legacy" if "legacy" in y else "pass"
    source = models.python_model(stack.folder / name, predict, load)
    config = models.config("FP64", examples=[{"inputs": {"x": x}} for x in (1, 4)])
    stack.register(name, source, config, trust_code=True)


def edit(stack, name, *options, **changes):
    command = ["version", "edit", name, 1, "--config", "-", *options]
    return stack.cli(*command, input=json.dumps(changes), check=False)


def y(stack, ref, x=10):
    return results(stack.predict(ref, {"x": x}, timeout_ms=90_000))[0]


def error(stack, ref):
    [result] = stack.predict(ref, {"x": 10}, timeout_ms=90_000).json()["results"]
    return result["error"]["message"]


def proof(stack, name, number=1):
    return get(stack, f"/api/v1/models/{name}/versions/{number}")["proof"]


def builds(stack):
    return list(stack.home.glob("environments/built/*/venv"))


@pytest.fixture(scope="module")
def upgraded(make_module_stack, request):
    """Only the heavy tests need more than the models `same` and `wrong`."""
    tests = [test for test in request.session.items if test.path == request.path]
    heavy = any(test.get_closest_marker("heavy") for test in tests)
    stack = make_module_stack(start=False)
    wheels = stack.folder / "wheels"
    stack.env["BATCHLINE_PACKAGE_INDEX"] = str(wheels)
    repack(wheels, "numpy", "msgspec", "ml-dtypes", "typing-extensions")
    for release, source in RATES.items():
        write_wheel(wheels, "rates", release, {"rates.py": source})
    install(stack, "1.0")
    (stack.folder / "bonus").write_text("0")
    stack.start_redis()
    stack.migrate()
    restart(stack)
    stack.start_web()
    names = MODELS if heavy else ("same", "wrong")
    for registered in [background(register, stack, name, MODELS[name]) for name in names]:
        registered.result()
    if heavy:
        stack.register("onnx", models.scale_onnx(stack.folder / "onnx"))
        assert edit(stack, "edited", examples=[{"inputs": {"x": 100}}]).returncode == 0
        (stack.folder / "bonus").write_text("100")
        restart(stack)
        assert y(stack, "reads-seen") == 120
    install(stack, "2.0")
    return stack


class TestWithBuildingOff:
    @pytest.fixture(scope="class")
    @classmethod
    def stack(cls, upgraded):
        restart(upgraded, BATCHLINE_BUILD=0)
        return upgraded

    def test_a_version_shows_what_it_was_proved_with(self, stack):
        shown = yaml.safe_load(stack.cli("version", "show", "same", 1).stdout)["proof"]
        assert shown["python"] == "{}.{}".format(*sys.version_info)
        assert (shown["device"], shown["items"], shown["packages"]["rates"]) == ("cpu", 2, "1.0")
        assert not shown["packages"].keys() & {"django", "celery", "onnxruntime", "batchline"}

    @pytest.mark.heavy
    def test_a_version_in_the_workers_process_records_only_its_own_packages(self, stack):
        assert y(stack, "onnx") == 20
        shown = proof(stack, "onnx")
        assert shown["packages"].keys() == {"ml-dtypes", "numpy", "onnx", "onnxruntime"}
        assert shown["last_check"] is None

    def test_a_version_that_answers_the_same_is_served(self, stack):
        assert y(stack, "same") == 20
        expected = "With rates 2.0 in place of 1.0, it gives its recorded answers."
        assert proof(stack, "same")["last_check"] == expected

    def test_a_version_that_answers_otherwise_is_refused_with_both_causes(self, stack):
        log = lambda: stack.cli("logs", "wrong").stdout  # noqa: E731
        for text in (error(stack, "wrong"), log(), proof(stack, "wrong")["last_check"]):
            assert "rates 2.0 in place of 1.0, 'y' differs (expected 2.0, got 3.0)" in text
            assert "BATCHLINE_BUILD" in text

    @pytest.mark.heavy
    def test_a_version_that_no_longer_loads_is_refused_with_both_causes(self, stack):
        message = error(stack, "gone")
        assert "rates 2.0 in place of 1.0, it does not load" in message
        assert "legacy" in message
        assert "BATCHLINE_BUILD" in message

    @pytest.mark.heavy
    def test_a_random_model_is_served_unless_it_moves_more_than_chance(self, stack):
        assert y(stack, "random") == pytest.approx(20, abs=0.1)
        assert proof(stack, "random")["random_outputs"] == ["y"]
        assert "'y' differs" in error(stack, "random-wrong")

    @pytest.mark.heavy
    def test_an_output_that_changed_under_the_recorded_packages_is_served(self, stack):
        assert proof(stack, "reads-seen")["changing_outputs"] == ["y"]
        assert y(stack, "reads-seen") == 120

    @pytest.mark.heavy
    def test_an_output_that_is_declared_to_vary_is_served(self, stack):
        assert "'y' differs" in error(stack, "reads")
        assert "unknown output" in edit(stack, "reads", varying_outputs=["z"]).stderr
        assert edit(stack, "reads", varying_outputs=["y"]).stdout == "reads@1\n"
        restart(stack, BATCHLINE_BUILD=0)
        assert y(stack, "reads") == 120
        assert edit(stack, "reads", varying_outputs=None).returncode == 0

    @pytest.mark.heavy
    def test_an_edit_does_not_make_a_version_with_the_wrong_answers(self, stack):
        failed = edit(stack, "random-wrong", "--new", "--trust-code")
        assert failed.returncode
        assert "it has the files of random-wrong@1, and with rates 2.0" in failed.stderr
        assert not builds(stack)


class TestWithBuildingOn:
    @pytest.fixture(scope="class")
    @classmethod
    def stack(cls, upgraded):
        restart(upgraded)
        return upgraded

    @pytest.mark.heavy
    def test_nothing_is_built_for_a_version_that_answers_the_same(self, stack):
        assert (y(stack, "same"), round(y(stack, "random")), builds(stack)) == (20, 20, [])

    @pytest.mark.parametrize(
        "name",
        ["wrong", *(pytest.param(n, marks=pytest.mark.heavy) for n in ("gone", "random-wrong"))],
    )
    def test_a_version_runs_in_the_packages_that_it_was_registered_with(self, stack, name):
        assert y(stack, name) == pytest.approx(20, abs=0.1)
        shown = proof(stack, name)
        assert shown["last_check"].endswith("So it runs in the recorded packages.")
        assert (shown["packages"]["rates"], len(builds(stack))) == ("1.0", 1)

    @pytest.mark.heavy
    def test_the_recorded_packages_judge_a_model_whose_data_has_changed(self, stack):
        assert y(stack, "reads") == y(stack, "reads-wrong") == 120
        cleared, wrong = proof(stack, "reads"), proof(stack, "reads-wrong")
        assert cleared["last_check"].endswith("The recorded packages now give the same.")
        assert wrong["last_check"].endswith("So it runs in the recorded packages.")
        assert (cleared["changing_outputs"], wrong["changing_outputs"]) == (["y"], [])

    @pytest.mark.heavy
    def test_edited_examples_are_recorded_in_the_recorded_packages(self, stack):
        assert y(stack, "edited", 100) == 200
        shown = proof(stack, "edited")
        assert (shown["items"], shown["packages"]["rates"]) == (1, "1.0")

    @pytest.mark.heavy
    def test_a_version_that_an_edit_makes_inherits_the_packages_that_its_parent_needs(self, stack):
        for name, release in (("wrong", "1.0"), ("same", "2.0")):
            assert edit(stack, name, "--new", "--trust-code").stdout == f"{name}@2\n"
            assert y(stack, f"{name}@2") == 20
            assert proof(stack, name, 2)["packages"]["rates"] == release

    @pytest.mark.heavy
    def test_files_that_are_registered_again_take_the_workers_packages(self, stack):
        register(stack, "wrong", MODELS["wrong"])
        assert y(stack, "wrong@3") == 30

    @pytest.mark.heavy
    def test_the_next_worker_serves_them_all_with_building_off(self, stack):
        restart(stack, BATCHLINE_BUILD=0)
        assert y(stack, "wrong@1") == y(stack, "wrong@2") == 20
        assert (y(stack, "edited", 100), y(stack, "reads")) == (200, 120)
        assert "expected 200.0, got 100.0" in proof(stack, "edited")["last_check"]
        assert proof(stack, "reads")["last_check"].endswith("it gives its recorded answers.")


@pytest.mark.heavy
def test_a_version_without_trust_gets_the_release_of_its_framework_back(make_stack):
    """The worker's ONNX Runtime is swapped for a published one that lacks the model's opset."""
    stack = make_stack()
    model = onnx.load(models.linear_onnx(stack.folder / "source"))
    model.opset_import[0].version = 23
    stack.register("new", models.save_onnx(stack.folder / "source", model))
    stack.register("plain", models.scale_onnx(stack.folder / "plain"))
    target = ["--python", sys.executable, "--target", stack.folder / "site", "--no-deps"]
    subprocess.run([find_uv_bin(), "pip", "install", *target, "onnxruntime==1.20.1"], check=True)
    restart(stack)

    assert (y(stack, "plain"), builds(stack)) == (20, [])
    assert "onnxruntime 1.20.1 in place of" in proof(stack, "plain")["last_check"]
    assert y(stack, "new", [1, 2, 3, 4]) == models.linear([1, 2, 3, 4]).tolist()
    assert "it does not load" in proof(stack, "new")["last_check"]
    assert len(builds(stack)) == 1
