"""Seeded calls: each sequence's numbers are drawn first, and then laid out as a caller would.

Storage that belongs to no sequence holds NaN, or 127 if it is of integers.
"""

import math
import random
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch

import torch_npu

from . import oracle

PADDED = [
    *("BSH", "BSH_BNSD", "BSH_NBSD", "BSND", "BSND_BNSD", "BSND_NBSD"),
    *("BNSD", "BNSD_BSND", "BNSD_NBSD", "NSD"),
]
PACKED = ["TND", "TND_NTD", "NTD", "NTD_TND"]
NO_LIMIT = 2**31 - 1
V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
    "key_antiquant_scale": "dequant_scale_key",
    "key_antiquant_offset": "dequant_offset_key",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_scale": "dequant_scale_value",
    "value_antiquant_offset": "dequant_offset_value",
    "value_antiquant_mode": "value_quant_mode",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    "key_rope_antiquant_scale": "dequant_scale_key_rope",
}
# What one scale is shared by, and the mode that says so.
GRAINS = {
    "tensor": 0,
    "channel": 0,
    "token": 1,
    "head": 2,
    "token and head": 3,
    "slot": 4,
    "slot and head": 5,
}
TEMPLATE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@dataclass(frozen=True)
class Form:
    """Everything about a call but its lengths and its numbers."""

    layout: str = "TND"
    dtype: torch.dtype = torch.float16
    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    value_size: int | None = None
    rope: int = 0
    value_is_key: bool = False
    scale: float = 1.0  # times 1 / sqrt(size + rope)
    decode: bool = False  # a padded query with one row
    pool: int = 0  # its rank
    block: int = 16
    mode: int = 0
    mask: str | None = None  # "full" or "none"; by default, what the mode requires
    window: tuple[int, int] = (NO_LIMIT, NO_LIMIT)
    bias: bool = False
    sinks: bool = False
    prefix: tuple[int, int] | None = None  # its valid and stored lengths
    query_padding: int | None = None
    key_padding: int | None = None
    bits: int | None = None  # of integer keys and values
    grains: tuple[str, str] = ("channel", "channel")
    offsets: bool = False
    combined: bool = False  # both scales in `antiquant_scale`
    int8_query: bool = False  # v2's form if there is a rope, otherwise v1's
    int8_out: str | None = None  # "tensor" or "channel"
    out_offset: bool = False
    lse: bool = True
    v2: bool = False

    @property
    def packed(self):
        return self.layout in PACKED

    def __str__(self):
        changed = {name: each for name, each in vars(self).items() if each != getattr(Form, name)}
        words = [name if each is True else f"{name}={each}" for name, each in changed.items()]
        return ",".join(words).replace("torch.", "").replace(" ", "") or "default"


def arrange(tensor, layout):
    """From (B, S, N, D) or (T, N, D)."""
    if layout == "BSH":
        return tensor.flatten(2)
    if layout == "NSD":
        return tensor[0].transpose(0, 1).contiguous()
    axes = "TND" if "T" in layout else "BSND"
    return tensor.permute([axes.index(axis) for axis in layout]).contiguous()


def garbage(shape, dtype):
    return torch.full(shape, math.nan if dtype.is_floating_point else 127, dtype=dtype)


def inside_garbage(tensor):
    """The same numbers, as a view with gaps between its rows and between its planes."""
    shape = [*tensor.shape[:-2], tensor.size(-2) + 1, tensor.size(-1) + 16]
    return garbage(shape, tensor.dtype).to(tensor.device)[..., 1:, 16:].copy_(tensor)


def pack_int4(tensor):
    nibbles = (tensor.long() & 15).unflatten(-1, (-1, 8))
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def v2_keywords(keywords):
    return {V2_NAMES.get(name, name): each for name, each in keywords.items()}


