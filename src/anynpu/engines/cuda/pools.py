"""Private pools of PyTorch's CUDA allocator, and its segments."""

from contextlib import AbstractContextManager
from typing import Any

import torch


class PrivatePool:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        with torch.cuda.device(gpu):
            self._pool = torch.cuda.MemPool()
        self.id = self._pool.id

    def use(self) -> AbstractContextManager[None]:
        return torch.cuda.use_mem_pool(self._pool, self._gpu)


def segments() -> list[dict[str, Any]]:
    return torch.cuda.memory_snapshot()
