"""The `cuda` engine."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from anynpu.engines.contract import Engine, Hardware
from anynpu.engines.cuda import pools, recurrent
from anynpu.native import core


def why_unusable() -> str | None:
    """What keeps PyTorch from using a GPU, if anything. Unlike `is_available`, spoils no fork."""
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    supported = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(supported))  # needs no cuInit
    if supported.value // 1000 < int(torch.version.cuda.split(".")[0]):
        return f"the NVIDIA driver is too old for this PyTorch's CUDA {torch.version.cuda}"
    if torch.cuda.device_count() == 0:
        return "no GPU is visible"
    return None


class CudaEngine(Engine):
    name = "cuda"
    seeds_from_npu = False
    captures_kernels = True
    weight_allocator = (
        "aoti_torch_cuda_caching_allocator_raw_alloc",
        "aoti_torch_cuda_caching_allocator_raw_delete",
    )
    profiler_activity = torch.profiler.ProfilerActivity.CUDA
    segments = staticmethod(pools.segments)
    run_recurrence = staticmethod(recurrent.run)

    def register_kernels(self) -> None:
        pass

    def hardware_count(self) -> int:
        return torch.cuda.device_count()

    def initialize(self) -> None:
        torch.cuda.init()

    def device(self, index: int) -> torch.device:
        return torch.device("cuda", core.hardware_index(index))

    def describe(self, index: int) -> Hardware:
        gpu = torch.cuda.get_device_properties(self.device(index))
        return Hardware(gpu.name, gpu.total_memory, gpu.multi_processor_count, gpu.L2_cache_size)

    def gpus(self) -> list[str]:
        devices = map(self.device, range(core.device_count()))
        return [str(torch.cuda.get_device_properties(device).uuid) for device in devices]

    def fork_stream(self) -> AbstractContextManager[object]:
        fork = torch.cuda.Stream()
        fork.wait_stream(torch.cuda.current_stream())
        return _finishing(fork)

    def utilization(self, index: int) -> int:
        return torch.cuda.utilization(self.device(index))

    def memory_fraction(self, index: int) -> float:
        return torch.cuda.get_per_process_memory_fraction(self.device(index))

    def set_memory_fraction(self, index: int, fraction: float) -> None:
        torch.cuda.set_per_process_memory_fraction(fraction, self.device(index))

    def new_private_pool(self, index: int) -> pools.PrivatePool:
        return pools.PrivatePool(self.device(index))

    def collect_shared_memory(self) -> None:
        torch.cuda.ipc_collect()


@contextmanager
def _finishing(stream: torch.cuda.Stream) -> Iterator[None]:
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()
