"""What `import torch_npu` costs, the first time and afterwards."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness import Context, Meter, Row, Side, Target

_TIME_THE_IMPORT = """
import time, torch
start = time.perf_counter()
import torch_npu
print(time.perf_counter() - start)
"""
_USE_TWO_CORES = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])"


def _import_seconds(preamble: str = "", **variables: str) -> float:
    # With autoloading, `import torch` would do our work before the clock starts.
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", **variables}
    command = [sys.executable, "-c", preamble + _TIME_THE_IMPORT]
    return float(subprocess.check_output(command, env=environment))


def _build_seconds() -> float:
    with tempfile.TemporaryDirectory() as cache:
        return _import_seconds(_USE_TWO_CORES, ANYNPU_CACHE_DIR=cache, CCACHE_DISABLE="1")


def rows(context: Context) -> Iterator[Row]:
    yield Row(
        "startup/import",
        "import torch_npu, beyond import torch",
        Target("absolute", at_most=0.5),
        [Side("npu", lambda device: Meter(_import_seconds))],
        rounds=context.pick(cpu=5, cuda=3, quick=1),
    )
    if not context.quick:  # a build has no small size
        yield Row(
            "startup/build",
            "First native build on two cores",
            Target("absolute", at_most=120),
            [Side("npu", lambda device: Meter(_build_seconds))],
            rounds=1,
        )
