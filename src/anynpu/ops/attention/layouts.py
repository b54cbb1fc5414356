"""Views between the layouts that users name and BSND, the kernels' layout.

B is the batch, S the sequence, T the tokens of packed sequences, N the heads, D the size of a
head, and H = N * D. A layout with no B has a batch of 1.
"""

import functools

from torch import Tensor


def to_bsnd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    if layout.endswith("H"):
        tensor = tensor.unflatten(-1, (heads, tensor.size(-1) // heads))
    if "B" not in layout:
        tensor = tensor.unsqueeze(0)
    return _permuted(tensor, _axes(layout), "BSND")


def from_bsnd(tensor: Tensor, layout: str) -> Tensor:
    tensor = _permuted(tensor, "BSND", _axes(layout))
    if "B" not in layout:
        tensor = tensor.squeeze(0)
    return tensor.flatten(-2) if layout.endswith("H") else tensor


@functools.cache
def _axes(layout: str) -> str:
    return ("" if "B" in layout else "B") + layout.replace("H", "ND").replace("T", "S")


def _permuted(tensor: Tensor, source: str, target: str) -> Tensor:
    return tensor if source == target else tensor.permute(*map(source.index, target))
