"""Attention from matrix products, a block of queries at a time, for what no fused kernel does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from anynpu.ops.attention.training.problem import (
    TOP_LEFT,
    Gradients,
    Problem,
    Result,
    regroup,
    swap_heads_and_tokens,
    ungrouped_inputs,
)

# Fewer queries than this make poor matrix products, however many scores a block then holds.
_MIN_BLOCK_QUERIES = 32


class Blockwise:
    def __init__(self, block_scores: int) -> None:
        self._block_scores = block_scores

    def forward(self, problem: Problem, seed: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = _heads_first(*ungrouped_inputs(problem))
        out, lse = torch.empty_like(query), query.new_empty(query.shape[:3])
        for rows, keys, scores, kept in self._blocks(problem, query, key, seed):
            lse[:, :, rows] = scores.logsumexp(3).nan_to_num_(torch.nan, torch.inf, torch.inf)
            weights = scores.sub_(lse[:, :, rows, None]).exp_()
            out[:, :, rows] = weights.mul_(kept) @ value[:, :, keys]
        return out.transpose(1, 2).to(problem.query.dtype), lse

    def backward(self, problem: Problem, result: Result, grad: Tensor) -> Gradients:
        query, key, value, out, grad = _heads_first(*ungrouped_inputs(problem), result.out, grad)
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        mean_grad_weight = (grad * out).sum(3, keepdim=True)
        for rows, keys, scores, kept in self._blocks(problem, query, key, result.seed):
            weights = scores.sub_(result.lse[:, :, rows, None]).exp_()
            grad_value[:, :, keys] += (weights * kept).mT @ grad[:, :, rows]
            grad_weights = (grad[:, :, rows] @ value[:, :, keys].mT).mul_(kept)
            grad_scores = grad_weights.sub_(mean_grad_weight[:, :, rows]).mul_(weights)
            grad_query[:, :, rows] = grad_scores @ key[:, :, keys]
            grad_key[:, :, keys] += grad_scores.mT @ query[:, :, rows]
        gradients = (grad_query.mul_(problem.scale), grad_key.mul_(problem.scale), grad_value)
        grouped = regroup(problem, swap_heads_and_tokens(*gradients))
        query, key, value = (gradient.to(problem.query.dtype) for gradient in grouped)
        return query, key, value

    def _blocks(
        self, problem: Problem, query: Tensor, key: Tensor, seed: Tensor
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
        """Yields a block's queries, its keys, its masked scores, and dropout's factors."""
        batch, heads, queries, _ = query.shape
        causal = problem.causality == TOP_LEFT
        step = max(_MIN_BLOCK_QUERIES, self._block_scores // (batch * heads * key.size(2)))
        row_codes = _codes(batch * heads * queries, seed[0]).view(batch, heads, queries, 1)
        key_codes = _codes(key.size(2), seed[1])
        for start in range(0, queries, step):
            rows = slice(start, start + step)
            keys = slice(rows.stop if causal else None)
            scores = (query[:, :, rows] * problem.scale) @ key[:, :, keys].mT
            if causal:
                future = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(start + 1)
                scores.masked_fill_(future, -torch.inf)
            if problem.hidden is not None:
                scores.masked_fill_(problem.hidden[:, :, rows], -torch.inf)
            kept: Tensor | float = 1.0
            if problem.dropout_p:
                kept = _dropout(row_codes[:, :, rows] ^ key_codes[keys], problem.dropout_p)
            yield rows, keys, scores, kept


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.float().contiguous() for tensor in swap_heads_and_tokens(*tensors)]


# Dropout hashes each score's position with the seed. A generator would need the seed on the host.
def _dropout(codes: Tensor, probability: float) -> Tensor:
    threshold = min(round(probability * 2**32), 2**32 - 1) - 2**31
    return _hash_(codes).ge_(threshold).float().div_(1 - probability)


def _codes(count: int, seed: Tensor) -> Tensor:
    positions = torch.arange(count, dtype=torch.int32, device=seed.device)
    return _hash_(_hash_(positions).add_(seed.int()))


def _hash_(bits: Tensor) -> Tensor:
    """Two xorshift-multiply rounds on int32, with the constants of MurmurHash3's finaliser."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        unsigned_shift = (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)
        bits.bitwise_xor_(unsigned_shift).mul_(multiplier - 2**32)
    return bits
