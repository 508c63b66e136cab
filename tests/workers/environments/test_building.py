"""Resolving, building, sharing and collecting, with the real uv and packages made here."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.core.config.environment import PYTHONS, Lock
from batchline.core.errors import BatchlineError, Cancelled
from registry.models import ModelVersion, RegisteredModel
from tests.support.wheels import index, source_package, write_wheel
from workers.environments.building import AHEAD, open_environment
from workers.environments.collection import collect, list_built
from workers.environments.pythons import OWN_PYTHON
from workers.environments.resolution import Request, resolve
from workers.environments.steps import Steps


def build(*requirements, trusted=False, user="someone", said=None, keep_going=lambda: True):
    steps = Steps([].append if said is None else said.append, keep_going)
    lock = resolve(Request(None, requirements, trusted), steps)
    return open_environment(lock, user, trusted, steps)


def failure(*requirements, **options):
    with pytest.raises(BatchlineError) as caught:
        build(*requirements, **options)
    return str(caught.value)


def release_in(environment, module):
    command = [environment.python, "-I", "-c", f"import {module}; print({module}.RELEASE)"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def builds(said):
    return sum(line.startswith("building the environment") for line in said)


def test_two_environments_hold_two_releases_and_none_of_the_workers_packages(wheels):
    old, new = build("apple"), build("pear")
    assert (release_in(old, "pear"), release_in(new, "pear")) == ("1.0", "2.0")
    assert subprocess.run([old.python, "-I", "-c", "import django"]).returncode == 1


def test_a_lock_gives_its_own_releases_whatever_the_index_has_since(wheels):
    steps = Steps([].append)
    lock = resolve(Request(None, ("apple",), False), steps)
    assert lock == Lock(OWN_PYTHON, ("apple==1.0", "pear==1.0"))
    write_wheel(wheels, "pear", "1.5")
    assert release_in(open_environment(lock, "someone", False, steps), "pear") == "1.0"


def test_equal_environments_are_built_once_even_when_asked_for_together(wheels):
    said = []
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(build, text, said=said) for text in ("apple", "apple==1.0", "apple")]
    write_wheel(wheels, "pear", "1.5")
    assert {each.result().python for each in asked} == {build("apple", said=said).python}
    assert builds(said) == 1


def test_with_building_off_only_what_was_built_ahead_is_used(wheels, settings, tmp_path):
    build("apple")
    shutil.rmtree(wheels)
    settings.BATCHLINE_ENVIRONMENTS.rename(tmp_path / "carried")
    shutil.copytree(tmp_path / "carried", settings.BATCHLINE_ENVIRONMENTS, symlinks=True)
    settings.BATCHLINE_BUILD = False
    assert release_in(build("apple"), "apple") == "1.0"
    assert "BATCHLINE_BUILD=0" in failure("pear")
    with pytest.raises(BatchlineError, match="BATCHLINE_BUILD=0"):
        open_environment(Lock(OWN_PYTHON, ("pear==2.0",)), "someone", False, Steps([].append))


@pytest.mark.parametrize("lost", ["ready", "venv/bin/python"])
def test_an_unfinished_or_broken_environment_is_built_again(wheels, lost):
    (build("apple").python.parents[2] / lost).unlink()
    said = []
    assert release_in(build("apple", said=said), "apple") == "1.0"
    assert builds(said) == 1


def test_a_failure_names_the_requirement_and_the_cause(wheels):
    assert "no version of pear==3.0" in failure("apple", "pear==3.0")
    assert "plum was not found" in failure("plum")
    clash = failure("apple==1.0", "pear==2.0")
    assert "on pear<2" in clash
    assert "pear==2.0" in clash


def test_another_python_is_chosen_if_only_it_has_the_wheel(wheels):
    other = next(python for python in PYTHONS if python != OWN_PYTHON)
    write_wheel(wheels, "plum", "1.0", tag=f"cp{other.replace('.', '')}-none-any")
    assert resolve(Request(None, ("plum",), False), Steps([].append)).python == other
    with pytest.raises(BatchlineError, match="plum"):
        resolve(Request(OWN_PYTHON, ("plum",), False), Steps([].append))


@pytest.mark.parametrize(
    ("asked", "numpy"), [("numpy", "1.26.4"), ("numpy>=2", "2.1.0"), ("numpy==2.1.0", "2.1.0")]
)
def test_a_release_from_before_numpy_2_gets_numpy_1_if_the_request_allows(wheels, asked, numpy):
    write_wheel(wheels, "pandas", "2.0.3", requires=["numpy"])
    write_wheel(wheels, "numpy", "1.26.4")
    write_wheel(wheels, "numpy", "2.1.0")
    lock = resolve(Request(None, ("pandas==2.0.3", asked), True), Steps([].append))
    assert lock.packages == (f"numpy=={numpy}", "pandas==2.0.3")


def test_a_source_package_is_built_only_with_trust_and_sees_no_secret(
    wheels, tmp_path, monkeypatch
):
    monkeypatch.setenv("BATCHLINE_SECRET_KEY", "hush")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    seen = tmp_path / "seen"
    source_package(wheels, "plum", "1.0", f"open({str(seen)!r}, 'w').write(str(os.environ))")
    write_wheel(wheels, "fig", "1.0", requires=["plum"])
    assert "plum" in failure("fig")
    with pytest.raises(BatchlineError, match="plum"):
        open_environment(Lock(OWN_PYTHON, ("plum==1.0",)), "someone", False, Steps([].append))
    assert not seen.exists()
    assert release_in(build("fig", trusted=True), "plum") == "1.0"
    assert "PATH" in seen.read_text()
    assert "hush" not in seen.read_text()


def test_batchline_and_what_no_worker_can_have_are_never_installed(wheels):
    write_wheel(wheels, "batchline", "9.0")
    write_wheel(wheels, "plugin", "1.0", requires=["batchline"])
    request = Request(None, ("batchline==0.2.0", "plugin", "pywin32==306"), True)
    assert resolve(request, Steps([].append)).packages == ("plugin==1.0",)


@pytest.mark.django_db
def test_a_package_is_fetched_from_its_url_whose_credentials_are_never_shown(wheels):
    said = []
    with index(wheels, "robot:hush") as server:
        url = f"http://robot:hush@{server.address}/pear-1.0-py3-none-any.whl"
        assert release_in(build(f"pear @ {url}", trusted=True, said=said), "pear") == "1.0"
    assert "hush" not in str([said, list_built()])


def test_a_failed_source_build_gives_its_cause(wheels):
    source_package(wheels, "plum", "1.0", "raise RuntimeError('no compiler here')")
    message = failure("plum", trusted=True)
    assert "plum" in message
    assert "no compiler here" in message


@pytest.mark.parametrize("text", ["--no-binary=:all:", "pear\n--find-links=.", "pear --no-deps"])
def test_no_line_of_a_request_or_a_lock_becomes_an_option(wheels, text):
    assert "expected a requirement" in failure(text)
    with pytest.raises(BatchlineError, match="expected a requirement"):
        open_environment(Lock(OWN_PYTHON, (text,)), "someone", True, Steps([].append))


def test_an_index_is_logged_in_to_and_its_credentials_are_never_shown(wheels, settings):
    said = []
    with index(wheels, "robot:s3cr/et") as server:
        settings.BATCHLINE_PACKAGE_INDEX = f"http://robot:s3cr%2Fet@{server.address}/t0ken/simple"
        assert release_in(build("apple", said=said), "apple") == "1.0"
        server.status = 400
        said.append(failure("plum", said=said))
        assert "400" in said[-1]
        server.status = None
        settings.BATCHLINE_PACKAGE_INDEX = f"http://robot:wr0ng@{server.address}/t0ken/simple"
        said.append(failure("fig", said=said))
        assert "401" in said[-1]
        for mistyped in ("http://robot:s3cr/et@", "http://robot:s3cr#et@", "robot:s3cret@"):
            settings.BATCHLINE_PACKAGE_INDEX = f"{mistyped}{server.address}/t0ken/simple"
            said.append(failure("fig", said=said))
    assert [line for line in said if any(s in line for s in ("s3cr", "wr0ng", "t0ken"))] == []


def test_a_build_ends_at_its_time_limit_or_when_it_is_stopped(wheels, settings):
    with index(wheels, "a:b") as server:
        settings.BATCHLINE_PACKAGE_INDEX = f"http://a:b@{server.address}/simple"
        server.open.clear()
        with pytest.raises(Cancelled):
            build("apple", keep_going=lambda: False)
        settings.BATCHLINE_BUILD_TIMEOUT_SECONDS = 1
        assert "BATCHLINE_BUILD_TIMEOUT_SECONDS" in failure("apple")


def test_a_build_that_is_too_large_fails_and_leaves_nothing(wheels, settings):
    write_wheel(wheels, "melon", "1.0", {"melon.py": "#" * 8_000_000})
    settings.BATCHLINE_BUILD_BYTES = 4_000_000
    for _ in range(2):
        assert "BATCHLINE_BUILD_BYTES" in failure("melon")
    assert [*settings.BATCHLINE_ENVIRONMENTS.rglob("melon.py")] == []


@pytest.mark.django_db
def test_only_an_environment_that_nothing_uses_is_collected(wheels):
    row = ModelVersion.objects.create(model=RegisteredModel.objects.create(name="m"), number=1)
    stored = build("apple", user=row.uid).python.parents[2]
    ahead = build("pear==1.0", user=AHEAD).python.parents[2]
    running = build("pear==2.0")
    assert collect(idle_seconds=0) == []
    assert {each["name"]: each["versions"] for each in list_built()}[stored.name] == ["m@1"]

    row.delete()
    assert collect() == []
    assert collect(idle_seconds=0) == [stored.name]
    assert collect(idle_seconds=0, spare_ahead=False) == [ahead.name]
    assert release_in(running, "pear") == "2.0"
    del running
    assert len(collect(idle_seconds=0)) == 1
    assert [*stored.parents[1].rglob("pear.py")] == []
