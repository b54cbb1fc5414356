"""Teaches AOTAutograd's partitioner about npu's random numbers."""

from collections.abc import Callable
from typing import Any

import wrapt
from torch._functorch import partitioners
from torch.utils.checkpoint import CheckpointPolicy

from anynpu.compiler import fakes, nodes


def apply() -> None:
    wrapt.wrap_function_wrapper(partitioners, "has_recomputable_rng_ops", _keep_random_results)


def _keep_random_results(original: Callable[..., bool], _: None, args: Any, kwargs: Any) -> bool:
    """Checkpointing reruns a random operator from the CPU's or CUDA's saved generator state.

    npu has its own generators, so its random results are kept for the backward pass instead.
    """
    seeded = [
        node
        for node in args[0].graph.nodes
        if nodes.is_seeded(node) and partitioners.must_recompute(node)
    ]
    on_npu = [node for node in seeded if fakes.npu_indices(node.meta.get("val"))]
    if not on_npu:
        return original(*args, **kwargs)
    others_remain = len(on_npu) < len(seeded)
    for node in on_npu:
        if others_remain or nodes.draws_numbers(node):
            for kept in (node, *nodes.results_of(node)):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return others_remain
