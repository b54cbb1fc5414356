"""Captures a graph again, with super kernels in place of their members."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anynpu import engines
from anynpu.device import streams
from anynpu.fusion.debugging import Stepper
from anynpu.fusion.emitters.contract import Kernel, emitter
from anynpu.fusion.options import Options
from anynpu.fusion.passes import lanes
from anynpu.fusion.views import View
from anynpu.fusion.work import Fused, Launch, Operand, Unit
from anynpu.native import core


@dataclass
class Piece:
    units: list[Unit]
    step: "core.Step | None"  # which follows them
    is_fallback: bool = False  # see groups.py


def rewrite(
    graph: "core.Graph",
    pieces: Sequence[Piece],
    built: Mapping[Fused, Kernel],
    options: Options,
    device: int,
) -> None:
    """If this raises, the graph is as it was."""
    count = 1 if options.synchronizes else emitter().LANES
    own = [streams.reserved_stream(each, device) for each in streams.REWRITE_STREAMS[:count]]
    stepper = Stepper(options.traces) if options.synchronizes else None
    # Some of the captured tensors may be inference tensors.
    with streams.stream(own[0]), torch.inference_mode():
        writer = _Writer(pieces, built, own, stepper)
        with contextlib.closing(graph.begin_rewrite()) as capture:
            for piece in pieces:
                writer.write(
                    capture, piece.units, lanes.place(piece.units, count, options.reorders)
                )
                if piece.step:
                    capture.keep(piece.step)
            capture.commit(stepper.report_fault if stepper else None)


class _Writer:
    """Allocates each transient tensor where it is first used, and frees it after its last use."""

    def __init__(
        self,
        pieces: Sequence[Piece],
        built: Mapping[Fused, Kernel],
        own: list[streams.Stream],
        stepper: Stepper | None,
    ) -> None:
        self._built, self._streams, self._stepper = built, own, stepper
        self._device = own[0].device
        self._numbers = {
            unit: [torch.tensor(unit.numbers, dtype=torch.float32, device=self._device)]
            for unit in built
            if unit.numbers
        }
        # A launch may occur twice, if two products that took it in could not be built.
        self._uses_left = Counter(
            transient for piece in pieces for unit in piece.units for transient in unit.transients
        )
        self._memory: dict[int, Tensor] = {}
        self._lanes: defaultdict[int, set[int]] = defaultdict(set)

    def write(
        self, capture: "core.Rewrite", units: list[Unit], placements: list[lanes.Placement]
    ) -> None:
        origin, *others = (
            self._streams[lane] for lane in sorted({0, *(each.lane for each in placements)})
        )
        for stream in others:
            stream.wait_stream(origin)
        events = {position: streams.Event() for each in placements for position in each.after}
        # The allocator would hand a block back to its own lane while another was still reading it.
        kept_until_lanes_meet = []
        for position, (unit, placement) in enumerate(zip(units, placements, strict=True)):
            stream = self._streams[placement.lane]
            for earlier in placement.after:
                events[earlier].wait(stream)
            with streams.stream(stream):
                self._issue(capture, unit, stream)
            if position in events:
                events[position].record(stream)
            self._uses_left.subtract(unit.transients)
            for transient in unit.transients:
                self._lanes[transient].add(placement.lane)
                if not self._uses_left[transient] and transient in self._memory:
                    if len(self._lanes[transient]) > 1:
                        kept_until_lanes_meet.append(self._memory[transient])
                    del self._memory[transient]
        for stream in others:
            origin.wait_stream(stream)

    def _issue(self, capture: "core.Rewrite", unit: Unit, stream: streams.Stream) -> None:
        if self._stepper:
            self._stepper.before(stream, str(unit))
        if isinstance(unit, Launch):
            self._repeat(capture, unit)
        else:
            tensors = [
                self._tensor(view).as_strided(view.sizes, view.strides, view.offset)
                for view in unit.reads + unit.writes
            ]
            self._built[unit].submit("super_kernel", tensors + self._numbers.get(unit, []))
        if self._stepper:
            self._stepper.after(stream)

    def _repeat(self, capture: "core.Rewrite", launch: Launch) -> None:
        inputs = self._tensors(launch.inputs)
        results = [each for each in launch.outputs if isinstance(each, View)]
        are_new = all(each.transient and each.transient not in self._memory for each in results)
        if not (are_new and engines.current().captures_kernels) or launch.captured.calls_host:
            capture.repeat(launch.captured, inputs, self._tensors(launch.outputs))
            return
        # Many kernels cannot be told where to put their results, so those stay where they land.
        for view, result in zip(
            launch.outputs, capture.repeat(launch.captured, inputs, None), strict=True
        ):
            if not isinstance(view, View):
                continue
            placed = result.dtype, result.shape, result.stride(), result.storage_offset()
            if placed == (view.dtype, view.sizes, view.strides, view.offset):
                self._memory.setdefault(view.transient, result)
            if (target := self._tensor(view)).data_ptr() != result.data_ptr():
                target.copy_(result)

    def _tensors(self, operands: list[Operand]) -> list[Tensor | None]:
        """Kernels tell in-place work by getting the same tensor twice."""
        made: dict[object, Tensor] = {}
        return [
            made.setdefault(each if each.operand.is_plain else id(each), self._tensor(each))
            if isinstance(each, View)
            else each
            for each in operands
        ]

    def _tensor(self, view: View) -> Tensor:
        if view.transient and view.transient not in self._memory:
            size = view.operand.storage[1]
            self._memory[view.transient] = torch.empty(size, dtype=torch.uint8, device=self._device)
        return view.operand.tensor(self._memory.get(view.transient))
