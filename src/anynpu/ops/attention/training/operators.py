"""Attention as differentiable operators on the engine. problem.py describes the arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anynpu.ops.attention.training.blockwise import Blockwise
from anynpu.ops.attention.training.cpu import CpuFlash
from anynpu.ops.attention.training.cuda import Flash, MemoryEfficient
from anynpu.ops.attention.training.pieces import InPieces
from anynpu.ops.attention.training.problem import ALIGNMENT, Gradients, Problem, Result
from anynpu.ops.registry import engine_kernel


def _choose_kernel(problem: Problem) -> Flash | InPieces:
    """Depends on nothing that can change between the forward and the backward pass."""
    on_gpu = problem.query.is_cuda
    # Fused kernels may scale after they mask, which only a positive scale survives.
    if problem.scale > 0:
        if on_gpu and Flash.accepts(problem):
            return Flash()
        if on_gpu and not problem.dropout_p and MemoryEfficient.accepts(problem):
            return InPieces(MemoryEfficient())
        if not on_gpu and not problem.dropout_p:
            return InPieces(CpuFlash())
    # A CPU's blocks should stay in its cache, and a GPU's should outlast their launches.
    return InPieces(Blockwise(block_scores=2**25 if on_gpu else 2**18))


def _aligned(*tensors: Tensor) -> list[Tensor]:
    """Fused kernels read whole vectors from the rows, and check little."""

    def is_aligned(tensor: Tensor) -> bool:
        *outer, inner = tensor.stride()
        strides_fit = inner == 1 and all(step and step % ALIGNMENT == 0 for step in outer)
        return strides_fit and tensor.data_ptr() % 16 == 0

    return [t if is_aligned(t) else t.clone(memory_format=torch.contiguous_format) for t in tensors]


def _attention_meta(query: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, queries, heads = query.shape[:3]
    lse = query.new_empty(batch, heads, queries, dtype=torch.float32)
    return query.new_empty(query.shape), lse, query.new_empty(2, dtype=torch.int64)


def _save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    gradients = attention_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *gradients, None, *(None for _ in ctx.options)


# With this tag and a `dropout_p` above 0, the core sets the engine's generator from the npu's.
@engine_kernel(
    meta=_attention_meta,
    backward=_differentiate,
    setup_context=_save_for_backward,
    tags=(torch.Tag.nondeterministic_seeded,),
)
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
    query, key, value = _aligned(query, key, value)
    problem = Problem(
        query, key, value, hidden, query_lengths, key_lengths, causality, scale, dropout_p
    )
    out, lse, seed = _choose_kernel(problem).forward(problem)
    return out.contiguous(), lse.contiguous(), seed


def _attention_backward_meta(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in arguments[4:7])


@engine_kernel(meta=_attention_backward_meta)
def attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Tensor | None,
    query_lengths: Sequence[int] | None,
    key_lengths: Sequence[int] | None,
    causality: str,
    scale: float,
    dropout_p: float,
) -> Gradients:
    grad, query, key, value = _aligned(grad.contiguous(), query, key, value)
    problem = Problem(
        query, key, value, hidden, query_lengths, key_lengths, causality, scale, dropout_p
    )
    query, key, value = _choose_kernel(problem).backward(problem, Result(out, lse, seed), grad)
    return query.contiguous(), key.contiguous(), value.contiguous()


@engine_kernel(meta=lambda lse, lengths: lse.new_empty(lse.numel()))
def sequence_major(lse: Tensor, lengths: Sequence[int]) -> Tensor:
    """Flattens (N, T) into one (N, length) block for each sequence, in one launch."""
    heads = lse.size(0)
    flat = lse.new_empty(lse.numel())
    lengths = [length for length in lengths if length]
    if lengths:
        blocks = flat.split([heads * length for length in lengths])
        torch.split_with_sizes_copy(lse, lengths, 1, out=[b.view(heads, -1) for b in blocks])
    return flat
