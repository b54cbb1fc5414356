"""A graph's tape as Chrome trace events, which Perfetto opens. Their times only show the order."""

import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anynpu.graphs import alignment
from anynpu.native import core

_log = logging.getLogger(__name__)

# A card's names for the kinds of task.
_TASK_TYPES = {
    "LAUNCH": "KERNEL",
    "HOST": alignment.HOST_CALLBACK,
    "EVENT_RECORD": "EVENT_RECORD",
    "EVENT_WAIT": "EVENT_WAIT",
    "FLAG_RECORD": "MEM_WRITE_VALUE",
    "FLAG_WAIT": "MEM_WAIT_VALUE",
}
_DURATION = 1.0


@dataclass(frozen=True)
class SuperKernel:
    members: list[int]  # entries of the tape
    ending: str  # why it has no more
    code: Path | None


@dataclass
class FusionReport:
    kernels: list[SuperKernel] = field(default_factory=list)
    left_alone: dict[int, str] = field(default_factory=dict)  # why, by entry
    not_resident: dict[int, str] = field(default_factory=dict)  # the same


def dump(
    tape: "Sequence[core.TapeEntry] | None",
    report: FusionReport,
    model: int,
    path: str | os.PathLike[str],
) -> None:
    file = Path(path)
    if tape is None:
        warnings.warn(f"debug_dump did not write {file}: no capture has finished.", stacklevel=3)
        return
    alignment.write_events(list(_events(tape, report, model)), file)
    warnings.warn(f"debug_dump wrote {file}. Its times are not measured.", stacklevel=3)
    try:
        alignment.align_trace_json(path, None)
    except Exception:
        _log.warning("debug_dump could not write an aligned copy of %s", file, exc_info=True)


def _events(
    tape: "Sequence[core.TapeEntry]", report: FusionReport, model: int
) -> Iterator[dict[str, Any]]:
    """A super kernel stands in the place of its last member."""
    fused = {member for kernel in report.kernels for member in kernel.members}
    ending_at = defaultdict(list)
    for number, kernel in enumerate(report.kernels):
        ending_at[kernel.members[-1]].append((number, kernel))
    for task, entry in enumerate(tape):
        for number, kernel in ending_at[task]:
            event = _event(entry, task, model)
            event["name"] = f"super_kernel_{number}"
            del event["args"]["Inputs"], event["args"]["Outputs"]
            event["args"] |= {
                "Task Type": "SUPER_KERNEL",
                "Members": [f"{tape[each].name} at {tape[each].source}" for each in kernel.members],
                "Ended Because": kernel.ending,
                **({"Code": os.fspath(kernel.code)} if kernel.code else {}),
            }
            yield _with_reason(event, kernel.members, report)
        if task in report.left_alone or task not in fused:
            event = _event(entry, task, model)
            if task in report.left_alone:
                event["args"]["Not Fused Because"] = report.left_alone[task]
            yield _with_reason(event, [task], report)


def _with_reason(event: dict[str, Any], entries: list[int], report: FusionReport) -> dict[str, Any]:
    if reason := next(filter(None, map(report.not_resident.get, entries)), None):
        event["args"]["Not Resident Because"] = reason
    return event


def _event(entry: "core.TapeEntry", task: int, model: int) -> dict[str, Any]:
    task_type = _TASK_TYPES[entry.kind.name]
    arguments = {
        "Model Id": model,
        "Stream Id": entry.stream,
        "Task Id": task,
        "Task Type": task_type,
        "Source": entry.source,
    }
    if entry.kind == core.TapeKind.LAUNCH:
        arguments |= {"Inputs": ", ".join(entry.inputs), "Outputs": ", ".join(entry.outputs)}
    if entry.group >= 0:
        arguments["Task Group"] = entry.group
    is_named = entry.kind in (core.TapeKind.LAUNCH, core.TapeKind.HOST)
    return {
        "name": entry.name if is_named else f"{task_type}_{entry.event}",
        "ph": "X",
        "pid": f"NPU graph {model}",
        "tid": f"stream{entry.stream}",
        "ts": task * _DURATION,
        "dur": _DURATION,
        "args": arguments,
    }
