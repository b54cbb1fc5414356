"""Super kernels on the cpu engine. A replay calls their C++ directly, without Python."""

import ctypes
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from anynpu import engines
from anynpu.engines import cache
from anynpu.fusion import form
from anynpu.fusion.emitters import attention, inductor
from anynpu.fusion.emitters.contract import Kernel
from anynpu.native import core
from anynpu.ops.core import cpp

LANES = 1
TAKES_INDICES = False  # an error on one of OpenMP's threads ends the process

# With more, a GEMM is bound by arithmetic, and the libraries' kernels are better.
_MOST_ROWS = 8


def resident_blocks(index: int) -> int:
    """A call costs next to nothing here, so there is no ramp to save."""
    return 0


def build(node: form.Node, index: int, early: bool) -> Kernel:
    if isinstance(node, form.Run):
        return _build_run(node, index)
    return _build_projection(node) if isinstance(node, form.Gemm) else attention.build(node)


def serves(gemm: form.Gemm) -> bool:
    """Only a bare `Linear` layer. A call costs next to nothing, so more is not needed."""
    dtype, values = gemm.out.layout.dtype, gemm.epilogue.values
    if isinstance(values[-1], form.Round) and values[-1].dtype == dtype:
        values = values[:-1]
    match values:
        case [form.Accumulator()]:
            pass
        case [form.Accumulator(), form.Load(bias), form.Apply(form.Op.ADD)] if (
            bias.layout.strides[0] == 0
        ):
            pass
        case _:
            return False
    return (
        len(gemm.prologue.values) == len(gemm.prologue.buffers) == 1
        and gemm.prologue.shape[0] <= _MOST_ROWS
        and all(each.layout.dtype == dtype and each.layout.strides[1] == 1 for each in gemm.buffers)
    )


def _build_projection(gemm: form.Gemm) -> Kernel:
    cpp.load()
    address = torch.ops.anynpu.address_of_project(gemm.out.layout.dtype)

    def submit(name: str, tensors: list[Tensor]) -> None:
        weights, x, *bias, out = tensors
        pointers = [(0, 0), (1, 0), (2, 0), (3, 0) if bias else 0]
        sizes = [*out.shape, x.shape[1], *(each.stride(0) for each in (out, x, weights))]
        core.submit_functions(name, [(address, [*pointers, *sizes])], [out, x, weights, *bias], [0])

    return Kernel(submit)


def _build_run(run: form.Run, index: int) -> Kernel:
    device = engines.current().device(index)
    machine = engines.current().describe(index).name, torch.backends.cpu.get_cpu_capability()
    # Otherwise it may use as many as are set at a replay, with room for only these in a reduction.
    threads = torch.get_num_threads()
    key = inductor.keyed((run, machine, threads))
    code = cache.stored(key, ".py", lambda: inductor.write(run, device, {"cpp.threads": threads}))
    calls = _Calls(inductor.load(code), [layout.empty(device) for layout in run.arguments])
    functions, sizes, written = calls.functions, calls.temporary_bytes, run.written

    def submit(name: str, tensors: list[Tensor]) -> None:
        temporaries = [tensors[0].new_empty(size, dtype=torch.uint8) for size in sizes]
        core.submit_functions(name, functions, tensors + temporaries, written)

    return Kernel(submit, code)


class _Calls:
    """The C++ calls that Inductor's module would make, found by running it with stand-ins."""

    def __init__(self, module: types.ModuleType, arguments: list[Tensor]) -> None:
        self.functions: list[tuple[int, list[tuple[int, int]]]] = []
        self.temporary_bytes: list[int] = []
        self._tensors = arguments.copy()
        names = vars(module) | {"empty_strided_cpu": self._allocate}
        for name, value in vars(module).items():
            if name.startswith("cpp_"):
                names[name] = self._stand_in(value)
        with _NoOperators():
            types.FunctionType(module.call.__code__, names)(arguments)

    def _allocate(self, sizes: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        self._tensors.append(torch.empty_strided(sizes, strides, dtype=dtype, device="cpu"))
        self.temporary_bytes.append(self._tensors[-1].untyped_storage().nbytes())
        return self._tensors[-1]

    def _stand_in(self, binding: Any) -> Callable[..., None]:
        function = ctypes.CDLL(binding.__self__.__file__)[binding.__name__]
        address = ctypes.cast(function, ctypes.c_void_p).value
        assert address
        return lambda *tensors: self.functions.append((address, list(map(self._place, tensors))))

    def _place(self, view: Tensor) -> tuple[int, int]:
        storages = [tensor.untyped_storage().data_ptr() for tensor in self._tensors]
        position = storages.index(view.untyped_storage().data_ptr())
        return position, view.data_ptr() - self._tensors[position].data_ptr()


class _NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten.empty_strided.default:
            raise NotImplementedError(f"Inductor has no code of its own for {func}")
        return func(*args, **kwargs or {})
