"""`NPUGraph.super_kernel_optimize`."""

import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from anynpu.fusion import groups, options
from anynpu.fusion.emitters.contract import Kernel, emitter
from anynpu.fusion.options import Options
from anynpu.fusion.passes import operators, runs
from anynpu.fusion.passes.absorption import Absorber
from anynpu.fusion.passes.attention import attention_of
from anynpu.fusion.resident.stretches import Finder
from anynpu.fusion.rewrite import Piece, rewrite
from anynpu.fusion.tape import Tape
from anynpu.fusion.work import Fused, Launch, Unit
from anynpu.graphs import trace
from anynpu.graphs.capture import FusionState
from anynpu.native import core

_CALL = "super_kernel_optimize"
# Updates by hand break the first, as they move the lengths to the device. A program that breaks
# this many keeps on replacing tensors, and its groups stay apart.
_MOST_ASSUMPTIONS = 3

# There is one set of streams to capture on, and Inductor's settings are the whole process's.
_lock = threading.Lock()
_kernels: dict[tuple[Any, ...], Kernel] = {}


def optimize(
    graph: "core.Graph", state: FusionState, optimize_options: Any, debug_options: Any
) -> None:
    options.check(optimize_options, debug_options)
    if not graph.is_captured():
        raise RuntimeError(f"Called NPUGraph::{_CALL} without a preceding successful capture.")
    if core.is_capturing() or core.in_task():
        raise RuntimeError(f"{_CALL} is not permitted in a capture, or in code that a replay runs.")
    chosen = options.read(optimize_options, debug_options)
    with _lock:
        if state.options != chosen:
            _optimize(graph, state, chosen, _MOST_ASSUMPTIONS)


