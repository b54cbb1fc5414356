"""Undoes functionalisation, which would otherwise copy a whole KV cache for each write to it."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from anynpu.compiler import nodes

_COPY = torch.ops.aten.copy_.default
# Their results have the values of their second arguments.
_FILLING = (torch.ops.aten.copy.default, torch.ops.aten.slice_scatter.default)


def is_functional(module: GraphModule) -> bool:
    """As AOTAutograd leaves it: nothing is written but inputs, by copies."""
    return all(
        node.target is _COPY and node.all_input_nodes[0].op == "placeholder"
        for node in nodes.calls(module)
        if _written_by(node)
    )


def written_inputs(module: GraphModule) -> list[int]:
    written = _storages([_written_by(node) for node in nodes.calls(module)])
    inputs = module.graph.find_nodes(op="placeholder")
    return [position for position, node in enumerate(inputs) if _storages(node) & written]


def remove_noops(module: GraphModule) -> None:
    """Inductor's pass, less the copies that part two tensors of which one may be overwritten."""
    calls, updater = nodes.calls(module), _updater(module)
    overwritten = _storages([_destinations(node) for node in calls])
    apart = overwritten | _storages(module.graph.output_node().args)
    targets = {}
    for node in calls:
        source = node.args[1:2] if node.target in _FILLING else node.args[:1]
        own, read = _storages(node), _storages(source)
        is_copy = node.target in post_grad.noop_registry and own != read
        if is_copy and (own & apart or read & overwritten):
            targets[node], node.target = node.target, _hidden
    post_grad.remove_noop_ops(module.graph)
    for node, target in targets.items():
        node.target = target
    updater.incremental_update()  # a view of a copy may now be one of the original


def _hidden() -> None:
    """The target of a node that Inductor's pass is not to see."""


def _destinations(node: Node) -> Any:
    """The arguments that it writes, or may once writes are restored."""
    op = node.target
    if isinstance(op, HigherOrderOperator):
        return node.all_input_nodes
    is_known = op in reinplace.inplaceable_ops or op in reinplace.inplaceable_foreach_ops
    return node.args[0] if is_known or op in reinplace._SCATTER_OP_TO_VIEW else _written_by(node)


def restore_writes(module: GraphModule) -> None:
    graph = module.graph
    # Inductor's pass knows custom operators, Triton kernels, slices and `index_put`.
    updater = _updater(module)
    reinplace.reinplace_inplaceable_ops(updater, graph)
    updater.incremental_update()
    post_grad.decompose_triton_kernel_wrapper_functional(graph)
    post_grad.decompose_auto_functionalized(graph)
    for copy in graph.find_nodes(op="call_function", target=_COPY):
        _write_directly(copy)


class _Updater(FakeTensorUpdater):
    def hash_node(self, node: Node) -> Any:
        """PyTorch 2.11 knows the arguments by their tuple's address, which a new one may reuse."""
        return super().hash_node(node), *node.all_input_nodes


def _updater(module: GraphModule) -> FakeTensorUpdater:
    takes_module = "gm" in FakeTensorUpdater.__init__.__code__.co_varnames[:2]
    subject: Any = module if takes_module else module.graph
    return _Updater(subject)


def _write_directly(copy: Node) -> None:
    """`x.copy_(g(f(x)))` becomes `g_(f_(x))`, if nothing needs a value that this overwrites."""
    target, last = copy.args[:2]
    assert isinstance(target, Node)
    if target.op != "placeholder" or not isinstance(last, Node):
        return
    chain = [last]
    while chain[0] is not target:
        if not _inplace_form(chain[0]):
            return
        chain.insert(0, chain[0].all_input_nodes[0])
    for before, step in itertools.pairwise(chain):
        if not _may_overwrite(before, step, copy):
            return
    # A result that the caller gets, or that is written again, must stay a tensor of its own.
    if any(user.op == "output" or _written_by(user) for user in _readers(last) if user is not copy):
        return
    for step in chain[1:]:
        step.target, step.meta["val"] = _inplace_form(step), target.meta["val"]
    copy.replace_all_uses_with(last)
    copy.graph.erase_node(copy)


def _may_overwrite(before: Node, step: Node, copy: Node) -> bool:
    old, new = before.meta["val"], step.meta["val"]
    if not torch.is_tensor(old) or not torch.is_tensor(new) or _layout(old) != _layout(new):
        return False
    if _storages((step.args[1:], step.kwargs)) & _storages(before):
        return False
    return all(user in (step, copy) or user < step for user in _readers(before))


def _layout(value: torch.Tensor) -> str:
    """As text, because comparing symbols would add guards."""
    return str((value.dtype, value.shape, value.stride()))


def _readers(node: Node) -> Iterator[Node]:
    """Of the node's memory, also through views."""
    for user in node.users:
        yield user
        if not _written_by(user) and _storages(user) & _storages(node):
            yield from _readers(user)


def _inplace_form(node: Node) -> Any:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "npu") or op.is_view:
        return None
    if op._schema.is_mutable or not node.args or not isinstance(node.args[0], Node):
        return None
    packet = getattr(getattr(torch.ops, op.namespace), f"{op._opname}_", None)
    form = getattr(packet, op._overloadname, None)
    if form is None or torch.Tag.inplace_view in form.tags or len(form._schema.returns) != 1:
        return None
    rest = [[(x.name, str(x.type)) for x in each._schema.arguments[1:]] for each in (op, form)]
    return form if rest[0] == rest[1] else None


def _written_by(node: Node) -> list[Any]:
    if node.target is torch.ops.higher_order.triton_kernel_wrapper_mutation:
        return [node.kwargs["kwargs"]]
    if not isinstance(op := node.target, OpOverload) or not op._schema.is_mutable:
        return []
    given = nodes.by_name(op, node.args, node.kwargs)
    written = (each for each in op._schema.arguments if each.alias_info and each.is_write)
    return [given.get(each.name) for each in written]


def _storages(arguments: Any) -> set[StorageWeakRef]:
    values = tree_leaves(nodes.traced_values(arguments))
    return {StorageWeakRef(each.untyped_storage()) for each in values if torch.is_tensor(each)}
