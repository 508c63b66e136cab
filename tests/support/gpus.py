"""Stand-ins for the CUDA driver and NVML, which the real `pynvml` loads as it would NVIDIA's.

A process holds memory on GPU N by writing a number of bytes to the file `N/PID` in the stand-in's
folder. As on a real GPU, that memory is free again once the process has ended.
"""

import ctypes
import subprocess
from pathlib import Path

import pynvml
import pytest

from workers.memory.gpu import gpu_of

# CUDA numbers the GPUs in the reverse of NVML's order, which N follows.
SOURCE = r"""
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;

int cuInit(int flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = COUNT; return 0; }
int cuDeviceGet(int *device, int number) { *device = COUNT - 1 - number; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Stand-in 1"); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = TOTAL; return 0; }

static unsigned list(long handle, process *found) {
    char path[4096];
    unsigned count = 0;
    sprintf(path, "%s/%ld", FOLDER, handle - 1);
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder));) {
        process each = {atoi(entry->d_name)};
        if (!each.pid || kill(each.pid, 0)) continue;
        sprintf(path, "%s/%ld/%s", FOLDER, handle - 1, entry->d_name);
        FILE *file = fopen(path, "r");
        if (fscanf(file, "%llu", &each.used) == 1) found[count++] = each;
        fclose(file);
    }
    closedir(folder);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return NVML_STATUS; }
const char *nvmlErrorString(int status) { return "an error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    unsigned first;
    if (strlen(uuid) != 40 || sscanf(uuid, KIND "-%2x", &first) != 1) return 6;
    *handle = first - 0xa0 + 1;
    return 0;
}

int nvmlDeviceGetMemoryInfo(long handle, bytes *memory) {
    process found[64];
    bytes used = 0;
    for (unsigned n = list(handle, found); n--;) used += found[n].used;
    memory[0] = TOTAL, memory[1] = used < TOTAL ? TOTAL - used : 0, memory[2] = used;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, process *out) {
    process found[64];
    unsigned room = *count;
    if (!strcmp(PIDS, "refused")) return 3;
    if ((*count = list(handle, found)) > room) return 7;
    for (unsigned n = 0; n < *count; n++) {
        out[n] = found[n];
        if (!strcmp(PIDS, "foreign")) out[n].pid += 1 << 23;
        if (!strcmp(PIDS, "sizeless")) out[n].used = -1;
    }
    return 0;
}
"""


class StandInGpus:
    """Builds the two libraries in `folder`, which then belongs on LD_LIBRARY_PATH.

    `pids` is how NVML lists processes: own, foreign (a container), sizeless (WSL) or refused.
    """

    def __init__(
        self, folder, count=1, total=2**33, *, pids="own", kind="GPU", status=0, nvml_status=0
    ):
        self.folder = Path(folder)
        for number in range(count):
            (self.folder / str(number)).mkdir(parents=True)
        numbers = {"COUNT": count, "TOTAL": total, "STATUS": status, "NVML_STATUS": nvml_status}
        texts = {"FOLDER": folder, "PIDS": pids, "KIND": kind}
        flags = [f"-D{name}={value}" for name, value in numbers.items()]
        flags += [f'-D{name}="{value}"' for name, value in texts.items()]
        command = ["cc", "-shared", "-fPIC", *flags, "-xc", "-", "-o", self.folder / "libcuda.so.1"]
        try:
            subprocess.run(command, input=SOURCE, text=True, check=True)
        except FileNotFoundError:
            pytest.skip("needs a C compiler")
        (self.folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")

    def hold(self, pid, size, gpu=0):
        (self.folder / str(gpu) / str(pid)).write_text(str(size))

    def install(self, monkeypatch):
        """Make this process, and those that it starts, use the stand-ins."""
        monkeypatch.setenv("LD_LIBRARY_PATH", str(self.folder))
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(self.folder / "libnvidia-ml.so.1"))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        gpu_of.cache_clear()
        return self