class Call:
    """`arguments` has CPU tensors under v1's names. `sequences` has what they stand for."""

    def __init__(self, form, query_lengths, key_lengths, seed=0):
        self.form, self.query_lengths, self.key_lengths = form, query_lengths, key_lengths
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.batch = len(query_lengths)
        self.scale = form.scale / math.sqrt(form.size + form.rope)
        self.sinks = self.weight_scale = None
        self.out_scale, self.out_offset = 1.0, 0.0
        self.arguments = {
            "input_layout": form.layout,
            "num_heads": form.heads,
            "num_key_value_heads": form.kv_heads,
            "scale": self.scale,
            "softmax_lse_flag": form.lse,
        }
        self._place()
        queries, (keys, values) = self._queries(), self._keys_and_values()
        self.sequences = [
            oracle.Sequence(*each)
            for each in zip(queries, keys, values, self._masks(), self._biases(), strict=True)
        ]
        if form.sinks:
            self.arguments["learnable_sink"] = (2 * self._normal(form.heads)).bfloat16()
            self.sinks = self.arguments["learnable_sink"].double()
        if form.int8_out:
            self._quantise_output()

    @classmethod
    def ragged(cls, form, seed=0):
        """A small call in which there are fewer, as many and more queries than keys."""
        lengths = [(5, 37), (1, 16), (9, 9), (7, 3), (0, 4), (3, 0)]
        queries, keys = map(list, zip(*lengths[: 1 if form.layout == "NSD" else None], strict=True))
        return cls(form, [1] * len(keys) if form.decode else queries, keys, seed)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def _uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def _integers(self, bits, *shape):
        top = 2 ** (bits - 1)
        return torch.randint(-top, top, shape, generator=self.generator, dtype=torch.int8)

    # Where the sequences lie

    def _place(self):
        form, arguments = self.form, self.arguments
        queries, keys = self.query_lengths, self.key_lengths
        self.stored_queries = 1 if form.decode else max(queries) + 2 + (form.query_padding or 0)
        self.stored_keys = max(keys) + 2 + (form.key_padding or 0)
        self.query_starts = self._starts(queries, self.stored_queries, form.query_padding)
        self.key_starts = self._starts(keys, self.stored_keys, form.key_padding)
        self.spare_keys = self.random.choice([0, 3])  # after the last of a packed batch
        self.prefix = form.prefix[0] if form.prefix else 0
        arguments["actual_seq_lengths"] = list(accumulate(queries)) if form.packed else queries
        totals = form.packed and not form.pool
        arguments["actual_seq_lengths_kv"] = list(accumulate(keys) if totals else keys)
        for name, size in (("query", form.query_padding), ("kv", form.key_padding)):
            if size is not None:
                arguments[f"{name}_padding_size"] = torch.tensor([size])
        if form.pool:
            self._page()

    def _starts(self, lengths, stored, padding):
        return [0 if padding is None else stored - max(padding, 0) - each for each in lengths]

    def _page(self):
        """Shuffles the blocks. The last sequence begins with some of the first one's."""
        block = self.form.block
        counts = [-(-length // block) for length in self.key_lengths]
        self.blocks = sum(counts) + 2
        free = self.random.sample(range(self.blocks), self.blocks)
        table = torch.full((self.batch, max(counts) + 1), -1, dtype=torch.int32)
        for row, count in zip(table, counts, strict=True):
            row[:count] = torch.tensor([free.pop() for _ in range(count)])
        shared = self.random.randint(0, min(self.key_lengths[0], self.key_lengths[-1]) // block)
        table[-1, :shared] = table[0, :shared]
        self.shared_keys = shared * block
        self.arguments |= {"block_table": table, "block_size": block}

    def _for_each_key(self, draw, shareable=True):
        parts = [draw(length) for length in self.key_lengths]
        if self.form.pool and shareable:
            parts[-1][: self.shared_keys] = parts[0][: self.shared_keys]
        return parts

    def _pad(self, parts, stored, starts):
        whole = garbage((self.batch, stored, *parts[0].shape[1:]), parts[0].dtype)
        for row, part, start in zip(whole, parts, starts, strict=True):
            row[start : start + len(part)] = part
        return whole

    def _scatter(self, parts):
        """(blocks, block size, heads, size)"""
        block = self.form.block
        pool = garbage((self.blocks, block, *parts[0].shape[1:]), parts[0].dtype)
        for row, part in zip(self.arguments["block_table"], parts, strict=True):
            j = torch.arange(len(part))
            pool[row[j // block], j % block] = part
        return pool

    def _lay_queries(self, parts):
        layout = self.form.layout.split("_")[0]
        if self.form.packed:
            return arrange(torch.cat(parts), layout)
        return arrange(self._pad(parts, self.stored_queries, self.query_starts), layout)

    def _lay_keys(self, parts):
        form, layout = self.form, self.form.layout.split("_")[0]
        if form.pool == 5:
            pool = self._scatter(parts)
            run = min(32 // pool.itemsize, pool.size(3))
            return pool.unflatten(3, (-1, run)).permute(0, 2, 3, 1, 4).contiguous()
        if form.pool:
            return arrange(self._scatter(parts), "BSH" if form.pool == 3 else "BNSD")
        if form.packed:
            spare = garbage((self.spare_keys, *parts[0].shape[1:]), parts[0].dtype)
            return arrange(torch.cat([*parts, spare]), layout)
        return arrange(self._pad(parts, self.stored_keys, self.key_starts), layout)

    # The numbers. Each method fills in the arguments, and returns their float64 meaning.

    def _queries(self):
        form, arguments = self.form, self.arguments

        def draw(function, *shape):
            return [function(length, form.heads, *shape) for length in self.query_lengths]

        if form.int8_query:
            parts = draw(lambda *shape: self._integers(8, *shape), form.size)
        else:
            parts = [each.to(form.dtype) for each in draw(self._normal, form.size)]
        arguments["query"] = self._lay_queries(parts)
        real = [each.double() for each in parts]
        if form.rope:
            ropes = [self._rope(each) for each in draw(self._normal, form.rope)]
            arguments["query_rope"] = self._lay_queries(ropes)
            real = [torch.cat(pair, -1) for pair in zip(real, ropes, strict=True)]
        if form.int8_query and form.rope:
            scales = [(0.5 + each) / 74 for each in draw(self._uniform, 1)]
            arguments["dequant_scale_query"] = self._lay_queries(scales).squeeze(-1)
            arguments["query_quant_mode"] = 3
            real = [each * scale for each, scale in zip(real, scales, strict=True)]
        return real

    def _rope(self, normal):
        """Beside int8 it arrives divided by the scales, so it is as large as the integers."""
        return (normal * (74 if self.form.int8_query else 1)).to(self.form.dtype)

    def _keys_and_values(self):
        form, arguments = self.form, self.arguments
        bits = 8 if form.int8_query else form.bits
        store = pack_int4 if bits == 4 else lambda tensor: tensor

        def draw(length, size):
            shape = (length, form.kv_heads, size)
            return self._integers(bits, *shape) if bits else self._normal(*shape).to(form.dtype)

        real = {}
        for name, size in (("key", form.size), ("value", form.value_size or form.size)):
            if name == "value" and form.value_is_key:
                arguments["value"] = arguments["key"]
            else:
                parts = self._for_each_key(lambda length, size=size: draw(length, size))
                arguments[name] = self._lay_keys([store(each) for each in parts])
            real[name] = [each.double() for each in parts]
            if form.prefix:
                prefix = draw(form.prefix[1], size)
                real[name] = [torch.cat([prefix[: self.prefix], each]) for each in real[name]]
                prefix[self.prefix :] = garbage((), prefix.dtype)
                layout = form.layout.split("_")[0]
                arguments[f"{name}_shared_prefix"] = arrange(store(prefix)[None], layout)
                arguments["actual_shared_prefix_len"] = [self.prefix]
            if form.bits:
                real[name] = self._dequantise(name, real[name])
        if form.rope:
            ropes = self._for_each_key(
                lambda length: self._rope(self._normal(length, form.kv_heads, form.rope))
            )
            arguments["key_rope"] = self._lay_keys(ropes)
            real["key"] = [torch.cat(pair, -1) for pair in zip(real["key"], ropes, strict=True)]
        if form.combined:
            self._combine_scales()
        if form.int8_query:
            scales = self._scales_beside_int8_query()
            real = {name: [each * scales[name] for each in real[name]] for name in real}
        return real["key"], real["value"]

    def _dequantise(self, name, integers):
        form, size = self.form, integers[0].size(2)
        grain, top = form.grains[name == "value"], 2 ** (form.bits - 1)
        self.arguments[f"{name}_antiquant_mode"] = GRAINS[grain]
        shapes = [(form.kv_heads * size,), (form.kv_heads, size), (form.kv_heads, 1, size)]
        channels = self.random.choice([(), (1,)]) + self.random.choice(shapes)
        if form.combined:
            channels = shapes[form.size % 3]
        if form.offsets:
            self.arguments[f"{name}_antiquant_offset"], offsets = self._factors(
                grain, size, channels, lambda *shape: self._normal(*shape) * top / 8
            )
            integers = [each + offset for each, offset in zip(integers, offsets, strict=True)]
        self.arguments[f"{name}_antiquant_scale"], scales = self._factors(
            grain, size, channels, lambda *shape: (1 + self._uniform(*shape)) / top
        )
        return [each * scale for each, scale in zip(integers, scales, strict=True)]

    def _factors(self, grain, size, channels, draw):
        """A scale or an offset: as it is passed, and as it applies to each sequence."""
        heads = self.form.kv_heads if grain == "channel" or "head" in grain else 1
        if grain in ("tensor", "head", "channel"):
            factor = draw(heads, size if grain == "channel" else 1).to(self.form.dtype)
            return factor.view(channels if grain == "channel" else -1), [factor] * self.batch
        by_slot = "slot" in grain
        parts = self._for_each_key(lambda length: draw(length, heads, 1), shareable=by_slot)
        whole = (
            self._scatter(parts) if by_slot else self._pad(parts, self.stored_keys, self.key_starts)
        )
        whole = whole[..., 0].transpose(1, 2).contiguous()
        return whole if "head" in grain else whole[:, 0], parts

    def _combine_scales(self):
        arguments = self.arguments
        arguments["antiquant_mode"] = arguments.pop("key_antiquant_mode")
        del arguments["value_antiquant_mode"]
        for part in ("scale", "offset") if self.form.offsets else ("scale",):
            pair = [arguments.pop(f"{name}_antiquant_{part}") for name in ("key", "value")]
            join = torch.cat if self.form.grains[0] == "tensor" else torch.stack
            arguments[f"antiquant_{part}"] = join(pair)

    def _scales_beside_int8_query(self):
        key, value = (0.5 + self._uniform(2, 1)) / 74
        if self.form.rope:
            self.arguments |= {"key_antiquant_scale": key, "value_antiquant_scale": value}
        else:
            self.weight_scale = 126.75
            key, value = key / 74, value / self.weight_scale
            self.arguments |= {"dequant_scale1": key, "dequant_scale2": value}
            self.arguments["quant_scale1"] = torch.tensor([self.weight_scale])
        return {"key": key.item(), "value": value.item()}

    def _quantise_output(self):
        form = self.form
        shape = (form.heads, form.value_size or form.size) if form.int8_out == "channel" else (1,)
        self.out_scale = self.arguments["quant_scale2"] = 40 + 60 * self._uniform(*shape)
        if form.out_offset:
            self.out_offset = self.arguments["quant_offset2"] = 10 * self._normal(*shape)

    def _spans(self):
        """Each sequence's rows and columns of a full mask or a bias."""
        for b, (row, column) in enumerate(zip(self.query_starts, self.key_starts, strict=True)):
            columns = self.prefix + self.key_lengths[b]
            yield slice(row, row + self.query_lengths[b]), slice(column, column + columns)

    def _masks(self):
        form, arguments = self.form, self.arguments
        kind = form.mask or {0: "none", 1: "full", 9: "tree"}.get(form.mode, "template")
        arguments |= {"sparse_mode": form.mode}
        arguments["pre_tokens"], arguments["next_tokens"] = form.window
        hidden, rows = [None] * self.batch, self.stored_queries
        if kind == "template":
            arguments["atten_mask"] = TEMPLATE.view(*[1] * self.random.randrange(3), 2048, 2048)
        elif kind == "full":
            mask = self._uniform(self.batch, 1, rows, self.prefix + self.stored_keys) < 0.3
            mask[-1, 0, self.query_starts[-1] % rows] = True
            arguments["atten_mask"] = mask
            hidden = [each[0][span] for each, span in zip(mask, self._spans(), strict=True)]
        elif kind == "tree":
            hidden = [self._uniform(length, length) < 0.5 for length in self.query_lengths]
            if form.packed:
                arguments["atten_mask"] = torch.cat([each.flatten() for each in hidden])
            else:
                arguments["atten_mask"] = torch.zeros(self.batch, rows, rows, dtype=torch.bool)
                for square, each in zip(arguments["atten_mask"], hidden, strict=True):
                    square[: len(each), : len(each)] = each
        rules = {
            "mode": form.mode,
            "template": kind == "template",
            "pre": form.window[0],
            "after": form.window[1],
            "decode": form.decode,
            "left_padded": form.query_padding is not None or form.key_padding is not None,
        }
        return [
            oracle.visibility(queries, self.prefix + keys, hidden=each, **rules)
            for queries, keys, each in zip(
                self.query_lengths, self.key_lengths, hidden, strict=True
            )
        ]

    def _biases(self):
        form = self.form
        if not form.bias:
            return [None] * self.batch
        shape = (self.batch, form.heads, self.stored_queries, self.prefix + self.stored_keys)
        self.arguments["pse_shift"] = garbage(shape, form.dtype)
        spans = zip(self.arguments["pse_shift"], self._spans(), strict=True)
        parts = [each[:, rows, columns] for each, (rows, columns) in spans]
        return [each.copy_(self._normal(*each.shape)).double() for each in parts]

    # Running and judging

    def on_npu(self, strided=False, **changes):
        """The keywords for `operator`, with changes made under v1's names."""
        moved, keywords = {}, self.arguments | changes
        for name, each in keywords.items():
            if isinstance(each, torch.Tensor) and each.is_cpu and not name.startswith("actual_"):
                if id(each) not in moved:
                    gaps = strided and each.dim() > 1 and each.size(-1) != len(TEMPLATE)
                    moved[id(each)] = inside_garbage(each.npu()) if gaps else each.npu()
                keywords[name] = moved[id(each)]
        return v2_keywords(keywords) if self.is_v2 else keywords

    @property
    def is_v2(self):
        form = self.form
        return form.v2 or form.sinks or form.mode == 9 or bool(form.int8_query and form.rope)

    @property
    def operator(self):
        return getattr(torch_npu, "npu_fused_infer_attention_score" + "_v2" * self.is_v2)

    def check_bad_block(self, column, block):
        table = self.arguments["block_table"].clone()
        table[0, column] = block
        with pytest.raises(RuntimeError, match=rf"block_table.*\b{self.blocks}\b.*{block}"):
            self.run(block_table=table)[0].cpu()

    def run(self, strided=False, **changes):
        return self.operator(**self.on_npu(strided, **changes))

    def paged_attention_arguments(self, context_lens):
        """For a BSND call that decodes from a 3-D pool."""
        keywords, form = self.on_npu(), self.form
        query = keywords["query"].squeeze(1)
        return {
            "query": query,
            "key_cache": keywords["key"].unflatten(2, (form.kv_heads, -1)),
            "value_cache": keywords["value"].unflatten(2, (form.kv_heads, -1)),
            "num_kv_heads": form.kv_heads,
            "num_heads": form.heads,
            "scale_value": self.scale,
            "block_table": keywords["block_table"],
            "context_lens": context_lens,
            "out": query.new_full((self.batch, form.heads, form.value_size or form.size), 7),
        }

    def run_paged_attention(self, context_lens):
        arguments = self.paged_attention_arguments(context_lens)
        torch_npu._npu_paged_attention(*arguments.values())
        return arguments["out"].unsqueeze(1)

    def lay_results(self, parts, filler=0.0, lse=False):
        """From each sequence's (queries, heads, size) to the layout of a result."""
        if self.form.packed:
            whole = torch.cat(parts)
        else:
            whole = self._pad(parts, self.stored_queries, self.query_starts)
            whole = whole.masked_fill(whole.isnan(), filler)
        if lse:
            return whole if self.form.packed else arrange(whole, "BNSD")
        return arrange(whole, self.form.layout.split("_")[-1])

    def expected(self):
        """The oracle's output, how far from it a result may be, and the oracle's lse.

        A result is rounded once, by up to u = eps / 2 of itself. A kernel may also round the
        weights to the same type, each by up to u, which moves the sum that it divides by as well.
        Those errors are independent, so 4u of their spread is seven standard deviations. Scores in
        float32 add about 2e-6 to each weight's error. Scaling integer keys rounds the query too.
        """
        form = self.form
        answers = [
            oracle.attend(each, self.scale, self.sinks, self.weight_scale)
            for each in self.sequences
        ]
        rounding = 0 if form.int8_out else torch.finfo(form.dtype).eps / 2
        noise = rounding * (2 if form.bits else 1) + 2e-6
        out = self.lay_results([each.out for each in answers])
        spread = self.lay_results([each.spread for each in answers])
        doubt = self.lay_results([each.doubt for each in answers])
        lse = self.lay_results([each.lse for each in answers], math.inf, lse=True)
        # An empty row must be exactly 0. Any other may be a subnormal of float16.
        bound = noise * (2 * out.abs() + 4 * spread) + doubt + 1e-7 * (spread > 0)
        if form.int8_out:
            scale, offset = (self._for_each_row(each) for each in (self.out_scale, self.out_offset))
            return (out * scale + offset).clamp(-128, 127), bound * scale + 0.5001, lse
        return out, bound, lse

    def _for_each_row(self, channels):
        form = self.form
        rows = (sum(self.query_lengths),) if form.packed else (self.batch, self.stored_queries)
        ones = torch.ones(*rows, form.heads, form.value_size or form.size)
        return arrange(ones * channels, form.layout.split("_")[-1])

    def check(self, out, lse=None, *, expected=None):
        form = self.form
        wanted, bound, wanted_lse = expected or self.expected()
        assert (out.shape, out.dtype) == (wanted.shape, torch.int8 if form.int8_out else form.dtype)
        got = out.cpu().double()
        wrong = ~((got - wanted).abs() <= bound)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{wrong.sum()} of {wrong.numel()} are wrong with query lengths "
                f"{self.query_lengths} and key lengths {self.key_lengths}. At {at}, "
                f"{got[at]:.7g} is not within {bound[at]:.2g} of {wanted[at]:.7g}"
            )
        if lse is not None and form.lse:
            slack = 1e-5 + (2 * torch.finfo(form.dtype).eps if form.bits else 0)
            torch.testing.assert_close(lse.cpu(), wanted_lse.float(), rtol=2e-6, atol=slack)
        elif lse is not None:
            assert (lse.shape, lse.dtype) == ((0,), torch.float32)
