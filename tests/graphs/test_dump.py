import inspect
import json

import pytest
import torch
from torch_npu.npu import _npugraph_utils

from torch_npu import npu

CALLBACK_NAME = '<b>"x"</b>\\\n\u00e9_0123456789abcdef0123'


def this_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def two_streams():
    def callback():
        pass

    callback.__qualname__ = CALLBACK_NAME
    graph, side, x = npu.NPUGraph(), npu.Stream(), torch.ones(2, 3, device="npu")
    with npu.graph(graph):
        main = npu.current_stream()
        y, source = torch.mm(x, x.t()), this_line()
        side.wait_stream(main)
        with npu.stream(side):
            y.sin_().cos_()
        main.wait_stream(side)
        npu.ExternalEvent().wait()
        npu.graph_task_group_begin(main)
        y.exp_()
        npu.graph_task_group_end(main)
        npu._launch_host_func_pending(main, callback, ())
    return graph, source, main.stream_id, side.stream_id


def dumped(graph, file):
    with pytest.warns(UserWarning, match="debug_dump wrote"):
        assert graph.debug_dump(str(file)) is None
    return json.loads(file.read_text())


def task(name, stream, ts, **arguments):
    times = {"ts": ts, "dur": 1}
    return {"name": name, "ph": "X", "pid": 1, "tid": f"stream{stream}", **times, "args": arguments}


def aligned(tasks, folder):
    (folder / "trace").write_text(json.dumps(tasks))
    _npugraph_utils.align_trace_json(folder / "trace", None)
    return json.loads((folder / "trace.aligned.json").read_text())


def spans(events):
    return [(each["name"], each["ts"], each["dur"]) for each in events if each["ph"] == "X"]


def test_dump_has_each_task_with_its_shapes_and_line(tmp_path):
    graph, source, main, side = two_streams()
    events = dumped(graph, tmp_path / "a.json")
    gate = events[7]["name"]
    assert gate.startswith("MEM_WAIT_VALUE_")
    assert [(each["name"], each["args"]["Stream Id"]) for each in events] == [
        ("aten::mm", main),
        ("EVENT_RECORD_1", main),
        ("EVENT_WAIT_1", side),
        ("aten::sin_", side),
        ("aten::cos_", side),
        ("EVENT_RECORD_2", side),
        ("EVENT_WAIT_2", main),
        (gate, main),
        ("aten::exp_", main),
        (CALLBACK_NAME, main),
    ]
    assert {(each["ph"], each["tid"]) for each in events} == {
        ("X", f"stream{stream}") for stream in (main, side)
    }
    product = events[0]["args"]
    assert (product["Source"], product["Task Type"]) == (source, "KERNEL")
    assert product["Inputs"] == "float32[2, 3], float32[3, 2]"
    assert product["Outputs"] == "float32[2, 2]"
    assert [each["name"] for each in events if "Task Group" in each["args"]] == ["aten::exp_"]


def test_aligned_copy_stretches_waits_and_joins_them_to_their_records(tmp_path):
    dumped(two_streams()[0], tmp_path / "a.json")
    events = json.loads((tmp_path / "a.aligned.json").read_text())
    assert spans(events)[:7] == [
        ("aten::mm", 0, 1),
        ("EVENT_RECORD_1", 1.2, 1),
        ("EVENT_WAIT_1", 0, 2.2),
        ("aten::sin_", 2.4, 1),
        ("aten::cos_", 3.6, 1),
        ("EVENT_RECORD_2", 4.8, 1),
        ("EVENT_WAIT_2", 2.4, 3.4),
    ]
    assert spans(events)[-1][0] == CALLBACK_NAME

    def task_under(end):
        on_stream = spans(each for each in events if each["tid"] == end["tid"])
        return next(name for name, ts, dur in on_stream if ts < end["ts"] < ts + dur)

    ends = [each for each in events if each["ph"] != "X"]
    assert [(end["name"], end["ph"], task_under(end)) for end in ends] == [
        ("PAIR_1", "s", "EVENT_RECORD_1"),
        ("PAIR_1", "f", "EVENT_WAIT_1"),
        ("PAIR_2", "s", "EVENT_RECORD_2"),
        ("PAIR_2", "f", "EVENT_WAIT_2"),
    ]
    assert ends[0]["id"] == ends[1]["id"] != ends[2]["id"] and ends[0]["ts"] < ends[1]["ts"]


def test_alignment_of_waits_that_come_before_their_records(tmp_path):
    tasks = [
        task("MEM_WAIT_VALUE_1", 1, 0),
        task("MEM_WAIT_VALUE_2", 1, 1),
        task("MEM_WRITE_VALUE_2", 1, 2),
        task("add", 2, 3),
        task("MEM_WRITE_VALUE_1", 2, 4),
    ]
    events = aligned(tasks, tmp_path)
    assert spans(events)[:2] == [("MEM_WAIT_VALUE_1", 0, 2.2), ("MEM_WAIT_VALUE_2", 2.4, 1)]
    assert [each["name"] for each in events[len(tasks) :]] == ["PAIR_1"] * 2


def test_alignment_merges_continuations_and_drops_hashes(tmp_path):
    tasks = [
        task("STREAM_ACTIVE", 1, 5, **{"Active Stream Id": 2}),
        task("Add_3ee04b5f0d4e4c71a2b9_fast", 2, 9),
    ]
    last = aligned(tasks, tmp_path)[-1]
    assert (last["name"], last["tid"], last["ts"]) == ("Add_fast", "stream1", 1.2)
    with pytest.raises(ValueError, match="must hold a list of tasks"):
        aligned([{"name": "add"}], tmp_path)


def test_nothing_is_written_without_a_capture(tmp_path):
    with pytest.warns(UserWarning, match="no capture has finished"):
        npu.NPUGraph().debug_dump(tmp_path / "a.json")
    assert list(tmp_path.iterdir()) == []


def test_failure_to_align_is_only_logged(tmp_path, monkeypatch, caplog):
    def fail(*arguments):
        raise OSError(repr(arguments))

    monkeypatch.setattr("torch_npu.npu._npugraph_utils.align_trace_json", fail)
    graph = npu.NPUGraph()
    with npu.graph(graph):
        pass
    assert dumped(graph, tmp_path / "a.json") == []
    assert repr((str(tmp_path / "a.json"), None)) in caplog.text
