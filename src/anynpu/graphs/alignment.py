"""`torch_npu.npu._npugraph_utils`: lays out a graph's dump so that its streams' waits show."""

import json
import os
import re
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

Event = dict[str, Any]

HOST_CALLBACK = "HOST_CALLBACK"
_GAP = 0.2
_RECORD_OF_WAIT = {"EVENT_WAIT": "EVENT_RECORD", "MEM_WAIT_VALUE": "MEM_WRITE_VALUE"}
_HASH = re.compile(r"_[0-9a-f]{16,}(?=_|$)")


def align_trace_json(
    input_path: str | os.PathLike[str], output_path: str | os.PathLike[str] | None = None
) -> str:
    """Writes a copy of a dump for viewers, by default `a.aligned.json` for `a.json`.

    Each stream starts at 0, a wait lasts until its record ends, and an arrow joins the two.
    Returns the copy's path.
    """
    tasks = _read_tasks(Path(input_path))
    _merge_continuations(tasks)
    arrows = _lay_out(tasks)
    for task in tasks:
        if not _is_callback(task):
            task["name"] = _HASH.sub("", task["name"])
    if output_path is None:
        output_path = os.fspath(input_path).removesuffix(".json") + ".aligned.json"
    write_events(tasks + arrows, Path(output_path))
    return os.fspath(output_path)


def write_events(events: list[Event], file: Path) -> None:
    file.write_text("[" + ",\n".join(map(json.dumps, events)) + "]\n")


def _read_tasks(file: Path) -> list[Event]:
    match json.loads(file.read_bytes()):
        case list(events) if all(map(_is_task, events)):
            return sorted(events, key=lambda task: task["ts"])
    raise ValueError(
        f"align_trace_json: {file} must hold a list of tasks, each with a name, pid, tid, ts and "
        "dur, as debug_dump writes it."
    )


def _is_task(event: object) -> bool:
    match event:
        case {"name": str(), "pid": _, "tid": _, "ts": int() | float(), "dur": int() | float()}:
            return True
    return False


def _is_callback(task: Event) -> bool:
    """Its name is the user's, and means nothing here."""
    return task.get("args", {}).get("Task Type") == HOST_CALLBACK


def _merge_continuations(tasks: list[Event]) -> None:
    """On a card, a stream that is full goes on in another, which its last task activates."""
    continued: dict[str, str] = {}
    for task in tasks:
        task["tid"] = continued.get(task["tid"], task["tid"])
        if task["name"] == "STREAM_ACTIVE" and "Active Stream Id" in task.get("args", {}):
            continued[f"stream{task['args']['Active Stream Id']}"] = task["tid"]


def _records_of_waits(tasks: list[Event]) -> dict[int, int]:
    """By position. A wait for an ExternalEvent that is recorded outside the graph has none."""
    named: defaultdict[str, list[int]] = defaultdict(list)
    for position, task in enumerate(tasks):
        if not _is_callback(task):
            named[task["name"]].append(position)
    pairs: dict[int, int] = {}
    for name, waits in named.items():
        kind, _, number = name.rpartition("_")
        if kind not in _RECORD_OF_WAIT:
            continue
        records = named.get(f"{_RECORD_OF_WAIT[kind]}_{number}", [])
        if kind == "EVENT_WAIT":  # an ordinary event's record serves any number of waits
            records = records + records[-1:] * len(waits)
        pairs.update(zip(waits, records, strict=False))
    return pairs


def _lay_out(tasks: list[Event]) -> list[Event]:
    """Gives the tasks their times, and returns the arrows."""
    record_of = _records_of_waits(tasks)
    backlogs: defaultdict[object, deque[int]] = defaultdict(deque)
    for position, task in enumerate(tasks):
        backlogs[task["tid"]].append(position)
    starts: defaultdict[object, float] = defaultdict(float)
    ends: dict[int, float] = {}
    arrows = []
    while fronts := [backlog[0] for backlog in backlogs.values() if backlog]:
        ready = [each for each in fronts if each not in record_of or record_of[each] in ends]
        # If all are waiting, the first waits for the replay before this one.
        position = min(ready or fronts)
        task = tasks[position]
        backlogs[task["tid"]].popleft()
        task["ts"] = starts[task["tid"]]
        if (record := record_of.get(position)) in ends:
            task["dur"] = max(task["dur"], round(ends[record] - task["ts"], 3))
            arrows += _arrow(tasks[record], task, position)
        ends[position] = task["ts"] + task["dur"]
        starts[task["tid"]] = round(ends[position] + _GAP, 3)
    return arrows


def _arrow(record: Event, wait: Event, identity: int) -> list[Event]:
    """A viewer ties each end to the task around it, and wants the head later than the tail."""
    margin = min(record["dur"], wait["dur"]) / 4
    shared = {"name": f"PAIR_{wait['name'].rpartition('_')[2]}", "cat": "event", "id": identity}

    def end(task: Event, early: float, **phase: str) -> Event:
        time = round(task["ts"] + task["dur"] - early, 3)
        return {**shared, **phase, "pid": task["pid"], "tid": task["tid"], "ts": time}

    return [end(record, 2 * margin, ph="s"), end(wait, margin, ph="f", bp="e")]
