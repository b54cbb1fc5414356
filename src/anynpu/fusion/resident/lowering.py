"""From a launch to its definitions, or to the reason why it has none."""

import math
from collections.abc import Callable, Iterator

import torch

from anynpu.fusion.form import FLOATS
from anynpu.fusion.passes import operators
from anynpu.fusion.passes.attention import PAGED, SDPA
from anynpu.fusion.resident import attention, indexing, pointwise, products
from anynpu.fusion.resident.definitions import (
    MOST_ELEMENTS,
    Definition,
    Node,
    Projection,
    Unfit,
    require,
)
from anynpu.fusion.tape import Tape
from anynpu.fusion.work import Launch

_DTYPES = {*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
_LOWERINGS: dict[str, Callable[[Launch], Iterator[Definition]]] = {
    **dict.fromkeys(pointwise.KINDS, pointwise.pointwise),
    **dict.fromkeys(pointwise.BY_ROWS, pointwise.reduction),
    **dict.fromkeys(("embedding", "index", "index_select", indexing.ANGLES), indexing.selection),
    **dict.fromkeys(("index_copy", "index_put"), indexing.assignment),
    **dict.fromkeys(("cat", "stack"), indexing.concatenation),
    "arange": pointwise.arange,
    "bmm": pointwise.outer_product,
    "gather": indexing.gather,
    "anynpu::quantize_rows": pointwise.quantize_rows,
    "anynpu::rotate_pairs": pointwise.rotation,
    "anynpu::swiglu": pointwise.swiglu,
    "anynpu::write_cache": indexing.cache_write,
}
_PRODUCTS = {
    **dict.fromkeys(("addmm", "mm", "mkldnn::_linear_pointwise"), products.linear),
    "anynpu::integer_product": products.integer_product,
}


def lower(launch: Launch, tape: Tape, processors: int) -> list[Node]:
    """It raises `Unfit`."""
    kind, views = launch.kind, launch.reads + launch.writes
    if kind != PAGED and (reason := operators.why_not_plain(launch)):
        raise Unfit(reason)
    if kind in SDPA or kind == PAGED:
        require(all(view.operand.is_plain for view in views), "it has a negated view")
        if kind == PAGED:
            return list(attention.paged(launch, processors))
        return list(attention.dense(launch, tape, processors))
    require(kind in _LOWERINGS or kind in _PRODUCTS, "a resident kernel has no code for it")
    require(launch.writes and all(view.numel for view in views), "it has an empty tensor")
    for view in views:
        require(view.dtype in _DTYPES, f"it has a tensor of {view.dtype}")
    require(
        not any(view.repeats_elements() for view in launch.writes),
        "it writes to an expanded tensor",
    )
    defined = _PRODUCTS[kind](launch, processors) if kind in _PRODUCTS else _LOWERINGS[kind](launch)
    needed = [x for x in defined if not (x.is_statistic and tape.is_private(x.view, launch))]
    for node in needed:
        _check(node)
    return [*needed]


def _check(node: Definition) -> None:
    if not isinstance(node, Projection):
        count = math.prod(node.domain)
        reduced = 0 if node.is_stored else max((each.numel for each in node.reads), default=0)
        require(max(count, reduced) <= MOST_ELEMENTS, f"it has over {MOST_ELEMENTS} elements")
    for view in filter(node.view.overlaps, node.reads):
        is_in_place = node.is_pointwise and view == node.view.broadcast_to(view.sizes)
        require(is_in_place, "it overwrites other elements than it reads")
