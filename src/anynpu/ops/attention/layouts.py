"""Views between the layouts that users name and BSND, the kernels' layout.

B is the batch, S the sequence, T the tokens of packed sequences, N the heads, D the size of a
head, and H = N * D. A layout with no B has a batch of 1.
"""

import functools
import operator
from collections.abc import Callable

from torch import Tensor


def to_bsnd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    if layout.endswith("H"):
        tensor = tensor.unflatten(-1, (heads, tensor.size(-1) // heads))
    if "B" not in layout:
        tensor = tensor.unsqueeze(0)
    return _permuted(tensor, _axes(layout), "BSND")


def bsnd_shape(tensor: Tensor, layout: str, heads: int) -> tuple[int, ...]:
    """That of `to_bsnd`, which takes longer."""
    shape: tuple[int, ...] = tuple(tensor.shape)
    if layout.endswith("H"):
        shape = (*shape[:-1], heads, shape[-1] // heads)
    return _in_bsnd_order(layout)(shape if "B" in layout else (1, *shape))


def from_bsnd(tensor: Tensor, layout: str) -> Tensor:
    tensor = _permuted(tensor, "BSND", _axes(layout))
    if "B" not in layout:
        tensor = tensor.squeeze(0)
    return tensor.flatten(-2) if layout.endswith("H") else tensor


@functools.cache
def _axes(layout: str) -> str:
    return ("" if "B" in layout else "B") + layout.replace("H", "ND").replace("T", "S")


@functools.cache
def _in_bsnd_order(layout: str) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    return operator.itemgetter(*map(_axes(layout).index, "BSND"))


def _permuted(tensor: Tensor, source: str, target: str) -> Tensor:
    return tensor if source == target else tensor.permute(*map(source.index, target))
