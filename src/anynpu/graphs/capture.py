"""`NPUGraph`, and the context that captures one."""

import contextlib
import gc
import itertools
import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from anynpu import settings
from anynpu.device import options, streams
from anynpu.device.streams import Reserved, Stream
from anynpu.graphs import conditions, trace, updates
from anynpu.graphs.dispatch import GraphDispatchMode, auto_dispatch
from anynpu.graphs.records import UpdateInput
from anynpu.native import core

Pool = tuple[int, int]


@dataclass
class FusionState:
    """What the super kernel keeps with a graph."""

    tape: Any = None  # the graph as it was captured
    options: Any = None  # with which there is nothing left to do
    report: trace.FusionReport = field(default_factory=trace.FusionReport)
    # By then the program has captured its other graphs, and dropped what it does not need.
    at_first_replay: bool = False
    # Of the task groups that it has taken in, and what to call once an update has broken one.
    assumptions: Sequence["core.Assumption"] = ()
    optimize_again: Any = None

    @property
    def is_outdated(self) -> bool:
        return any(each.has_failed for each in self.assumptions)


# It also takes the two dictionaries of options.
Optimizer = Callable[["core.Graph", FusionState, Any, Any], None]

_graph_numbers = itertools.count()
_thread = threading.local()  # `graph` is a weak reference to the one that it began to capture last
_optimizer: Optimizer  # fusion/ supplies it


def install_optimizer(optimizer: Optimizer) -> None:
    global _optimizer
    _optimizer = optimizer


def graph_pool_handle() -> Pool:
    """A token for a new memory pool, which any number of captures may share."""
    return core.new_pool_handle()


