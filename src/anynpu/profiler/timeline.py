"""A CPU's kernels run on the host's threads. The core marks them, and here they become npu's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch.autograd import DeviceType

_MARK = re.compile(r"anynpu (?P<kind>.+) npu:(?P<device>\d+) stream (?P<stream>\d+)")


def turn_marks_into_kernels(events: Iterable[Any]) -> dict[int, str]:
    """Gives each kernel's time to the event around it. Returns the kernels' names, by their ids."""
    names = {}
    around: list[Any] = []
    on_host = (each for each in events if each.device_type == DeviceType.CPU and not each.is_async)
    for event in sorted(on_host, key=lambda e: (e.thread, e.time_range.start, -e.time_range.end)):
        while around and not _contains(around[-1], event):
            around.pop()
        mark = _MARK.fullmatch(event.name)
        if mark is None:
            around.append(event)
            continue
        is_operator = around and "::" in around[-1].name and mark["kind"] == "task"
        name = f"npu kernel of {around[-1].name}" if is_operator else f"npu {mark['kind']}"
        names[event.id] = event.name = event.trace_name = name
        event.device_type, event.device_index = DeviceType.PrivateUse1, int(mark["device"])
        event.device_resource_id = int(mark["stream"])
        event.cpu_memory_usage = event.device_memory_usage = 0
        if around:
            around[-1].append_kernel(name, event.device_index, event.time_range.elapsed_us())
    return names


def move_to_device_tracks(events: list[dict[str, Any]], names: Mapping[int, str]) -> None:
    """Gives a Chrome trace a process for each device, and a thread for each stream."""
    tracks = set()
    for event in events:
        if mark := _MARK.fullmatch(event.get("name", "")):
            device, stream = int(mark["device"]), int(mark["stream"])
            name = names.get(event["args"]["External id"], f"npu {mark['kind']}")
            event.update(name=name, cat="kernel", pid=f"npu:{device}", tid=stream)
            event["args"].update(device=device, stream=stream)
            tracks.add((event["pid"], stream))
    events += [
        {
            "ph": "M",
            "name": "thread_name",
            "pid": pid,
            "tid": tid,
            "args": {"name": f"stream {tid}"},
        }
        for pid, tid in sorted(tracks)
    ]


def _contains(outer: Any, inner: Any) -> bool:
    return outer.thread == inner.thread and inner.time_range.end <= outer.time_range.end
