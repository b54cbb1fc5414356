"""Lets Dynamo see kernels on a machine that has no device for which Triton compiles."""

from collections.abc import Callable
from typing import Any

import wrapt
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable
from triton import JITFunction
from triton.runtime import Autotuner

from anynpu.compiler.user_kernels import launch


def apply() -> None:
    if launch.is_interpreted():
        wrapt.wrap_function_wrapper(VariableBuilder, "_wrap", _wrap_kernels)


def _wrap_kernels(original: Callable[..., Any], builder: Any, args: Any, kwargs: Any) -> Any:
    if not issubclass(type(args[0]), (JITFunction, Autotuner)):
        return original(*args, **kwargs)
    builder.install_guards(GuardBuilder.ID_MATCH)
    return TritonKernelVariable(args[0], None, None, source=builder.source)
