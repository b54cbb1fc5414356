"""Every change to `torch.distributed`. tests/distributed/ covers each."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
import wrapt

from anynpu.device.dynamo import never_compile

_library = torch.library.Library("_c10d_functional", "IMPL")


class _Work(Protocol):
    def result(self) -> list[torch.Tensor]: ...


# By the address of each result's storage.
_unfinished: weakref.WeakValueDictionary[int, _Work] = weakref.WeakValueDictionary()


def apply() -> None:
    wrapt.wrap_function_wrapper(dist.DeviceMesh, "_init_one_process_group", _without_splitting)
    wrapt.wrap_function_wrapper(dist.distributed_c10d, "_new_process_group_helper", _new_group)
    wrapt.register_post_import_hook(_patch_checkpoints, "torch.distributed.checkpoint.filesystem")
    never_compile(_wait_tensor)
    _library.impl("wait_tensor", _wait_tensor, "PrivateUse1")


def note_unfinished(work: _Work) -> None:
    for tensor in work.result():
        _unfinished[_address(tensor)] = work


def _without_splitting(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """With a `device_id`, a mesh splits the default group, which only CUDA's backends can do."""
    world: Any = dist.group.WORLD
    device = world and world.bound_device_id
    if device is None or device.type != "npu":
        return original(*args, **kwargs)
    world.bound_device_id = None
    try:
        return original(*args, **kwargs)
    finally:
        world.bound_device_id = device


def _new_group(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    """PyTorch's defaults for a group suit only its own accelerators."""
    backend = dist.BackendConfig(args[3]).get_device_backend_map().get("npu")
    device = kwargs.get("device_id")
    if backend is None and device and device.type == "npu":
        kwargs = kwargs | {"device_id": None}  # a Gloo group has inherited it, and would fail
    group, store = original(*args, **kwargs)
    # Unless it is the only backend named, DDP would look for Gloo.
    if backend in ("hccl", "lccl") and isinstance(group, dist.ProcessGroup):
        group._set_default_backend(group.BackendType.CUSTOM)
    return group, store


def _patch_checkpoints(filesystem: Any) -> None:
    wrapt.wrap_function_wrapper(filesystem._OverlappingCpuLoader, "__init__", _save_from_host)


def _save_from_host(original: Callable[..., Any], loader: Any, args: Any, kwargs: Any) -> None:
    """On a machine with a GPU, it would copy only CUDA's tensors to the host."""
    original(*args, **kwargs)
    resolve = loader.resolve_fun

    def resolve_on_host(item: object) -> torch.Tensor:
        tensor = resolve(item)
        return tensor.cpu() if tensor.device.type == "npu" else tensor

    if loader.device_type != "npu":
        loader.resolve_fun = resolve_on_host


def _wait_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch finds a tensor's work by its storage, and compiled code re-tags it with a new one."""
    work = _unfinished.pop(_address(tensor), None)
    results = [each for each in work.result() if _address(each) == _address(tensor)] if work else []
    known = results[0] if results else tensor
    wait = torch.ops._c10d_functional.wait_tensor.default
    wait._op_dk(torch.DispatchKey.CompositeExplicitAutograd, known)
    # Inductor takes the result for new memory, and may reuse the argument's.
    return tensor if known.untyped_storage() is tensor.untyped_storage() else tensor.clone()


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
