"""The engine's kernels against the oracle and the reference.

On a GPU each form costs a compilation, so lengths and numbers are drawn freely but forms are not.
"""

import math
import random
from dataclasses import replace

import pytest
import torch

from anynpu.ops.attention import launch

from .calls import Call, Form, inside_garbage

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32

SERVING = Form(dtype=BFLOAT, heads=8, kv_heads=2, size=128, pool=3, block=128, mode=3, lse=False)
SMALL = Form(dtype=HALF, heads=4, kv_heads=1, size=64, pool=3, block=16, mode=3)
DECODE = replace(SMALL, layout="BSND", decode=True, mode=0, kv_heads=2, heads=8, lse=False)
DENSE = replace(SMALL, pool=0, kv_heads=2)
LATENT = replace(
    SERVING, heads=16, kv_heads=1, size=512, rope=64, value_is_key=True, v2=True, lse=True
)
LATENT_DECODE = replace(LATENT, layout="BNSD_NBSD", decode=True, mode=0, pool=4)
INT8 = replace(SERVING, layout="BNSD", decode=True, mode=0, pool=5, bits=8)

FORMS = {
    "serving": SERVING,
    "small": SMALL,
    "float32": replace(SMALL, dtype=FLOAT, kv_heads=2),
    "blocks of 1": replace(SMALL, block=1),
    "blocks of 48": replace(SMALL, block=48),
    "blocks of 512": replace(SERVING, block=512),
    "4-D pool": replace(SMALL, pool=4, kv_heads=2, heads=8, layout="NTD_TND"),
    "5-D pool": replace(SMALL, pool=5, kv_heads=2, heads=8),
    "groups of 1": replace(SMALL, heads=3, kv_heads=3),
    "groups of 3, heads of 80": replace(SMALL, heads=6, kv_heads=2, size=80),
    "groups of 7, heads of 96": replace(SERVING, heads=7, kv_heads=1, size=96),
    "groups of 64": replace(SMALL, heads=64),
    "heads of 256": replace(SERVING, heads=2, kv_heads=1, size=256),
    "heads of 576 and 512": replace(SERVING, heads=4, kv_heads=1, size=576, value_size=512),
    "negative scale": replace(SMALL, scale=-1.0),
    "zero scale": replace(SMALL, scale=0.0),
    "scale that is zero in float32": replace(SMALL, scale=1e-60),
    "window": replace(SMALL, mode=4, window=(70, 0)),
    "window and sinks": replace(SERVING, mode=4, window=(127, 0), sinks=True, lse=True),
    "window ahead": replace(SMALL, mode=4, window=(-3, 20)),
    "window behind": replace(SMALL, mode=4, window=(200, -33)),
    "packed": DENSE,
    "packed, no mask": replace(DENSE, mode=0, layout="NTD"),
    "packed, top left": replace(DENSE, mode=2),
    "packed, heads of 192 and 128": replace(DENSE, dtype=BFLOAT, size=192, value_size=128),
    "packed, rope": replace(DENSE, dtype=BFLOAT, kv_heads=4, size=128, rope=64),
    "padded": replace(DENSE, layout="BSH_BNSD"),
    "padded, paged, window": replace(SMALL, layout="BSND", mode=4, window=(40, 0)),
    "padded, mask and band": replace(DENSE, layout="BNSD", mask="full", mode=0, window=(90, 9)),
    "padded, bias": replace(DENSE, layout="BNSD_BSND", dtype=BFLOAT, mode=0, bias=True),
    "decode": DECODE,
    "decode, float32": replace(DECODE, dtype=FLOAT, layout="BSH", lse=True),
    "decode, window": replace(DECODE, mode=4, window=(300, 0), v2=True),
    "decode, mask": replace(DECODE, mask="full", lse=True),
    "decode, left padding": replace(DECODE, layout="BNSD", pool=0, key_padding=5, mask="full"),
    "latent": replace(LATENT, layout="TND_NTD", pool=3),
    "latent decode": LATENT_DECODE,
    "latent decode, 128 heads": replace(LATENT_DECODE, heads=128, layout="BSND_NBSD", pool=5),
    "latent decode, int8": replace(LATENT_DECODE, int8_query=True, pool=5),
    "int8 cache": INT8,
    "int8 cache, prefill": replace(SMALL, kv_heads=2, bits=8, grains=("head", "head")),
    "int8 cache, one scale": replace(DECODE, bits=8, grains=("tensor", "tensor"), lse=True),
}
MIXED = [300, 1, 128, 17, 0, 65], [1, 1, 70, 17, 2, 0]  # keys, and queries


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(20 if metafunc.config.getoption("--long") else 1))


