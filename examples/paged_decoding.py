"""Greedy decoding of a transformers model from one graph, the way a serving engine does it.

Sequences of different lengths lie end to end, with no padding, and keep their keys and values in
a paged cache. The prompts are read eagerly. Every later token comes from a replay of one captured
step, which also picks the next tokens and advances the positions, so the host never waits for one.
All that it tells the graph is how long each sequence has become.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
import transformers
from torch import Tensor, nn

import anynpu
import torch_npu

BLOCK_SIZE = 128
PLAIN_RMS_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


class UnsupportedModel(ValueError):
    pass


class PagedCache:
    """Each layer's pools of keys and values, and the table of which blocks a sequence owns."""

    def __init__(self, sequences: int, capacity: int) -> None:
        self.blocks = sequences * math.ceil(capacity / BLOCK_SIZE)
        # Dealt out in turn, so no sequence's blocks are neighbours.
        table = torch.arange(self.blocks, dtype=torch.int32).view(-1, sequences).T
        self.block_table = table.contiguous().npu()
        # By sequence and position: the row of the pools that holds that token.
        self.slots = (table.unsqueeze(-1) * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten(1).npu()
        self._pools: dict[nn.Module, list[Tensor]] = {}

    def write(self, layer: nn.Module, key: Tensor, value: Tensor, slots: Tensor) -> list[Tensor]:
        """Stores (tokens, heads, head size). Returns the pools as (blocks, block size, width)."""
        if layer not in self._pools:
            shape = (self.blocks, BLOCK_SIZE)
            self._pools[layer] = [each.new_empty(shape + each.shape[1:]) for each in (key, value)]
        torch_npu._npu_reshape_and_cache(key, value, *self._pools[layer], slots)
        return [pool.flatten(2) for pool in self._pools[layer]]


def paged_attention(layer, query, key, value, _mask, *, scaling=None, paged, **options):
    """Stands in for each layer's attention. Tensors come as (1, heads, tokens, head size)."""
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise UnsupportedModel(f"its attention takes {name}")
    cache, slots, arguments = paged
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    window = options.get("sliding_window")
    out, _ = torch_npu.npu_fused_infer_attention_score(
        query,
        *cache.write(layer, key, value, slots),
        input_layout="TND",
        num_heads=query.size(1),
        num_key_value_heads=key.size(1),
        scale=scaling or query.size(2) ** -0.5,
        block_table=cache.block_table,
        block_size=BLOCK_SIZE,
        **({"sparse_mode": 4, "pre_tokens": window - 1} if window else {"sparse_mode": 3}),
        next_tokens=0,
        **arguments,
    )
    return out.unsqueeze(0), None


transformers.AttentionInterface.register("npu_paged", paged_attention)


class Decoder:
    """Takes over `model`, for `sequences` at a time of up to `capacity` tokens each."""

    @torch.no_grad()
    def __init__(self, model: transformers.PreTrainedModel, sequences: int, capacity: int) -> None:
        check_architecture(model)
        self.model = model.npu()
        self.model.set_attn_implementation("npu_paged")
        use_faster_kernels(self.model)
        self.cache = PagedCache(sequences, capacity)
        # The causal modes take this mask, whatever the lengths are.
        self.template = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
        # The graph's state: every token so far, and where each sequence's newest one stands.
        self.text = torch.zeros(sequences, capacity, dtype=torch.int64, device="npu")
        self.newest = torch.zeros(sequences, 1, dtype=torch.int64, device="npu")

        self._decode()  # makes the pools and loads the kernels
        self.graph = torch.npu.NPUGraph()
        try:
            with torch.npu.graph(self.graph, auto_dispatch_capture=True):
                self._decode()
        except RuntimeError as error:
            if "not permitted" not in str(error):  # as reading a value on the host is
                raise
            raise UnsupportedModel(f"its decode step cannot be captured ({error})") from error

    def fuse(self) -> None:
        """Turns the step into fewer and faster kernels. Its attention stays updatable."""
        self.graph.super_kernel_optimize({"early_start": 1})

    @torch.no_grad()
    def generate(self, prompts: Sequence[Sequence[int]], tokens: int) -> list[list[int]]:
        """The next `tokens` tokens of each prompt."""
        lengths = [len(prompt) for prompt in prompts]
        sequences, capacity = self.text.shape
        if len(prompts) != sequences or not all(0 < each <= capacity - tokens for each in lengths):
            raise ValueError(
                f"There is room for {sequences} prompts of 1 to {capacity - tokens} tokens, but "
                f"their lengths are {lengths}."
            )
        self._read(prompts, lengths)
        for step in range(1, tokens):
            self.step([each + step for each in lengths])
        return [row[at : at + tokens] for row, at in zip(self.text.tolist(), lengths, strict=True)]

    def step(self, lengths: list[int]) -> None:
        """Appends a token to each sequence. `lengths` count those that it has now."""
        updates = self.graph.graph_dispatch_mode.update_stream
        updates.wait_stream(torch.npu.current_stream())  # orders the streams, not the host
        self.graph.replay()  # runs up to the first attention, and waits there
        self.graph.update([{"actual_seq_lengths_kv": lengths}])

    def _read(self, prompts: Sequence[Sequence[int]], lengths: list[int]) -> None:
        packed = [
            (token, sequence, position)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        tokens, sequences, positions = torch.tensor(packed, device="npu").T
        last = torch.tensor(lengths, device="npu").cumsum(0) - 1
        self.newest.copy_(positions[last, None])
        self._advance(tokens, positions, self.cache.slots[sequences, positions], lengths, last)

    def _decode(self) -> None:
        tokens, slots = self.text.gather(1, self.newest), self.cache.slots.gather(1, self.newest)
        self._advance(tokens, self.newest, slots, [1] * len(tokens))

    def _advance(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, counts: list[int], last=0
    ) -> None:
        """Reads `counts` tokens of each sequence, and appends the best one to follow each."""
        arguments = {
            "actual_seq_lengths": list(itertools.accumulate(counts)),
            "actual_seq_lengths_kv": counts,  # `update` replaces this one
            "atten_mask": self.template,
        }
        logits = self.model(
            input_ids=tokens.view(1, -1),
            position_ids=positions.view(1, -1),
            logits_to_keep=last,  # 0 keeps them all
            use_cache=False,
            paged=(self.cache, slots.view(-1), arguments),
        ).logits[0]
        self.newest += 1
        self.text.scatter_(1, self.newest, logits.argmax(-1, keepdim=True))


def check_architecture(model: transformers.PreTrainedModel) -> None:
    if not model.is_backend_compatible():
        raise UnsupportedModel("it does not take its attention from AttentionInterface")
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise UnsupportedModel(f"it has layers of type {', '.join(sorted(others))}")


def use_faster_kernels(model: nn.Module) -> None:
    """Optional. With no Python left in a step, its time is that of its kernels."""
    for module in model.modules():
        if type(module).__name__ in PLAIN_RMS_NORMS:  # one kernel on a GPU, in place of six
            module.forward = functools.partial(
                nn.functional.rms_norm,
                normalized_shape=module.weight.shape,
                weight=module.weight,
                eps=module.variance_epsilon,
            )
        elif type(module) is nn.Linear and onednn_multiplies(module.weight.dtype):
            module.forward = functools.partial(onednn_linear, module)  # most of a step on a CPU


def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Half precision takes instructions that many processors lack."""
    if anynpu.engine_name() != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    return dtype == torch.float32


def onednn_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
