"""Each check has a program that fails it, and the same program put right."""

import inspect
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import torch_npu
from anynpu import strict
from anynpu.graphs.handlers import npugraph_handler
from anynpu.strict import StrictModeError, StrictModeWarning
from tests.device.waiting import poll
from torch_npu import npu

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def strict_mode():
    npu.synchronize()
    with strict.enabled():
        yield
    npu.synchronize()


@pytest.fixture
def side():
    return npu.Stream()


def settled(*shape, **options):
    tensor = torch.zeros(*shape, device="npu", **options)
    npu.synchronize()
    return tensor


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_a_race_names_both_lines_and_writes_nothing(side):
    x = settled(8)
    with npu.stream(side):
        first = next_line()
        x.fill_(1)
    with pytest.raises(StrictModeError) as caught:
        second = next_line()
        x.add_(5)
    assert f"aten::fill_.Scalar at {first}, on stream {side.stream_id} of npu:0" in str(
        caught.value
    )
    assert f"aten::add_.Tensor at {second}, on the default stream" in str(caught.value)
    side.synchronize()
    assert x.tolist() == [1] * 8


def by_polling(side):
    poll(side.record_event())


def by_reading_back(side):
    with npu.stream(side):
        torch.ones(1, device="npu").item()


def by_copying_back(side):
    with npu.stream(side):
        torch.ones(2, device="npu").cpu()


def through_a_third(side):
    third = npu.Stream()
    third.wait_stream(side)
    npu.current_stream().wait_stream(third)


def by_external_event(side):
    event = npu.ExternalEvent()
    event.wait()
    event.record(side)


ORDERINGS = [
    lambda side: npu.current_stream().wait_stream(side),
    lambda side: side.record_event().wait(),
    lambda side: side.record_event().synchronize(),
    lambda side: side.synchronize(),
    lambda side: npu.synchronize(),
    *(by_polling, by_reading_back, by_copying_back, through_a_third, by_external_event),
]
NO_ORDERINGS = [
    lambda side: None,
    lambda side: side.wait_stream(npu.current_stream()),
    lambda side: npu.current_stream().synchronize(),
    lambda side: npu.synchronize(1),
]


@pytest.mark.parametrize("between", ORDERINGS + NO_ORDERINGS)
@pytest.mark.parametrize("steps", [("zero_", "neg"), ("neg", "zero_"), ("zero_", "zero_")])
def test_what_orders_two_streams(steps, between, side):
    x = settled(8)
    with npu.stream(side):
        getattr(x, steps[0])()
    between(side)
    if between in ORDERINGS:
        getattr(x, steps[1])()
    else:
        with pytest.raises(StrictModeError, match="a race between streams"):
            getattr(x, steps[1])()


def test_an_event_orders_only_what_came_before_it(side):
    x, early = settled(8), side.record_event()
    with npu.stream(side):
        y = x + 1
    early.wait()
    with pytest.raises(StrictModeError, match=r"aten::add.Tensor at .* writes .* reads"):
        y.sum()


def test_readers_and_separate_parts_do_not_race(side):
    x, table, rows = settled(4, 8), settled(4, 8), torch.arange(2, device="npu")
    later_rows, values = rows + 2, settled(2, 8)
    with npu.stream(side):
        values.sum(), x[:, ::2].fill_(1), table.index_copy_(0, rows, values)
    values.sum(), x[:, 1::2].fill_(2), table.index_copy_(0, later_rows, values)
    for race in (x[3, 6:].neg, table.zero_):
        with pytest.raises(StrictModeError, match="a race"):
            race()


def test_another_thread_and_compiled_code_are_watched(side):
    x, double = settled(8), torch.compile(lambda x: x * 2)
    double(x), npu.synchronize()

    def fill():
        with npu.stream(side):
            x.fill_(1)

    thread = threading.Thread(target=fill)
    thread.start(), thread.join()
    with pytest.raises(
        StrictModeError, match=r"writes a tensor that torch.compile at .*test_strict"
    ):
        double(x)


def test_compiled_code_may_read_one_part_while_another_is_written(side):
    x, first_row = settled(2, 8), torch.compile(lambda x: x[0] * 2)
    first_row(x), npu.synchronize()
    with npu.stream(side):
        x[1].fill_(1)
    assert first_row(x).tolist() == [0] * 8


def test_an_inner_block_leaves_strict_mode_on():
    with strict.enabled():
        pass
    with pytest.warns(StrictModeWarning, match="float64"):
        settled(1).double()


