"""`torch_npu._C._aoti`. Its one class is the core's, which a process with no device lacks."""

from anynpu.native import core

__all__ = ["AOTIModelContainerRunnerNpu"]  # noqa: F822


def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(f"module 'torch_npu._C._aoti' has no attribute {name!r}")
    return core.AOTIModelContainerRunnerNpu
