"""`npu_fusion_attention`: attention for training."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    *,
    actual_seq_qlen: Sequence[int] = (),
    actual_seq_kvlen: Sequence[int] = (),
    sparse_mode: int = 0,
) -> tuple[Tensor]:
    """The forms that transformers calls, and the first result only."""
    if input_layout not in ("BSND", "TND") or pse is not None or padding_mask is not None:
        raise NotImplementedError("npu_fusion_attention: input_layout, pse or padding_mask")
    if atten_mask is not None and sparse_mode not in (2, 3):
        raise NotImplementedError(f"npu_fusion_attention: sparse_mode={sparse_mode}")

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
        visible = None
        if atten_mask is not None:
            visible = q.new_ones(q.size(2), k.size(2), dtype=torch.bool)
            visible = visible.tril(k.size(2) - q.size(2) if sparse_mode == 3 else 0)
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, visible, 1 - keep_prob, scale=scale, enable_gqa=True
        ).transpose(1, 2)

    if input_layout == "BSND":
        return (attend(query, key, value).contiguous(),)
    rows, columns = (itertools.pairwise((0, *ends)) for ends in (actual_seq_qlen, actual_seq_kvlen))
    parts = [
        attend(query[None, a:b], key[None, c:d], value[None, c:d])[0]
        for (a, b), (c, d) in zip(rows, columns, strict=True)
    ]
    return (torch.cat(parts),)
