import gc
import importlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from anynpu.graphs.handlers import updatable_arguments
from tests.device.waiting import poll
from torch_npu import npu

REGISTRY = importlib.import_module(
    "torch_npu.npu._npugraph_handlers.npugraph_handler"
)._NPU_GRAPH_OP_HANDLERS

issued = []


def head_sums_out(x, lengths, *, scale=1.0, out):
    """out[i] = scale * x[i, :lengths[i]].sum()"""
    issued.append(lengths)
    for row, length in enumerate(lengths):
        torch.sum(x[row, :length], 0, out=out[row])
    out.mul_(scale)
    if min(lengths) < 0:  # only now, so that a failure leaves a whole set of launches behind
        raise ValueError("a length is negative")
    return out


def head_sums(x, lengths, *, scale=1.0):
    return head_sums_out(x, lengths, scale=scale, out=x.new_empty(len(lengths)))


library = torch.library.Library("auto_dispatch_test", "DEF")
library.define("head_sums(Tensor x, int[] lengths, *, float scale=1.0) -> Tensor")
library.define(
    "head_sums.out(Tensor x, int[] lengths, *, float scale=1.0, Tensor(a!) out) -> Tensor(a!)"
)
library.define("wrapper(Tensor x) -> Tensor")
OPS = torch.ops.auto_dispatch_test
library.impl("head_sums", head_sums, "CompositeExplicitAutograd")
library.impl("head_sums.out", head_sums_out, "CompositeExplicitAutograd")
library.impl("wrapper", lambda x: OPS.head_sums(x, [1, 1]), "CompositeImplicitAutograd")

NAMES = ["head_sums.default", "head_sums.out"]


class Plain(npu.NpuGraphOpHandler):
    UPDATE_SPECS = dict.fromkeys(NAMES, (("arg", 1, "lengths"), ("arg", 9, "beyond")))


class AsOut(Plain):
    @classmethod
    def prepare_capture(cls, func, args, kwargs):
        out = kwargs["out"] if "out" in kwargs else args[0].new_empty(len(args[1]))
        return OPS.head_sums.out, args, {**kwargs, "out": out}

    @classmethod
    def postprocess_result(cls, result, kwargs):
        return kwargs["out"]


def register(handler):
    return npu.register_npu_graph_handler(NAMES)(handler)


@pytest.fixture(autouse=True)
def registry():
    register(AsOut)
    yield
    for name in NAMES:
        REGISTRY.pop(name, None)


@pytest.fixture
def x():
    return torch.randn(2, 8).npu()


def out_form(x, lengths, **kwargs):
    return OPS.head_sums(x, lengths, **kwargs, out=x.new_empty(2))


def two_layers(x, first=(1, 1), second=(1, 1), scale=2.0, operator=OPS.head_sums):
    hidden = x + operator(x, list(first), scale=scale)[:, None]
    return operator(hidden, list(second)) * 3


def capture(function, *args, **kwargs):
    graph = npu.NPUGraph()
    with npu.graph(graph, auto_dispatch_capture=True):
        result = function(*args, **kwargs)
    return graph, result


def records(graph):
    return graph.graph_dispatch_mode.graph_dispatch_records


def update_first(graph, update_input):
    graph.update(update_input)
    graph.replay()


def replay_first(graph, update_input):
    graph.replay()
    assert not npu.current_stream().query()
    graph.update(cpu_update_input=update_input)


def second_thread(graph, update_input):
    graph.replay()
    with ThreadPoolExecutor(1) as thread:
        updated = thread.submit(graph.update, update_input)
        npu.current_stream().synchronize()
        updated.result()


@pytest.mark.parametrize("step", [update_first, replay_first, second_thread])
@pytest.mark.parametrize(
    ("handler", "operator"),
    [(AsOut, OPS.head_sums), (Plain, OPS.head_sums), (Plain, out_form)],
    ids=["functional as out", "functional", "out"],
)
def test_each_replay_gets_its_update(x, step, handler, operator):
    register(handler)
    graph, y = capture(two_layers, x, operator=operator)
    for first, second in [([2, 3], [8, 1]), ([5, 4], [3, 7]), ([8, 8], [2, 2])]:
        x.normal_()
        step(graph, [{"lengths": first}, {"lengths": second}])
        assert_close(y.cpu(), two_layers(x.cpu(), first, second))


