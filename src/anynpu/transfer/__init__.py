"""`transfer_to_npu`: makes programs that were written for CUDA use npu.

On the `cuda` engine PyTorch's compiler, Triton and anynpu itself still need the real CUDA, and on
`cpu` they must not believe in one. So each redirection looks at who is asking. See callers.py.
"""

import functools
import importlib
import os
import warnings

import wrapt

from anynpu import engines
from anynpu.transfer import redirections


@functools.cache
def apply() -> None:
    """There is no way back. With ANYNPU_ENGINE=off, the program stays on CUDA."""
    if not engines.is_selected():
        return
    redirections.install()
    wrapt.register_post_import_hook(_patch_dynamo, "torch._dynamo")
    if os.environ.get("RANK", "0") == "0":
        warnings.warn(
            "transfer_to_npu: torch.cuda, cuda devices and the nccl backend now mean torch.npu, "
            "npu and hccl, for the rest of this process.",
            ImportWarning,
            stacklevel=2,
        )
        warnings.warn(
            "transfer_to_npu: torch.jit.script and torch.jit.script_method now return their "
            "argument unchanged.",
            RuntimeWarning,
            stacklevel=2,
        )


def _patch_dynamo(_: object) -> None:
    importlib.import_module(f"{__name__}.dynamo_patches").apply()
