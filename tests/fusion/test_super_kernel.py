"""What is fused, and that memory and order keep their meaning. No run is compiled here."""

import gc
import random
import threading

import pytest
import torch
import triton
import triton.language as tl

import torch_npu
from anynpu import strict
from anynpu.fusion import optimizer
from anynpu.fusion.emitters import contract, inductor
from anynpu.fusion.passes import lanes
from anynpu.fusion.views import View
from anynpu.fusion.work import Work
from torch_npu import npu

from .fused import capture, check, optimize, outline, randn, super_kernels, tasks

pytestmark = pytest.mark.usefixtures("uncompiled")
weak = torch_npu._C._weak_ref_tensor


def test_runs_end_at_what_cannot_be_fused_and_the_dump_says_why():
    graph = check(lambda x: x.sin().cos().cumsum(0).exp().cumsum(0).tanh().neg(), randn(8))
    assert outline(graph) == "[sin cos] cumsum exp cumsum [tanh neg]"
    first, last = super_kernels(graph)
    assert all(f" at {__file__}:" in member for member in first["Members"])
    assert first["Ended Because"].startswith("aten::cumsum follows, and the engine has a kernel")
    assert last["Ended Because"] == "the graph ends"
    assert "no neighbour" in tasks(graph)[2]["args"]["Not Fused Because"]


def test_intermediates_are_not_stored(uncompiled):
    check(lambda x: x.sin().cos().exp(), randn(8))
    (run,) = uncompiled
    assert (len(run.reads), len(run.writes), len(run.locals)) == (1, 1, 2)


def test_identical_runs_are_built_once(uncompiled):
    def layers(x, scales):
        for scale in scales:
            x = (x * scale).tanh().cumsum(0)
        return x

    assert len(super_kernels(check(layers, randn(8), randn(5, 8)))) == 5
    check(layers, randn(8), randn(2, 8))
    assert len(uncompiled) == 1


@pytest.mark.parametrize(
    "keep", [lambda each: each, weak, lambda each: each[2:], torch.Tensor.detach]
)
def test_an_intermediate_that_is_kept_is_written_at_its_address(keep):
    def step(x):
        middle = x.sin()
        return keep(middle), middle.cos().exp()

    x = randn(8)
    graph, (middle, last) = capture(step, x)
    optimize(graph)
    gc.collect()
    npu.empty_cache()
    graph.replay()
    assert outline(graph) == "[sin cos exp]"
    torch.testing.assert_close((middle, last), (x.sin()[-len(middle) :], x.sin().cos().exp()))


def test_what_only_a_later_graph_reads_is_still_written():
    x = randn(8)
    first, handed = capture(lambda: [x.sin().cos()])
    second, result = capture(lambda: handed.pop().exp().neg(), pool=first.pool())
    for graph in (first, second):
        optimize(graph)
    first.replay()
    second.replay()
    torch.testing.assert_close(result, -x.sin().cos().exp())


def test_a_result_may_lie_where_an_input_of_its_run_did():
    x = randn(8, 8)
    first, handed = capture(lambda: [x.cumsum(0)])
    address = handed[0].data_ptr()
    second, result = capture(lambda: handed.pop().flip(0).flip(1), pool=first.pool())
    assert result.data_ptr() == address
    optimize(second)
    first.replay()
    second.replay()
    torch.testing.assert_close(result, x.cumsum(0).flip(0, 1))


def test_memory_that_is_reached_by_its_address_alone_is_still_written():
    def step(x):
        middle = x.sin().cos()
        storage = torch._C._construct_storage_from_data_pointer(middle.data_ptr(), x.device, 32)
        return x.new_empty(0).set_(storage).cumsum(0)

    x = randn(8)
    graph, result = capture(step, x)
    optimize(graph)
    graph.replay()
    torch.testing.assert_close(result, x.sin().cos().cumsum(0))


@triton.jit
def _follow(table, out):
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    target = tl.load(table + 1).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))
    tl.store(out + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)))