def test_one_dict_serves_all_and_its_values_stick(x):
    graph, y = capture(two_layers, x)
    lengths = [3, 4]
    update_first(graph, [{"lengths": lengths}])
    lengths[0] = 7
    # Only the first call was given a scale. The second left it at its default.
    for change, scale in [({}, 2.0), ({"scale": 5.0}, 5.0), ({}, 5.0)]:
        x.normal_()
        replay_first(graph, [change])
        assert_close(y.cpu(), two_layers(x.cpu(), [3, 4], [3, 4], scale))


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ([{"length": [3, 4]}], "length"),
        ([{"lengths": [3, 4], "scael": 1.0}], "scael"),
        ([{"beyond": 2}], "beyond"),
        ([{}, {"scale": 5.0}], "scale"),
        ([{"context_lens": [3, 4]}], "context_lens"),
    ],
)
def test_a_key_that_would_change_nothing_raises(x, change, refused):
    graph, y = capture(two_layers, x)
    with pytest.raises(RuntimeError, match=rf"head_sums.out cannot take \['{refused}'\].*lengths"):
        graph.update(change)
    update_first(graph, [{}])
    assert_close(y.cpu(), two_layers(x.cpu()))
    update_first(graph, [{"lengths": [3, 4], "context_lens": [3, 4]}])  # another handler's
    assert_close(y.cpu(), two_layers(x.cpu(), [3, 4], [3, 4]))


@pytest.mark.parametrize(
    ("calls", "lengths"),
    [
        ("UURR", [1, 2]),
        ("UUURRRUURR", [1, 2, 3, 4, 5]),
        ("UUR", [2]),
        ("UURUR", [2, 3]),
        ("UURQRU", [2, 3]),
        ("UUURR", [2, 3]),
        ("RRUU", [1, 2]),
        ("U" * 70 + "R", [6]),
    ],
)
def test_updates_that_run_ahead(x, calls, lengths):
    graph, y = capture(two_layers, x)
    results, numbers = [], itertools.cycle(range(1, 9))
    for call in calls:
        if call == "U":
            graph.update([{"lengths": [next(numbers)] * 2}])
        elif call == "R":
            graph.replay()
            results.append(y.clone())
        else:
            poll(npu.current_stream())
    expected = [two_layers(x.cpu(), [n, n], [n, n]) for n in lengths]
    assert_close([each.cpu() for each in results], expected)


def test_specs_can_name_keywords_and_rebind_tensors(x):
    @register
    class More(AsOut):
        UPDATE_SPECS = dict.fromkeys(NAMES, (("kwarg", "scale", "factor"), ("arg", 0, "x")))

    graph, y = capture(OPS.head_sums, x, [1, 1])
    replay_first(graph, [{"factor": 4.0, "x": x + 1}])
    assert_close(y, (x[:, 0] + 1) * 4)
    assert updatable_arguments(OPS.head_sums.default) == {"factor": "scale", "x": 0}
    assert updatable_arguments(OPS.wrapper.default) is None


def test_records_hold_the_call(x):
    graph, y = capture(OPS.head_sums, x, [2, 3], scale=2.0)
    (record,) = records(graph)
    assert isinstance(record.event, npu.ExternalEvent)
    assert record.op_cache_entry is OPS.head_sums.out
    assert record.args[0].data_ptr() == x.data_ptr()
    assert record.args[1:] == [[2, 3]]
    assert record.kwargs["out"].data_ptr() == y.data_ptr()
    stream = graph.graph_dispatch_mode.update_stream
    assert stream is npu.NPUGraph().graph_dispatch_mode.update_stream
    assert stream not in [npu.Stream() for _ in range(32)]