def test_a_replay_races_like_the_operators_in_it(side):
    x, graph = settled(8), npu.NPUGraph()
    with npu.graph(graph):
        y = x.cos().sin()
    with npu.stream(side):
        x.fill_(1)
    with pytest.raises(StrictModeError, match="writes a tensor that a replay at"):
        graph.replay()
    npu.current_stream().wait_stream(side)
    graph.replay()
    with npu.stream(side), pytest.raises(StrictModeError, match=r"a replay at .* writes"):
        y.sum()


def test_a_later_replay_races_as_the_first_does(side):
    x, graph = settled(8), npu.NPUGraph()
    with npu.graph(graph):
        y = x + 1
    graph.replay(), npu.synchronize()
    line = next_line()
    graph.replay()
    with npu.stream(side), pytest.raises(StrictModeError, match=f"a replay at {line}"):
        y.sum()
    npu.synchronize()
    with npu.stream(side):
        x.fill_(1)
    with pytest.raises(StrictModeError, match="writes a tensor that a replay at"):
        graph.replay()


def test_a_gated_replay_may_come_before_its_inputs(side):
    x, graph, ready = settled(8), npu.NPUGraph(), npu.ExternalEvent()
    with npu.graph(graph):
        ready.wait()
        y = x + 1
    graph.replay()
    with npu.stream(side):
        x.fill_(2)
        ready.record()
    assert (x + y).tolist() == [5] * 8


def gated_copy(source, target):
    graph, ready, stream = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
    with npu.graph(graph, stream=stream):
        ready.wait()
        npu.graph_task_group_begin(stream)
        torch.neg(source, out=target)
        handle = npu.graph_task_group_end(stream)
    return graph, ready, handle


@pytest.mark.parametrize("order", [1, -1], ids=["replay first", "record first"])
def test_a_gate_orders_only_the_stream_that_opens_it(order, side):
    x, y = settled(8), settled(8)
    graph, ready, _ = gated_copy(x, y)
    first, second = [graph.replay, lambda: ready.record(side)][::order]
    with npu.stream(side):
        x.fill_(1)
    first(), second(), npu.synchronize()
    with npu.stream(npu.Stream()):
        x.fill_(1)
    first()
    with pytest.raises(StrictModeError, match=r"fill_.* writes a tensor that a replay at .* reads"):
        second()


def test_an_update_replaces_what_its_group_touches(side):
    old, new, y = settled(8), settled(8), settled(8)
    graph, ready, handle = gated_copy(old, y)
    graph.replay()
    with npu.stream(side):
        npu.graph_task_update_begin(side, handle)
        torch.neg(new, out=y)
        npu.graph_task_update_end(side)
        ready.record()
        old.fill_(1)
        with pytest.raises(StrictModeError, match=r"a replay at .* reads"):
            new.fill_(1)


def test_all_that_waits_for_a_gate_follows_its_opener(side):
    x, ready, early, late = settled(8), npu.ExternalEvent(), npu.Stream(), npu.Stream()
    ready.wait()
    y = x + 1
    passed = npu.current_stream().record_event()
    early.wait_event(passed)
    with npu.stream(side):
        x.fill_(2)
        ready.record()
    late.wait_event(passed)
    with npu.stream(early):
        first = x + y
    with npu.stream(late):
        second = x + y
    npu.synchronize()
    assert first.tolist() == second.tolist() == [5] * 8


def test_a_graph_may_record_an_external_event(side):
    x, graph, done = settled(8), npu.NPUGraph(), npu.ExternalEvent()
    with npu.graph(graph):
        x.fill_(1), done.record()
    graph.replay()
    with npu.stream(side):
        with pytest.raises(StrictModeError, match=r"a replay at .* writes"):
            x.sum()
        done.wait()
        assert x.sum().item() == 8


def test_the_branches_of_a_capture_race(side):
    x = settled(8)
    with npu.graph(npu.NPUGraph()):
        own = npu.current_stream()
        side.wait_stream(own)
        with npu.stream(side):
            x.fill_(1)
        with pytest.raises(StrictModeError, match="a race"):
            x.sum()
        own.wait_stream(side)
        x.sum()


def test_an_operator_that_has_passed_before_still_races(side):
    x = settled(2, 8)
    x[0].fill_(1)
    line = next_line()
    x[0].fill_(1)
    with npu.stream(side):
        x[1].fill_(1), x[1].fill_(1)
        with pytest.raises(StrictModeError, match=f"fill_.Scalar at {line}, on the default"):
            x[0].fill_(1)


def test_reading_values_for_a_limit_orders_nothing(side):
    x, logits, p = settled(8), settled(1, 4), settled(1)
    x.fill_(1), torch_npu.npu_top_k_top_p(logits, p)
    with npu.stream(side), pytest.raises(StrictModeError, match="a race"):
        x.sum()


