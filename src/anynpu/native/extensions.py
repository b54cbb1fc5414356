"""Builds C++ extensions against the npu device: `torch_npu.utils.cpp_extension`."""

from collections.abc import Sequence
from typing import Any

from torch.utils.cpp_extension import CppExtension

from anynpu.native import core


def include_paths() -> list[str]:
    return [str(core.HEADERS)]


def library_paths() -> list[str]:
    """Where libtorch_npu.so is. Builds it if need be."""
    return [str(core.library_path().parent)]


def NpuExtension(name: str, sources: Sequence[str], *args: Any, **kwargs: Any) -> Any:
    """PyTorch's `CppExtension`, with torch_npu's headers and library.

    The extension records no path to the library. It uses the one that `import torch_npu` has
    loaded, so it can be installed elsewhere and outlives an upgrade of anynpu.
    """
    ours = {
        "include_dirs": include_paths(),
        "library_dirs": library_paths(),
        "libraries": ["torch_npu"],
    }
    for key, values in ours.items():
        kwargs[key] = [*(kwargs.get(key) or ()), *values]
    return CppExtension(name, sources, *args, **kwargs)