def test_tensors_in_a_kernels_table_of_pointers_keep_their_addresses(uncompiled):
    table = torch.zeros(2, dtype=torch.int64, device="npu")

    def step(x):
        source, target, out = x.sin().cos(), torch.empty_like(x), torch.empty_like(x)
        table[0].fill_(source.data_ptr())
        table[1].fill_(target.data_ptr())
        _follow[(1,)](table, out)
        return out, target.exp().neg()

    check(step, randn(8))
    assert [len(run.locals) for run in uncompiled] == [1, 1]  # the dead ones are still fused away


def _in_parts(x):
    out = torch.empty_like(x)
    out[:, :4] = x[:, 4:].neg()
    out[:, 4:] = x[:, :4]
    return out * 2


def _through_views(x):
    y = x.sin()
    y.t()[::2].mul_(2)
    x.add_(y[1].expand(8, 8))
    return y.view(2, 4, 8).permute(2, 0, 1) + x[0, 0]


def _part_then_whole(x):
    part = x.view(-1)[:12].mul_(2)
    return part.view(4, 3).sin(), x.fill_(1)


def _resized(x):
    out = x.new_empty(0)
    torch.add(x, 1, out=out)
    return out.resize_(100)[:64].exp().neg()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_in_parts, "[neg copy_ copy_ mul]"),
        (_through_views, "[sin mul_ add_ add]"),
        (_part_then_whole, "[mul_ sin] fill_"),
        (_resized, "add copy_ [exp neg]"),
        (lambda x: x.neg().exp().view(torch.int32).add(1).neg(), "[neg exp] [add neg]"),
        (lambda x: x.neg().exp().flatten().unfold(0, 4, 1).sin().cos(), "[neg exp] [sin cos]"),
        (lambda x: x.int() * 0.5 + torch.tensor(2.0, dtype=torch.float64), "[copy_ mul add]"),
        (lambda x: torch.fft.fft(x.sin().cos()).conj().mul(2).imag, None),
        (lambda x: x[:0].sin().cos(), "sin cos"),
    ],
)
def test_views_and_writes_keep_their_meaning(function, expected):
    graph = check(function, randn(8, 8))
    assert expected in (None, outline(graph))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.div(0.1, rounding_mode="floor"), "round the quotient"),  # 1 // 0.1 is 9
        (lambda x: x.half() > x[0, 0], "without rounding"),
        (lambda x: x.lgamma(), "kernel of its own"),
        (lambda x: torch.cat([x.view(torch.uint8)] * 2), "bytes"),
        (lambda x: torch.stack(x.view(-1).unbind()), "more than 16 inputs"),
    ],
)
def test_what_inductor_would_get_wrong_stays(function, reason):
    *_, last = tasks(check(lambda x: function(x.sin().neg()), randn(8, 8)))
    assert reason in last["args"]["Not Fused Because"]


def test_comparisons_that_round_nothing_are_fused():
    graph = check(lambda x, y: (x > 0, x == -torch.inf, x < y, y != 0.1), randn(8).half(), randn(8))
    assert outline(graph) == "[gt eq lt ne]"


def test_integers_are_promoted_as_they_were_at_the_capture(uncompiled):
    x = torch.arange(8, device="npu")
    captures = [capture(lambda: (x.neg() > -2, x * 0.5)) for _ in range(2)]
    first, second = (graph for graph, _ in captures)
    optimize(first)
    torch.set_default_dtype(torch.bfloat16)
    try:
        optimize(second)
    finally:
        torch.set_default_dtype(torch.float32)
    assert (outline(first), outline(second)) == ("[neg gt mul]", "[neg gt] mul")
    assert [each.default_dtype for each in uncompiled] == [torch.float32, torch.bfloat16]


