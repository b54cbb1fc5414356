"""A Llama-shaped transformer in plain PyTorch, with a static KV cache, and its two steps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Step = Callable[[], Tensor]
Transform = Callable[[nn.Module], Callable[..., Tensor]]
# A layer's keys and values, each (batch, kv_heads, context, head_size).
LayerCache = tuple[Tensor, Tensor]
# Stands in for a cache and its attention: takes the new queries, keys and values.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    context: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def __str__(self) -> str:
        return f"Llama {self.layers} x {self.width}"


TINY = Shape(1, 32, heads=2, kv_heads=1, mlp_width=64, vocabulary=128, context=16)
SMALL = Shape(4, 256, heads=4, kv_heads=2, mlp_width=768, vocabulary=4096, context=256)
MEDIUM = Shape(4, 1024, heads=16, kv_heads=4, mlp_width=4096, vocabulary=32000, context=1024)
LLAMA_3_2_1B = Shape(
    16, 2048, heads=32, kv_heads=8, mlp_width=8192, vocabulary=128256, context=2048
)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.qkv = nn.Linear(shape.width, sum(self.heads) * shape.head_size, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(
        self,
        x: Tensor,
        rotation: tuple[Tensor, Tensor],
        positions: Tensor,
        mask: Tensor | None,
        cache: LayerCache | Attend | None,
    ) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (sum(self.heads), -1)).transpose(1, 2)
        query, key, value = heads.split(self.heads, dim=1)
        query, key = rotate(query, *rotation), rotate(key, *rotation)
        if callable(cache):
            return self.out(cache(query, key, value))
        if cache is not None:
            key = cache[0].index_copy_(2, positions, key)
            value = cache[1].index_copy_(2, positions, value)
        mixed = F.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, is_causal=mask is None, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.attention = Attention(shape)
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.gate_and_up = nn.Linear(shape.width, 2 * shape.mlp_width, bias=False)
        self.down = nn.Linear(shape.mlp_width, shape.width, bias=False)

    def forward(self, x: Tensor, *attention_arguments: object) -> Tensor:
        x = x + self.attention(self.attention_norm(x), *attention_arguments)
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)  # also the output layer
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        slots = torch.arange(shape.context)
        frequencies = 500_000 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
        angles = torch.outer(slots, frequencies).repeat(1, 2)
        self.register_buffer("slots", slots)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def new_cache(self, batch: int) -> list[LayerCache]:
        size = (batch, self.shape.kv_heads, self.shape.context, self.shape.head_size)
        cache = [(self.cos.new_zeros(size), self.cos.new_zeros(size)) for _ in self.blocks]
        for keys, values in cache:  # or reduce-overhead would not capture writes to them
            torch._dynamo.mark_static_address(keys)
            torch._dynamo.mark_static_address(values)
        return cache

    def forward(
        self, tokens: Tensor, positions: Tensor, cache: list[LayerCache | Attend] | None = None
    ) -> Tensor:
        """The logits of `tokens` (batch, length), which stand at `positions` (length,).

        With a cache no shape depends on the positions, so one graph serves every decode step.
        """
        rotation = self.cos[positions], self.sin[positions]
        mask = None if cache is None else self.slots <= positions[:, None]
        x = self.embedding(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, rotation, positions, mask, None if cache is None else cache[layer])
        return F.linear(self.norm(x), self.embedding.weight)


def decode_step(
    shape: Shape,
    device: torch.device,
    dtype: torch.dtype,
    batch: int = 1,
    transform: Transform | None = None,
) -> Step:
    """Returns a function that computes the next token's logits, halfway through the context.

    Weights and tokens are drawn on the CPU, so that one seed gives every device the same ones.
    """
    return decode_step_of(Llama(shape).requires_grad_(False).to(device, dtype), batch, transform)


def decode_step_of(model: Llama, batch: int = 1, transform: Transform | None = None) -> Step:
    shape, device = model.shape, model.cos.device
    cache = model.new_cache(batch)
    prompt = torch.randint(shape.vocabulary, (batch, shape.context // 2)).to(device)
    model(prompt, torch.arange(prompt.shape[1], device=device), cache)
    token = torch.randint(shape.vocabulary, (batch, 1)).to(device)
    position = torch.tensor([prompt.shape[1]], device=device)
    forward = transform(model) if transform else model
    return torch.no_grad()(lambda: forward(token, position, cache))


def training_step(
    shape: Shape,
    device: torch.device,
    dtype: torch.dtype,
    batch: int,
    transform: Transform | None = None,
) -> Step:
    """Returns a function that runs forward, backward and AdamW, and gives back the logits."""
    model = Llama(shape).to(device, dtype)
    # Explicitly fused, because PyTorch's default depends on the name of the device.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens, labels = torch.randint(shape.vocabulary, (2, batch, shape.context)).to(device)
    positions = torch.arange(shape.context, device=device)
    forward = transform(model) if transform else model

    def step() -> Tensor:
        logits = forward(tokens, positions)
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits.detach()

    return step
