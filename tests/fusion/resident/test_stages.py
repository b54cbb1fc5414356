"""Each kind of stage against float64, and what ends a kernel."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from anynpu.fusion.emitters import contract
from anynpu.fusion.resident import attention, form, products
from torch_npu import npu

from ..fused import capture, optimize, outline, randn, super_kernels
from .common import error

HALF = torch.float16


def replayed(function, *inputs):
    function(*inputs)
    graph, results = capture(function, *inputs)
    optimize(graph)
    graph.replay()
    return graph, results


def weights(rows, columns):
    return randn(rows, columns, dtype=HALF) / columns**0.5


def stages(nodes, kind):
    return [each for node in nodes for each in node.stages if isinstance(each, kind)]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(2, 1096, 421), (13, 2056, 19), (32, 520, 75)]
)
def test_a_product_of_ragged_sizes(rows, depth, columns, built):
    x, w = randn(rows, depth + 8, dtype=HALF)[:, 8:], weights(columns, depth + 16)[:, :depth]
    _, y = replayed(F.linear, x, w)
    assert stages(built, form.Product)
    assert error(y, x.double() @ w.double().T) < 5e-4


@pytest.mark.parametrize("dtype", [HALF, torch.int8])
def test_a_deep_product_is_summed_from_parts(dtype, built, monkeypatch):
    monkeypatch.setattr(products, "_LARGEST_ROWS", 1024)
    x, w, scale = (
        randn(20, 128, dtype=HALF) * 30,
        randn(24, 128, dtype=HALF) * 9,
        2.0 ** -torch.randint(8, 12, (24,)).npu(),
    )
    x, w = x.clamp(-99, 99).to(dtype), w.clamp(-99, 99).to(dtype)
    if dtype == HALF:
        _, y = replayed(lambda: F.linear(x, w) * scale)
    else:
        _, y = replayed(lambda: torch_npu.npu_quant_matmul(x, w.T, scale, output_dtype=HALF))
    assert [each.depth for each in stages(built, form.Product)] == [32]
    assert error(y, x.double() @ w.double().T * scale) < 5e-4


@pytest.mark.parametrize("rows", [1, 3])
def test_quantised_rows_and_their_scales_need_no_phase_of_their_own(rows, built):
    x = randn(rows, 208, dtype=HALF) * torch.tensor([[1], [50], [0.01]], dtype=HALF)[:rows].npu()
    layers = [torch_npu.npu_dynamic_quant(weights(columns, 208)) for columns in (24, 40)]

    def both():
        values, row_scale = torch_npu.npu_dynamic_quant(x)
        how = {"pertoken_scale": row_scale, "output_dtype": HALF}
        return [torch_npu.npu_quant_matmul(values, w.T, scale, **how) for w, scale in layers]

    _, results = replayed(both)
    (node,) = built
    (phase,) = node.phases
    kinds = [type(node.stages[step.stage]) for step in phase]
    assert (kinds.count(form.Prologue), kinds.count(form.Product)) == (1, 2)
    torch.testing.assert_close(results, both(), rtol=2e-3, atol=0)


def after_a_product(function):
    """Only a stretch with products is worth a kernel."""
    x, w = randn(2, 16, dtype=HALF), weights(8, 16)
    return lambda *inputs: (F.linear(x, w), function(*inputs))[1]


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "queries", "keys", "size"),
    [(1, 3, 1, 1, 301, 64), (3, 12, 2, 2, 37, 80), (1, 2, 2, 1, 150, 128)],
)
def test_dense_attention(batch, heads, key_heads, queries, keys, size, built, monkeypatch):
    monkeypatch.setattr(attention, "_SPLIT_BYTES", 2**14)
    query = randn(batch, queries, heads, size, dtype=HALF).transpose(1, 2)
    cache = randn(2, batch, key_heads, keys, size, dtype=HALF)
    bias = randn(batch, 1, queries, 304, dtype=HALF)[..., :keys]
    bias[..., : keys // 2 + 10] = -torch.inf  # all of some splits

    def attend(query, cache, bias):
        repeated = (each[:, :, None].expand(-1, -1, heads // key_heads, -1, -1) for each in cache)
        return F.scaled_dot_product_attention(query, *(x.flatten(1, 2) for x in repeated), bias)

    _, out = replayed(after_a_product(attend), query, cache, bias)
    (stage,) = stages(built, form.Attention)
    assert stage.key_heads == key_heads
    assert error(out, attend(*(each.cpu().double() for each in (query, cache, bias))).npu()) < 1e-3


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, 0.5),
        lambda x, gamma: torch_npu.npu_add_rms_norm(x, x, gamma, 0.5),
        lambda x, gamma: torch.native_layer_norm(x, gamma.shape, gamma, None, 0.5),
        lambda x, gamma: torch._fused_rms_norm(x, gamma.shape, gamma, 0.5),
    ],
    ids=["rms", "add_rms", "layer", "fused_rms"],
)
def test_a_norm_stays_in_the_kernel_if_the_program_keeps_its_statistics(norm):
    x, gamma = randn(2, 3, 40, dtype=HALF) + 1, randn(40, dtype=HALF)
    graph, results = replayed(after_a_product(norm), x, gamma)
    assert outline(graph).startswith("[mm ") and len(super_kernels(graph)) == 1
    torch.testing.assert_close(results, norm(x, gamma), rtol=2e-3, atol=1e-4)


def test_repeated_heads_may_be_both_keys_and_values_or_queries_too(built):
    query, cache = randn(1, 4, 3, 16, dtype=HALF), randn(1, 2, 3, 16, dtype=HALF)

    def attend(query, cache):
        a, b, c = (cache[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for _ in range(3))
        return F.scaled_dot_product_attention(query, a, a) + F.scaled_dot_product_attention(b, b, c)

    _, out = replayed(after_a_product(attend), query, cache)
    assert {each.key_heads for each in stages(built, form.Attention)} == {2, 4}
    assert error(out, attend(query.cpu().double(), cache.cpu().double()).npu()) < 1e-3


@pytest.mark.parametrize("is_ragged", [False, True])
def test_paged_attention_reads_only_its_keys_and_reports_what_is_out_of_range(
    is_ragged, built, monkeypatch
):
    if is_ragged:  # the first sequence then takes all the splits, and the second only one
        monkeypatch.setattr(attention, "_SPLIT_BYTES", 2**13)
        monkeypatch.setattr(attention, "_LARGEST_ITEM", 2**13)
    query, pools = randn(2, 4, 64, dtype=HALF), randn(2, 8, 48, 1, 64, dtype=HALF)
    table, lengths = (
        torch.tensor([[5, 2, 7], [1, 0, 3]]).int().npu(),
        torch.tensor([61, 0]).int().npu(),
    )
    pools[:, 2, 13:] = pools[:, 7] = pools[:, 1] = torch.nan

    def attend():
        out = torch.empty_like(query)
        torch_npu._npu_paged_attention(query, *pools, 1, 4, 0.2, table, lengths, out)
        return out

    graph, out = replayed(after_a_product(attend))
    key, value = pools[:, [5, 2]].flatten(1, 3)[:, :61].double()
    assert [each.is_ragged for each in stages(built, form.Attention)] == [is_ragged]
    assert error(out[0], (query[0].double() @ key.T * 0.2).softmax(1) @ value) < 1e-3
    assert not out[1].any()
    for tensor, bad, message in ((table, 8, "8 blocks, but holds 8"), (lengths, 145, "has 145")):
        good = tensor.clone()
        tensor.fill_(bad)
        with pytest.raises(RuntimeError, match=message):
            graph.replay()
            npu.synchronize()
        tensor.copy_(good)


def test_a_bad_index_is_an_error_and_writes_nothing(built):
    cache, row, index = randn(4, 8, dtype=HALF), randn(1, 8, dtype=HALF), torch.tensor([1]).npu()
    graph, _ = replayed(after_a_product(lambda: cache.index_copy_(0, index, row)))
    before = cache.clone()
    for bad in (4, -1):
        index.fill_(bad)
        with pytest.raises(
            RuntimeError, match=f"index_copy: index {bad} is out of range for a size of 4"
        ):
            graph.replay()
            npu.synchronize()
    assert built and torch.equal(cache, before)


def test_moves_keep_their_bits_and_check_an_index_that_they_do_not_need(built):
    bits = torch.arange(0x7C01, 0x7C11, dtype=torch.int16).npu()  # each is a NaN
    x, index = bits.view(HALF), torch.tensor([2]).npu()

    def move():
        return torch.cat([x[8:], x[:8]]), x.expand(3, 16).index_select(0, index)

    graph, (turned, row) = replayed(after_a_product(move))
    assert outline(graph) == "[mm cat index_select]"
    assert torch.equal(turned.view(torch.int16), bits.roll(8))
    assert torch.equal(row[0].view(torch.int16), bits)
    index.fill_(3)
    with pytest.raises(RuntimeError, match="index 3 is out of range"):
        graph.replay()
        npu.synchronize()


def test_extreme_values_and_integers_are_as_in_eager_code(built):
    x = torch.tensor(
        [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 2.5, -3.5, 6e4], dtype=HALF
    ).npu()
    whole = torch.tensor([0, 1, -1, 127, -128, 100, 7, -9], dtype=torch.int8).npu()
    flipped = x.flip(0)

    def compute():
        floats = x.relu(), x.round(), -x, x * -0.0, x.clamp(-1, 2), x.maximum(flipped), x * 2
        integers = whole * 3, 5 - whole, whole.abs(), whole.to(torch.uint8), whole.long() * 2**40
        wrapped = (-(whole.long() * 2**56)).abs() + 2**62 - whole.long() * 3**39
        conditions = x > 2.5001, x != x, ~(x <= 0), x.bool()
        promoted = whole + x, whole.clamp(x[6], x[5].float() + 1e-4)
        return *floats, *integers, wrapped, *conditions, *promoted, 2**x

    graph, results = replayed(after_a_product(compute))
    assert outline(graph).endswith("clamp] pow") and len(super_kernels(graph)) == len(built) == 1
    torch.testing.assert_close(results, compute(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(results[3][:2].signbit(), compute()[3][:2].signbit())


def test_weights_that_the_graph_writes_end_the_kernel(built):
    x, w = randn(2, 16, dtype=HALF), weights(16, 16)

    def twice():
        y = F.linear(x, w)
        w.neg_()
        return F.linear(y, w)

    graph, y = replayed(twice)
    assert (
        "it writes weights that the kernel reads ahead" in super_kernels(graph)[0]["Ended Because"]
    )
    assert error(y, -x.double() @ w.double().T @ w.double().T) < 1e-3


def test_a_kernel_that_cannot_be_built_leaves_its_members_to_the_others(monkeypatch):
    build = contract.emitter().build

    def refuse(node, *how):
        if isinstance(node, form.Resident):
            raise MemoryError("no room")
        return build(node, *how)

    monkeypatch.setattr(contract.emitter(), "build", refuse)
    x, w = randn(16, 16, dtype=HALF), weights(16, 16)
    graph, y = capture(lambda: F.linear(x, w).sin().cos())
    with pytest.warns(UserWarning, match="1 of its kernels.*no room"):
        graph.super_kernel_optimize()
    graph.replay()
    assert outline(graph) == "mm [sin cos]"
    assert error(y, F.linear(x, w).sin().cos()) < 1e-3


@pytest.mark.only_on("cuda", reason="only there do two kernels compete for the processors")
def test_two_kernels_on_two_streams_both_finish():
    x, w = randn(4, 512, dtype=HALF), weights(512, 512)

    def chain(x):
        for _ in range(20):
            x = F.linear(x, w).tanh()
        return x

    graphs, results = zip(*(replayed(chain, x) for _ in range(2)), strict=True)
    first = results[0].clone()
    streams = npu.Stream(), npu.Stream()
    npu.synchronize()
    for _ in range(200):
        for graph, stream in zip(graphs, streams, strict=True):
            with npu.stream(stream):
                graph.replay()
    npu.synchronize()
    assert all(torch.equal(each, first) for each in results)
