"""Makes a stage for each node that is stored, with all that it computes on the way."""

import math
from dataclasses import dataclass, field

from anynpu.fusion.form import Op
from anynpu.fusion.resident import form
from anynpu.fusion.resident.bodies import Builder, Coordinates
from anynpu.fusion.resident.definitions import Attending, Definition, Node, Projection, Scatter
from anynpu.fusion.resident.form import Index
from anynpu.fusion.resident.storing import Flow
from anynpu.fusion.views import View

_WIDTH = 8
# Every block repeats a prologue. Past these sizes, a barrier costs less.
_PROLOGUE_BYTES = 16 * 1024  # of its result
_PROLOGUE_LOADS = 64 * 1024


@dataclass(frozen=True)
class Job:
    """A step, with views for its operands."""

    stage: form.Stage
    operands: tuple[View, ...]
    reads: tuple[View, ...] = ()
    writes: tuple[View, ...] = ()
    weights: tuple[View, ...] = ()
    prologue: "Job | None" = None


class _MustBeStored(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


@dataclass
class _NeedsRows(Exception):
    """A node reduces rows, and they are not those of the body."""

    node: Node
    rows: int
    columns: int


class _NeedsProduct(Exception):
    def __init__(self, projection: Projection) -> None:
        self.projection = projection


@dataclass
class _Reader:
    """See `definitions.Reader`."""

    flow: Flow
    root: Definition
    builder: Builder
    node: Definition  # that is being computed
    first: Projection | None = None  # if this is an epilogue
    is_prologue: bool = False
    statistic: Definition | None = None  # that an epilogue takes from its prologue
    target: Index | None = None  # in the root's view
    weights: list[View] = field(default_factory=list)  # of the sums so far
    loaded: dict[int, int] = field(default_factory=dict)  # bytes for each element
    computed: dict[tuple[Node, Coordinates], int] = field(default_factory=dict)

    def compute(self, node: Definition, at: Coordinates) -> int:
        if (node, at) not in self.computed:
            outer, self.node = self.node, node
            self.computed[node, at] = self.builder.cast(node.compute(self, at), node.view.dtype)
            self.node = outer
        return self.computed[node, at]

    def read(self, view: View, at: Coordinates) -> int:
        view = self.node.moved.get(view, view)
        builder, source = self.builder, self.flow.source(self.node, view)
        if source:
            own = source.view
            offset = builder.offset(at, view.strides, _distance(own, view))
            if self._may_take_from_prologue(source, offset):
                self.statistic = source
                return builder.add(form.Statistic())
            return self.compute(source, builder.coordinates(offset, own.sizes, own.strides))
        index = builder.offset(at, view.strides)
        if self.node is not self.root and (
            self.flow.is_overwritten(view, self.node, self.root) or self._races(view, index)
        ):
            raise _MustBeStored(self.node)
        value = builder.add(form.Load(builder.operand(view), index))
        self.loaded[value] = view.dtype.itemsize if any(view.strides[-1:]) else 0
        return value

    def whole_row(self, row: Index, rows: int, columns: int) -> Index:
        builder = self.builder
        if self.first or columns != builder.columns or not builder.is_same_along_row(row):
            raise _NeedsRows(self.node, rows, columns)
        return builder.combine([(row, columns), (builder.column, 1)])

    def sum(self, at: Coordinates) -> int:
        builder, node, first = self.builder, self.node, self.first
        assert isinstance(node, Projection)
        if not first:
            raise _MustBeStored(node) if self.is_prologue else _NeedsProduct(node)
        row, column = at
        is_in_line = (row, column.terms) == (builder.row, builder.column.terms)
        if not is_in_line or not self._share_rows(first, node):
            raise _MustBeStored(self._other_than_root(node, first))
        weights = node.weights.narrow(0, column.constant, builder.columns)
        if weights not in self.weights:
            self.weights.append(weights)
        if len(self.weights) > form.MOST_WEIGHTS:
            raise _MustBeStored(node)
        return builder.add(form.Sum(self.weights.index(weights)))

    def _may_take_from_prologue(self, node: Definition, offset: Index) -> bool:
        return (
            self.first is not None
            and node.is_statistic
            and self.statistic in (None, node)
            and node.view.numel == self.builder.rows
            and offset == self.builder.row
        )

    def _other_than_root(self, *nodes: Node) -> Node:
        return next(each for each in nodes if each is not self.root)

    def _share_rows(self, first: Projection, other: Projection) -> bool:
        flow = self.flow
        earlier, later = sorted((first, other), key=flow.position.__getitem__)
        return first.x == other.x and not flow.is_overwritten(first.x, earlier, later)

    def _races(self, view: View, index: Index) -> bool:
        """With the stage's own stores. A thread may load the very element that it stores."""
        own = self.root.view
        if not own.overlaps(view):
            return False
        return own.dtype != view.dtype or self.target != self.builder.combine(
            [(index, 1)], _distance(own, view)
        )


def _distance(own: View, part: View) -> int:
    return (part.start - own.start) // own.dtype.itemsize


def jobs_of(flow: Flow) -> list[Job]:
    """In the order of their nodes. A node that turns out not to fit into another is stored too."""
    jobs: dict[Node, Job] = {}
    waiting = [node for node in flow.nodes if node in flow.stored][::-1]
    while waiting:
        try:
            jobs[waiting[-1]] = _job(flow, waiting[-1])
            waiting.pop()
        except _MustBeStored as needed:
            flow.store(needed.node)
            waiting.append(needed.node)
    return [jobs[node] for node in flow.nodes if node in jobs]


def _job(flow: Flow, root: Node) -> Job:
    if isinstance(root, Attending):
        return Job(root.stage, tuple(root.operands), tuple(root.reads), tuple(root.writes))
    sizes = root.domain
    count = math.prod(sizes)
    width = math.gcd(next((each for each in reversed(sizes) if each > 1), 1), _WIDTH)
    try:
        return _map(flow, root, Builder(count // width, width, width))
    except _NeedsProduct as needed:
        return _product(flow, root, needed.projection, count)
    except _NeedsRows as needed:
        first = needed
    if count not in (first.rows * first.columns, first.rows):
        raise _MustBeStored(first.node)
    try:
        builder = Builder(first.rows, first.columns, math.gcd(first.columns, _WIDTH))
        return _map(flow, root, builder)
    except _NeedsProduct as needed:
        raise _MustBeStored(needed.projection) from None
    except _NeedsRows as needed:
        raise _MustBeStored(first.node if needed.node is root else needed.node) from None


def _store(reader: _Reader) -> tuple[form.Body, form.Store, tuple[View, ...]]:
    """The root has an element for each of the body's, or one for each row. Also gives the reads."""
    root, builder = reader.root, reader.builder
    sizes = root.domain
    is_by_row = math.prod(sizes) < builder.rows * builder.columns
    parts = (
        [(builder.row, 1)] if is_by_row else [(builder.row, builder.columns), (builder.column, 1)]
    )
    at, condition = builder.unflatten(builder.combine(parts), sizes), None
    if isinstance(root, Scatter):
        target, condition = root.place(reader, at)
    else:
        target = builder.offset(at, root.view.strides)
        reader.target = None if is_by_row else target
    result = reader.compute(root, at)
    if is_by_row:
        column = builder.add(form.Integer(builder.column))
        is_first = builder.apply(Op.LESS, column, builder.number(1))
        condition = is_first if condition is None else builder.apply(Op.AND, condition, is_first)
    reads = tuple(builder.views)
    store = form.Store(builder.operand(root.view), target, condition)
    return builder.body(result), store, reads


def _map(flow: Flow, root: Definition, builder: Builder) -> Job:
    body, store, reads = _store(_Reader(flow, root, builder, root))
    return Job(form.Map(body, store), tuple(builder.views), reads, (root.view,))


def _product(flow: Flow, root: Definition, first: Projection, count: int) -> Job:
    rows, depth = first.x.sizes
    if count % rows or count > first.view.numel:
        raise _MustBeStored(first)
    builder = Builder(rows, count // rows, 1)
    reader = _Reader(flow, root, builder, root, first)
    try:
        body, store, reads = _store(reader)
    except _NeedsRows as needed:
        raise _MustBeStored(first if needed.node is root else needed.node) from None
    operands, weights = tuple(builder.views), tuple(reader.weights)
    prologue = _prologue(flow, root, first, reader.statistic)
    if not prologue:
        is_gone = flow.is_overwritten(first.x, first, root) or root.view.overlaps(first.x)
        if is_gone and first is not root:
            raise _MustBeStored(first)
        operands += (first.x,)
    strides = tuple(each.strides[0] for each in weights)
    row_stride = None if prologue else first.x.strides[0]
    stage = form.Product(first.x.dtype, depth, strides, row_stride, body, store)
    reads += prologue.reads if prologue else (first.x,)
    return Job(stage, operands, reads, (root.view,), weights, prologue)


def _prologue(
    flow: Flow, root: Definition, projection: Projection, statistic: Definition | None
) -> Job | None:
    """None if the product is to take its rows straight from memory."""
    x, source = projection.x, flow.source(projection, projection.x)
    rows, depth = x.sizes
    count = (1 << (rows - 1).bit_length()) * depth  # as its threads are shared out
    if count * x.dtype.itemsize <= _PROLOGUE_BYTES:
        builder = Builder(rows, depth, _WIDTH)
        reader = _Reader(flow, root, builder, projection, is_prologue=True)
        try:
            result = reader.read(x, (builder.row, builder.column))
        except _NeedsRows as needed:
            raise _MustBeStored(needed.node) from None
        views = tuple(builder.views)
        if not source or count * sum(reader.loaded.values()) <= _PROLOGUE_LOADS:
            kept = _on_the_way(reader, statistic) if statistic else None
            return Job(form.Prologue(builder.body(result), x.dtype, kept), views, views)
    if computed := source or statistic:
        raise _MustBeStored(computed)
    return None


def _on_the_way(reader: _Reader, statistic: Definition) -> int:
    """A prologue computes it only if that takes no further load."""
    loads, view = len(reader.loaded), statistic.view
    at = reader.builder.coordinates(reader.builder.row, view.sizes, view.strides)
    try:
        value = reader.compute(statistic, at)
    except (_NeedsRows, _MustBeStored):
        raise _MustBeStored(statistic) from None
    if len(reader.loaded) > loads:
        raise _MustBeStored(statistic)
    return value