def test_records_leave_pool_memory_free_for_reuse(x):
    def addresses():
        temporary = x + 1
        address, result = temporary.data_ptr(), OPS.head_sums(temporary, [1, 1])
        del temporary
        return address, (x + 2).data_ptr(), result

    _, (first, second, _) = capture(addresses)
    assert first == second


def test_an_input_that_its_owner_dropped_stays_alive():
    graph, y = capture(OPS.head_sums, torch.ones(2, 1 << 16, device="npu"), [1, 1])
    for length in (2, 3):
        gc.collect()
        other = torch.zeros(2, 1 << 16, device="npu")
        update_first(graph, [{"lengths": [length, length]}])
        assert y.tolist() == [length, length]
        del other


def test_calls_that_are_not_handled_are_captured_plainly(x):
    @register
    class Picky(AsOut):
        @classmethod
        def should_handle(cls, func, args, kwargs):
            return args[1] != [2, 2]

    def body():
        return OPS.head_sums(x, [2, 2]), OPS.head_sums(torch.ones(2, 8), [3, 3])

    graph, (y, on_host) = capture(body)
    assert not records(graph)
    graph.replay()
    assert_close(y, x[:, :2].sum(1))
    assert on_host.tolist() == [3, 3]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_a_call_inside_a_composite_operator_is_found(x, mode):
    with mode():
        graph, y = capture(OPS.wrapper, x)
    replay_first(graph, [{"lengths": [4, 4]}])
    assert_close(y, x[:, :4].sum(1))


def test_an_update_ignores_the_autocast_of_its_caller():
    class Product(npu.NpuGraphOpHandler):
        UPDATE_SPECS = dict.fromkeys(["mm.default"], (("arg", 1, "other"),))

    npu.register_npu_graph_handler("mm.default")(Product)
    try:
        x = torch.randn(8, 8, device="npu")
        graph, y = capture(torch.mm, x, x)
        with torch.autocast("npu"):
            replay_first(graph, [{"other": x}])
    finally:
        del REGISTRY["mm.default"]
    assert_close(y, x @ x)


def test_the_mode_works_without_the_context_and_on_any_device():
    x, graph = torch.randn(2, 8, device="npu:1"), npu.NPUGraph()
    npu.synchronize(1)
    for _ in range(2):
        graph.reset()
        with npu.stream(npu.Stream(1)):
            graph.capture_begin()
            with graph.graph_dispatch_mode:
                y = two_layers(x)
            graph.capture_end()
        assert len(records(graph)) == 2
    update_first(graph, [{"lengths": [2, 5]}])
    assert_close(y.cpu(), two_layers(x.cpu(), [2, 5], [2, 5]))


def test_a_compiled_function_hides_no_operator(x):
    runs = []

    def backend(module, inputs):
        return lambda *args: runs.append(module) or module(*args)

    compiled = torch.compile(lambda x: OPS.head_sums(x + 1, [1, 1]), backend=backend)
    compiled(x)
    graph, y = capture(compiled, x)
    replay_first(graph, [{"lengths": [4, 4]}])
    assert_close(y, (x + 1)[:, :4].sum(1))
    compiled(x)
    assert len(runs) == 2, "it should run compiled before the capture and after"


def test_dynamo_leaves_the_mode_alone():
    graphs, x = [], torch.ones(2)

    @torch.compile(backend=lambda module, inputs: graphs.append(module) or module)
    def function():
        return x + 1

    with npu.NPUGraph().graph_dispatch_mode:
        assert function().tolist() == [2, 2]
    assert not graphs


def test_threads_can_update_different_graphs_at_once(x):
    captured = [capture(two_layers, x) for _ in range(2)]

    def update(graph):
        for _ in range(50):
            graph.update([{"lengths": [2, 3]}])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(update, [graph for graph, _ in captured]))
    for graph, y in captured:
        graph.replay()
        assert_close(y.cpu(), two_layers(x.cpu(), [2, 3], [2, 3]))


