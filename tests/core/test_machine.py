"""A container's limits, read from folders that are laid out as the kernel lays them out."""

import os

import psutil
import pytest

from batchline.core.system.machine import usable_cores, usable_memory

MIB = 2**20
V1 = "{root} {at}/{name} ro,nosuid master:11 - cgroup cgroup rw,{name}"
V2 = "{root} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Make the /proc folder of a process on a machine with 64 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def make(cgroup, files, root="/", v1=()):
        at = tmp_path / "sys fs"
        for name, text in files.items():
            (at / name).parent.mkdir(parents=True, exist_ok=True)
            (at / name).write_text(f"{text}\n")
        where = {"root": root, "at": str(at).replace(" ", "\\040")}
        mounts = ["/ / rw - overlay  rw", *(V1.format(name=name, **where) for name in v1)]
        mounts.append(V2.format(**where))
        (tmp_path / "mountinfo").write_text("".join(f"30 24 0:26 {line}\n" for line in mounts))
        (tmp_path / "cgroup").write_text(f"{cgroup}\n")
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("quota", "cores"),
    [("400000", 4), ("250000", 2), ("10000", 1), ("max", 64), ("9900000", 64)],
)
def test_a_quota_limits_the_cores(process, quota, cores):
    assert usable_cores(process("0::/", {"cpu.max": f"{quota} 100000"})) == cores


def test_the_tightest_of_nested_groups_binds(process):
    files = {
        "pods/cpu.max": "800000 100000",
        "pods/a:b/cpu.max": "150000 50000",
        "pods/a:b/c/cpu.max": "max 100000",
        "pods/other/cpu.max": "100000 100000",
        "pods/memory.max": 300 * MIB,
        "pods/a:b/memory.max": "max",
        "pods/a:b/c/memory.max": 500 * MIB,
        "pods/other/memory.max": MIB,
    }
    nested = process("0::/pods/a:b/c", files)
    assert (usable_cores(nested), usable_memory(nested)) == (3, 300 * MIB)


def test_the_limit_at_which_the_kernel_throttles_counts(process):
    files = {"memory.max": 500 * MIB, "memory.high": 400 * MIB}
    assert usable_memory(process("0::/", files)) == 400 * MIB


def test_version_1_as_docker_mounts_it(process):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 500000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 256 * MIB,
    }
    cgroup = "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n3:cpuset:/\n0::/"
    docker = process(cgroup, files, "/docker/ab", v1=["cpuset", "cpu,cpuacct", "memory"])
    assert (usable_cores(docker), usable_memory(docker)) == (5, 256 * MIB)


def test_version_1_without_limits(process):
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
    }
    free = process("2:cpu:/\n1:memory:/", files, v1=["cpu", "memory"])
    assert (usable_cores(free), usable_memory(free)) == (64, psutil.virtual_memory().total)


@pytest.mark.parametrize(("group", "root"), [("/elsewhere", "/docker/ab"), ("/../outside", "/")])
def test_the_limits_of_a_group_that_the_process_is_not_in_are_ignored(process, group, root):
    assert usable_cores(process(f"0::{group}", {"cpu.max": "100000 100000"}, root)) == 64


def test_a_system_without_cgroups_has_the_whole_machine(process, tmp_path):
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (64, psutil.virtual_memory().total)
