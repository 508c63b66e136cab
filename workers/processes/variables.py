"""Chooses the environment variables of a model's process. None of the server's secrets is one."""

import os
import sys
import sysconfig
from fnmatch import fnmatchcase
from itertools import takewhile

from django.conf import settings

# Any other may be a secret, whatever its name.
_PASSED = """
    PATH HOME USER LOGNAME TMPDIR TZ LANG LANGUAGE LC_* XDG_CACHE_HOME SSL_CERT_FILE SSL_CERT_DIR
    REQUESTS_CA_BUNDLE LD_LIBRARY_PATH LD_PRELOAD DYLD_* MALLOC_* JAVA_HOME
    CUDA_* CUBLAS_* CUDNN_* NVIDIA_* NCCL_* OMP_* GOMP_* KMP_* MKL_* OPENBLAS_* ONEDNN_* DNNL_*
    PYTORCH_* TORCH_* TORCHINDUCTOR_* TF_CPP_* TF_ENABLE_* TF_FORCE_* TF_NUM_* TF_USE_* XLA_* ORT_*
    KERAS_BACKEND TOKENIZERS_PARALLELISM HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE HF_HUB_DISABLE_*
    PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX PYTHONHASHSEED PYTHONWARNINGS PYTHONUSERBASE
""".split()  # noqa: SIM905
# TensorFlow and JAX would each take a whole GPU.
_DEFAULTS = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# These libraries size their pools by the machine, not by a container's limit.
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def model_variables(threads: int, workers_packages: bool) -> dict[str, str]:
    """Return the variables of a process that should compute on `threads` threads."""
    patterns = [*_PASSED, *settings.BATCHLINE_MODEL_VARIABLES]
    variables = {n: v for n, v in os.environ.items() if any(fnmatchcase(n, p) for p in patterns)}
    variables = _DEFAULTS | variables
    if settings.BATCHLINE_LLAMA_SERVER:
        variables["BATCHLINE_LLAMA_SERVER"] = settings.BATCHLINE_LLAMA_SERVER
    if threads < (os.cpu_count() or 1):
        variables = dict.fromkeys(_THREAD_COUNTS, str(threads)) | variables
    if workers_packages:
        # Its Python finds the rest itself, and they would break any other Python that it starts.
        added = takewhile(sysconfig.get_path("stdlib").__ne__, sys.path)
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, added))
    return variables
