"""A Llama decode step as serving engines write it for Ascend cards: with torch_npu's operators."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_npu
from benchmarks.paged import BLOCK_SIZE
from benchmarks.unmodified import CONTEXT, Model

_EPSILON = 1e-5


def _random(*sizes: int, scale: float = 1) -> Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16, device="npu").mul_(scale)


def _quantized_linear(weight: Tensor, scale: Tensor, x: Tensor) -> Tensor:
    values, row_scale = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(
        values, weight.T, scale, pertoken_scale=row_scale, output_dtype=x.dtype
    )


class Decoder:
    """Random weights, and a paged cache of `context` keys. With `quantized` its layers are W8A8."""

    def __init__(
        self, model: Model, batch: int, context: int = CONTEXT, quantized: bool = False
    ) -> None:
        self.model, self.batch, self.context, self._quantized = model, batch, context, quantized
        self.embedding = _random(model.vocabulary, model.width, scale=0.02)
        self.tokens = torch.randint(model.vocabulary, (batch,)).npu()
        self.positions = torch.full((batch,), context - 1).npu()
        self.table = (
            torch.randperm(batch * math.ceil(context / BLOCK_SIZE)).view(batch, -1).int().npu()
        )
        self.slots = self.table[:, -1] * BLOCK_SIZE + (context - 1) % BLOCK_SIZE
        angles = torch.outer(
            torch.arange(context), 1e4 ** -torch.linspace(0, 1, model.head_size // 2)
        )
        self.rotations = torch.cat([angles.cos(), angles.sin()], 1).bfloat16().npu()
        self.norm = 1 + _random(model.width, scale=0.1)
        self.layers = [self._layer() for _ in range(model.layers)]

    def _linear(self, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
        weight = _random(outputs, inputs, scale=0.02)
        if not self._quantized:
            return functools.partial(F.linear, weight=weight)
        return functools.partial(_quantized_linear, *torch_npu.npu_dynamic_quant(weight))

    def _layer(self) -> dict:
        model, size = self.model, self.model.head_size
        pools = _random(2, self.table.numel(), BLOCK_SIZE, model.kv_heads, size)
        return {
            "norms": 1 + _random(2, model.width, scale=0.1),
            "pools": pools,
            "qkv": self._linear(model.width, (model.heads + 2 * model.kv_heads) * size),
            "out": self._linear(model.heads * size, model.width),
            "gate_and_up": self._linear(model.width, 2 * model.mlp_width),
            "down": self._linear(model.mlp_width, model.width),
        }

    def attend(self, query: Tensor, pools: Tensor, lengths: list[int], out: list[Tensor]) -> None:
        torch_npu.npu_fused_infer_attention_score.out(
            query,
            *pools.flatten(3),
            input_layout="TND",
            num_heads=self.model.heads,
            num_key_value_heads=self.model.kv_heads,
            scale=self.model.head_size**-0.5,
            block_table=self.table,
            block_size=BLOCK_SIZE,
            actual_seq_lengths=list(range(1, self.batch + 1)),
            actual_seq_lengths_kv=lengths,
            out=out,
        )

    def __call__(
        self, lengths: list[int], issue: Callable[..., object] = lambda call: call()
    ) -> Tensor:
        """The logits. `issue` gets each layer's attention, as a function that takes `lengths`."""
        model, size = self.model, self.model.head_size
        residual, x = F.embedding(self.tokens, self.embedding), None
        for layer in self.layers:
            first, second = layer["norms"]
            if x is None:
                x = torch_npu.npu_rms_norm(residual, first, _EPSILON)[0]
            else:
                x, _, residual = torch_npu.npu_add_rms_norm(x, residual, first, _EPSILON)
            widths = [heads * size for heads in (model.heads, model.kv_heads, model.kv_heads)]
            query, key, value = layer["qkv"](x).split(widths, 1)
            query, key = query.contiguous(), key.contiguous()
            torch_npu._npu_rotary_embedding(self.positions, query, key, size, self.rotations, True)
            query, key, value = (each.unflatten(1, (-1, size)) for each in (query, key, value))
            torch_npu._npu_reshape_and_cache(key, value, *layer["pools"], self.slots)
            out = [torch.empty_like(query), query.new_empty(1)]
            issue(functools.partial(self.attend, query, layer["pools"], lengths=lengths, out=out))
            x = layer["out"](out[0].flatten(1))
            x, _, residual = torch_npu.npu_add_rms_norm(x, residual, second, _EPSILON)
            x = layer["down"](torch_npu.npu_swiglu(layer["gate_and_up"](x)))
        x = torch_npu.npu_add_rms_norm(x, residual, self.norm, _EPSILON)[0]
        return F.linear(x, self.embedding)
