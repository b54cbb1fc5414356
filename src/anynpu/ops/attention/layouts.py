"""Views between the layouts that users name and BSND, the kernels' layout.

B is the batch, S the sequence, T the tokens of packed sequences, N the heads, D the size of a
head, and H = N * D.
"""

from torch import Tensor

LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")


def to_bsnd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    if layout.endswith("H"):
        tensor = tensor.unflatten(2, (heads, tensor.size(2) // heads))
    return tensor.unsqueeze(0) if layout == "TND" else _swap(tensor, layout)


def from_bsnd(tensor: Tensor, layout: str) -> Tensor:
    tensor = tensor.squeeze(0) if layout == "TND" else _swap(tensor, layout)
    return tensor.flatten(2) if layout.endswith("H") else tensor


def _swap(tensor: Tensor, layout: str) -> Tensor:
    if layout == "SBH":
        return tensor.transpose(0, 1)
    return tensor.transpose(1, 2) if layout == "BNSD" else tensor
