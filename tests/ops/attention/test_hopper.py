"""The Hopper kernel. Any machine compiles it and plans its work, and a Hopper GPU also runs it."""

import functools
import itertools
import math
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import anynpu
from anynpu.engines.cuda import constants, gpu, nvrtc
from anynpu.native import core
from anynpu.ops.attention import hopper, items, launch

from . import test_training as training
from .calls import Call, Form, inside_garbage

PAGED = Form(dtype=torch.bfloat16, heads=8, kv_heads=2, size=128, pool=3, block=128, mode=3)
SMALL = replace(PAGED, dtype=torch.float16, size=64, block=16)
PACKED = replace(PAGED, pool=0)
FORMS = {
    "paged": replace(PAGED, lse=False),
    "pages of 16": SMALL,
    "pages of 48, window": replace(SMALL, block=48, mode=4, window=(150, 0)),
    "pages of 256, rope": replace(PAGED, block=256, rope=64, kv_heads=8, pool=4, mode=0),
    "groups of 32, window ahead": replace(SMALL, heads=32, kv_heads=1, mode=4, window=(-3, 200)),
    "packed, groups of 7": replace(PACKED, heads=7, kv_heads=1, layout="NTD_TND"),
    "packed, top left": replace(PACKED, mode=2),
    "packed, heads of 192 and 128": replace(PACKED, size=192, value_size=128),
    "padded, heads of 80": replace(PACKED, layout="BNSD_BSND", size=80),
    "padded, paged, window behind": replace(SMALL, layout="BSH", mode=4, window=(200, -33)),
}
# Whole prompts, later chunks, more queries than keys, no keys, decoding and no queries.
QUERIES, KEYS = [257, 130, 384, 100, 70, 1, 0], [257, 700, 512, 33, 0, 90, 5]

needs_nvrtc = pytest.mark.skipif(not nvrtc.version(), reason="NVRTC is not installed")
needs_hopper = pytest.mark.skipif(
    anynpu.engine_name() != "cuda" or not all(each.has_wgmma for each in gpu.visible()),
    reason="only a Hopper GPU runs the kernel",
)


@pytest.fixture
def offer(monkeypatch):
    """Offers a call's longer sequences to a Hopper with 8 SMs. Gives what was launched, or None."""
    seen = SimpleNamespace()

    def kernel(form, _device):
        seen.form = form
        return SimpleNamespace(launch=lambda *_: None)

    def upload(table, _device):
        seen.tables.append(table.tolist())
        return torch.from_numpy(table)

    def offer(call):
        monkeypatch.setattr(launch, "has_kernel", lambda _: False)
        monkeypatch.setattr(launch, "submit_as_task", lambda _, call: described.append(call))
        described, seen.tables = [], []
        call.run()
        sequences = items.Sequences.of(described[0])
        sizes, lengths = items.by_size(sequences)[0], torch.tensor(call.key_lengths)
        served = hopper.launch(described[0]._replace(memo={}), sequences, sizes, lengths)
        return seen if served else None

    monkeypatch.setattr(gpu, "of", lambda _: replace(gpu.SAMPLES[90], processors=8))
    monkeypatch.setattr(nvrtc, "tensor_map", lambda *_: bytes(128))
    monkeypatch.setattr(constants, "upload", upload)
    monkeypatch.setattr(core, "keep_for_kernels", lambda _: None)
    monkeypatch.setattr(hopper, "_kernel", kernel)
    for name in ("_encode", "_tables"):  # nothing pretended may stay in their caches
        monkeypatch.setattr(hopper, name, getattr(hopper, name).__wrapped__)
    return offer


@needs_nvrtc
@pytest.mark.parametrize("name", ["paged", "pages of 48, window", "packed, heads of 192 and 128"])
def test_it_compiles_with_its_products_in_flight_and_no_spills(name, offer):
    form = offer(Call(FORMS[name], [128], [128])).form
    cubin, report = nvrtc.build(hopper.SOURCE, "sm_90a", form._asdict())
    assert cubin.startswith(b"\x7fELF")
    assert " 0 bytes spill stores" in report
    assert "Performance Loss" not in report and "warning" not in report


