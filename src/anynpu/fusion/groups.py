"""Lets a resident kernel take in task groups of paged attention, and the gates before them.

A replay then waits at all those gates first. An update that changes only lengths, or the contents
of tensors, leaves a group's launches as they are, and the kernel stays right. After any other, the
replay takes a second branch, with the launches as they were captured.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from anynpu.fusion.passes.attention import PAGED
from anynpu.fusion.rewrite import Piece
from anynpu.fusion.tape import Tape
from anynpu.fusion.work import Launch, Unit
from anynpu.native import core

# Launches, and the step that follows them.
Part = tuple[list[Launch], "core.Step | None"]


def spans(parts: list[Part], tape: Tape) -> Iterator[list[Part]]:
    """Cuts them at every step but such a group or its gate."""
    are_groups = [bool(step and step.is_group and _attends(step, tape)) for _, step in parts]
    span = []
    for part, is_group, group_follows in zip(
        parts, are_groups, [*are_groups[1:], False], strict=True
    ):
        span.append(part)
        is_gate = group_follows and part[1] and part[1].waits_for is not None
        if not (is_group or is_gate):
            yield span
            span = []


def _attends(group: "core.Step", tape: Tape) -> bool:
    return [each.kind for each in tape.of_group(group, group.current_launches())] == [PAGED]


@dataclass
class Joined:
    """A span, with its groups' launches among the others."""

    span: list[Part]
    tape: Tape

    def __post_init__(self) -> None:
        self.assumption = core.Assumption()
        self.launches: list[Launch] = []
        self.of_groups: list[Launch] = []
        for position, (launches, step) in enumerate(self.span, 1):
            self.launches += launches
            if step and step.is_group and position < len(self.span):
                self.of_groups += (own := self.tape.of_group(step, self.assumption.add(step)))
                self.launches += own

    def pieces(self, units: list[Unit]) -> list[Piece]:
        """`units` compute `launches`."""
        *inner, (rest, last) = self.span
        start, otherwise, end = self.assumption.branch()
        gates = [step for _, step in inner if step and not step.is_group]
        captured = [(launches, None if step in gates else step) for launches, step in inner]
        return [
            *(Piece([], step) for step in (*gates, start)),
            Piece(units, otherwise),
            *(
                Piece([*launches], step, is_fallback=True)
                for launches, step in (*captured, (rest, end))
            ),
            Piece([], last),
        ]
