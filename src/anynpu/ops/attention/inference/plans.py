"""Checks a call once for each signature. The next one brings only its addresses and its lengths."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from anynpu.native import core
from anynpu.ops.attention.description import UNBOUNDED, Attention, memo_of
from anynpu.ops.attention.inference import lengths
from anynpu.ops.attention.inference.arguments import Arguments, Dialect
from anynpu.ops.attention.inference.contract import UNSHARED, check_unshared, describe
from anynpu.ops.attention.inference.shapes import Shapes, empty_results, shapes_of
from anynpu.ops.attention.launch import launch

Values = dict[str, Any]  # a call's arguments, by the caller's names

# The argument of which a description's tensor may be a view, where their names differ.
_SOURCES = {
    "key_lengths": "actual_seq_lengths_kv",
    "hidden": "atten_mask",
    "bias": "pse_shift",
    "sinks": "learnable_sink",
    "key_scale": "key_antiquant_scale",
    "value_scale": "value_antiquant_scale",
    "query_scale": "dequant_scale_query",
    "score_scale": "key_antiquant_scale",
    "key_padding": "kv_padding_size",
}
_QUERY_LENGTHS, _KEY_LENGTHS = map(Attention._fields.index, ("query_lengths", "key_lengths"))


def attend(dialect: Dialect, values: Values, read: Callable[[Dialect, Values], Arguments]) -> None:
    """Adds "out" and "lse" to `values`, unless the caller gave the first.

    `read` is called only if there is no plan.
    """
    memo = memo_of(dialect.operator, core.signature_of(values))
    plan = memo.get("plan")
    call = plan and plan.fill(values)
    if call is None:
        given = read(dialect, values)
        shapes, allocates = shapes_of(given), given.out is None
        if allocates:
            given.out, given.lse = values["out"], values["lse"] = empty_results(given, shapes)
        call = describe(given, shapes)._replace(memo=memo)
        if not allocates:
            check_unshared(given, call)
        if "plan" not in memo:
            memo["plan"] = _Plan.of(dialect, shapes, values, call, allocates)
    launch(call)


class _Plan:
    """How a checked description follows from the arguments. It holds none of their tensors."""

    @classmethod
    def of(
        cls, dialect: Dialect, shapes: Shapes, values: Values, call: Attention, allocates: bool
    ) -> "_Plan | None":
        """None unless each tensor is a view that starts where an argument does."""
        views = []
        for position, (field, view) in enumerate(zip(call._fields, call, strict=True)):
            if isinstance(view, Tensor):
                source = values.get(name := dialect.own_name(_SOURCES.get(field, field)))
                if source is None or _start(source) != _start(view):
                    return None
                is_same = (view.shape, view.stride()) == (source.shape, source.stride())
                views.append((position, name, None if is_same else _geometry(view)))
        return cls(dialect, shapes, values, call, allocates, views) if call.is_common else None

    def __init__(
        self,
        dialect: Dialect,
        shapes: Shapes,
        values: Values,
        call: Attention,
        allocates: bool,
        views: list[tuple[int, str, Any]],
    ) -> None:
        self._fields = [None if isinstance(each, Tensor) else each for each in call]
        results = {name: values[name] for name in ("out", "lse") if allocates}
        self._filler, self._neighbours = core.Filler(results, views), []
        if not allocates:
            names = [
                name for name in map(dialect.own_name, UNSHARED) if values.get(name) is not None
            ]
            self._neighbours = [(n, -values[n].nbytes, values["out"].nbytes) for n in names]
        table, tables = call.block_table, (call.hidden, call.bias)
        stored = call.key.size(1) * (1 if table is None else table.size(1))
        self._reader = lengths.Reader(dialect, shapes, table is not None, stored)
        self._names = dialect.own_name(lengths.QUERIES), dialect.own_name(lengths.KEYS)
        self._most_queries = min([UNBOUNDED, *(t.size(2) for t in tables if t is not None)])
        self._most_keys = call.key_limit if isinstance(call.key_lengths, tuple) else None
        listed = values.get(self._names[1])
        self._takes_keys_as_listed = (
            isinstance(listed, list)
            and len(listed) == len(call.query_lengths)
            and (table is not None or not call.packed)
        )
        self._last_queries: tuple[Any, tuple[int, ...]] = ((), ())

    def fill(self, values: Values) -> Attention | None:
        """None if the call must be checked in full."""
        fields, listed = self._fields.copy(), values.get(self._names[0])
        last, queries = self._last_queries
        if listed != last:
            if max(queries := self._reader.queries(listed)) > self._most_queries:
                return None
            self._last_queries = (listed and list(listed), queries)
        fields[_QUERY_LENGTHS] = queries
        if self._most_keys is not None:
            given: Any = values.get(self._names[1])
            if not self._takes_keys_as_listed:
                given = self._reader.keys(given, len(queries))
            if (keys := core.lengths_up_to(self._most_keys, given)) is None:
                return None
            fields[_KEY_LENGTHS] = keys
        for name, low, high in self._neighbours:
            if low < values[name].data_ptr() - values["out"].data_ptr() < high:
                return None
        self._filler.fill(fields, values)
        return Attention._make(fields)


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(tensor.shape), tensor.stride()


def _start(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype
