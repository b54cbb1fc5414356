"""The super kernel: fuses a graph after it is captured. See Note [Rewriting] in the core.

optimizer.py   the whole of it, step by step
tape.py, work.py, views.py   what a graph does, and to which memory
form.py   the typed form of what is fused
passes/   from the tape to that form
resident/, groups.py   the same for a resident kernel, and the task groups that join one
emitters/   from that form to an engine's kernels
rewrite.py   the graph's new schedule
"""

from typing import Any

from anynpu.fusion import scopes as scopes  # declares its operators
from anynpu.graphs import capture


def register() -> None:
    capture.install_optimizer(_optimize)


def _optimize(*arguments: Any) -> None:
    from anynpu.fusion import optimizer  # most programs never need it

    optimizer.optimize(*arguments)
