"""Inductor fuses tiny matrix products for the CPU, but decides that while the graph is on npu."""

import functools
from typing import Any

import torch
from torch._inductor.decomposition import decompositions
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    Match,
    PatternMatcherPass,
    register_graph_pattern,
)
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from anynpu.compiler import nodes

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
_second_look: Any = PatternMatcherPass()


def decompose(module: GraphModule) -> None:
    """Asks Inductor's decompositions again, now that `module` is on the engine."""
    if _second_look.apply(module):
        module.recompile()


@register_graph_pattern(CallFunctionVarArgs(_PRODUCTS), pass_dict=_second_look)
def _decompose(match: Match, *operands: Any, **scalars: Any) -> None:
    decomposition = functools.partial(decompositions[match.output_node().target], **scalars)
    with V.fake_mode:
        applies = decomposition(*nodes.traced_values(operands)) is not NotImplemented
    if applies:
        match.replace_by_example(decomposition, operands)
