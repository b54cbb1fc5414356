"""Lets PyTorch trace kernel launches on npu tensors."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import wrapt
from torch._C import DispatchKey
from torch._higher_order_ops import triton_kernel_wrap

# What an autotuner knows besides its configs.
_SETTINGS = ("keys", "reset_to_zero", "restore_value", "pre_hook", "post_hook")
_launched: ContextVar[Any] = ContextVar("launched", default=None)


def apply() -> None:
    for operator in (
        triton_kernel_wrap.triton_kernel_wrapper_mutation,
        triton_kernel_wrap.triton_kernel_wrapper_functional,
    ):
        operator.fallthrough(DispatchKey.AutogradPrivateUse1)
        operator.fallthrough(DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]
    wrapt.wrap_function_wrapper(triton_kernel_wrap.TritonHOPifier, "call_triton_kernel", _inherit)
    wrapt.wrap_function_wrapper(triton_kernel_wrap, "generate_ttir", _between_interpreted_launches)


def _inherit(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """To apply heuristics, pruning or `num_warps`, PyTorch recurses with a bare new autotuner."""
    from triton.runtime import Autotuner

    kernel, outer = args[0].kernel, _launched.get()
    if isinstance(outer, Autotuner):
        vars(kernel).update({name: getattr(outer, name) for name in _SETTINGS})
    token = _launched.set(kernel)
    try:
        return original(*args, **kwargs)
    finally:
        _launched.reset(token)


def _between_interpreted_launches(
    original: Callable[..., Any], _: None, args: Any, kwargs: Any
) -> Any:
    """This compiles a kernel to see what it writes, and so needs the real `triton.language`."""
    from anynpu.compiler.user_kernels import interpreter

    with interpreter.lock:
        return original(*args, **kwargs)