@needs_nvrtc
def test_a_failure_to_compile_quotes_the_compiler(tmp_path):
    (source := tmp_path / "bad.cu").write_text("int number = NOTHING;")
    with pytest.raises(RuntimeError, match=r'(?s)bad\.cu.*"NOTHING" is undefined'):
        nvrtc.build(source, "sm_90a", {})


@needs_nvrtc
@pytest.mark.parametrize("name", ["paged", "packed, groups of 7", "padded, heads of 80"])
def test_items_cover_each_row_once_and_the_longest_goes_first(name, offer):
    form, queries = FORMS[name], [250, 128, 380, 100]
    launched = offer(Call(form, queries, [257, 400, 200, 33]))
    (work, _), pack = launched.tables, launched.form.PACK
    stored = queries if form.packed else [max(queries) + 2] * 4
    assert sorted(work) == [
        [sequence, head, token]
        for sequence, tokens in enumerate(stored)
        for head in range(0, form.heads, pack)
        for token in range(0, tokens, 128 // pack)
    ]
    assert work[0][0] == 1


@needs_nvrtc
@pytest.mark.parametrize(
    ("changes", "queries", "keys"),
    [
        ({"dtype": torch.float32}, 128, 128),
        ({"size": 256}, 128, 128),
        ({"size": 32}, 128, 128),
        ({"size": 68}, 128, 128),
        ({"rope": 64, "size": 64}, 128, 128),
        ({"block": 8}, 128, 128),
        ({"pool": 5}, 128, 128),
        ({"bits": 8}, 128, 128),
        ({"sinks": True}, 128, 128),
        ({"layout": "BSND", "mode": 1}, 128, 128),
        ({"scale": -1.0}, 128, 128),
        ({"scale": 1e-60}, 128, 128),
        ({"heads": 32, "kv_heads": 8}, 16, 128),  # it is bound by memory
        ({"heads": 14}, 16, 128),  # each head would need a tile of its own
        ({}, 32, 128),  # most SMs would be idle
    ],
    ids=str,
)
def test_what_it_leaves_to_triton(changes, queries, keys, offer):
    assert offer(Call(replace(PAGED, **changes), [queries], [keys])) is None


def test_other_gpus_and_missing_nvrtc_keep_triton(offer, monkeypatch):
    call = Call(PAGED, [640], [640])
    for arch, version in itertools.product(gpu.SAMPLES, [(13, 0), None]):
        monkeypatch.setattr(gpu, "of", lambda _, arch=arch: gpu.SAMPLES[arch])
        monkeypatch.setattr(nvrtc, "version", lambda version=version: version)
        assert bool(offer(call)) == (arch == 90 and version is not None)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)], ids=str)
def test_a_tensor_map_reaches_each_token_from_the_tensors_own_address(order, monkeypatch):
    maps = []
    monkeypatch.setattr(nvrtc, "tensor_map", lambda *fields: maps.append(fields) or b"")
    heads = torch.empty(3, 5, 7, 80).half().permute(order)[..., 16:]
    encoded = hopper._encode.__wrapped__(heads.data_ptr(), heads.shape, heads.stride(), (1, 16))
    (address, sizes, strides, _), (per_entry, per_token) = *maps, struct.unpack("2i", encoded)
    assert address == heads.data_ptr()
    for entry, token, head in itertools.product(*map(range, heads.shape[:3])):
        valid = heads.size(1) - token
        place = head, 2**30 - valid, entry * per_entry + (token + valid) * per_token, 2**30
        assert all(at < size for at, size in zip(place, sizes[1:], strict=True))
        assert place[1] + valid == sizes[2]
        offset = sum(at * stride for at, stride in zip(place, strides, strict=True))
        assert (address + offset) % 2**64 == heads[entry, token, head].data_ptr()


