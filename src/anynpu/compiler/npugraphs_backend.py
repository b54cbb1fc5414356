"""`backend="npugraphs"`: AOTAutograd's graphs, captured with no code generation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._inductor.compile_fx import get_static_input_idxs
from torch.fx import GraphModule

from anynpu.compiler.boundary import TracedBoundary
from anynpu.compiler.graphed import graphed
from anynpu.compiler.retarget import uses_npu
from anynpu.compiler.update_plan import plan_updates


def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    if plan := plan_updates(module):
        raise RuntimeError(
            f"{plan.updatable_nodes[0].target} has arguments that change between replays, and "
            "backend='npugraphs' is missing ACLGraph update plan for them. "
            "Use mode='reduce-overhead'."
        )
    return aot_autograd(
        fw_compiler=functools.partial(_capturing, is_backward=False),
        bw_compiler=functools.partial(_capturing, is_backward=True),
    )(module, inputs)


def _capturing(module: GraphModule, inputs: list[Any], is_backward: bool) -> Callable[..., Any]:
    run = boxed_nop(module, inputs)
    if not uses_npu(module):
        return run
    # AOTAutograd applies mutations of inputs itself, outside the graph.
    profile = TracedBoundary(module, inputs).profile()
    return graphed(run, profile, get_static_input_idxs(0), (), is_backward)