@pytest.fixture
def verify(submitted, monkeypatch):
    def verify(call, **options):
        before = len(submitted)
        out, lse = call.run(**options)
        assert len(submitted) == before + 1, "no kernel took the call"
        _, bound, _ = expected = call.expected()
        call.check(out, lse, expected=expected)
        with monkeypatch.context() as patch:
            patch.setattr(launch, "has_kernel", lambda _: False)
            wanted, wanted_lse = call.run(**options)
        # The reference has rounded its result too.
        bound = bound + torch.finfo(wanted.dtype).eps / 2 * wanted.cpu().abs()
        call.check(out, lse, expected=(wanted.cpu().double(), bound, wanted_lse.cpu()))

    return verify


def near_an_edge(draw, form, most):
    """A length that often ends a block or a tile, or misses by one."""
    edge = draw.choice([form.block, 2 * form.block, 16, 32, 64, 128, 256])
    return draw.choice([draw.randint(1, most), min(edge + draw.randint(-1, 1), most)])


def mixed(form):
    keys, queries = MIXED
    return Call(form, [1] * len(keys) if form.decode else queries, keys)


@pytest.mark.parametrize("pool", [0, 3, 4, 5])
@pytest.mark.parametrize("group", [1, 4, 7])
def test_decoding_with_many_key_heads(group, pool, verify):
    """On cpu, tokens of so many bytes get short tiles, and each pool is prefetched in its order."""
    form = replace(DECODE, heads=20 * group, kv_heads=20, block=48, pool=pool)
    verify(Call(form, [1] * 5, [1, 16, 17, 49, 130]))


@pytest.mark.parametrize("name", FORMS)
def test_ragged_batch(name, seed, verify):
    """Whole prompts, later chunks of prompts, single tokens and empty sequences, shuffled."""
    form, draw = FORMS[name], random.Random(f"{name} {seed}")
    wide = form.heads * form.size > 2048
    keys = [near_an_edge(draw, form, max(300, form.block + 1)) for _ in range(4)]
    queries = [near_an_edge(draw, form, 20 if wide else 150) for _ in range(2)]
    pairs = [
        *((queries[0], queries[0]), (queries[1], queries[1] + keys[0]), (1, keys[1]), (1, keys[2])),
        *((draw.randint(2, 5), keys[3]), (9, draw.randint(1, 8)), (0, 7), (2, 0)),
    ]
    draw.shuffle(pairs)
    queries, keys = map(list, zip(*pairs, strict=True))
    call = Call(form, [1] * len(keys) if form.decode else queries, keys, seed)
    verify(call, strided=draw.random() < 0.3)


@pytest.mark.parametrize("name", FORMS)
def test_long_context(name, seed, verify):
    """Too little work to fill the device unless each context is split, beside a short one."""
    form, draw = FORMS[name], random.Random(f"{name} {seed}")
    keys = [draw.randint(1100, 1500 if form.size > 128 else 4500), draw.randint(1, 40)]
    draw.shuffle(keys)
    queries = [1, 1] if form.decode else draw.choice([[1, 1], [1, 1], [3, 2]])
    verify(Call(form, queries, keys, seed))


@pytest.mark.parametrize("name", ["small", "decode"])
def test_many_sequences(name, seed, verify):
    draw = random.Random(seed)
    keys = [draw.randint(0, 40) for _ in range(draw.randint(130, 140))]
    queries = [1 if FORMS[name].decode else draw.choice([0, 1, 1, 1, 2]) for _ in keys]
    verify(Call(FORMS[name], queries, keys, seed))


def test_prompt_of_many_tiles(verify):
    verify(Call(SMALL, [700], [900]))


@pytest.mark.parametrize("name", ["small", "decode", "window and sinks"])
def test_batch_with_no_keys(name, verify):
    verify(Call(FORMS[name], [1, 1], [0, 0]))


@pytest.mark.parametrize("name", ["small", "padded", "decode", "latent decode", "int8 cache"])
def test_strided_inputs(name, verify):
    verify(mixed(FORMS[name]), strided=True)


@pytest.mark.parametrize("name", ["small", "decode, float32"])
def test_scores_far_from_zero(name, submitted):
    """They overflow or vanish unless the running maximum is right, in each split too."""
    form = replace(FORMS[name], scale=40.0)
    call = Call(form, [1, 1] if form.decode else [1, 30], [2500, 200])
    wanted, bound, wanted_lse = call.expected()
    out, lse = call.run()
    assert len(submitted) == 1
    # A score of 150 in float32 is off by up to 1e-4 after a sum of 64 products.
    call.check(out, expected=(wanted, bound + 5e-4, wanted_lse))
    torch.testing.assert_close(lse.cpu(), wanted_lse.float())


