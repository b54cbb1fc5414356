"""`anynpu::attention`, which nothing is traced into any more. Stored packages still call it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anynpu.ops.attention.training import dropout, operators, problem
from anynpu.ops.registry import engine_kernel

_MODES = {"full": problem.MASK, "top_left": problem.TOP_LEFT, "bottom_right": problem.BOTTOM_RIGHT}


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, queries, heads = query.shape[:3]
    lse = query.new_empty(batch, heads, queries, dtype=torch.float32)
    return query.new_empty(query.shape), lse, query.new_empty(2, dtype=torch.int64)


# With this tag and a `dropout_p` above 0, the core sets the engine's generator from the npu's.
@engine_kernel(meta=_empty_results, tags=(torch.Tag.nondeterministic_seeded,))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Tensor | None,
    query_lengths: Sequence[int] | None,
    key_lengths: Sequence[int] | None,
    causality: str,
    scale: float,
    dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes BSND. Returns the output, the log-sum-exp and dropout's key."""
    seed = dropout.new_key(query) if dropout_p else query.new_zeros(2, dtype=torch.int64)
    call = problem.Call(
        *(query, key, value, None, hidden, None, None, seed if dropout_p else None),
        *(query.size(2), "BSND", query_lengths, key_lengths, _MODES[causality], 0, 0, None),
        *(scale, 1 - dropout_p),
    )
    out, maxima, totals = operators.run_forward(call)
    return out, operators.log_sum_exp(maxima, totals), seed
