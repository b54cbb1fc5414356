"""Questions about the nodes of an FX graph."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node


def all_graphs(module: GraphModule) -> list[GraphModule]:
    """The graph itself, and the bodies of its branches, loops and nested regions."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call passes, in the order of the operator's schema."""
    names = [argument.name for argument in op._schema.arguments]
    passed = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: passed[name] for name in names if name in passed}


def calls(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call_")]


def traced_value(node: Node, default: Any = None) -> Any:
    """The fake tensor or symbol that stands for a node's result, in Dynamo's or a later graph."""
    return node.meta.get("val", node.meta.get("example_value", default))


def traced_values(arguments: Any) -> Any:
    return torch.fx.map_arg(arguments, traced_value)


def results_of(node: Node) -> list[Node]:
    """The nodes that unpack a node's tuple of results."""
    return [user for user in node.users if user.target is operator.getitem]


def is_seeded(node: Node) -> bool:
    op = node.target
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def draws_numbers(node: Node) -> bool:
    """Attention is tagged as random even without dropout, and so is its backward."""
    if not is_seeded(node):
        return False
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema
    names = {argument.name for argument in schema.arguments}
    given = by_name(node.target, node.args, node.kwargs)
    if "dropout_p" in names:
        return given.get("dropout_p", 0) != 0 and not schema.name.endswith("_backward")
    return "keep_prob" not in names or given.get("keep_prob", 1) != 1


def returns_seed_on_host(node: Node) -> bool:
    """Its backward reads that seed from the host, although tracing puts it on the device."""
    return "efficient_attention" in str(node.target) and draws_numbers(node)
