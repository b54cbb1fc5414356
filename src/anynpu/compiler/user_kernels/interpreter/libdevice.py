"""libdevice, whose functions the interpreter lacks. Those that PyTorch has are computed by it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1
    floor fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh
    sqrt tan tanh trunc
"""
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{
        f"fast_{name}f": getattr(torch, name)
        for name in ("cos", "exp", "log", "pow", "sin", "tanh")
    },
    "div_rn": torch.div,
    "fast_dividef": torch.div,
    "finitef": torch.isfinite,
    "llrint": lambda x: x.round().long(),
    "nearbyint": torch.round,
    "rint": torch.round,
    "round": lambda x: torch.where(x.frac().abs() == 0.5, x.trunc() + x.sign(), x.round()),
}
_TYPES = {"float32": tl.float32, "float64": tl.float64, "int32": tl.int32, "int64": tl.int64}


def patch(scope: Any) -> None:
    for module in (libdevice, cuda_libdevice):
        for name, function in vars(module).items():
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                scope.set_attr(module, name, functools.partial(_call, name))


def _call(name: str, *operands: Any) -> tl.tensor:
    if name not in _FUNCTIONS:
        raise NotImplementedError(f"The cpu engine's Triton has no libdevice.{name}.")
    tensors = [interpreter_semantic.to_tensor(operand) for operand in operands]
    for tensor in tensors:
        if tensor.dtype not in _TYPES.values():
            raise TypeError(f"libdevice.{name} takes 32 or 64 bits, but got {tensor.dtype}.")
    values = [torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors]
    result = _FUNCTIONS[name](*values).numpy()
    dtype = _TYPES.get(result.dtype.name, tl.int1)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    kind = tl.block_type(dtype, list(result.shape)) if is_block else dtype
    return tl.tensor(TensorHandle(result, dtype), kind)
