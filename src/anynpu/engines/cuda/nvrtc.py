"""CUDA C++ that is compiled at run time, by the NVRTC that PyTorch's wheels bring. No toolkit."""

import ctypes
import functools
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from anynpu.engines import cache

# The instructions that our kernels use, and the types of their values. Tests emulate the first.
PRIMITIVES, _VALUES = (Path(__file__).with_name(each) for each in ("primitives.cuh", "values.cuh"))
TYPES = {
    torch.float32: "float",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int64: "i64",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "bool",
}


@functools.cache
def version() -> tuple[int, ...] | None:
    """None if NVRTC or its bindings are missing."""
    try:
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError):
        return None


def joined(constants: Mapping[str, int | str], files: Iterable[Path], primitives: Path) -> str:
    """One source that stands alone. `constants` are integers, WARPS among them, and types."""
    given = constants.items()
    numbers = "".join(f"constexpr int {name} = {x};\n" for name, x in given if isinstance(x, int))
    types = "".join(f"using {name} = {x};\n" for name, x in given if isinstance(x, str))
    return "\n".join(
        [numbers, primitives.read_text(), types, *map(Path.read_text, (_VALUES, *files))]
    )


def stored(source: str) -> Path:
    return cache.stored(source, ".cu", lambda: source)


def build(source: Path, architecture: str, constants: Mapping[str, object]) -> tuple[bytes, str]:
    """The cubin, and the report of the compiler and ptxas. It needs no GPU."""
    from cuda.bindings import nvrtc

    options = [f"-arch={architecture}", "-std=c++17", "--ptxas-options=-v"]
    if (version() or ()) >= (13,):
        options.append("--no-cache")  # we have our own, and a hit in NVRTC's has no report
    options += [f"-D{name}={value}" for name, value in constants.items()]
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode()
        if status:
            raise RuntimeError(f"NVRTC could not compile {source} with {options}:\n{report}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A kernel on the current GPU, whose one parameter is a struct."""

    def __init__(
        self,
        source: Path,
        name: str,
        architecture: str,
        constants: Mapping[str, object],
        shared_bytes: int,
    ) -> None:
        from cuda.bindings import driver

        key = source.read_bytes(), architecture, constants, version()
        cubin = cache.stored(key, ".cubin", lambda: build(source, architecture, constants)[0])
        _bind_context()
        module = _checked(driver.cuModuleLoadData(cubin.read_bytes()))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        # Kernels can share a processor only if they divide its memory alike.
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _checked(driver.cuFuncSetAttribute(self._function, carveout, 100))
        self._shared_bytes, self._launch = shared_bytes, driver.cuLaunchKernel
        self._launch_together = driver.cuLaunchCooperativeKernel
        self._launch_as = driver.cuLaunchKernelEx
        self._gpu = torch.cuda.current_device()

    def launch(self, blocks: int, threads: int, arguments: bytes, together: bool = False) -> None:
        """`together` is a cooperative launch: all its blocks run at once, or it raises."""
        _bind_context()
        pointer = ctypes.c_char_p(arguments)
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)
        shape = blocks, 1, 1, threads, 1, 1, self._shared_bytes
        given = self._function, *shape, stream, ctypes.addressof(pointer)
        _checked(self._launch_together(*given) if together else self._launch(*given, 0))

    def launch_early(self, blocks: int, threads: int, arguments: bytes) -> None:
        """With PDL, so the kernel itself must wait for the one before it."""
        _bind_context()
        pointer = ctypes.c_char_p(arguments)
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)
        config = _early_launch(blocks, threads, self._shared_bytes, stream)
        _checked(self._launch_as(config, self._function, ctypes.addressof(pointer), 0))


@functools.lru_cache(256)
def _early_launch(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    from cuda.bindings import driver

    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    config.attrs, config.numAttrs = [attribute], 1
    return config


def tensor_map(
    address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> bytes:
    """A TMA descriptor of 16-bit elements, with the 128-byte swizzle.

    Axes run from the innermost, which has no entry in `strides`. Those are in bytes.
    """
    from cuda.bindings import driver

    _bind_context()
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        address,
        [*map(driver.cuuint64_t, sizes)],
        [*map(driver.cuuint64_t, strides)],
        [*map(driver.cuuint32_t, box)],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(encoded).getPtr(), 128)


_thread = threading.local()


def _bind_context() -> None:
    """A thread has no context until it calls the runtime, and the driver's calls need one."""
    if hasattr(_thread, "has_context"):
        return
    from cuda.bindings import driver

    if not int(_checked(driver.cuCtxGetCurrent())):
        context = _checked(driver.cuDevicePrimaryCtxRetain(torch.cuda.current_device()))
        _checked(driver.cuCtxSetCurrent(context))
    _thread.has_context = True


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}.")
    return results[0] if results else None
