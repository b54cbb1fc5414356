"""Users' `@triton.jit` kernels on npu tensors. This module itself does not import Triton."""

import base64
import functools
import importlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils._triton import has_triton_package

_library = torch.library.Library("anynpu", "FRAGMENT")


def register() -> None:
    """Defines the operator by which compiled code launches a kernel that it could not build in."""
    _library.define(
        "launch_triton(str source, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes) -> ()"
    )
    _library.impl("launch_triton", _launch, "CompositeExplicitAutograd")
    _library.impl("launch_triton", lambda *_: None, "Meta")


def patch_if_installed(patches: str) -> None:
    """Applies one of this package's modules of patches. The compiler has imported Triton by now."""
    if has_triton_package():
        importlib.import_module(f"{__name__}.{patches}").apply()


def encode(source: str) -> str:
    """Inductor writes the operator's arguments into Python, C++ and JSON without escaping them."""
    return base64.b64encode(source.encode()).decode()


@functools.cache
def load(encoded: str) -> Callable[..., None]:
    from torch._inductor.codecache import PyCodeCache

    return PyCodeCache.load(base64.b64decode(encoded).decode())._launch


def _launch(
    source: str, reads: Sequence[Tensor], writes: Sequence[Tensor], sizes: Sequence[int]
) -> None:
    load(source)(reads, writes, sizes)
