"""Process groups for tests that run as several ranks."""

import functools
import unittest
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from anynpu import npu
from anynpu.testing.skips import too_few_devices


def init_pg(
    backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str | None = None
) -> None:
    """Selects the device numbered `rank`, and joins the default group. Skips with too few devices.

    The ranks meet through the file `file_name`. A lone rank needs none.
    """
    if not 0 <= rank < world_size:
        raise ValueError(f"init_pg: rank must be from 0 to {world_size - 1}, but is {rank}")
    if file_name is None and world_size > 1:
        raise ValueError(f"init_pg: {world_size} ranks need a file_name through which to meet")
    if why := too_few_devices(world_size):
        raise unittest.SkipTest(why)
    npu.set_device(rank)
    store: dist.Store = dist.HashStore()
    if file_name is not None:
        store = dist.FileStore(file_name.removeprefix("file://"), world_size)
    dist.init_process_group(backend, store=store, world_size=world_size, rank=rank)


def with_comms(test: Callable[..., Any] | None = None, *, backend: str = "hccl") -> Any:
    """Runs a test method inside a process group, with `self.device_type` set to "npu".

    The case gives `world_size`, `rank` and `file_name`, as PyTorch's MultiProcessTestCase does.
    """
    if test is None:
        return functools.partial(with_comms, backend=backend)

    @functools.wraps(test)
    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        self.device_type = "npu"
        init_pg(backend, self.world_size, self.rank, self.file_name)
        try:
            test(self, *args, **kwargs)
            dist.barrier()  # only after a success: a rank that failed must not wait
        finally:
            dist.destroy_process_group()

    return run
