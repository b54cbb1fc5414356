"""Decides which definitions go through memory. Those that read any other compute it themselves."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from anynpu.fusion.resident.definitions import (
    Attending,
    Definition,
    Node,
    Projection,
    Scatter,
    reads_of,
    writes_of,
)
from anynpu.fusion.resident.form import MOST_WORDS
from anynpu.fusion.views import View

_LONGEST_EPILOGUE = 16
_MOST_FIRST_READERS = 2
_LARGEST_TREE = 64  # of the definitions that one stage computes
_DEEPEST_TREE = 20  # planners and emitters recurse through it
# A phase has room for at least one product, with its prologue.
_MOST_LOADS = MOST_WORDS // 2 - 2


class Memories:
    """Gives the same key to views that may overlap."""

    def __init__(self, views: Iterable[View]) -> None:
        self._starts: list[int] = []
        end = -1
        for start, last in sorted({(each.start, each.end) for each in views if not each.transient}):
            if start >= end:
                self._starts.append(start)
            end = max(end, last)

    def key(self, view: View) -> Hashable:
        return view.transient or (bisect.bisect(self._starts, view.start),)


class _Tree(NamedTuple):
    """Of a node, and all that it computes on the way."""

    size: int
    depth: int
    loads: int


class Flow:
    """Who reads what from whom. `is_seen` says if memory matters to anything but these nodes."""

    def __init__(self, nodes: list[Node], is_seen: Callable[[View], bool]) -> None:
        self.nodes, self.position = nodes, {node: at for at, node in enumerate(nodes)}
        self.memories = Memories(v for node in nodes for v in reads_of(node) + writes_of(node))
        self.stored: set[Node] = set()
        self._writers: defaultdict[Hashable, list[tuple[View, Node]]] = defaultdict(list)
        self._sources: dict[tuple[Node, View], Definition] = {}
        # Of a node that is stored for others' sake: the readers that compute it too, with no wait.
        self._first_readers: dict[Node | None, list[Node]] = {}
        self._readers: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            self._add(node)
        seen = []
        for writers in self._writers.values():
            replaced = set()  # views that a later node defines anew
            for view, node in reversed(writers):
                if is_seen(view) and view not in replaced:
                    self.stored.add(node)
                    seen.append(node)
                if isinstance(node, Definition) and not isinstance(node, Scatter):
                    replaced.add(view)
        for node in nodes:
            if isinstance(node, Projection):
                self.stored.add(self._end_of_epilogue(node))
        self._store_shared()
        for node in filter(self._is_cheap, seen):
            self._first_readers[node] = self._readers[node][:_MOST_FIRST_READERS]
        self._store_large()

    def source(self, reader: Node, view: View) -> Definition | None:
        """What defines all of a view that the node reads, unless it must come from memory."""
        source = self._sources.get((reader, view))
        is_loaded = source in self.stored and reader not in self._first_readers.get(source, ())
        return None if is_loaded else source

    def store(self, node: Node) -> None:
        assert node not in self.stored or node in self._first_readers
        self.stored.add(node)
        self._first_readers.pop(node, None)

    def is_overwritten(self, view: View, reader: Node, root: Node) -> bool:
        """Between the place of its reader, and that of the node for which it is computed."""
        writers = self._writers.get(self.memories.key(view), [])
        first, end = (
            bisect.bisect_left(writers, self.position[node], key=lambda x: self.position[x[1]])
            for node in (reader, root)
        )
        return any(own.overlaps(view) for own, _ in writers[first:end])

    def _add(self, node: Node) -> None:
        if isinstance(node, Attending) or node.is_stored:
            self.stored.add(node)
        for view in reads_of(node):
            earlier = self._writers.get(self.memories.key(view), [])
            writers = (each for own, each in reversed(earlier) if own.overlaps(view))
            for count, writer in enumerate(writers):
                is_whole = _defines_all(writer, view)
                self._readers[writer].append(node)
                if is_whole and not count and isinstance(node, Definition):
                    assert isinstance(writer, Definition)
                    self._sources[node, view] = writer
                else:
                    self.stored.add(writer)
                if is_whole:
                    break
        for view in writes_of(node):
            self._writers[self.memories.key(view)].append((view, node))

    def _end_of_epilogue(self, projection: Projection) -> Node:
        """The last of the pointwise nodes after it that leaves only one result to be stored."""
        taken: list[Node] = [projection]
        end: Node = projection
        while len(taken) <= _LONGEST_EPILOGUE and not self.stored.intersection(taken):
            waiting = {each for node in taken for each in self._readers[node]}.difference(taken)
            node = min(waiting, key=self.position.__getitem__, default=None)
            is_pointwise = isinstance(node, Definition) and node.is_pointwise
            if not (node and is_pointwise and writes_of(node)[0].numel <= projection.view.numel):
                break
            taken.append(node)
            if all(set(self._readers[each]) <= set(taken) for each in taken[:-1]):
                end = node
        return end

    def _store_shared(self) -> None:
        """Products of the same rows count as one reader, since they can share a prologue."""
        users: dict[Node, set[object]] = {}
        shared_by_two = []
        for node in reversed(self.nodes):
            own: set[object] = set()
            # A statistic of the rows is a stage of its own, which can compute them again.
            readers = [each for each in self._readers[node] if not _is_statistic(each)]
            for reader in readers or self._readers[node]:
                is_rows = isinstance(reader, Projection) and (
                    _is_statistic(node) or self._sources.get((reader, reader.x)) is node
                )
                own |= {(node, "rows")} if is_rows else users[reader]
            if len(own) > 1 and reads_of(node) and node not in self.stored:
                self.stored.add(node)
                if len(own) == len(self._readers[node]) == 2:
                    shared_by_two.append(node)
            users[node] = {node} if node in self.stored else own
        for node in filter(self._is_cheap, shared_by_two):
            if not isinstance(first := self._readers[node][0], Projection):
                self._first_readers[node] = [first]

    def _is_cheap(self, node: Node, depth: int = 2) -> bool:
        if isinstance(node, Attending | Projection) or node.is_stored or not depth:
            return False
        sources = filter(None, (self.source(node, view) for view in node.reads))
        return all(self._is_cheap(each, depth - 1) for each in sources)

    def _store_large(self) -> None:
        trees: dict[Node | None, _Tree] = {None: _Tree(size=0, depth=0, loads=1)}

        def measure(node: Node) -> _Tree:
            own = [trees[self.source(node, view)] for view in node.reads]
            depth = max((each.depth for each in own), default=0)
            return _Tree(1 + sum(x.size for x in own), 1 + depth, sum(x.loads for x in own))

        for node in self.nodes:
            if measure(node).loads > _MOST_LOADS:
                for view in node.reads:
                    if source := self.source(node, view):
                        self.store(source)
            trees[node] = tree = measure(node)
            if tree.size > _LARGEST_TREE or tree.depth >= _DEEPEST_TREE:
                self.stored.add(node)
                self._first_readers.pop(node, None)


def _is_statistic(node: Node) -> bool:
    return isinstance(node, Definition) and node.is_statistic


def _defines_all(writer: Node, view: View) -> bool:
    if isinstance(writer, Attending | Scatter):
        return False
    own = writer.view
    return own.spans(view) and (own.is_dense or own.path_to(view) is not None)