@pytest.mark.parametrize("name", ["small", "padded", "decode, mask", "latent decode"])
def test_results_are_views_and_their_surroundings_are_kept(name, submitted):
    call = mixed(FORMS[name])
    wanted, _, wanted_lse = expected = call.expected()
    out = inside_garbage(torch.empty(wanted.shape, dtype=call.form.dtype, device="npu"))
    lse = inside_garbage(torch.empty(wanted_lse.shape, device="npu"))
    call.operator.out(**call.on_npu(), out=[out, lse])
    assert len(submitted) == 1
    call.check(out, lse, expected=expected)
    for view in (out, lse):
        view.fill_(math.nan)
        assert view._base.isnan().all()


@pytest.mark.parametrize("name", ["serving", "small", "decode"])
@pytest.mark.parametrize("longest", [200, 3000])
def test_out_may_be_query(name, longest, submitted):
    form = FORMS[name]
    call = Call(form, [1, 1] if form.decode or longest > 200 else [1, 140], [longest, 150])
    keywords = call.on_npu()
    lse = torch.empty(len(keywords["query"]), form.heads, 1, device="npu")
    call.operator.out(**keywords, out=[keywords["query"], lse])
    assert len(submitted) == 1
    call.check(keywords["query"])


def test_results_repeat_exactly(submitted):
    call = Call(SMALL, [1, 40], [4000, 90])
    keywords = call.on_npu()
    first, second = call.operator(**keywords), call.operator(**keywords)
    assert len(submitted) == 2
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_context_lens_on_either_device(device, seed, submitted):
    draw = random.Random(seed)
    keys = [near_an_edge(draw, DECODE, 300), 0, draw.randint(1500, 3000), 1, 16]
    call = Call(DECODE, [1] * len(keys), keys, seed)
    call.check(call.run_paged_attention(torch.tensor(keys, dtype=torch.int32, device=device)))
    assert len(submitted) == 1


@pytest.mark.parametrize("queries", [[1, 1], [1, 50]])
def test_pool_of_more_than_2_to_the_31_elements(queries, submitted):
    """Only the blocks in use are touched, so the rest costs a CPU no memory."""
    call = Call(FORMS["int8 cache, prefill"], queries, [70, 90])
    keywords = call.on_npu()
    used, *block = keywords["key"].shape
    first = 2**31 // math.prod(block) + 5
    pool = torch.empty(first + 2 * used, *block, dtype=torch.int8, device="npu")
    for name, pool_of_it in (("key", pool[:-used]), ("value", pool[used:])):
        pool_of_it[first:] = keywords[name]
        keywords[name] = pool_of_it
    keywords["block_table"] += first
    call.check(*call.operator(**keywords))
    assert len(submitted) == 1


def with_a_wild_block(name, block):
    """Sequence 1 has it, in its last block. A long one is split."""
    form = FORMS[name]
    call = Call(form, [1, 1, 1] if form.decode else [3, 40, 1], [30, 2000, 100])
    table = call.arguments["block_table"].clone()
    table[1, 1999 // form.block] = call.blocks if block == "next" else block
    return call, table


WILD = pytest.mark.parametrize("block", [-1, "next", 2**31 - 1])


@WILD
@pytest.mark.parametrize("name", ["small", "serving", "decode, mask"])
def test_block_outside_the_pool_raises(name, block, submitted, plain):
    call, table = with_a_wild_block(name, block)
    out, wild = [torch.full_like(each, 7) for each in call.run()], table[1, 1999 // call.form.block]
    with pytest.raises(RuntimeError, match=rf"block_table.*\b{call.blocks}\b.*{wild}"):
        call.operator.out(**call.on_npu(block_table=table), out=out)
        torch.npu.synchronize()
    assert plain.type == "cuda" or all((each == 7).all() for each in out)
    call.check(*call.run())


@pytest.mark.parametrize("length", [-1, 10_000])
def test_length_on_the_device_outside_the_table(length, submitted):
    call = Call(DECODE, [1, 1], [40, 70])
    with pytest.raises(RuntimeError, match=f"from 0 to 96 keys, .* {length}"):
        call.run_paged_attention(torch.tensor([length, 70], dtype=torch.int32, device="npu"))
        torch.npu.synchronize()
