"""`torch.compile` for npu: graphs are traced on npu, then built by Inductor for the engine."""

import importlib
from types import ModuleType

import torch
import wrapt

from anynpu.compiler import user_kernels

# Our module that patches each of PyTorch's. Those take seconds to import, so each waits its turn.
_PATCHES = {
    "torch._subclasses.fake_impls": "fake_patches",
    "torch._dynamo": "dynamo_patches",
    "torch._functorch.partitioners": "partitioner_patches",
    "torch._inductor.codecache": "packages.loading_patches",
    "torch._inductor.compile_fx": "inductor_patches",
    "torch._higher_order_ops.triton_kernel_wrap": "user_kernels.tracing_patches",
    "triton": "user_kernels.triton_patches",
}


def npugraph_mark_step_begin() -> None:
    """Does nothing: a compiled function's outputs stay valid for as long as they are held."""


def register() -> None:
    vars(torch.compiler)["npugraph_mark_step_begin"] = npugraph_mark_step_begin
    user_kernels.register()
    for patched in _PATCHES:
        wrapt.register_post_import_hook(_apply_patches, patched)


def _apply_patches(patched: ModuleType) -> None:
    importlib.import_module(f"{__name__}.{_PATCHES[patched.__name__]}").apply()