@pytest.mark.parametrize("in_flight", [False, True])
@pytest.mark.parametrize(
    ("handler", "bad", "message"),
    [
        (AsOut, [-1, 2], "a length is negative"),
        (AsOut, [2], "same number and kind of launches"),
        (AsOut, "text", "lengths"),
        (Plain, [2], "was captured for"),
    ],
)
def test_a_failed_update_changes_nothing(x, in_flight, handler, bad, message):
    register(handler)
    graph, y = capture(two_layers, x)
    if in_flight:
        graph.replay()
    with pytest.raises((RuntimeError, ValueError), match=message):
        graph.update([{"lengths": [4, 4], "scale": 9.0}, {"lengths": bad}])
    assert [record.args[1] for record in records(graph)] == [[1, 1], [1, 1]]
    assert records(graph)[0].kwargs["scale"] == 2.0
    assert npu.current_stream() == npu.default_stream()
    if not in_flight:
        graph.replay()
    graph.update([{}])
    assert_close(y.cpu(), two_layers(x.cpu()))
    # No gate was left open, so the next replay waits for its own update.
    replay_first(graph, [{"lengths": [5, 6]}])
    assert_close(y.cpu(), two_layers(x.cpu(), [5, 6], [5, 6]))


def test_a_call_that_raised_in_the_capture_does_not_stall_replays(x):
    def body():
        with pytest.raises(ValueError, match="negative"):
            OPS.head_sums(x, [-1, 1])
        return OPS.head_sums(x, [1, 1])

    graph, y = capture(body)
    replay_first(graph, [{"lengths": [3, 3]}])
    assert_close(y, x[:, :3].sum(1))


def test_update_refuses_bad_calls(x):
    plain = npu.NPUGraph()
    with npu.graph(plain):
        two_layers(x)
    assert not records(plain)
    with pytest.raises(RuntimeError, match="auto_dispatch_capture=True"):
        plain.update([{}])

    graph, _ = capture(two_layers, x)
    for count in (0, 3):
        with pytest.raises(RuntimeError, match=f"{count} dicts for 2 records"):
            graph.update([{}] * count)
    for wrong in ({"lengths": [1, 1]}, [[1, 1]]):
        with pytest.raises(TypeError, match="a list of dicts"):
            graph.update(wrong)
    del REGISTRY["head_sums.out"]
    with pytest.raises(RuntimeError, match=r"no handler is registered for head_sums\.out"):
        graph.update([{}])
    graph.reset()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.update([{}])


def test_a_swapped_operator_needs_a_handler(x):
    del REGISTRY["head_sums.out"]
    with pytest.raises(RuntimeError, match=r"head_sums\.out, for which no handler"):
        capture(two_layers, x)
    assert not torch._C._len_torch_dispatch_stack()


def test_registration(caplog):
    assert npu.register_npu_graph_handler("head_sums.out")(Plain) is Plain
    assert REGISTRY["head_sums.out"] is Plain
    assert "as the graph handler of head_sums.out" in caplog.text
    for name in ("space::op.default", OPS.head_sums.default):
        with pytest.raises(TypeError, match="names with no namespace"):
            npu.register_npu_graph_handler(name)
    with pytest.raises(TypeError, match="must subclass NpuGraphOpHandler"):
        register(dict)
    with pytest.raises(ValueError, match="UPDATE_SPECS must hold"):
        register(type("Bad", (Plain,), {"UPDATE_SPECS": {"op": [("arg", "one", "key")]}}))


def test_keywords_are_recorded_by_alias_or_by_copy(x):
    host = torch.ones(2)
    (alias,), copied = npu.NpuGraphOpHandler.record_wrap_kwarg("key", [(x,), host], ["key"])
    assert alias is not x
    assert alias.data_ptr() == x.data_ptr()
    host.zero_()
    assert copied.tolist() == [1, 1]


def test_auto_dispatch_does_not_import_dynamo(run_python):
    run_python("""
        import sys, torch
        from torch_npu import npu

        # Only a view, since many of PyTorch's meta kernels import Dynamo in any capture.
        x, graph = torch.ones(2, device="npu"), npu.NPUGraph()
        with npu.graph(graph, auto_dispatch_capture=True):
            x.view(1, 2)
        graph.update([{}])
        assert "torch._dynamo" not in sys.modules
    """)
