"""Spares the readers of an in-place result a barrier.

An operation such as a rotation makes its result apart, and then copies it over its input. That copy
must wait for all who read the input. So it is put off, and the next readers take what it copies.
"""

from dataclasses import replace

from anynpu.fusion.resident.definitions import (
    Attending,
    Definition,
    Node,
    Projection,
    reads_of,
    writes_of,
)
from anynpu.fusion.resident.form import ALIGNMENT
from anynpu.fusion.views import View

_MOST_PUT_OFF = 5


def put_off(nodes: list[Node]) -> list[Node]:
    ordered: list[Node] = []
    waiting: list[Definition] = []
    makers: dict[int, Node] = {}  # the last to write each transient allocation
    for node in nodes:
        oldest = waiting[:1] if len(waiting) == _MOST_PUT_OFF else []
        due = [each for each in waiting if each in oldest or _must_precede(each, node)]
        waiting = [each for each in waiting if each not in due]
        ordered += due
        own = _reading_sources(node, waiting)
        if isinstance(own, Definition) and _is_write_back(own, makers):
            waiting.append(own)
        else:
            ordered.append(own)
        makers |= {view.transient: own for view in writes_of(own) if view.transient}
    return ordered + waiting


def _is_write_back(node: Definition, makers: dict[int, Node]) -> bool:
    if not node.is_copy:
        return False
    (source,), target = node.reads, node.view
    maker = makers.get(source.transient)
    must_wait = (
        isinstance(maker, Definition)
        and not maker.is_pointwise
        and any(map(target.overlaps, maker.reads))
    )
    can_stand_in = (
        target.is_dense
        and source.layout == target.broadcast_to(target.sizes).layout
        and not (source.start % ALIGNMENT or source.overlaps(target))
    )
    return must_wait and can_stand_in


def _must_precede(copy: Definition, node: Node) -> bool:
    unmoved = [each for each in reads_of(node) if not copy.view.spans(each)]
    unmoved += [node.x] if isinstance(node, Projection) else []
    return any(map(copy.view.overlaps, unmoved + writes_of(node))) or any(
        map(copy.reads[0].overlaps, writes_of(node))
    )


def _reading_sources(node: Node, copies: list[Definition]) -> Node:
    moved = {x: _in_source(x, copy) for copy in copies for x in node.reads if copy.view.spans(x)}
    if not moved:
        return node
    reads = [moved.get(each, each) for each in node.reads]
    if isinstance(node, Attending):
        return replace(node, reads=reads, operands=[moved.get(x, x) for x in node.operands])
    return replace(node, reads=reads, moved=moved)


def _in_source(view: View, copy: Definition) -> View:
    (source,) = copy.reads
    start = source.start + view.start - copy.view.start
    return replace(source, start=start, sizes=view.sizes, strides=view.strides)