def test_a_path_reaches_the_elements_of_its_view():
    rng, memory, found = random.Random(0), torch.arange(2 * 6 * 8.0), 0

    def some_view(tensor):
        for dim, size in enumerate(tensor.shape):
            part = slice(rng.choice([0, rng.randrange(size)]), None, rng.choice([1, 1, 2, 3]))
            tensor = tensor[(slice(None),) * dim + (rng.choice([part, slice(None)]),)]
        return tensor.permute(rng.sample(range(tensor.dim()), tensor.dim()))

    def described(tensor):
        return View(
            1, 4 * tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride(), None
        )

    for _ in range(2000):
        shapes = [(2, 6, 8), (12, 8), (96,), (4, 24), (3, 1, 32)]
        frame = some_view(memory.view(rng.choice(shapes)))
        part = some_view(rng.choice([frame, memory.view(rng.choice(shapes))]))
        part = rng.choice([part, part.expand(2, *part.shape)])
        if path := described(frame).path_to(described(part)):
            assert torch.equal(path.follow(frame), part)
            found += 1
    assert found > 800


def test_random_draws_are_identical():
    generator = torch.Generator("npu")

    def step(x):
        return torch.rand_like(x), x.sin().cos(), torch.randn(8, device="npu", generator=generator)

    x = randn(8)
    graph, results = capture(step, x)
    optimize(graph)
    drawn = []
    for run in (lambda: graph.replay() or results, lambda: step(x)):
        npu.manual_seed(1)
        generator.manual_seed(2)
        drawn.append([[each.clone() for each in run()[::2]] for _ in range(2)])
    torch.testing.assert_close(*drawn, rtol=0, atol=0)


def test_optimising_runs_nothing_and_draws_nothing():
    x, state = torch.ones(8, device="npu"), npu.get_rng_state()
    graph, _ = capture(lambda: x.add_(1).mul_(2).cumsum_(0).uniform_())
    optimize(graph)
    assert x.tolist() == [1] * 8
    assert torch.equal(npu.get_rng_state(), state)


def test_strict_mode_finds_nothing_wrong():
    with strict.enabled():
        check(
            lambda x: (x * 0.5).sin().cumsum(0).exp().neg(),
            randn(8),
            options={"constant_codegen": 0},
        )


def test_a_graph_from_inference_mode_and_autocast_is_optimised_outside_them():
    with torch.inference_mode():
        x = randn(8, 8)
        with torch.autocast("npu"):
            graph, result = capture(lambda: (x.neg_() @ x).sin().cos().cumsum_(0))
            expected = (x @ x).sin().cos().cumsum(0).to(result.dtype)
    optimize(graph)
    graph.replay()
    torch.testing.assert_close(result, expected, atol=0.05, rtol=0)


def _gated(x, out):
    gate, stream = npu.ExternalEvent(), npu.current_stream()
    y = x.sin().cos()
    gate.wait()
    npu.graph_task_group_begin(stream)
    torch.add(y, x, alpha=1, out=out).neg_()
    handle = npu.graph_task_group_end(stream)
    return gate, handle, weak(y), out.exp().tanh()


@pytest.mark.parametrize("when", ["before the replay", "while it waits"])
def test_a_group_stays_updatable_replay_first(when):
    x, out, side = randn(8), randn(8), npu.Stream()
    graph, (gate, handle, y, result) = capture(_gated, x, out)
    if when == "before the replay":
        optimize(graph)
    for alpha in (2, 3):
        graph.replay()
        optimize(graph)
        with npu.stream(side):
            npu.graph_task_update_begin(side, handle)
            torch.add(y, x, alpha=alpha, out=out).neg_()
            npu.graph_task_update_end(side)
            gate.record()
        torch.testing.assert_close(result, (-x.sin().cos() - alpha * x).exp().tanh())
    assert outline(graph) == "[sin cos] add neg_ [exp tanh]"
    assert super_kernels(graph)[0]["Ended Because"] == "an ExternalEvent follows"


def test_callbacks_see_what_came_before_them_and_not_what_follows():
    x, host, seen = torch.zeros(1, device="npu"), torch.zeros(1).pin_memory(), []

    def step():
        host.copy_(x.add_(1).mul_(2), non_blocking=True)
        npu._launch_host_func(npu.current_stream(), lambda _: seen.append(host.item()), None)
        x.add_(1).mul_(3)

    stream = npu.Stream()
    npu._subscribe_report(stream)
    graph, _ = capture(step, stream=stream)
    optimize(graph)
    for _ in range(2):
        graph.replay()
    npu.synchronize()
    npu._unsubscribe_report(stream)
    assert (seen, outline(graph)) == ([2, 20], "[add_ mul_] copy_ [add_ mul_]")


