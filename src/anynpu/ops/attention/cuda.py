"""The cuda engine's choice of kernels.

The forward pass is ours. Sequences with few queries and those with many get a launch each. What is
launched never depends on the lengths of paged or padded keys, so an update to those neither
compiles nor changes a graph's nodes. The backward pass is cuDNN's or flash attention's wherever
those can do it.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend

from anynpu.engines.cuda import constants, gpu
from anynpu.native import core
from anynpu.ops.attention import decode, hopper, items, reference, triton
from anynpu.ops.attention.description import Attention, Backward, Gradients
from anynpu.ops.attention.launch import submit_as_task
from anynpu.ops.attention.spans import Span, spans_of, suits_pytorch
from anynpu.ops.attention.triton import backward as triton_backward
from anynpu.ops.attention.triton.merge import merge_parts  # noqa: F401

# Each `launch` in turn is offered the work, until one takes it.
_KERNELS = (hopper, triton)
# The others have too little shared memory for flash attention's backward pass on heads above 192.
_TAKE_LARGEST_HEADS = ((8, 0), (9, 0))

accepts = triton.accepts


def submit(call: Attention) -> None:
    submit_as_task(attend, call)


def attend(call: Attention) -> None:
    if call.memo is None:
        call = call._replace(memo={})
    if call.block_table is not None and call.block_table.stride(1) != 1:
        call = call._replace(block_table=call.block_table.contiguous())
    if decode.launch(call):
        return
    sequences, lengths = items.Sequences.of(call), items.key_lengths_of(call)
    for sizes in items.by_size(sequences):
        # Larger tiles come first. So if none fits this GPU, `out`, which may be `query`, is intact.
        if not any(kernel.launch(call, sequences, sizes, lengths) for kernel in _KERNELS):
            return reference.attend(call)


def backward(call: Attention, given: Backward) -> Gradients:
    if not triton_backward.accepts(call):
        return reference.backward(call, given)
    spans = spans_of(call)
    if suits_pytorch(call, spans) and _is_plain(call, given):
        distinct = spans if call.packed else spans[:1]
        is_causal = not all(span.is_full for span in distinct)
        if not call.packed and _suits_cudnn(call, spans[0], is_causal):
            return _cudnn(call, given, is_causal)
        if _suits_flash(call, distinct, is_causal):
            return _flash(call, given, distinct, is_causal)
    return triton_backward.differentiate(call, given, spans)


def _is_plain(call: Attention, given: Backward) -> bool:
    """Those kernels read whole vectors from the rows, and check little."""

    def is_aligned(tensor: Tensor) -> bool:
        *outer, inner = tensor.stride()
        steps = (*outer, tensor.size(3))
        return inner == 1 and all(s and s % 8 == 0 for s in steps) and tensor.data_ptr() % 16 == 0

    return (
        call.hidden is None
        and call.query.dtype != torch.float32
        and call.query.size(3) == call.out.size(3)
        and all(map(is_aligned, (*call.inputs, given.grad, call.out)))
    )


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _suits_cudnn(call: Attention, span: Span, is_causal: bool) -> bool:
    """Whether `scaled_dot_product_attention` would choose it, which the user can steer."""
    size = call.query.size(3)
    is_square = span.highest == 0 and span.queries == span.keys
    if (is_causal and not is_square) or size > 128 or min(span.queries, span.keys) < 2:
        return False
    query, key, value = _heads_first(*call.inputs)
    is_grouped = query.size(1) != key.size(1)
    # The choice raises if the user has left it no kernel, so ask about this one first.
    return (
        can_use_cudnn_attention(SDPAParams(query, key, value, None, 0.0, is_causal, is_grouped))
        and torch._fused_sdp_choice(query, key, value, is_causal=is_causal, enable_gqa=is_grouped)
        == SDPBackend.CUDNN_ATTENTION.value
    )


def _cudnn(call: Attention, given: Backward, is_causal: bool) -> Gradients:
    no_seed = given.lse.new_empty((), dtype=torch.int64)
    gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default(
        *_heads_first(given.grad, *call.inputs, call.out),
        given.lse.view(*given.lse.shape, 1),
        *(no_seed, no_seed, None, None, None, call.query.size(1), call.key.size(1)),
        dropout_p=0.0,
        is_causal=is_causal,
        scale=call.scale,
    )
    return _heads_first(*gradients)


def _suits_flash(call: Attention, spans: tuple[Span, ...], is_causal: bool) -> bool:
    """Its causal mask starts from the bottom right."""
    capability = gpu.of(call.query.device).capability
    return (
        call.query.size(3) <= (256 if capability in _TAKE_LARGEST_HEADS else 192)
        and spans[-1].first_key + spans[-1].keys == call.key.size(1)
        and all(span.queries and span.keys for span in spans)
        and not (is_causal and any(span.highest != span.keys - span.queries for span in spans))
    )


def _flash(call: Attention, given: Backward, spans: tuple[Span, ...], is_causal: bool) -> Gradients:
    inputs = call.inputs
    tensors, starts = [given.grad, *inputs, call.out, given.lse], [None, None]
    if call.packed:
        table = _starts(spans, call.query.device)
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
        scale=call.scale,
    )
    return [grad.reshape(each.shape) for grad, each in zip(gradients, inputs, strict=True)]


@functools.lru_cache(64)
def _starts(spans: tuple[Span, ...], device: torch.device) -> Tensor:
    lengths = np.array([(0, 0), *((span.queries, span.keys) for span in spans)]).T
    return constants.upload(np.ascontiguousarray(lengths.cumsum(1), np.int32), device)