def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that does not own its memory, so that a later capture in its pool can reuse that."""
    return core.weak_ref_tensor(tensor)


class _NPUGraph:
    """`torch_npu._C._NPUGraph`."""

    def __init__(self) -> None:
        self._graph = core.Graph()
        self._number = next(_graph_numbers)
        self._fusion = FusionState()

    def capture_begin(self, pool: Pool | None, capture_error_mode: str, report_shape: bool) -> None:
        """The tape always keeps shapes, whatever `report_shape` says."""
        mode = _error_mode(capture_error_mode)
        _check_environment()
        streams.own_or_current(None, "capture_begin")
        if core.in_task():
            raise RuntimeError(
                "An NPU graph cannot be captured by code that a replay or a held stream is running."
            )
        self._graph.capture_begin(_checked_pool(pool), mode)

    def capture_end(self) -> None:
        """Ends the capture. Its streams are ordinary ones again, even if this raises."""
        streams.own_or_current(None, "capture_end")
        self._graph.capture_end()
        self._fusion.at_first_replay = settings.optimizes_every_graph()

    def replay(self) -> None:
        """Queues the captured work on the current stream, and returns without waiting for it."""
        fusion = self._fusion
        is_due = fusion.at_first_replay or (fusion.assumptions and fusion.is_outdated)
        if is_due and not (core.is_capturing() or core.in_task()):
            if fusion.at_first_replay:
                self.super_kernel_optimize({"early_start": 1})
            else:
                fusion.optimize_again(self._graph, fusion)
        stream = self._graph.replay()
        if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
            stream.synchronize()

    def reset(self) -> None:
        """Drops the graph and its share of the pool. The instance can capture again."""
        self._graph.reset()
        self._fusion = FusionState()

    def super_kernel_optimize(
        self,
        optimize_options: dict[str, Any] | None = None,
        debug_options: dict[str, Any] | None = None,
    ) -> None:
        """Fuses the captured kernels. Later replays give the same results, to rounding, sooner.

        It runs nothing on the graph's tensors. If it raises, the graph is as it was.
        """
        self._fusion.at_first_replay = False
        _optimizer(self._graph, self._fusion, optimize_options, debug_options)

    def pool(self) -> Pool:
        """A token with which another capture can share this graph's memory."""
        return self._graph.pool()

    def enable_debug_mode(self) -> None:
        """Does nothing: `debug_dump` always works."""

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Writes the captured tasks as a trace for Perfetto, and an aligned copy beside it."""
        trace.dump(self._graph.tape(), self._fusion.report, self._number, debug_path)

    def register_generator_state(self, generator: torch.Generator) -> None:
        warnings.warn(
            "register_generator_state is deprecated and does nothing: a capture registers each "
            "generator when it is first used.",
            FutureWarning,
            stacklevel=2,
        )


class NPUGraph(_NPUGraph):
    """Work that is captured once and replayed many times, on the same addresses."""

    def __init__(self) -> None:
        super().__init__()
        self.auto_dispatch_capture = False
        self.graph_dispatch_mode = GraphDispatchMode()
        self._conditions: list[contextlib.AbstractContextManager[None]] = []

    def capture_begin(  # type: ignore[override]
        self, pool: Pool | None = None, capture_error_mode: str = "global"
    ) -> None:
        """From now on, work on the current stream is recorded and not run."""
        super().capture_begin(pool, capture_error_mode, report_shape=True)
        self.graph_dispatch_mode.clear()
        _thread.graph = weakref.ref(self)

    def capture_end(self) -> None:
        if self._conditions:
            while self._conditions:
                self.end_capture_to_conditional_node()
            self._graph.cancel_capture()
            raise RuntimeError("The capture ended inside a conditional node.")
        super().capture_end()

    def replay(self) -> None:
        mode = self.graph_dispatch_mode
        if mode.gates and self._graph.is_captured() and not core.is_taping():
            mode.turns.before_replay(lambda: mode.update_stream)
        super().replay()

    def reset(self) -> None:
        super().reset()
        self.graph_dispatch_mode.clear()

    def update(self, cpu_update_input: Sequence[UpdateInput]) -> None:
        """Gives new arguments to the operators that have handlers, and lets one replay pass them.

        Takes a dict for each such call in capture order, or one for all. It may come before its
        replay or after. If it raises, nothing has changed, and that replay still needs an update.
        """
        mode = self.graph_dispatch_mode
        if not self.auto_dispatch_capture and not mode.gates:
            raise RuntimeError(
                "NPUGraph.update needs a graph that was captured with auto_dispatch_capture=True."
            )
        if not self._graph.is_captured():
            raise RuntimeError("Called NPUGraph.update without a preceding successful capture.")
        updates.update(mode, cpu_update_input)

    @staticmethod
    def get_currently_capturing_graph() -> "NPUGraph":
        if not streams.is_current_stream_capturing() or not hasattr(_thread, "graph"):
            raise RuntimeError("This thread is not capturing a graph on the current stream.")
        return _thread.graph()

    def begin_capture_to_if_node(self, pred: torch.Tensor) -> None:
        """Until the node ends, writes take effect only in replays that find `pred` true."""
        body = conditions.body(pred)
        body.__enter__()
        self._conditions.append(body)

    def end_capture_to_conditional_node(self) -> None:
        if not self._conditions:
            raise RuntimeError("end_capture_to_conditional_node: no conditional node is open.")
        self._conditions.pop().__exit__(None, None, None)


class graph:
    """A context that captures its body into `npu_graph`, on a side stream."""

    default_capture_stream: ClassVar[Stream | None] = None

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph = npu_graph
        self.pool = pool
        self.capture_stream = self._side_stream() if stream is None else stream
        self.capture_error_mode = capture_error_mode
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self) -> None:
        # Programs patch these three around their captures, so each is looked up now.
        npu: Any = torch.get_device_module("npu")
        npu.synchronize()
        if settings.collects_before_capture():
            gc.collect()
        npu.empty_cache()
        npu.host_empty_cache()
        self._capturing = capturing(
            self.npu_graph, self.capture_stream, self.pool, self.capture_error_mode, auto_dispatch
        )
        self._capturing.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._capturing.__exit__(*exception)

    @classmethod
    def _side_stream(cls) -> Stream:
        own = streams.reserved_stream(Reserved.CAPTURE)
        if graph.default_capture_stream is None:
            graph.default_capture_stream = own
        shared = graph.default_capture_stream
        return shared if shared.device == own.device else own


@contextlib.contextmanager
def capturing(
    npu_graph: NPUGraph,
    stream: torch.Stream,
    pool: Pool | None,
    error_mode: str,
    dispatch: Callable[[GraphDispatchMode], contextlib.AbstractContextManager[object]],
) -> Iterator[None]:
    """However this is left, by Ctrl-C too, the streams have stopped capturing.

    `dispatch` enters the graph's mode, if it has auto dispatch.
    """
    with streams.stream(stream):
        try:
            npu_graph.capture_begin(pool, error_mode)
            is_automatic = npu_graph.auto_dispatch_capture
            with (
                dispatch(npu_graph.graph_dispatch_mode)
                if is_automatic
                else contextlib.nullcontext()
            ):
                try:
                    yield
                except BaseException as error:
                    try:
                        npu_graph.capture_end()
                    except RuntimeError as late:
                        error.add_note(f"The capture could not be ended either: {late}")
                    raise
                npu_graph.capture_end()
        finally:
            npu_graph._graph.cancel_capture()


def _error_mode(name: str) -> "core.ErrorMode":
    modes = {each.lower(): mode for each, mode in core.ErrorMode.__members__.items()}
    if name not in modes:
        raise RuntimeError(
            f"Unknown capture error mode {name!r}: it must be one of {', '.join(modes)}."
        )
    return modes[name]


def _checked_pool(pool: Pool | None) -> Pool:
    match pool:
        case None:
            return 0, 0
        case (int(own), int(handle)) if min(own, handle) == 0:
            return own, handle
    raise TypeError(f"pool must come from graph_pool_handle() or NPUGraph.pool(), but got {pool!r}")


def _check_environment() -> None:
    """A card cannot capture with these settings, so a program that has them must not pass here."""
    if options.get_task_queue_enable() == 2:
        raise RuntimeError("NPU graphs cannot be captured with TASK_QUEUE_ENABLE=2. Use 1 or 0.")
    allocator = os.environ.get("PYTORCH_NPU_ALLOC_CONF", "")
    if re.search(r"pin_memory_expandable_segments\s*:\s*True", allocator):
        raise RuntimeError(
            "ACLGraph capture is not supported when pin_memory_expandable_segments=True. "
            "Remove it from PYTORCH_NPU_ALLOC_CONF."
        )