@pytest.mark.only_on("cpu", reason="a bad index ends the CUDA context")
def test_a_bad_index_is_still_an_error():
    x, index = randn(8), torch.tensor([99], device="npu")
    graph, _ = capture(lambda: x.sin().cos()[index].neg())
    optimize(graph)
    with pytest.raises(IndexError, match="99"):
        graph.replay()


def test_memory_of_intermediates_is_given_back():
    def reserved():
        gc.collect()
        npu.synchronize()
        npu.empty_cache()
        return npu.memory_reserved()

    x = randn(2**22)
    warm, _ = capture(lambda: x[:8].sin().cos())
    optimize(warm)
    before = reserved()
    graph, result = capture(lambda: x.sum() + sum([x.sin(), x.cos(), x.tanh()]).sum())
    assert reserved() - before >= 3 * x.nbytes
    # A run in eager PyTorch would take the memory again.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contract.emitter(), "build", lambda *_: contract.Kernel(lambda *_: None))
        optimize(graph)
    assert reserved() - before < x.nbytes
    assert result.shape == ()


def test_graphs_that_shared_a_pool_still_share_their_intermediates():
    x, pool, graphs, reserved = randn(2**22), npu.graph_pool_handle(), [], []
    for _ in range(3):
        graphs.append(capture(lambda: x.cumsum(0).cumsum(0)[-8:].sin().cos(), pool=pool))
        optimize(graphs[-1][0])
        gc.collect()  # a run in eager PyTorch leaves a cycle
        npu.empty_cache()
        reserved.append(npu.memory_reserved())
    assert reserved[2] - reserved[0] < x.nbytes


def test_a_graph_keeps_alive_what_it_reads_and_writes():
    x = torch.ones(2**20, device="npu")
    graph, (dropped, kept) = capture(lambda x: (y := x.neg().neg(), y.cumsum(0)), x)
    optimize(graph)
    del x, dropped
    npu.empty_cache()
    others = [torch.full((2**20,), 7.0, device="npu") for _ in range(4)]
    graph.replay()
    assert kept[-1].item() == 2**20
    assert all(each.eq(7).all() for each in others)


def test_optimising_again_is_harmless_and_takes_new_options(uncompiled):
    x = randn(8)
    graph, result = capture(lambda: x.sin().cos())
    for debug_options, expected in [
        ({}, "[sin cos]"),
        ({}, "[sin cos]"),
        ({"debug_per_op_max_core_num": 1}, "[sin] [cos]"),
        ({}, "[sin cos]"),
    ]:
        optimize(graph, None, debug_options)
        x.normal_()
        graph.replay()
        assert outline(graph) == expected
        torch.testing.assert_close(result, x.sin().cos())
    assert len(uncompiled) == 3


def test_a_reset_graph_is_captured_and_optimised_anew():
    x = randn(8)
    graph, _ = capture(lambda: x.sin().cos())
    optimize(graph)
    graph.reset()
    with npu.graph(graph):
        result = x.exp().neg()
    assert outline(graph) == "exp neg"
    optimize(graph)
    graph.replay()
    torch.testing.assert_close(result, -x.exp())


def test_runs_that_fail_to_build_stay_with_one_warning(monkeypatch):
    build = contract.emitter().build

    def fussy(run, *arguments):
        if "sin" in repr(run):
            raise ValueError("no sines")
        return build(run, *arguments)

    def step():
        return x.sin().cos().cumsum(0).sin().exp().cumsum(0).tanh().neg()

    x = randn(8)
    graph, result = capture(step)
    monkeypatch.setattr(contract.emitter(), "build", fussy)
    with pytest.warns(UserWarning, match="2 of its kernels.*aten::sin at.*no sines") as caught:
        graph.super_kernel_optimize()
    assert [each.filename for each in caught] == [__file__]
    assert outline(graph) == "sin cos cumsum sin exp cumsum [tanh neg]"
    graph.replay()
    torch.testing.assert_close(result, step())

    monkeypatch.setattr(contract.emitter(), "build", build)
    optimize(graph)
    assert len(super_kernels(graph)) == 3


