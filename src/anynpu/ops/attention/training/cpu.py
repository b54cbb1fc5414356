"""PyTorch's fused attention on the CPU. It has no dropout."""

import torch
from torch import Tensor

from anynpu.ops.attention.training.problem import (
    TOP_LEFT,
    Gradients,
    Problem,
    Result,
    additive_mask,
    swap_heads_and_tokens,
)


class CpuFlash:
    def forward(self, problem: Problem, seed: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *swap_heads_and_tokens(problem.query, problem.key, problem.value),
            is_causal=problem.causality == TOP_LEFT,
            attn_mask=additive_mask(problem),
            scale=problem.scale,
        )
        return out.transpose(1, 2), lse

    def backward(self, problem: Problem, result: Result, grad: Tensor) -> Gradients:
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *swap_heads_and_tokens(grad, problem.query, problem.key, problem.value, result.out),
            result.lse,
            dropout_p=0.0,
            is_causal=problem.causality == TOP_LEFT,
            attn_mask=additive_mask(problem),
            scale=problem.scale,
        )
        query, key, value = swap_heads_and_tokens(*gradients)
        return query, key, value
