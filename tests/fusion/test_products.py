"""Products of few rows, and attention of one query."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import anynpu
import torch_npu
from anynpu.engines.cuda import gpu
from anynpu.fusion import form
from anynpu.fusion.emitters import contract
from anynpu.fusion.emitters.cuda.gemv import Gemv, fits
from anynpu.fusion.views import Layout
from anynpu.ops.attention import launch
from torch_npu import npu

from ..ops.crosscompile import compiling_for, over_gpus
from .fused import as_kernel, capture, check, outline, randn, super_kernels

pytestmark = pytest.mark.usefixtures("uncompiled")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def within(dtype):
    return {"rtol": TOLERANCES[dtype], "atol": TOLERANCES[dtype]}


def weights(rows, length, dtype=torch.float32):
    return randn(rows, length, dtype=dtype) / length**0.5


@pytest.mark.only_on("cpu", reason="the cuda engine's kernel takes one row")
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_products_of_few_rows(dtype):
    rng = random.Random(0)
    for rows in range(1, 10):
        columns, length = rng.choice([1, 7, 64, 1001]), rng.choice([2, 16, 37, 1100])
        matrix, bias = weights(columns, length + 3, dtype)[:, 3:], randn(columns, dtype=dtype)

        def step(x, matrix=matrix, bias=bias):
            return F.linear(x[:, 1:], matrix), torch.addmm(bias, x[:, :-1], matrix.T)

        graph = check(step, randn(rows, length + 1, dtype=dtype), **within(dtype))
        assert outline(graph) == ("[mm] [addmm]" if rows <= 8 else "mm addmm")


@pytest.mark.only_on("cpu", reason="only its kernel uses the host's threads")
@pytest.mark.parametrize("threads", [2, 3])
def test_threads_share_out_the_columns_of_a_product(request, threads):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    matrix, bias, out = weights(1001, 303)[:, 3:], randn(1001), randn(5, 1010)

    def step(x, out):
        return torch.addmm(bias, x, matrix.T, out=out[:, 4:-5])

    assert outline(check(step, randn(5, 300), out, **within(torch.float32))) == "[addmm]"


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w,
        lambda x, w: torch.addmm(x, x, w.T, alpha=2),
        lambda x, w: torch.addmm(w[0, :4].view(4, 1), w[:4], x.T),
        lambda x, w: x.double() @ w.double().T,
    ],
)
def test_other_products_stay(product):
    graph = check(product, randn(1, 16), weights(16, 16))
    assert not [each for each in super_kernels(graph) if "mm" in str(each["Members"])]


def spelled_out_norm(x, scale):
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "norm",
    [
        spelled_out_norm,
        lambda x, scale: F.rms_norm(x, scale.shape, scale),
        lambda x, scale: F.layer_norm(x, scale.shape, scale, scale),
        lambda x, scale: torch_npu.npu_gemma_rms_norm(x, scale)[0],
    ],
    ids=["spelled out", "rms_norm", "layer_norm", "npu_gemma_rms_norm"],
)
def test_a_gated_layer_is_its_three_products(gemv, norm, dtype):
    scale, (gate, up), down = (
        randn(40, dtype=dtype),
        weights(2 * 72, 40, dtype).chunk(2),
        weights(40, 72, dtype),
    )

    def layer(x):
        normed = norm(x, scale)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    graph = check(layer, randn(1, 1, 40, dtype=dtype), options={"early_start": 1}, **within(dtype))
    first, second, third = outline(graph).removeprefix("[").split("] [")
    assert first.endswith(" mm silu") and second == first.replace("silu", "mul")
    assert third == "mm add]"


def test_a_gate_within_one_product_goes_to_the_next(gemv):
    both, down, bias = weights(2 * 24, 16), weights(16, 24), randn(16)

    def layer(x):
        gate, up = F.linear(x, both).chunk(2, dim=-1)
        x += F.linear(F.gelu(gate) * up, down, bias)

    assert (
        outline(check(layer, randn(1, 16), **within(torch.float32))) == "[mm] [gelu mul addmm add_]"
    )


def test_torch_npus_activations_go_into_products(gemv):
    both, down = weights(2 * 24, 16), weights(16, 24)

    def layer(x):
        return torch_npu.npu_fast_gelu(torch_npu.npu_swiglu(x @ both.T) @ down.T)

    graph = check(layer, randn(1, 16), **within(torch.float32))
    assert outline(graph) == "[mm] [swiglu mm fast_gelu]"


def test_every_formula_before_and_after_a_product(gemv):
    matrix, scalar = weights(16, 16), randn(1)
    chains = [
        lambda x: F.gelu(x.neg().exp().reciprocal().sqrt(), approximate="tanh").clone(),
        lambda x: torch.sub(x.pow(3).tanh().sigmoid().relu() / scalar, x, alpha=2).half().float(),
    ]
    for chain in chains:
        before = check(
            lambda x, chain=chain: chain(x - x.sum()) @ matrix.T,
            randn(1, 16) / 4,
            atol=5e-3,
            rtol=5e-3,
        )
        after = check(
            lambda x, chain=chain: chain(x @ matrix.T), randn(1, 16), atol=5e-3, rtol=5e-3
        )
        for graph in (before, after):
            assert outline(graph).count("[") == 1 and outline(graph)[0] + outline(graph)[-1] == "[]"


def _row_is_kept(x, w):
    row = x.exp()
    return row, row @ w.T


def _source_changes(x, w):
    row = x.exp()
    x.uniform_()
    return row @ w.T


def _sum_is_in_place(x, w):
    x += x.tanh() @ w.T


def _result_is_kept(x, w):
    y = x @ w.T
    return y, y.exp()


def _weights_change(x, w):
    return x @ w.uniform_().T


def _scoped(x, w):
    npu.super_kernel_scope_begin(None)
    row = x.exp()
    npu.super_kernel_scope_end(None)
    return row @ w.T


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_row_is_kept, "exp [mm]"),
        (_source_changes, "exp uniform_ [mm]"),
        (_sum_is_in_place, "tanh [mm add_]"),
        (_result_is_kept, "[mm] exp"),
        (_weights_change, "uniform_ [mm]"),
        (_scoped, "exp [mm]"),
        (lambda x, w: x.add_(x @ w.T), "[mm] add_"),
        (lambda x, w: x.exp()[:, 8:] @ w[:, 8:].T, "exp [mm]"),
    ],
)
def test_what_a_product_must_not_take_in(gemv, function, expected):
    assert (
        outline(check(function, randn(1, 16), weights(16, 16), **within(torch.float32))) == expected
    )


def test_products_that_fail_to_build_each_repeat_what_they_took_in(gemv, monkeypatch):
    def step():
        row = x.cumsum(1).exp()
        return (row @ matrix.T).cumsum(1).flip(1).neg(), row @ matrix.T

    build = contract.emitter().build

    def only_runs(node, *how):
        assert isinstance(node, form.Run)
        return build(node, *how)

    x, matrix = randn(1, 16), weights(16, 16)
    graph, results = capture(step)
    monkeypatch.setattr(contract.emitter(), "build", only_runs)
    with pytest.warns(UserWarning, match="of its kernels could not be built"):
        graph.super_kernel_optimize()
    graph.replay()
    torch.testing.assert_close(results, step())


def test_random_vector_programs(gemv):
    matrix = weights(16, 16)
    statements = [
        *("{} = {} @ matrix.T",) * 3,
        "{} = {}.tanh()",
        "{} = {} * {}.sigmoid()",
        "{} = {} - {}.mean()",
        "{} = {}.flip(1)",
        "{}.add_({}.neg())",
        "{}.mul_(0.5)",
        "{}[:, :8].fill_(1)",
        "{}.copy_({} @ matrix.T)",
    ]
    # On a GPU each new kernel takes most of a second to compile.
    for seed in range(40 if anynpu.engine_name() == "cpu" else 6):
        rng = random.Random(seed)
        lines = [rng.choice(statements).format(*rng.choices("abc", k=3)) for _ in range(8)]
        source = "\n    ".join(["def program(a, b, c):", *lines, "return a + 0"])
        exec(source, names := {"matrix": matrix})
        try:
            check(names["program"], *(randn(1, 16) for _ in "abc"), **within(torch.float32))
        except AssertionError as error:
            error.add_note(source)
            raise


def test_the_search_for_a_tile_stays_within_the_registers():
    for length in (64, 576, 2048, 8192, 16384):
        for dtype in TOLERANCES:
            matrix = form.Buffer(0, Layout(dtype, (4096, length), (length, 1)))
            zeros = form.Expression((1, length), (form.Literal(0.0),), 0)
            kernel = Gemv(form.Gemm(matrix, zeros, zeros, matrix), gpu.SAMPLES[90], False)
            first = kernel.first_tile()
            for rows, warps, programs in [first, *kernel.neighbours(first)]:
                assert rows * length * dtype.itemsize <= 256 * 32 * warps and programs >= 1


@over_gpus
def test_the_gemv_compiles(monkeypatch, arch):
    nodes, scale, matrix = [], randn(64).half(), weights(32, 64, torch.float16)
    graph, _ = capture(lambda x: F.gelu(spelled_out_norm(x, scale) @ matrix.T), scale[None] * 2)
    monkeypatch.setattr(contract.emitter(), "serves", fits)
    monkeypatch.setattr(
        contract.emitter(), "build", lambda node, *_: nodes.append(node) or as_kernel(len, [])
    )
    graph.super_kernel_optimize()
    with compiling_for(arch) as compiled:
        kernel = Gemv(*nodes, gpu.SAMPLES[arch], uses_pdl=gpu.SAMPLES[arch].has_pdl)
        kernel.launch(kernel.first_tile(), kernel.scratch(torch.device("meta")))
    assert ("griddepcontrol.wait" in compiled[0].asm["ptx"]) == (arch >= 90)


@pytest.mark.only_on("cuda", reason="only there are tiles measured")
def test_a_large_product_is_tuned_once(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYNPU_CACHE_DIR", str(tmp_path))
    matrix = weights(1000, 1032, torch.bfloat16)
    check(
        lambda x: x.exp() @ matrix.T, randn(1, 1032, dtype=torch.bfloat16), **within(torch.bfloat16)
    )
    assert len(list(tmp_path.rglob("*.pickle"))) == 1
    monkeypatch.delattr(Gemv, "_timer")
    check(
        lambda x: x.neg() @ matrix.T, randn(1, 1032, dtype=torch.bfloat16), **within(torch.bfloat16)
    )


@pytest.mark.parametrize(("queries", "masked"), [(1, False), (1, True), (2, False)])
def test_attention_of_one_query(queries, masked):
    key, value = randn(2, 3, 2, 200, 64, dtype=torch.float16).unbind()
    mask = torch.arange(200, device="npu").view(1, -1) < 77 if masked else None
    # With a mask, some versions of PyTorch have no fused kernel for grouped heads.
    heads = 2 if masked else 8

    def attend(query):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=not masked)

    graph = check(
        attend, randn(3, heads, queries, 64, dtype=torch.float16), **within(torch.float16)
    )
    assert outline(graph).endswith("]") == (queries == 1)


def _paged_attention(query, key, value, table):
    out, lengths = torch.empty_like(query), torch.tensor([20, 0, 31], dtype=torch.int32)
    torch_npu._npu_paged_attention(query, key, value, 2, 4, 0.2, table, lengths, out)
    return out


def _fused_infer_attention(query, key, value, table, **more):
    given = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "TND", "scale": 0.2}
    given |= {"actual_seq_lengths": [1, 2, 3], "actual_seq_lengths_kv": [20, 1, 31]} | more
    return torch_npu.npu_fused_infer_attention_score(
        query, key.flatten(2), value.flatten(2), block_table=table, block_size=16, **given
    )[0]


@pytest.mark.parametrize(
    ("attend", "is_node"),
    [
        (_paged_attention, True),
        (_fused_infer_attention, True),
        (functools.partial(_fused_infer_attention, softmax_lse_flag=True), False),
        (functools.partial(_fused_infer_attention, actual_seq_lengths=[1, 1, 3]), False),
    ],
)
@pytest.mark.parametrize(
    "has_kernel",
    [True, pytest.param(False, marks=pytest.mark.only_on("cpu", reason="it imitates cuda"))],
)
def test_paged_attention_of_one_query_is_a_node(monkeypatch, attend, is_node, has_kernel):
    if not has_kernel:  # then it is a task of Python's, as it always is on cuda
        monkeypatch.setattr(launch, "has_kernel", lambda _: False)
    key, value = randn(2, 6, 16, 2, 64, dtype=torch.float16).unbind()
    table = torch.randperm(6, dtype=torch.int32).view(3, 2).npu()
    nodes, build = [], contract.emitter().build
    monkeypatch.setattr(
        contract.emitter(), "build", lambda node, *how: nodes.append(node) or build(node, *how)
    )
    query = randn(3, 4, 64, dtype=torch.float16)
    check(lambda query: attend(query, key, value, table), query, **within(torch.float16))
    assert (form.PagedAttention in map(type, nodes)) == is_node


@pytest.mark.only_on("cuda", reason="it is about cuDNN")
@pytest.mark.parametrize("batch", [1, 256])
def test_cudnn_keeps_a_batch_that_fills_the_gpu(batch):
    key, value = randn(2, batch, 2, 64, 64, dtype=torch.float16).unbind()

    def attend(query):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(query, key, value)

    graph = check(attend, randn(batch, 2, 1, 64, dtype=torch.float16), **within(torch.float16))
    assert outline(graph).endswith("]") == (batch == 1)
