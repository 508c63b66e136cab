import os

import pytest

from tests.support.gpus import StandInGpus
from workers.memory.gpu import Gpu

GIB = 2**30
ME, OTHER = os.getpid(), os.getppid()


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    return lambda *given, **named: StandInGpus(tmp_path, *given, **named).install(monkeypatch)


@pytest.mark.parametrize("kind", ["GPU", "MIG"])
def test_the_device_that_cuda_means_is_read_though_nvml_numbers_it_otherwise(stand_in, kind):
    gpus = stand_in(2, 8 * GIB, kind=kind)
    gpus.hold(ME, 5 * GIB, gpu=1)
    gpus.hold(OTHER, GIB, gpu=1)
    first, second = Gpu("cuda:0"), Gpu("cuda:1")
    assert (first.name, first.total_bytes) == ("Stand-in 1", 8 * GIB)
    assert first.read() == (6 * GIB, 2 * GIB, {ME: 5 * GIB, OTHER: GIB})
    assert first.read().held_by(ME, others=0) == 5 * GIB
    assert second.read() == (0, 8 * GIB, {})


@pytest.mark.parametrize("pids", ["foreign", "sizeless", "refused"])
def test_where_nvml_does_not_list_a_process_the_devices_use_stands_in(stand_in, pids):
    gpus = stand_in(pids=pids)
    gpus.hold(ME, 5 * GIB)
    gpus.hold(OTHER, GIB)
    assert Gpu("cuda:0").read().held_by(ME, others=GIB) == 5 * GIB


def test_without_nvml_the_size_is_still_known_and_the_log_says_why(stand_in, caplog):
    stand_in(1, 8 * GIB, nvml_status=9)
    gpu = Gpu("cuda:0")
    assert (gpu.total_bytes, gpu.read()) == (8 * GIB, None)
    assert "NVML cannot read cuda:0 (Driver Not Loaded)" in caplog.text
