"""The cuda engine's kernels.

The forward pass is ours, since no kernel of PyTorch's keeps a row's maximum. The backward pass is
cuDNN's or flash attention's wherever those can do it.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend

from anynpu.engines.cuda import constants
from anynpu.native import core
from anynpu.ops.attention.training import blockwise
from anynpu.ops.attention.training.problem import Backward, Forward, Gradients, Problem, Span
from anynpu.ops.cuda import attention

# The others have too little shared memory for flash attention's backward pass on heads above 192.
_TAKE_LARGEST_HEADS = ((8, 0), (9, 0))


def forward(problem: Problem, results: Forward) -> None:
    (attention if attention.accepts(problem) else blockwise).forward(problem, results)


def backward(problem: Problem, given: Backward) -> Gradients:
    if not attention.accepts(problem):
        return blockwise.backward(problem, given)
    if _is_plain(problem, given):
        spans = problem.spans if problem.is_packed else problem.spans[:1]
        is_causal = not all(span.is_full for span in spans)
        if not problem.is_packed and _suits_cudnn(problem, is_causal):
            return _cudnn(problem, given, is_causal)
        if _suits_flash(problem, spans, is_causal):
            return _flash(problem, given, spans, is_causal)
    return attention.backward(problem, given)


def _is_plain(problem: Problem, given: Backward) -> bool:
    """Those kernels read whole vectors from the rows, and check little."""

    def is_aligned(tensor: Tensor) -> bool:
        *outer, inner = tensor.stride()
        steps = (*outer, tensor.size(3))
        return inner == 1 and all(s and s % 8 == 0 for s in steps) and tensor.data_ptr() % 16 == 0

    return (
        problem.suits_pytorch
        and problem.call.hidden is None
        and problem.query.dtype != torch.float32
        and problem.query.size(3) == problem.value.size(3)
        and all(map(is_aligned, (problem.query, problem.key, problem.value, given.grad, given.out)))
    )


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _suits_cudnn(problem: Problem, is_causal: bool) -> bool:
    """Whether `scaled_dot_product_attention` would choose it, which the user can steer."""
    span, size = problem.spans[0], problem.query.size(3)
    is_square = span.highest == 0 and span.queries == span.keys
    if (is_causal and not is_square) or size > 128 or min(span.queries, span.keys) < 2:
        return False
    query, key, value = _heads_first(problem.query, problem.key, problem.value)
    is_grouped = query.size(1) != key.size(1)
    # The choice raises if the user has left it no kernel, so ask about this one first.
    return (
        can_use_cudnn_attention(SDPAParams(query, key, value, None, 0.0, is_causal, is_grouped))
        and torch._fused_sdp_choice(query, key, value, is_causal=is_causal, enable_gqa=is_grouped)
        == SDPBackend.CUDNN_ATTENTION.value
    )


def _cudnn(problem: Problem, given: Backward, is_causal: bool) -> Gradients:
    no_seed = given.lse.new_empty((), dtype=torch.int64)
    gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *_heads_first(given.grad, problem.query, problem.key, problem.value, given.out),
        given.lse.view(*given.lse.shape, 1),
        *(no_seed, no_seed, None, None, None, problem.query.size(1), problem.key.size(1)),
        dropout_p=0.0,
        is_causal=is_causal,
        scale=problem.call.scale,
    )
    return _heads_first(*gradients)


def _suits_flash(problem: Problem, spans: tuple[Span, ...], is_causal: bool) -> bool:
    """Its causal mask starts from the bottom right."""
    capability = torch.cuda.get_device_capability(problem.query.device)
    return (
        problem.query.size(3) <= (256 if capability in _TAKE_LARGEST_HEADS else 192)
        and spans[-1].first_key + spans[-1].keys == problem.key.size(1)
        and all(span.queries and span.keys for span in spans)
        and not (is_causal and any(span.highest != span.keys - span.queries for span in spans))
    )


def _flash(
    problem: Problem, given: Backward, spans: tuple[Span, ...], is_causal: bool
) -> Gradients:
    inputs = (problem.query, problem.key, problem.value)
    tensors, starts = [given.grad, *inputs, given.out, given.lse], [None, None]
    if problem.is_packed:
        table = _starts(spans, problem.query.device)
        core.keep_for_kernels(table)
        tensors, starts = [each[0] for each in tensors], list(table)
    no_seed = given.lse.new_zeros(2, dtype=torch.int64).view(torch.uint64)
    gradients = torch.ops.aten._flash_attention_backward.default(
        *tensors,
        *starts,
        max_q=max(span.queries for span in spans),
        max_k=max(span.keys for span in spans),
        dropout_p=0.0,
        is_causal=is_causal,
        rng_state=no_seed,
        unused=no_seed.new_empty(()),
        scale=problem.call.scale,
    )
    return [grad.reshape(each.shape) for grad, each in zip(gradients, inputs, strict=True)]


@functools.lru_cache(64)
def _starts(spans: tuple[Span, ...], device: torch.device) -> Tensor:
    lengths = np.array([(0, 0), *((span.queries, span.keys) for span in spans)]).T
    return constants.upload(np.ascontiguousarray(lengths.cumsum(1), np.int32), device)
