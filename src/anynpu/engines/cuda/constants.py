"""Small tables that the host makes and kernels read."""

import functools

import numpy as np
import torch
from torch import Tensor


def upload(table: np.ndarray, device: torch.device) -> Tensor:
    """The copy is over on return, on a stream of its own, so it is no part of any capture.

    Whoever launches a kernel that reads the result must pass it to `core.keep_for_kernels`.
    """
    with torch.cuda.stream(_upload_stream(device)):
        return torch.from_numpy(table).to(device)


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
