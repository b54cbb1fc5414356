"""Finds the longest stretches of launches that a resident kernel can take, and plans each."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from anynpu.fusion.options import Options
from anynpu.fusion.passes import runs
from anynpu.fusion.passes.attention import SDPA
from anynpu.fusion.resident import attention, lowering, phases, staging, write_backs
from anynpu.fusion.resident.definitions import Node, Projection, Unfit, writes_of
from anynpu.fusion.resident.storing import Flow, Memories
from anynpu.fusion.tape import Tape
from anynpu.fusion.views import View
from anynpu.fusion.work import Fused, Launch

# The compiler's time grows faster than a kernel does. A model's layers share far fewer.
_MOST_STAGES = 96


class _Member(NamedTuple):
    launch: Launch
    needless: list[Launch]  # attention reads what these would copy
    nodes: list[Node]

    @property
    def projections(self) -> list[Projection]:
        return [each for each in self.nodes if isinstance(each, Projection)]

    @property
    def weights(self) -> list[View]:
        return [each.weights for each in self.projections]

    @property
    def lasting_writes(self) -> list[View]:
        return [view for node in self.nodes for view in writes_of(node) if not view.transient]


class _Footprint:
    def __init__(self, memories: Memories) -> None:
        self._key = memories.key
        self._views: defaultdict[Hashable, set[View]] = defaultdict(set)

    def add(self, views: list[View]) -> None:
        for view in views:
            self._views[self._key(view)].add(view)

    def overlaps(self, views: list[View]) -> bool:
        return any(view.overlaps(own) for view in views for own in self._views[self._key(view)])


class _Stretch:
    def __init__(self, memories: Memories) -> None:
        self.members: list[_Member] = []
        self._weights, self._written = _Footprint(memories), _Footprint(memories)

    def why_not(self, member: _Member) -> str | None:
        """Weights are read ahead of the barriers, so nothing in the kernel may write them."""
        if self._written.overlaps(member.weights):
            return "its weights are written in the kernel"
        if self._weights.overlaps(member.lasting_writes):
            return "it writes weights that the kernel reads ahead"
        return None

    def add(self, member: _Member) -> None:
        self.members.append(member)
        self._weights.add(member.weights)
        self._written.add(member.lasting_writes)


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
        fitting = [each for each in lowered.values() if isinstance(each, _Member)]
        for copy in (copy for each in fitting for copy in each.needless):
            del lowered[copy]
        memories = Memories(view for x in fitting for view in x.weights + x.lasting_writes)
        found: dict[Launch, Fused] = {}
        stretch = _Stretch(memories)
        for launch, member in lowered.items():
            reason = member if isinstance(member, str) else None
            if reason:
                self.refused[launch.position] = reason
            if stretch.members and isinstance(member, _Member):
                reason = runs.why_apart(stretch.members[0].launch, launch, self._options)
                reason = reason or stretch.why_not(member)
            if reason:
                found |= self._fused(stretch.members, f"{launch.entry.name} follows, and {reason}")
                stretch = _Stretch(memories)
            if isinstance(member, _Member):
                stretch.add(member)
        return found | self._fused(stretch.members, ending)

    def _lower(self, launch: Launch) -> _Member | str:
        """Or why it cannot be one."""
        if reason := self._why_unscoped(launch):
            return reason
        try:
            nodes = lowering.lower(launch, self._tape, self._processors)
        except Unfit as unfit:
            return str(unfit)
        repeats = attention.repeats_for(launch, self._tape) if launch.kind in SDPA else []
        return _Member(launch, list(dict.fromkeys(repeats)), nodes)

    def _fused(self, members: list[_Member], ending: str) -> dict[Launch, Fused]:
        # One row through one product is a GEMV, which has a kernel of its own.
        if sum(each.x.sizes[0] for member in members for each in member.projections) <= 1:
            return {}
        launches = [launch for each in members for launch in (*each.needless, each.launch)]
        inside, users = set(launches), self._tape.users
        is_shared = functools.cache(lambda each: not inside.issuperset(users.get(each, ())))

        def is_seen(view: View) -> bool:
            return not view.transient or is_shared(view.transient)

        flow = Flow(write_backs.put_off([node for x in members for node in x.nodes]), is_seen)
        arranged = phases.arrange(staging.jobs_of(flow), flow.memories)
        node, reads, writes = phases.node_of(arranged, is_seen)
        if len(node.stages) > _MOST_STAGES:
            half, reason = len(members) // 2, f"a kernel has at most {_MOST_STAGES} stages"
            return self._fused(members[:half], reason) | self._fused(members[half:], ending)
        first = members[0].launch
        fused = Fused(
            stream=first.stream,
            reads=reads,
            writes=writes,
            members=launches,
            node=node,
            ending=ending,
        )
        return {first: fused}