def test_a_callback_may_use_its_streams_results_and_fill_a_later_copy(side):
    x, host, other = settled(8), torch.zeros(8).pin_memory(), npu.Stream()
    release = threading.Event()

    def callback(_):
        release.wait()
        with npu.stream(other):
            host.copy_(x.mul_(2))

    npu._subscribe_report(side)
    with npu.stream(side):
        x.fill_(1)
        npu._launch_host_func(side, callback, None)
        y = x + host.npu(non_blocking=True)
        release.set()
        assert y.tolist() == [4] * 8
    npu._unsubscribe_report(side)


def test_a_replay_belongs_to_its_graphs_device():
    with npu.device(1):
        x, graph = settled(8), npu.NPUGraph()
        with npu.graph(graph):
            y = x + 1
    x.fill_(1), graph.replay()
    assert y.tolist() == [2] * 8


@pytest.mark.parametrize("write", [lambda host: host.add_(1), lambda host: host.numpy().fill(7)])
@pytest.mark.parametrize(
    "then", [lambda host: npu.synchronize(), lambda host: host.npu(non_blocking=True)]
)
def test_a_pinned_source_must_outlast_its_copy(write, then):
    host = torch.zeros(8).pin_memory()
    host.npu(non_blocking=True)
    npu.current_stream().record_event().synchronize()
    write(host)
    then(host), npu.synchronize()

    line = next_line()
    host.zero_().npu(non_blocking=True)
    write(host)
    with pytest.raises(StrictModeError, match=f"copy_ at {line}, .* reads a pinned tensor"):
        then(host)


def test_a_hazard_in_vllms_warm_up_is_only_warned_of():
    host = torch.zeros(8).pin_memory()
    host.npu(non_blocking=True), host.add_(1)
    with pytest.warns(StrictModeWarning, match="warm-up-hazard"):
        eval("wait()", {"__name__": "vllm.v1.worker.gpu.warmup", "wait": npu.synchronize})


def test_other_writes_to_pinned_memory_are_allowed():
    host = torch.zeros(2, 8).pin_memory()
    x = host[:, 0].npu(non_blocking=True)
    host[:, 1] = 3
    host[:, 0].copy_(x + 1, non_blocking=True)
    npu.synchronize()
    assert host[0, :2].tolist() == [1, 3]
    host.copy_(host.npu(non_blocking=True) + 1)
    assert host[0, :2].tolist() == [2, 4]


def test_a_tensor_may_go_to_pinned_memory_and_back_with_no_wait(hold):
    x, host = settled(8) + 1, torch.zeros(8).pin_memory()
    gate = hold()
    back = host.copy_(x, non_blocking=True).npu(non_blocking=True)
    gate.open()
    assert back.tolist() == [1] * 8


def test_a_pinned_source_must_outlast_its_replay():
    x, host, graph = settled(8), torch.zeros(8).pin_memory(), npu.NPUGraph()
    with npu.graph(graph):
        x.copy_(host, non_blocking=True)
    graph.replay(), npu.synchronize(), host.fill_(1)
    graph.replay(), host.fill_(2)
    with pytest.raises(StrictModeError, match=r"a replay at .* reads a pinned tensor"):
        graph.replay()


@pytest.mark.parametrize("allocate", [torch.empty, torch.ones, torch.arange])
@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_memory_that_another_stream_uses_must_not_be_reused(remedy, allocate, side):
    x = settled(64)
    with npu.stream(side):
        line = next_line()
        x.sum()
    if remedy == "record_stream":
        x.record_stream(side)
    elif remedy == "wait":
        npu.current_stream().wait_stream(side)
    del x
    allocate(1000, device="npu")  # it would not fit
    if remedy:
        allocate(16, device="npu")
    else:
        with pytest.raises(
            StrictModeError, match=f"freed while aten::sum.* at {line}.*record_stream"
        ):
            allocate(16, device="npu")


def test_an_operators_result_may_reuse_memory_too(side):
    kept = settled(64)
    x = kept + 1
    side.wait_stream(npu.current_stream())
    with npu.stream(side):
        x.sum()
    del x
    with pytest.raises(StrictModeError, match="record_stream"):
        kept + 1


@pytest.mark.parametrize(
    "program",
    [
        lambda: settled(4).double(),
        lambda: torch.zeros(4, dtype=torch.float64).npu(),
        lambda: settled(4).sum(dtype=torch.float64),
        lambda: torch.nn.Linear(2, 2).npu().double(),
        lambda: torch.ones(2, dtype=torch.complex128, device="npu"),
    ],
)
def test_float64_is_warned_of(program):
    with pytest.warns(
        StrictModeWarning, match=r"\[float64, on Ascend910B3, at .*strict.py:"
    ) as got:
        program()
    assert got[0].filename == __file__