@pytest.mark.parametrize("stage", ["building", "rewriting"])
def test_an_interrupted_optimise_leaves_the_graph_as_it_was(monkeypatch, stage):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = randn(8)
    graph, result = capture(lambda: x.cumsum(0).sin().cos())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        build = interrupt if stage == "building" else lambda *_: contract.Kernel(interrupt)
        patch.setattr(contract.emitter(), "build", build)
        graph.super_kernel_optimize()
    assert outline(graph) == "cumsum sin cos"
    graph.replay()
    torch.testing.assert_close(result, x.cumsum(0).sin().cos())
    check(lambda x: x.exp().neg(), x)


def test_an_optimise_that_is_interrupted_at_its_very_end_can_be_repeated(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = randn(8)
    graph, result = capture(lambda: x.sin().cos().cumsum(0).exp().neg())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimizer._Optimizer, "report", interrupt)
        graph.super_kernel_optimize()
    optimize(graph)
    graph.replay()
    assert outline(graph) == "[sin cos] cumsum [exp neg]"
    torch.testing.assert_close(result, -x.sin().cos().cumsum(0).exp())


def test_the_cache_tells_inductors_settings():
    with torch._inductor.config.patch({"cpp.simdlen": 256}):
        narrower = inductor.keyed("key")
    assert narrower != inductor.keyed("key")


def test_another_thread_may_replay_meanwhile():
    x, done, replays = torch.zeros(8, device="npu"), threading.Event(), []
    graph, _ = capture(lambda: x.add_(2).sub_(1))

    def replay():
        while not done.wait(0.001):
            replays.append(graph.replay())

    thread = threading.Thread(target=replay)
    thread.start()
    try:
        for turn in range(20):
            optimize(graph, {"stream_fusion": turn % 2})
    finally:
        done.set()
        thread.join()
    assert x.tolist() == [len(replays)] * 8


def test_a_graph_of_the_second_device_is_optimised_from_the_first():
    x = torch.randn(8, device="npu:1")
    with npu.device(1):
        graph, result = capture(lambda: x.sin().cos().cumsum(0).exp().neg())
    optimize(graph)
    graph.replay()
    assert (npu.current_device(), len(super_kernels(graph))) == (0, 2)
    torch.testing.assert_close(result, -x.sin().cos().cumsum(0).exp())


@pytest.mark.parametrize("by_dependence", [False, True])
def test_lanes_order_every_conflict_and_overlap_the_rest(by_dependence):
    rng = random.Random(0)

    def some_views():
        return [View(rng.randint(1, 12), 0, torch.uint8, (1,), (1,), None)]

    for _ in range(20):
        units = [
            Work(stream=rng.randrange(5), reads=some_views(), writes=some_views())
            for _ in range(30)
        ]
        placements, earlier, last_in_lane = lanes.place(units, 4, by_dependence), [], {}
        for position, (unit, placement) in enumerate(zip(units, placements, strict=True)):
            direct = {*placement.after, last_in_lane.get(placement.lane)} - {None}
            earlier.append(direct.union(*(earlier[each] for each in direct)))
            last_in_lane[placement.lane] = position
            conflicts = {each for each in range(position) if unit.conflicts_with(units[each])}
            assert conflicts <= earlier[-1]
        assert any(len(each) < position for position, each in enumerate(earlier))


@pytest.mark.parametrize("by_dependence", [False, True])
def test_no_lane_writes_a_part_of_a_tensor_before_it_is_allocated(by_dependence):
    halves = [View(1, start, torch.uint8, (4,), (1,), None) for start in (0, 4)]
    units = [Work(stream=stream, reads=[], writes=[half]) for stream, half in enumerate(halves)]
    first, second = lanes.place(units, 4, by_dependence)
    assert second.lane == first.lane or second.after == (0,)
