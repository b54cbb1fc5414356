"""Has PyTorch's profiler trace the engine when it is asked for npu. See tests/test_profiler.py."""

from collections.abc import Callable
from typing import Any

import wrapt
from torch._C._profiler import ProfilerActivity, ProfilerState
from torch.autograd.profiler import profile

from anynpu import engines
from anynpu.device import devices, markers
from anynpu.native import core
from anynpu.profiler import timeline, traces


def apply() -> None:
    patches: dict[str, Callable[..., Any]] = {
        "_prepare_trace": _prepare,
        "_start_trace": _start,
        "__exit__": _stop,
        "_parse_kineto_results": _parse,
        "export_chrome_trace": _export,
    }
    for method, patch in patches.items():
        wrapt.wrap_function_wrapper(profile, method, _if_for_npu(patch))
    wrapt.wrap_function_wrapper(profile, "__exit__", _cut_ranges)


def _cut_ranges(original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    markers.cut_open_ranges()
    return original(*args, **kwargs)


def _if_for_npu(patch: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], profiler: Any, args: Any, kwargs: Any) -> Any:
        if getattr(profiler, "use_device", None) != "npu":
            return original(*args, **kwargs)
        return patch(original, profiler, *args, **kwargs)

    return wrapper


def _prepare(original: Callable[[], None], profiler: Any) -> None:
    devices.init()
    profiler.profiler_kind = ProfilerState.KINETO
    # The host's events name the device's, so they are always wanted.
    profiler.kineto_activities = {ProfilerActivity.CPU, engines.current().profiler_activity}
    original()


def _start(original: Callable[[], None], profiler: Any) -> None:
    original()
    core.mark_work_for_profiler(engines.current().profiler_activity == ProfilerActivity.CPU)


def _stop(original: Callable[..., Any], profiler: Any, *exception: Any) -> Any:
    try:
        return original(*exception)
    finally:
        core.mark_work_for_profiler(False)


def _parse(original: Callable[..., Any], profiler: Any, *args: Any, **kwargs: Any) -> Any:
    events = original(*args, **kwargs)
    profiler._npu_kernels = timeline.turn_marks_into_kernels(events)
    return events


def _export(original: Callable[..., Any], profiler: Any, path: str, *args: Any, **kw: Any) -> Any:
    result = original(path, *args, **kw)
    labels = traces.spoilt_labels(profiler.kineto_results.events())
    has_marks = engines.current().profiler_activity == ProfilerActivity.CPU
    if labels or has_marks:
        with traces.edited(path, labels) as events:
            if has_marks:
                profiler._ensure_function_events()
                timeline.move_to_device_tracks(events, profiler._npu_kernels)
    return result