def test_training_with_mixed_precision_and_a_loader_is_silent():
    model, scaler = torch.nn.Linear(4, 4).npu(), npu.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=4, pin_memory=True):
        with torch.autocast("npu"):
            half = torch.tensor(0.5, dtype=torch.float64)
            loss = (model(batch.npu(non_blocking=True)) * half).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert "npu:0" in str(model.weight) and loss.cpu().double().isfinite()


def test_counting_the_tokens_of_experts_is_silent():
    experts = torch.arange(3 * 257, device="npu").remainder(257).int()
    assert torch.histc(experts, 256, 0, 255).tolist() == [3] * 256


def attend(rows=2, heads=2, key_heads=2, size=16, dtype=torch.half, page=0, **more):
    layout = more.setdefault("input_layout", "BSND")
    query = torch.ones(1, rows, heads, size, dtype=dtype, device="npu")
    key = torch.ones(1, page or 4, key_heads, size, dtype=dtype, device="npu")
    if page:
        key = key.transpose(1, 2) if more.pop("pool_of_4", False) else key.flatten(2)
        more |= {"block_table": settled(1, 1, dtype=torch.int32), "block_size": page}
    if layout == "TND":
        query, key, more["actual_seq_lengths"] = query[0], key if page else key[0], [rows]
    more.setdefault("actual_seq_lengths_kv", [4])
    return torch_npu.npu_fused_infer_attention_score(
        query, key, key, num_heads=heads, num_key_value_heads=key_heads, **more
    )


def with_prefix():
    prefix = settled(1, 2, 2, 16, dtype=torch.half)
    return {"key_shared_prefix": prefix, "value_shared_prefix": prefix}


def with_offset():
    return {"quant_scale2": settled(1) + 1, "quant_offset2": settled(1)}


def causal():
    return {"sparse_mode": 3, "atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()}


@pytest.mark.parametrize(
    ("within", "beyond", "rule"),
    [
        (dict, lambda: {"dtype": torch.float32}, "float32"),
        (dict, lambda: {"heads": 264, "key_heads": 8}, "heads"),
        (lambda: {"heads": 128}, lambda: {"key_heads": 1}, "group-size"),
        (dict, lambda: {"size": 528}, "head-size"),
        (lambda: {"rows": 1, "size": 24}, lambda: {"rows": 2}, "head-alignment"),
        (lambda: {"input_layout": "TND", "size": 64}, lambda: {"size": 96}, "packed-head-sizes"),
        (lambda: {"page": 16, "rows": 1}, lambda: {"rows": 2}, "prefill-block-size"),
        (lambda: {"page": 128}, lambda: {"pool_of_4": True}, "pool-layout"),
        (with_prefix, lambda: {"page": 128}, "paged-forms"),
        (lambda: with_offset() | causal(), lambda: {"rows": 5}, "empty-rows-causal"),
    ],
)
@pytest.mark.filterwarnings("error::anynpu.strict.StrictModeWarning")
def test_attention_keeps_to_a_cards_limits(within, beyond, rule):
    attend(**within())
    with pytest.raises((StrictModeError, StrictModeWarning), match=rf"attention_score\.{rule},"):
        attend(**within() | beyond())


def run(*arguments):
    command = [sys.executable, "-c", "import _anynpu_entry as e; e.main()", "run", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_the_command_passes_arguments_and_is_strict_only_if_asked(tmp_path):
    script = tmp_path / "a script.py"
    script.write_text(
        "import sys, torch\nprint(sys.argv[1:])\ntorch.ones(1).npu().to(torch.float8_e5m2)\n"
    )
    done = run(script, "--strict", "two words")
    assert (done.returncode, done.stdout) == (0, "['--strict', 'two words']\n")
    done = run("--strict", script)
    assert done.returncode == 1 and f"[chip-type, on Ascend910B3, at {script}:3]" in done.stderr


def test_the_example_of_replaying_first_is_silent():
    done = run("--strict", "examples/replay_first.py")
    assert done.returncode == 0, done.stderr


def test_the_example_of_generating_is_silent(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate", "--random-weights", "--tokens=2", "--no-compile"])
    runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")
    assert "same tokens" in capsys.readouterr().out


def test_two_updates_in_a_row_let_one_replay_pass():
    class Handler(npu.NpuGraphOpHandler):
        pass

    x, graph = settled(2), npu.NPUGraph()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(npugraph_handler._NPU_GRAPH_OP_HANDLERS, "cos.default", Handler)
        with npu.graph(graph, auto_dispatch_capture=True):
            y = x.cos()
        graph.update([{}])
        graph.update([{}])
    graph.replay()
    with pytest.raises(StrictModeError, match="this one would hang"):
        graph.replay()
    assert y.tolist() == [1, 1]
