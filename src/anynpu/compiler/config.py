"""`torch_npu._inductor.config`. Programs assign to its attributes."""

import math
import os
import re
import warnings

import torch

from anynpu.settings import SettingError

_DEFAULT_MEMORY_RATIO = 0.25


class npugraph_trees:
    # Capture graphs that have CPU inputs too. Each value of those then gets a recording of its own.
    disable_cpu_input_check = False


def checked_memory_ratio(given: float | str) -> float:
    try:
        ratio = float(given)
    except (TypeError, ValueError):
        ratio = math.nan
    if 0 < ratio <= 1:
        return ratio
    warnings.warn(
        f"symbolic_group_max_benchmark_memory_ratio must be above 0 and at most 1, but is "
        f"{given!r}. Using {_DEFAULT_MEMORY_RATIO}.",
        stacklevel=2,
    )
    return _DEFAULT_MEMORY_RATIO


def _variable(name: str, default: str) -> str:
    return os.environ.get(f"INDUCTOR_ASCEND_SYMBOLIC_GROUP_{name}") or default


enable_symbolic_shape_group_autotune = _variable("AUTOTUNE", "1").lower() in ("1", "true", "yes")
symbolic_group_allow_templates = tuple(
    _variable("TEMPLATES", "pointwise,reduction,persistent_reduction").replace(",", " ").split()
)
symbolic_group_max_benchmark_memory_ratio = checked_memory_ratio(
    _variable("MAX_BENCHMARK_MEMORY_RATIO", str(_DEFAULT_MEMORY_RATIO))
)
num_vector_core: int


def __getattr__(name: str) -> int:
    """Asking the device has to wait, or importing this module would initialise it."""
    if name != "num_vector_core":
        raise AttributeError(f"torch_npu._inductor.config has no attribute {name!r} in anynpu")
    cores = torch.get_device_module("npu").get_device_properties(0).vector_core_num
    if limit := os.environ.get("NPU_DEVICE_LIMIT"):
        if not (match := re.fullmatch(r"(?:\d+,)?([1-9]\d*)", limit)):
            raise SettingError(f"NPU_DEVICE_LIMIT={limit!r}: it must look like 28, or 14,28.")
        cores = min(cores, int(match[1]))
    globals()[name] = cores
    return cores
