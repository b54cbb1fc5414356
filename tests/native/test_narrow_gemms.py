"""GEMMs and convolutions in types that oneDNN lacks. Turning it off makes any processor such."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.only_on("cpu", reason="cuBLAS and cuDNN have every narrow type")
NARROW = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def routes(function, *arguments):
    """The result, and which of our two routes were taken."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        result = function(*arguments)
    found = set()
    for event in profile.kineto_results.events():
        if event.name() == "anynpu::project":
            found.add("gemv")
        elif event.name().endswith(("mm", "_convolution")) and "float" in event.dtypes():
            found.add("float32")
    return result, found


def into(function, *shape):
    def write(*tensors):
        out = tensors[0].new_empty(*shape, 2)[..., 0]
        assert function(*tensors, out=out) is out
        return out

    return write


# The route, a function, and the shapes of its arguments. Many end inside a second panel.
CALLS = {
    "mm": ("float32", torch.mm, (40, 50), (50, 60)),
    "transposed": ("float32", lambda a, b: a.T @ b.T, (50, 40), (60, 50)),
    "many rows": ("float32", torch.mm, (1030, 9), (9, 11)),
    "many columns": ("float32", torch.addmm, (300,), (3, 2100), (2100, 300)),
    "gaps": ("float32", lambda a, b: a[:, ::2] @ b[::2, 1:], (40, 100), (100, 60)),
    "scaled": (
        "float32",
        lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2),
        *((1030, 1), (1030, 9), (9, 11)),
    ),
    "ignored NaN": (
        "float32",
        lambda c, a, b: torch.addmm(c * torch.nan, a, b, beta=0),
        *((40, 60), (40, 50), (50, 60)),
    ),
    "out": ("float32", into(torch.addmm, 40, 60), (60,), (40, 50), (50, 60)),
    "accumulated": (
        "float32",
        lambda c, a, b: torch.addmm(c, a, b, out=c),
        *((40, 60), (40, 50), (50, 60)),
    ),
    "bmm": ("float32", torch.bmm, (700, 16, 17), (700, 17, 18)),
    "bmm of large ones": ("float32", into(torch.bmm, 2, 3, 600), (2, 3, 900), (2, 900, 600)),
    "expanded": ("float32", lambda a, b: a.bmm(b.expand(5, -1, -1)), (5, 30, 31), (31, 32)),
    "baddbmm": ("float32", torch.baddbmm, (700, 1, 18), (700, 16, 17), (700, 17, 18)),
    "one token": ("gemv", F.linear, (1, 333), (201, 333)),
    "tokens with a bias": ("gemv", F.linear, (13, 71), (99, 71), (99,)),
    "rows with gaps": ("gemv", lambda x, w: F.linear(x[:, 1:], w[::2, :-1]), (5, 130), (300, 130)),
    "a bias for each token": ("float32", F.linear, (13, 71), (99, 71), (13, 99)),
    "conv1d": ("float32", F.conv1d, (2, 6, 50), (7, 6, 3), (7,)),
    "conv2d": ("float32", lambda x, w: F.conv2d(x, w, groups=2), (2, 6, 9, 9), (8, 3, 3, 3)),
    "conv_transpose3d": ("float32", F.conv_transpose3d, (1, 4, 5, 5, 5), (4, 5, 2, 2, 2)),
}


@NARROW
@pytest.mark.parametrize("name", CALLS)
def test_a_result_is_rounded_once(name, dtype):
    route, function, *shapes = CALLS[name]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    expected = function(*(each.double() for each in tensors))
    result, taken = routes(function, *(each.npu() for each in tensors))
    assert taken == {route} and result.dtype == dtype
    assert_close(result.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=2e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_sums_of_int8_are_exact_past_what_float32_holds(transposed):
    a = torch.randint(100, 128, (9, 5001), dtype=torch.int8)
    b = torch.randint(-128, -100, (5001, 260), dtype=torch.int8)
    b = b.T.contiguous().T if transposed else b
    result, taken = routes(torch._int_mm, a.npu(), b.npu())
    assert taken == {"float32"} and result.dtype == torch.int32
    assert torch.equal(result.cpu().double(), a.double() @ b.double())


@pytest.mark.parametrize("how", ["captured", "queued", "compiled"])
def test_every_way_of_running_takes_the_route(how, hold):
    a, b = torch.randn(2, 64, 64, dtype=torch.float16, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        captured = a @ b
    compiled = torch.compile(lambda a, b: a @ b)

    def queued():
        gate = hold()
        result = a @ b
        gate.open()
        return result

    run = {
        "captured": lambda: graph.replay() or captured,
        "queued": queued,
        "compiled": lambda: compiled(a, b),
    }[how]
    run()
    result, taken = routes(lambda: run().cpu())
    assert taken == {"float32"} and torch.equal(result, (a @ b).cpu())


def test_other_calls_stay_with_pytorch():
    large, small = torch.randn(64, 64).half(), torch.randn(8, 8).half().npu()
    assert not routes(torch.mm, large, large)[1]
    assert not routes(torch.mm, small, small)[1]


@pytest.mark.parametrize("shape", [(2, 8, 9, 9), (2, 8, 5, 5, 5)], ids=["2d", "3d"])
def test_a_convolution_has_the_layout_that_tracers_expect(shape):
    x = torch.randn(shape).half().movedim(1, -1).contiguous().movedim(-1, 1)
    weight = torch.randn(8, 8, *[3] * (x.dim() - 2)).half()
    convolve = F.conv2d if x.dim() == 4 else F.conv3d
    assert convolve(x.npu(), weight.npu()).stride() == convolve(x, weight).stride()


def test_bad_calls_keep_their_errors():
    a = torch.randn(64, 64, dtype=torch.float16, device="npu")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ a[1:]
    with pytest.raises(RuntimeError, match="same dtype"):
        a @ a.bfloat16()
    with pytest.raises(RuntimeError, match="expanded size"):
        torch.addmm(a[1:], a, a)


def test_the_gemv_is_loaded_when_it_is_first_needed(run_python):
    run_python("""
        import torch, torch_npu

        torch.backends.mkldnn.enabled = False
        x = torch.ones(300, 300, dtype=torch.float16, device="npu")
        assert not hasattr(torch.ops.anynpu, "project")
        assert (x[:1] @ x.T).tolist() == [[300] * 300]
        assert hasattr(torch.ops.anynpu, "project")
    """)
