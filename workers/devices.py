"""Which devices to run on, and what their errors mean."""

import re
import subprocess
import sys

from batchline.core.errors import BatchlineError

# The driver itself applies CUDA_VISIBLE_DEVICES and MIG. It is asked from a throw-away process,
# since a process that has started CUDA cannot hand it to the children that it forks.
_COUNT_GPUS = """
import ctypes
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    print(0)
else:
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    # 100 is "no device"; 34 is the toolkit's stub, found where there is no driver.
    print(count.value if status in (0, 34, 100) else f"CUDA error {status}")
"""

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|ResourceExhausted|_ALLOC_FAILED|cudaErrorMemoryAllocation"
    r"|Failed to allocate memory|can't allocate memory|is smaller than requested bytes|bad_alloc",
    re.IGNORECASE,
)
# After these errors, every later CUDA call of the process fails.
_POISONED = re.compile(
    r"(cuda|cudnn|cublas).{0,300}?("
    r"device-side assert|illegal (memory access|instruction|address)|misaligned address"
    r"|unspecified launch failure|launch timed out|uncorrectable (ECC|NVLink)|hardware stack error"
    r"|invalid program counter|operation not supported on global/shared|context is destroyed"
    r"|unknown error|_EXECUTION_FAILED|_ILLEGAL_(ADDRESS|INSTRUCTION)|_LAUNCH_FAILED|_ERROR_ASSERT"
    r"|cudaError(Assert|IllegalAddress|IllegalInstruction|LaunchFailure))",
    re.IGNORECASE | re.DOTALL,
)


def resolve_devices(choice: str) -> list[str]:
    """The devices that `auto`, `cpu` or `cuda:N` stands for. This process never touches CUDA."""
    if choice == "cpu":
        return ["cpu"]
    if not re.fullmatch(r"auto|cuda:(0|[1-9][0-9]{0,3})", choice):
        raise BatchlineError(f"expected auto, cpu or cuda:N, got {choice!r}", "--device")
    visible = [f"cuda:{number}" for number in range(_count_gpus())]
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
    """Whether a smaller batch might succeed."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(_told(error)))


def poisons_device(error: BaseException) -> bool:
    """Whether this process's CUDA context is lost for good."""
    return bool(_POISONED.search(_told(error)))


def _told(error: BaseException) -> str:
    # Frameworks share no exception classes, and TorchScript puts the cause after its own trace.
    told = f"{type(error).__name__}: {error}"
    if error.__cause__:
        told += f"\n{error.__cause__}"
    return told[:2000] + told[2000:][-2000:]


def _count_gpus() -> int:
    command = [sys.executable, "-I", "-S", "-c", _COUNT_GPUS]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.strip()
    except subprocess.TimeoutExpired:
        answer = ""
    if not answer.isdigit():
        raise BatchlineError(
            f"the CUDA driver is installed but does not start ({answer or 'no answer'}); "
            "check nvidia-smi, or use --device cpu",
            "--device",
        )
    return int(answer)
