"""npu tensors in `torch.multiprocessing`: the receiver gets the same memory, as with CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch.multiprocessing import reductions

from anynpu import engines, upstream
from anynpu.device import devices, streams
from anynpu.native import core

_Handle = tuple[Callable[..., torch.Tensor], Any]


def register() -> None:
    upstream.install("sharing")
    reductions.init_reductions()


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """A function, and the arguments with which it rebuilds the tensor in another process."""
    return reductions.reduce_tensor(tensor)


def rebuild_npu_tensor(
    kind: type[torch.Tensor],
    size: torch.Size,
    stride: tuple[int, ...],
    offset: int,
    dtype: torch.dtype,
    engine_handle: _Handle | None,
    device: int,  # seventh, as for CUDA: servers replace it with their own index
    requires_grad: bool,
) -> torch.Tensor:
    devices.init()
    index = devices.index_of(device)
    storage = _opened(engine_handle, index) if engine_handle else None
    tensor = torch.empty(0, dtype=dtype, device=torch.device("npu", index))
    tensor.set_(tensor.untyped_storage() if storage is None else storage, offset, size, stride)
    if issubclass(kind, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _opened(handle: _Handle, index: int) -> torch.UntypedStorage:
    rebuild, arguments = handle
    memory = rebuild(*arguments)
    if memory.device != (own := engines.current().device(index)):
        raise RuntimeError(f"A tensor was shared on {memory.device}, but npu:{index} is on {own}")
    (retagged,) = core.Task(lambda _: [memory], index).submit([])
    return retagged.untyped_storage()


@upstream.patch("sharing", "reduce_tensor")
def _reduce(original: upstream.Original, tensor: torch.Tensor) -> Any:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    # PyTorch takes the other layouts apart, and refuses a tensor with a history.
    if tensor.device.type != "npu" or not is_dense or not tensor.is_leaf:
        return original(tensor)
    tensor_data = tensor.resolve_conj().resolve_neg()
    handles = []

    def share(inputs: list[torch.Tensor]) -> tuple[()]:
        if inputs[0].is_cuda:
            core.prepare_to_send(inputs[0])
        # PyTorch would rebuild an empty CUDA tensor on the accelerator, which is npu.
        handles.append(original(inputs[0].share_memory_()) if len(inputs[0]) else None)
        return ()

    index = tensor.device.index
    core.end_loan(tensor_data)
    streams.current_stream(index).synchronize()
    memory = tensor_data.new_empty(0, dtype=torch.uint8).set_(tensor_data.untyped_storage())
    # On the CPU the bytes first move into shared memory, which counts as a write.
    writes = [] if core.engine_alias(memory).is_shared() else [0]
    core.Task(share, index, writes=writes, name="sharing a tensor").submit([memory])
    layout = tensor_data.size(), tensor_data.stride(), tensor_data.storage_offset(), tensor.dtype
    return rebuild_npu_tensor, (type(tensor), *layout, handles[0], index, tensor.requires_grad)
