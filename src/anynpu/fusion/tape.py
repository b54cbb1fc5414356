"""A graph as it was captured, in the terms of work.py."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import OpOverload

from anynpu.fusion import scopes
from anynpu.fusion.options import Options
from anynpu.fusion.views import View
from anynpu.fusion.work import Launch, Operand
from anynpu.native import core

# These write their first argument without reading it.
_OVERWRITING = ("aten::copy_", "aten::fill_", "aten::zero_")


class Tape:
    """It keeps alive every tensor that is not transient, so a graph can be rewritten again."""

    def __init__(self, graph: "core.Graph") -> None:
        self.device, steps, markers = core.read_graph(graph)
        self._entries = graph.tape() or []
        self._scopes = scopes.of_entries(markers, len(self._entries))
        self.has_named_scopes = any(name is not None for name, _, _ in markers)
        self._steps: list[Launch | core.Step] = []
        # The launches that touch each transient allocation, in order.
        self.users: defaultdict[int, list[Launch]] = defaultdict(list)
        for step in steps:
            launches = [self._launch(each, each.entry) for each in step.launches]
            self._steps += launches or [step]
            for launch in launches:
                for transient in launch.transients:
                    self.users[transient].append(launch)
        self._positions = {step: position for position, step in enumerate(self._steps)}
        groups = [step for step in steps if step.is_group]
        self._entries_of: dict[core.Step, list[int]] = {step: [] for step in groups}
        for position, entry in enumerate(self._entries):
            if entry.group >= 0 and entry.kind == core.TapeKind.LAUNCH:
                self._entries_of[groups[entry.group]].append(position)

    def of_group(self, group: "core.Step", launches: list["core.Launch"]) -> list[Launch]:
        """They are the captured ones, or an update's in their places."""
        return list(map(self._launch, launches, self._entries_of[group]))

    def is_private(self, view: View, *launches: Launch) -> bool:
        """Whether nothing but these can see its memory."""
        return bool(view.transient) and set(self.users[view.transient]) <= set(launches)

    def is_overwritten(self, view: View, first: Launch, last: Launch) -> bool:
        """Whether it might be, between the two."""
        between = self._steps[self._positions[first] + 1 : self._positions[last]]
        return any(not isinstance(each, Launch) or each.overwrites(view) for each in between)

    def pieces(self, options: Options) -> Iterator[tuple[list[Launch], "core.Step | None"]]:
        """Launches, and the step that follows them. A step that may be passed goes ahead of them.

        No launch moves past a record that someone outside could wait for, so nobody can tell.
        """
        passed = self._passable(options)
        launches: list[Launch] = []
        for step in self._steps:
            if isinstance(step, Launch):
                launches.append(step)
            elif step in passed:
                yield [], step
            else:
                yield launches, step
                launches = []
        yield launches, None

    def _launch(self, captured: "core.Launch", position: int) -> Launch:
        return _launch(captured, position, self._entries[position], self._scopes[position])

    def _passable(self, options: Options) -> set["core.Step"]:
        passed, records = set(), {}
        for step in self._steps:
            if isinstance(step, Launch):
                continue
            if step.records is not None:
                records[step.records] = step
            elif step.waits_for is not None:
                record = records.pop(step.waits_for, None)
                if record and options.passes_paired_waits:
                    passed |= {record, step}
                elif not record and options.passes_outside_waits:
                    passed.add(step)
        return passed


def _launch(
    captured: "core.Launch", position: int, entry: "core.TapeEntry", in_scopes: scopes.Scopes
) -> Launch:
    inputs, outputs = _operands(captured.inputs()), _operands(captured.outputs())
    blanks = captured.arguments()
    op, arguments = None, {}
    unread = [0] if entry.name.partition(".")[0] in _OVERWRITING else []
    if blanks is not None:
        op, filling = _operator(entry.name), iter(inputs)
        for argument, blank in zip(op._schema.arguments, blanks, strict=False):
            arguments[argument.name] = _filled(blank, filling)
        if any(argument.is_out for argument in op._schema.arguments):
            unread = captured.writes
    is_transfer = entry.name == "aten::copy_" and any(map(torch.is_tensor, inputs))
    return Launch(
        stream=entry.stream,
        reads=_views([each for at, each in enumerate(inputs) if at not in unread]),
        writes=_views([inputs[at] for at in captured.writes] + outputs),
        # Batch norm updates its statistics without saying so.
        is_opaque=op is None
        or op.namespace not in ("aten", "anynpu")
        or "batch_norm" in entry.name,
        is_transfer=is_transfer,
        captured=captured,
        position=position,
        entry=entry,
        scopes=in_scopes,
        inputs=inputs,
        outputs=outputs,
        op=op,
        arguments=arguments,
    )


def _operands(given: list[Any]) -> list[Operand]:
    return [View.of(each) if isinstance(each, core.Operand) else each for each in given]


def _views(operands: list[Operand]) -> list[View]:
    return [each for each in operands if isinstance(each, View)]


def _filled(blank: Any, operands: Iterator[Operand]) -> Any:
    if isinstance(blank, list):
        return [_filled(each, operands) for each in blank]
    if blank is not ...:
        return blank
    operand = next(operands)
    return operand.item() if torch.is_tensor(operand) and core.is_number(operand) else operand


@functools.cache
def _operator(name: str) -> OpOverload:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