def _optimize(graph: "core.Graph", state: FusionState, chosen: Options, tries: int) -> None:
    """While it has `tries` left, groups may join resident kernels."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        is_first = state.tape is None
        tape = state.tape or Tape(graph)
        optimizer = _Optimizer(tape, chosen)
        pieces = list(optimizer.pieces(joins_groups=tries > 0))
        optimizer.warn_of_failures()
        # Only the captured schedule can be read, so the tape must outlast any interrupt from here.
        state.tape, state.options = tape, None
        if optimizer.built or not is_first or chosen.synchronizes or chosen.reorders:
            rewrite(graph, pieces, optimizer.built, chosen, tape.device)
    state.report = optimizer.report(pieces)
    state.options = None if optimizer.failed else chosen
    state.assumptions = optimizer.assumptions
    state.optimize_again = functools.partial(_optimize_again, chosen, tries - 1)


def _optimize_again(chosen: Options, tries: int, graph: "core.Graph", state: FusionState) -> None:
    with _lock:
        if not state.is_outdated:
            return
        try:
            _optimize(graph, state, chosen, tries)
        except Exception as error:  # the replay that asked can still take its second branch
            state.assumptions = ()
            warnings.warn(
                f"{_CALL}: the graph could not be optimised again after an update, so some of it "
                f"runs as it was captured. {type(error).__name__}: {error}",
                stacklevel=3,
            )


class _Optimizer:
    def __init__(self, tape: Tape, chosen: Options) -> None:
        self.built: dict[Fused, Kernel] = {}
        self.assumptions: list[core.Assumption] = []
        self.failed: set[Launch] = set()
        self._tape, self._options = tape, chosen
        self._not_resident: dict[int, str] = {}
        self._failures: dict[str, tuple[Fused, str]] = {}

    def pieces(self, joins_groups: bool) -> Iterator[Piece]:
        for span in groups.spans(list(self._tape.pieces(self._options)), self._tape):
            if joins_groups and len(span) > 1 and (pieces := self._with_groups(span)):
                yield from pieces
                continue
            for launches, step in span:
                kernels = self._buildable(self._resident_kernels(launches, step))
                yield Piece(list(self._build(self._plan(launches, kernels, step))), step)

    def _with_groups(self, span: list[groups.Part]) -> list[Piece] | None:
        """None unless resident kernels take them all. Only that repays waiting for every gate."""
        joined, step = groups.Joined(span, self._tape), span[-1][1]

        def takes_all(kernels: dict[Launch, Fused]) -> bool:
            members = {member for unit in kernels.values() for member in unit.members}
            return members.issuperset(joined.of_groups)

        kernels = self._resident_kernels(joined.launches, step)
        if not (takes_all(kernels) and takes_all(kernels := self._buildable(kernels))):
            return None
        self.assumptions.append(joined.assumption)
        return joined.pieces(list(self._build(self._plan(joined.launches, kernels, step))))

    def _plan(
        self, launches: list[Launch], kernels: dict[Launch, Fused], step: "core.Step | None"
    ) -> list[Unit]:
        replaced = kernels.copy()
        taken = {member for unit in replaced.values() for member in unit.members}
        rest = [each for each in launches if each not in taken]
        if candidates := [each for each in rest if not self._why_excluded(each)]:
            absorber = Absorber(launches, candidates, self._tape, self._options, emitter().serves)
            replaced |= absorber.gemms()
        for launch in rest:
            if not self._why_unscoped(launch) and (unit := attention_of(launch, self._tape)):
                replaced[launch] = unit
        absorbed = {member for unit in replaced.values() for member in unit.members} - set(replaced)
        units = [replaced.get(each, each) for each in launches if each not in absorbed]
        return runs.gather(units, self._tape, self._options, self._obstacle, _describe(step))

    def _build(self, units: list[Unit]) -> Iterator[Unit]:
        """Gives back the members of those that fail."""
        for unit in units:
            if isinstance(unit, Fused):
                if kernel := self._kernel(unit):
                    self.built[unit] = kernel
                else:
                    self.failed.update(unit.members)
                    yield from unit.members
                    continue
            yield unit

    def warn_of_failures(self) -> None:
        if self._failures:
            unit, error = next(iter(self._failures.values()))
            warnings.warn(
                f"{_CALL}: {len(self._failures)} of its kernels could not be built, so their "
                f"members run without them. The first began with {unit.members[0]}: {error}",
                stacklevel=6,
            )

    def report(self, pieces: list[Piece]) -> trace.FusionReport:
        report = trace.FusionReport(not_resident=self._not_resident)
        for unit in (unit for piece in pieces if not piece.is_fallback for unit in piece.units):
            if isinstance(unit, Fused):
                entries = [member.position for member in unit.members]
                report.kernels.append(
                    trace.SuperKernel(entries, unit.ending, self.built[unit].code)
                )
            else:
                failure = "its kernel could not be built" if unit in self.failed else None
                reason = failure or self._obstacle(unit) or "no neighbour can be fused with it"
                report.left_alone[unit.position] = reason
        return report

    def _resident_kernels(
        self, launches: list[Launch], step: "core.Step | None"
    ) -> dict[Launch, Fused]:
        blocks = emitter().resident_blocks(self._tape.device)
        if not blocks or self._options.keeps_members_apart:
            return {}
        finder = Finder(self._tape, self._options, blocks, self._why_unscoped)
        kernels = finder.kernels(launches, _describe(step))
        self._not_resident |= finder.refused
        return kernels

    def _buildable(self, kernels: dict[Launch, Fused]) -> dict[Launch, Fused]:
        """The members of the others are planned as if there were no resident kernels."""
        return {place: unit for place, unit in kernels.items() if self._kernel(unit)}

    def _why_unscoped(self, launch: Launch) -> str | None:
        if None in launch.scopes:
            return "it is in the scope None"
        if self._tape.has_named_scopes and not launch.scopes:
            return "it is outside the graph's scopes"
        return None

    def _why_excluded(self, launch: Launch) -> str | None:
        return self._why_unscoped(launch) or operators.why_not_plain(launch)

    def _obstacle(self, launch: Launch) -> str | None:
        return self._why_excluded(launch) or operators.why_not_compiled(
            launch, emitter().TAKES_INDICES
        )

    def _kernel(self, unit: Fused) -> Kernel | None:
        if not unit.writes:  # nobody sees its results
            return Kernel(lambda *_: None)
        node = repr(unit.node)
        early = self._options.starts_early and not self._options.synchronizes
        key = node, self._tape.device, early, torch.get_num_threads()
        if key not in _kernels and node not in self._failures:
            try:
                _kernels[key] = emitter().build(unit.node, self._tape.device, early)
            except Exception as error:
                self._failures[node] = unit, f"{type(error).__name__}: {error}"
        return _kernels.get(key)


def _describe(step: "core.Step | None") -> str:
    if step is None:
        return "the graph ends"
    if step.is_group:
        return "a task group follows"
    if step.waits_for is None and step.records is None:
        return "a host callback follows"
    return "an ExternalEvent follows"
