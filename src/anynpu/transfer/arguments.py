"""Rewrites CUDA's devices and backend in arguments. Dynamo traces these functions."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from anynpu import settings

TENSOR_METHODS = (
    *("is_pinned", "pin_memory", "to", "type"),
    *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"),
)
_KEYWORDS = ("device", "device_type", "device_id", "device_ids", "output_device")
_SAVED_LOCATIONS = {f"cuda:{index}": f"npu:{index}" for index in range(settings.MAX_DEVICES)}


def to_npu(value: Any) -> Any:
    """Anything that is not a CUDA device stays as it is. An int means npu already."""
    if isinstance(value, str) and (value == "cuda" or value.startswith("cuda:")):
        return "npu" + value[4:]
    if isinstance(value, str) and value.startswith("torch.cuda."):  # a tensor type
        return value.replace("cuda", "npu").replace("Double", "Float")
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return value


def call_with_npu_devices(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for keyword in _KEYWORDS:
        if keyword in kwargs:
            value = kwargs[keyword]
            is_list = isinstance(value, (list, tuple))
            kwargs[keyword] = [to_npu(each) for each in value] if is_list else to_npu(value)
    return function(*[to_npu(each) for each in args], **kwargs)


def with_npu_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return call_with_npu_devices(function, *args, **kwargs)

    return call


def with_npu_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
    """`with_npu_devices`, and a parameter whose default is "cuda" gets "npu" if it is left out."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    defaults = [
        (position, each.name)
        for position, each in parameters
        if isinstance(each.default, str) and each.default == "cuda"
    ]

    def call(*args: Any, **kwargs: Any) -> Any:
        left_out = {name: "npu" for position, name in defaults if position >= len(args)}
        return call_with_npu_devices(function, *args, **left_out | kwargs)

    return call


def with_hccl(function: Callable[..., Any]) -> Callable[..., Any]:
    def to_hccl(backend: Any) -> Any:
        """It may be a list by device, such as "cpu:gloo,cuda:nccl"."""
        if isinstance(backend, str) and "nccl" in backend.lower() and "/" not in backend:
            return backend.lower().replace("nccl", "hccl").replace("cuda:", "npu:")
        return backend

    def call(*args: Any, **kwargs: Any) -> Any:
        if "backend" in kwargs:
            kwargs["backend"] = to_hccl(kwargs["backend"])
        return call_with_npu_devices(function, *map(to_hccl, args), **kwargs)

    return call


def class_with_npu_devices(kind: type) -> type:
    """Its instances, and those of `kind`, are the same."""

    class Same(type(kind)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call_with_npu_devices(kind if cls is made else super().__call__, *args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind) if cls is made else super().__instancecheck__(value)

    made = Same(kind.__name__, (kind,), {})
    return made


def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`torch.load`. What was saved from CUDA goes to npu too."""
    if map_location is None or isinstance(map_location, dict):
        given = {saved: to_npu(wanted) for saved, wanted in (map_location or {}).items()}
        # Tensors are saved from npu now, so a rule for cuda:1 is one for npu:1.
        map_location = _SAVED_LOCATIONS | {to_npu(saved): given[saved] for saved in given} | given
    return torch.serialization.load(f, to_npu(map_location), *args, **kwargs)


def is_autocast_enabled(device_type: str = "npu") -> bool:
    """With no device, PyTorch's means CUDA."""
    return torch.is_autocast_enabled(to_npu(device_type))


def set_autocast_enabled(*args: Any, **kwargs: Any) -> None:
    device = ["npu"] if len(args) + len(kwargs) == 1 else []
    call_with_npu_devices(torch.set_autocast_enabled, *device, *args, **kwargs)


def cuda(
    tensor: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    """`Tensor.cuda`."""
    device = torch.device("npu" if device is None else to_npu(device))
    if device.type != "npu":
        raise RuntimeError(f"Tensor.cuda: the device must be cuda or npu, but got {device}")
    return tensor.to(device, non_blocking=non_blocking, memory_format=memory_format)
