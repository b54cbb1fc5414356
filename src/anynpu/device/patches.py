"""Every change that the device makes to eager PyTorch. tests/test_patches.py covers each."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch.utils.dlpack import DLDeviceType

from anynpu.device import devices


def apply() -> None:
    wrapt.wrap_function_wrapper(torch.Tensor, "__dlpack_device__", _dlpack_device)
    wrapt.wrap_function_wrapper(torch.utils.backend_registration, "_normalization_device", _index)
    wrapt.wrap_function_wrapper(torch._C, "_accelerator_synchronizeDevice", _synchronize)
    # torch.autograd holds its own reference to the function.
    for module in (torch.autograd, torch.autograd.graph):
        wrapt.wrap_function_wrapper(module, "_engine_run_backward", _backward_on_this_thread)
        if torch.backends.cuda.is_built():
            wrapt.wrap_function_wrapper(module, "_engine_run_backward", _explain_cuda_backward)


def _index(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> int:
    """`.npu(device)` checks no index, and torch.device would turn 256 into 0."""
    _backend, device = args
    return devices.index_of(device)


def _synchronize(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> None:
    """The core knows only of streams, and not of the collectives that run beside them."""
    devices.synchronize(*args)


def _backward_on_this_thread(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Autograd's device threads can take the GIL while the interpreter exits, which aborts it.

    On a CPU their OpenMP teams also fight the caller's for the cores. The switch is per thread, so
    it cannot be set once at import.
    """
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)


def _dlpack_device(original: Callable[..., Any], tensor: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch looks for the backend's generic name, which the renaming has replaced."""
    device = (args[0] if tensor is None else tensor).device
    if device.type == "npu":
        return DLDeviceType.kDLExtDev, device.index
    return original(*args, **kwargs)


def _explain_cuda_backward(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """Autograd keeps streams for one accelerator, and asserts when it meets another's tensors."""
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if "INTERNAL ASSERT FAILED" not in str(error) or "_stream" not in str(error):
            raise
        raise RuntimeError(
            "backward() cannot run on plain cuda tensors in this process: PyTorch has one "
            "accelerator per process, and importing torch_npu made that npu. (transformers and "
            "accelerate import it whenever it is installed.) Set ANYNPU_ENGINE=off to use cuda, or "
            "move the model to npu, which runs on the same GPU. TORCH_TRANSFER_TO_NPU=1 does that "
            "with no change to the program (transfer_to_npu)."
        ) from error
