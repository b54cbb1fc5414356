"""The super kernel: fuses a graph after it is captured. See Note [Rewriting] in the core.

optimizer.py   the whole of it, step by step
tape.py, views.py   what a graph does, and to which memory
runs.py, products.py, attention.py   what is fused
inductor.py, cpu.py, cuda/   the kernels
rewrite.py, lanes.py   the graph's new schedule
"""

from typing import Any

from anynpu.fusion import scopes as scopes  # declares its operators
from anynpu.graphs import capture


def register() -> None:
    capture.install_optimizer(_optimize)


def _optimize(*arguments: Any) -> None:
    from anynpu.fusion import optimizer  # most programs never need it

    optimizer.optimize(*arguments)
