"""Decode steps of transformers' own models, with random weights and a static cache."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.llama import Step, Transform

CONTEXT = 1024
_PERIOD = 4_000_037  # of the weights' numbers: a prime


@dataclass(frozen=True)
class Model:
    name: str
    kind: str  # transformers' `model_type`
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    vocabulary: int
    others: dict[str, Any] = field(default_factory=dict, hash=False)

    def build(self, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
        import transformers

        config = transformers.AutoConfig.for_model(
            self.kind,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            intermediate_size=self.mlp_width,
            vocab_size=self.vocabulary,
            **self.others,
        )
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.eval().requires_grad_(False)
        # The same on every device, and quicker than drawing billions of numbers on the CPU.
        numbers = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)) * 0.02
        numbers = numbers.to(device, dtype)
        for position, (name, parameter) in enumerate(model.named_parameters()):
            repeated = numbers.roll(position * 1009).repeat(-(-parameter.numel() // _PERIOD))
            parameter.copy_(repeated[: parameter.numel()].view_as(parameter) + ("norm" in name))
        return model

    def bytes_of_a_step(self, batch: int) -> int:
        """Of the matrices and the KV cache that a dense model reads, in 16 bits."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size * self.width
        cache = 2 * batch * CONTEXT * self.kv_heads * self.head_size
        layer = attention + 3 * self.width * self.mlp_width + cache
        return 2 * (self.layers * layer + self.vocabulary * self.width)


_TIED = {"tie_word_embeddings": True}
LLAMA_1B = Model("Llama 3.2 1B", "llama", 16, 2048, 32, 8, 64, 8192, 128256, _TIED)
LLAMA_8B = Model("Llama 3.1 8B", "llama", 32, 4096, 32, 8, 128, 14336, 128256)
QWEN3_1_7B = Model("Qwen3 1.7B", "qwen3", 28, 2048, 16, 8, 128, 6144, 151936, _TIED)
QWEN2_7B = Model("Qwen2 7B", "qwen2", 28, 3584, 28, 4, 128, 18944, 152064)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_30B_A3B = Model("Qwen3 30B-A3B", "qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151936, _EXPERTS)


@torch.no_grad()
def decode_step(
    model: nn.Module, batch: int, context: int = CONTEXT, transform: Transform | None = None
) -> Step:
    """Each call gives the logits of the token that fills the cache."""
    import transformers

    device, vocabulary = model.device, model.config.vocab_size
    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    prompt = torch.randint(vocabulary, (batch, context - 1)).to(device)
    model(input_ids=prompt, past_key_values=cache, logits_to_keep=1)
    token = torch.randint(vocabulary, (batch, 1)).to(device)
    lengths = [layer.cumulative_length for layer in cache.layers]
    starts = [each.clone() for each in lengths]
    forward = transform(model) if transform else model

    @torch.no_grad()
    def step() -> Tensor:
        torch._foreach_copy_(lengths, starts)  # one kernel rewinds every layer
        return forward(input_ids=token, past_key_values=cache).logits

    return step