@pytest.fixture
def served(monkeypatch):
    """Fails a test that never launches the kernel. It takes small calls too."""
    launches, real = [], nvrtc.Kernel.launch
    monkeypatch.setattr(nvrtc.Kernel, "launch", lambda *args: launches.append(real(*args)))
    monkeypatch.setattr(hopper, "_SMS_THAT_REPAY_A_SPLIT", math.inf)
    monkeypatch.setattr(hopper, "_TILES_THAT_REPAY_PACKING", math.inf)
    monkeypatch.setattr(hopper, "_tables", functools.cache(hopper._tables.__wrapped__))
    yield
    assert launches


@needs_hopper
@pytest.mark.parametrize("processors", [3, 132])
@pytest.mark.parametrize("name", FORMS)
def test_ragged_batch(name, processors, served, monkeypatch):
    """With three processors, each block goes through many tiles. Unused storage holds NaN."""
    monkeypatch.setattr(gpu, "of", lambda _: replace(gpu.SAMPLES[90], processors=processors))
    call = Call(FORMS[name], QUERIES, KEYS)
    call.check(*call.run(strided=processors == 3))


@needs_hopper
def test_scores_that_keep_rising(served):
    """Weights overflow float16 unless the base follows the largest score."""
    call = Call(replace(SMALL, scale=40.0), [200], [2500])
    wanted, bound, wanted_lse = call.expected()
    out, lse = call.run()
    # A score of 150 in float32 is off by up to 1e-4 after a sum of 64 products.
    call.check(out, expected=(wanted, bound + 5e-4, wanted_lse))
    torch.testing.assert_close(lse.cpu(), wanted_lse.float())


@needs_hopper
def test_it_writes_over_the_query_and_nowhere_else(served):
    call = Call(SMALL, QUERIES, KEYS)
    keywords = call.on_npu(strided=True)
    out, lse = keywords["query"], inside_garbage(torch.empty(sum(QUERIES), 8, 1, device="npu"))
    call.operator.out(**keywords, out=[out, lse])
    call.check(out, lse)
    for view in (out, lse):
        assert view.fill_(torch.nan)._base.isnan().all()


@needs_hopper
@pytest.mark.parametrize("block", [-1, 2**31 - 1])
def test_a_block_outside_the_pool_is_reported(block, served):
    Call(SMALL, [100], [300]).check_bad_block(11, block)


@needs_hopper
@pytest.mark.parametrize(
    "update",
    [{"actual_seq_lengths_kv": [900, 333]}, {"actual_seq_lengths": [1, 2500]}],
    ids=["keys", "queries"],
)
def test_a_graph_takes_new_lengths(update, served):
    call = Call(PAGED, [2200, 300], [2200, 2600])
    keywords, graph = call.on_npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        results = call.operator(**keywords)
    graph.update([{}])
    graph.replay()
    call.check(*results)
    for _ in range(2):  # the count of claimed items must start again
        results[0].zero_()
        graph.update([update])
        graph.replay()
        torch.testing.assert_close(results, call.operator(**keywords | update), rtol=0, atol=0)


@needs_hopper
@pytest.mark.parametrize("layout", ["BSND", "BNSD", "SBH"])
def test_training(layout, served):
    inputs = training.make_inputs(300, 300, torch.float16, size=64)
    training.check(inputs, training.visibility(3, (300, 300)), layout, **training.causal(3))


@needs_hopper
def test_training_on_packed_sequences(served):
    lengths = [(250, 300), (1, 9), (130, 60), (64, 0)]
    inputs = training.make_inputs(445, 369, torch.bfloat16, batch=1, size=128)
    options = training.packing(lengths) | training.causal(3)
    training.check(inputs, training.visibility(3, *lengths), "TND", scale=0.1, **options)
