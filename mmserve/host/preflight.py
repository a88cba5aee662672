"""What has to happen before `import torch`, which loads torch_npu wherever that is installed."""

import importlib
import importlib.util
import os

from mmserve.errors import LoadError

# After each of its operators, torch's idle threads would spin for 5 to 200 ms, on the cores that the CPU kernels'
# threads and other processes need. Its OpenMP runtime reads these as it loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "1")

ASCEND_DEFAULTS = {
    "TASK_QUEUE_ENABLE": "1",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    # Level 1 binds the process to the cores near its card. Level 2 would pin the thread pool to one core.
    "CPU_AFFINITY_CONF": "1",
}


def import_torch_npu() -> bool:
    """False if it is not installed."""
    if importlib.util.find_spec("torch_npu") is None:
        return False
    for name, value in ASCEND_DEFAULTS.items():
        # torch_npu aborts if both spellings of the allocator's setting are present.
        if not (name == "PYTORCH_NPU_ALLOC_CONF" and "PYTORCH_ALLOC_CONF" in os.environ):
            os.environ.setdefault(name, value)
    try:
        importlib.import_module("torch")
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        raise LoadError(
            f"torch_npu does not load ({error.__cause__ or error}); install the CANN toolkit and kernels "
            "that match it and source their set_env.sh, as in docs/ascend.md, or uninstall torch-npu"
        ) from error
    return True
