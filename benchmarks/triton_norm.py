"""A kernel such as users write: an autotuned RMS norm."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4, 8, 16)], key=["rows"])
@triton.jit
def normalize_row(x, weight, out, rows, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * WIDTH + columns
    row = tl.load(x + offsets).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + 1e-6)
    tl.store(out + offsets, row * scale * tl.load(weight + columns))


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    normalize_row[(x.size(0),)](x, weight, out, x.size(0), x.size(1))
    return out
