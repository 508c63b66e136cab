"""Finds the devices to run on, and tells what their errors mean."""

import re
import subprocess
import sys
from typing import NamedTuple

from batchline.core.errors import BatchlineError, printable, summarize

# The driver itself applies CUDA_VISIBLE_DEVICES and MIG. It is asked from a throw-away process,
# since a process that has started CUDA cannot hand it to the children that it forks.
_LIST_GPUS = """
import ctypes, sys, uuid
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    sys.exit()

def call(function, *arguments):
    if status := function(*arguments):
        # 100 is "no device"; 34 is the toolkit's stub, found where there is no driver.
        sys.exit(0 if status in (34, 100) else f"CUDA error {status}")

count, device, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
raw, name = ctypes.create_string_buffer(16), ctypes.create_string_buffer(256)
call(driver.cuInit, 0)
call(driver.cuDeviceGetCount, ctypes.byref(count))
for number in range(count.value):
    call(driver.cuDeviceGet, ctypes.byref(device), number)
    # Only the second, from CUDA 11.4, names a MIG instance and not the GPU that it is part of.
    call(getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid, raw, device)
    call(driver.cuDeviceTotalMem_v2, ctypes.byref(size), device)
    call(driver.cuDeviceGetName, name, len(name), device)
    print(uuid.UUID(bytes=raw.raw), size.value, name.value.decode())
"""

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|ResourceExhausted|_ALLOC_FAILED|cudaErrorMemoryAllocation"
    r"|Failed to allocate memory|can't allocate memory|is smaller than requested bytes|bad_alloc",
    re.IGNORECASE,
)
# Most CUDA errors stay with the process, and fail each of its later calls. Replacing a healthy
# process costs a reload, while keeping a broken one costs every item: so the harmless are listed.
_CUDA_ERROR = re.compile(
    r"CUDA (\w+ )?(error|failure)|CUDA_ERROR_|cudaError|device-side assert|illegal memory access"
    r"|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)",
    re.IGNORECASE,
)
_HARMLESS = re.compile(
    r"invalid (configuration )?argument|no kernel image|_(NOT_SUPPORTED|INVALID_VALUE|BAD_PARAM)"
)
# These come from checking values, and may quote a caller's text.
_ABOUT_VALUES = (BatchlineError, ValueError, TypeError, LookupError)


class VisibleGpu(NamedTuple):
    """A GPU or a MIG instance, as the CUDA driver describes it."""

    uuid: str
    total_bytes: int
    name: str


def visible_gpus() -> dict[str, VisibleGpu]:
    """Return the GPUs that this process may use, by their `cuda:N`, without starting CUDA here."""
    command = [sys.executable, "-I", "-S", "-c", _LIST_GPUS]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    except subprocess.SubprocessError as error:
        said = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else ""
        raise BatchlineError(
            f"the CUDA driver is installed but does not start ({said[-200:] or 'no answer'}); "
            "check nvidia-smi, or use --device cpu",
            "--device",
        ) from None
    found = re.findall(r"^([0-9a-f-]{36}) ([0-9]+) (.*)$", answer.stdout, re.MULTILINE)
    return {
        f"cuda:{number}": VisibleGpu(uuid, int(size), name)
        for number, (uuid, size, name) in enumerate(found)
    }


def resolve_devices(choice: str) -> list[str]:
    """Return the devices that `auto`, `cpu` or `cuda:N` stands for, without starting CUDA here."""
    if choice == "cpu":
        return ["cpu"]
    if not re.fullmatch(r"auto|cuda:(0|[1-9][0-9]{0,3})", choice):
        raise BatchlineError(f"expected auto, cpu or cuda:N, got {choice!r}", "--device")
    visible = list(visible_gpus())
    if choice == "auto":
        return visible or ["cpu"]
    if choice not in visible:
        found = f"only {', '.join(visible)}" if visible else "no CUDA device"
        raise BatchlineError(
            f"{choice} was asked for, but this process sees {found}; "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu",
            "--device",
        )
    return [choice]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that memory ran out, so that a smaller batch might succeed."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(_told(error)))


def poisons_device(error: BaseException) -> bool:
    """Return whether the error has broken this process's CUDA context for good."""
    told = _told(error)
    return bool(_CUDA_ERROR.search(told)) and not (
        _HARMLESS.search(told) or is_out_of_memory(error)
    )


def _told(error: BaseException) -> str:
    # Frameworks share no exception classes, and TorchScript puts the cause after its own trace.
    told = "\n".join(
        summarize(each, 2**20)
        for each in (error, error.__cause__)
        if each is not None and not _about_values(each)
    )
    return told[:2000] + told[2000:][-2000:]


def _about_values(error: BaseException) -> bool:
    if type(error).__name__ == "XGBoostError":
        # Each failure in XGBoost is this ValueError. Only those about categories quote an input.
        return "categor" in printable(error, 2000).partition("Stack trace:")[0].lower()
    return isinstance(error, _ABOUT_VALUES)
