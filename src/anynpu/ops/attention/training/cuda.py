"""PyTorch's fused attention on a GPU."""

from typing import Any

import torch
from torch import Tensor

from anynpu.ops.attention.training.problem import (
    FULL,
    TOP_LEFT,
    Gradients,
    Problem,
    Result,
    additive_mask,
    offsets,
    regroup,
    swap_heads_and_tokens,
    ungrouped_inputs,
)

_AMPERE = (8, 0)
# The others have too little shared memory for the backward pass of heads above 192.
_TAKE_LARGEST_HEADS = ((8, 0), (9, 0))


class Flash:
    """Solves a whole problem in one launch: packed, grouped, bottom-right, and with dropout."""

    @staticmethod
    def accepts(problem: Problem) -> bool:
        query = problem.query
        capability = torch.cuda.get_device_capability(query.device)
        return (
            capability >= _AMPERE
            and query.dtype != torch.float32
            and query.size(3) <= (256 if capability in _TAKE_LARGEST_HEADS else 192)
            and query.numel() > 0
            and problem.hidden is None
            and all(
                queries > 0 and keys > 0 and (problem.causality != TOP_LEFT or queries == keys)
                for queries, keys in problem.lengths()
            )
        )

    def forward(self, problem: Problem) -> Result:
        query = problem.query
        out, lse, seed, *_ = torch.ops.aten._flash_attention_forward(
            *self._unbatched_if_packed(problem, query, problem.key, problem.value),
            **self._options(problem),
            return_debug_mask=False,
        )
        batch, queries, heads, _ = query.shape
        return Result(
            out.reshape(query.shape), lse.reshape(batch, heads, queries), seed.view(torch.int64)
        )

    def backward(self, problem: Problem, result: Result, grad: Tensor) -> Gradients:
        inputs = (problem.query, problem.key, problem.value)
        seed = result.seed.view(torch.uint64)
        gradients = torch.ops.aten._flash_attention_backward(
            *self._unbatched_if_packed(problem, grad, *inputs, result.out, result.lse.contiguous()),
            **self._options(problem),
            rng_state=seed,
            unused=seed.new_empty(()),
        )
        query, key, value = (g.reshape(t.shape) for g, t in zip(gradients, inputs, strict=True))
        return query, key, value

    @staticmethod
    def _unbatched_if_packed(problem: Problem, *tensors: Tensor) -> list[Tensor]:
        return [tensor if problem.query_lengths is None else tensor[0] for tensor in tensors]

    @staticmethod
    def _options(problem: Problem) -> dict[str, Any]:
        query_lengths, key_lengths = zip(*problem.lengths(), strict=True)
        query_offsets = key_offsets = None
        if problem.query_lengths is not None:
            both = torch.tensor(
                [offsets(query_lengths), offsets(key_lengths)], dtype=torch.int32, device="cpu"
            )
            query_offsets, key_offsets = both.to(problem.query.device, non_blocking=True)
        return {
            "cum_seq_q": query_offsets,
            "cum_seq_k": key_offsets,
            "max_q": max(query_lengths),
            "max_k": max(key_lengths),
            "dropout_p": problem.dropout_p,
            "is_causal": problem.causality != FULL,
            "scale": problem.scale,
        }


class MemoryEfficient:
    """Serves float32 and masks. Its dropout keeps its seed on the host, so it is not used."""

    _LSE_ALIGNMENT = 32

    @staticmethod
    def accepts(problem: Problem) -> bool:
        query = problem.query
        return query.dtype != torch.bfloat16 or (
            torch.cuda.get_device_capability(query.device) >= _AMPERE
        )

    def forward(self, problem: Problem, seed: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            *swap_heads_and_tokens(*ungrouped_inputs(problem)),
            self._bias(problem),
            compute_log_sumexp=True,
            is_causal=problem.causality == TOP_LEFT,
            scale=problem.scale,
        )
        return out.transpose(1, 2), lse[..., : problem.query.size(1)]

    def backward(self, problem: Problem, result: Result, grad: Tensor) -> Gradients:
        # The log-sum-exp goes back as the forward kernel leaves it: in fresh, padded rows.
        batch, heads, queries = result.lse.shape
        padded = queries + -queries % self._LSE_ALIGNMENT
        lse = result.lse.new_full((batch, heads, padded), torch.inf)
        lse[..., :queries] = result.lse
        no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
        *gradients, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            *swap_heads_and_tokens(grad.contiguous(), *ungrouped_inputs(problem)),
            self._bias(problem),
            result.out.contiguous().transpose(1, 2),
            lse,
            philox_seed=no_seed,
            philox_offset=no_seed,
            dropout_p=0.0,
            grad_input_mask=(True, True, True, False),
            is_causal=problem.causality == TOP_LEFT,
            scale=problem.scale,
        )
        return regroup(problem, swap_heads_and_tokens(*gradients))

    @staticmethod
    def _bias(problem: Problem) -> Tensor | None:
        mask = additive_mask(problem)
        batch, _, heads, _ = problem.query.shape
        return None if mask is None else mask.expand(batch, heads, -1, -1)
