"""Keeps Dynamo out of Python that the dispatcher calls.

Where compiled code falls back to eager, Dynamo compiles every frame that starts, even under an
operator. `torch.compiler.disable` would stop that too, but importing Dynamo takes seconds.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame


def never_compile(function: Callable[..., Any]) -> None:
    """Nor anything that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def never_compile_methods(kind: type) -> None:
    for method in filter(inspect.isfunction, vars(kind).values()):
        never_compile(method)
