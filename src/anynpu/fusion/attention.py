"""Gives attention of one query to our own kernels, which share out a long context evenly."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anynpu import engines
from anynpu.fusion.contract import Kernel
from anynpu.fusion.tape import Tape
from anynpu.fusion.views import View
from anynpu.fusion.work import Fused, Launch
from anynpu.ops.attention.inference import launch as inference
from anynpu.ops.attention.inference.description import Attention

_CUDNN = "_scaled_dot_product_cudnn_attention"
_KINDS = (
    _CUDNN,
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
)


@dataclass(frozen=True)
class DecodeRecipe:
    """Its tensors are those of `scaled_dot_product_attention`: query, key, value, bias and out."""

    scale: float

    def build(self) -> Kernel:
        return Kernel(lambda _, tensors: inference.launch(self.describe(tensors)))

    def describe(self, tensors: list[Tensor]) -> Attention:
        query, key, value, *bias, out = tensors
        (batch, heads), keys = query.shape[:2], key.size(2)
        return Attention(
            out.transpose(1, 2),
            None,
            query.transpose(1, 2),
            key.transpose(1, 2).unsqueeze(3),
            value.transpose(1, 2).unsqueeze(3),
            self.scale,
            packed=False,
            query_lengths=(1,) * batch,
            key_lengths=(keys,) * batch,
            key_limit=keys,
            bias=bias[0].expand(batch, heads, 1, keys) if bias else None,
        )


def decode_of(launch: Launch, tape: Tape) -> Fused | None:
    given = launch.arguments
    if launch.kind not in _KINDS or given["dropout_p"] or given["is_causal"]:
        return None
    query, key, value = (given[name] for name in ("query", "key", "value"))
    bias = given.get("attn_bias") or given.get("attn_mask")
    out, *others = launch.writes
    is_decode = (
        query.sizes[2] == 1
        and key.sizes[:3] == value.sizes[:3]
        and key.sizes[0] == query.sizes[0]
        and query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and all(each.numel and each.dtype == query.dtype for each in launch.reads)
    )
    if not is_decode or not all(_is_unused(each, launch, tape) for each in others):
        return None
    # With a head for each processor there is nothing to share out, and cuDNN's kernel is faster.
    heads = key.sizes[0] * key.sizes[1]
    if launch.kind == _CUDNN and heads >= engines.current().describe(tape.device).processors:
        return None
    scale = given["scale"]
    return Fused(
        stream=launch.stream,
        reads=[query, key, value, *([bias] if bias else [])],
        writes=[out],
        members=[launch],
        recipe=DecodeRecipe(query.sizes[3] ** -0.5 if scale is None else scale),
        ending="attention is a kernel of its own",
    )


def _is_unused(view: View, launch: Launch, tape: Tape) -> bool:
    return not view.numel or tape.users.get(view.transient) == [launch]
