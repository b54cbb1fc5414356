"""Finds the longest stretches of launches that a resident kernel can take, and plans each."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from anynpu.fusion.options import Options
from anynpu.fusion.passes import runs
from anynpu.fusion.passes.attention import SDPA
from anynpu.fusion.resident import attention, lowering, phases, staging
from anynpu.fusion.resident.definitions import Node, Projection, Unfit
from anynpu.fusion.resident.storing import Flow, writes_of
from anynpu.fusion.tape import Tape
from anynpu.fusion.views import View
from anynpu.fusion.work import Fused, Launch


@dataclass
class _Stretch:
    first: Launch | None = None
    members: list[Launch] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    weights: list[View] = field(default_factory=list)
    written: set[View] = field(default_factory=set)  # those that last

    def why_not(self, nodes: list[Node]) -> str | None:
        """Weights are read ahead of the barriers, so nothing in the kernel may write them."""
        weights, written = _weights(nodes), _lasting_writes(nodes)
        if any(each.overlaps(view) for each in weights for view in self.written):
            return "its weights are written in the kernel"
        if any(each.overlaps(view) for view in written - self.written for each in self.weights):
            return "it writes weights that the kernel reads ahead"
        return None

    def add(self, launch: Launch, needless: list[Launch], nodes: list[Node]) -> None:
        self.first = self.first or launch
        self.members += [*needless, launch]
        self.nodes += nodes
        self.weights += _weights(nodes)
        self.written |= _lasting_writes(nodes)

    @property
    def is_worthwhile(self) -> bool:
        """One row through one product is a GEMV, which has a kernel of its own."""
        return sum(each.x.sizes[0] for each in self.nodes if isinstance(each, Projection)) > 1


def _weights(nodes: list[Node]) -> list[View]:
    return [each.weights for each in nodes if isinstance(each, Projection)]


def _lasting_writes(nodes: list[Node]) -> set[View]:
    return {view for node in nodes for view in writes_of(node) if not view.transient}


class Finder:
    """`why_unscoped` is about the user's scopes."""

    def __init__(
        self,
        tape: Tape,
        options: Options,
        processors: int,
        why_unscoped: Callable[[Launch], str | None],
    ) -> None:
        self._tape, self._options, self._processors = tape, options, processors
        self._why_unscoped = why_unscoped
        self.refused: dict[int, str] = {}  # why, by position on the tape

    def kernels(self, launches: list[Launch], ending: str) -> dict[Launch, Fused]:
        """Each, by the launch whose place it takes. `ending` says what comes after `launches`."""
        lowered = {launch: self._lower(launch) for launch in launches}
        # Attention reads what these would copy.
        needless = {
            launch: list(dict.fromkeys(attention.repeats_for(launch, self._tape)))
            for launch, nodes in lowered.items()
            if launch.kind in SDPA and not isinstance(nodes, str)
        }
        for copy in itertools.chain(*needless.values()):
            del lowered[copy]
        found: dict[Launch, Fused] = {}
        stretch = _Stretch()
        for launch, nodes in lowered.items():
            reason = nodes if isinstance(nodes, str) else None
            if reason:
                self.refused[launch.position] = reason
            if stretch.first and not isinstance(nodes, str):
                reason = runs.why_apart(stretch.first, launch, self._options)
                reason = reason or stretch.why_not(nodes)
            if reason:
                found.update(self._fused(stretch, f"{launch.entry.name} follows, and {reason}"))
                stretch = _Stretch()
            if not isinstance(nodes, str):
                stretch.add(launch, needless.get(launch, []), nodes)
        return found | dict(self._fused(stretch, ending))

    def _lower(self, launch: Launch) -> list[Node] | str:
        """Or why it has no nodes."""
        try:
            return self._why_unscoped(launch) or lowering.lower(
                launch, self._tape, self._processors
            )
        except Unfit as unfit:
            return str(unfit)

    def _fused(self, stretch: _Stretch, ending: str) -> Iterator[tuple[Launch, Fused]]:
        if not (stretch.first and stretch.is_worthwhile):
            return
        members, users = set(stretch.members), self._tape.users

        def is_seen(view: View) -> bool:
            return not view.transient or not members.issuperset(users.get(view.transient, ()))

        flow = Flow(stretch.nodes, is_seen)
        arranged = phases.arrange(staging.jobs_of(flow), flow.memories)
        node, reads, writes = phases.node_of(arranged, is_seen)
        yield (
            stretch.first,
            Fused(
                stream=stretch.first.stream,
                reads=reads,
                writes=writes,
                members=stretch.members,
                node=node,
                ending=ending,
            ),
        )
