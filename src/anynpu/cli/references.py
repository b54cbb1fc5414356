"""Finds the names of torch_npu that a Python source uses, without running it."""

import ast
import collections
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

_MENTION = re.compile(rb"torch_npu|\bnpu\b")
_ROOTS = ("torch_npu.", "torch.npu.", "torch.ops.npu.")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LEAVES = {*_SCOPES, ast.Name, ast.Constant, ast.Import, ast.ImportFrom}
_CHILDREN = {
    kind: [field for field in kind._fields if field not in ("ctx", "attr", "op", "type_comment")]
    for kind in vars(ast).values()
    if isinstance(kind, type) and issubclass(kind, ast.AST) and kind not in _LEAVES
}
_Nodes = dict[type, list[Any]]  # by their class


class Reference(NamedTuple):
    line: int
    name: str  # in full, such as "torch.npu.amp.autocast"


def find(source: bytes) -> list[Reference]:
    """Leaves out what the source itself assigns to, as a patch does."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    if not _MENTION.search(source):
        return []
    used: set[Reference] = set()
    assigned: set[str] = set()
    scopes: list[tuple[ast.AST, dict[str, str]]] = [
        (tree, {"torch": "torch", "torch_npu": "torch_npu"})
    ]
    while scopes:
        scope, outer = scopes.pop()
        nodes = _nodes_of(scope)
        aliases = _aliases_in(scope, nodes, outer)
        scopes += ((inner, aliases) for kind in _SCOPES for inner in nodes[kind])
        for node in nodes[ast.Import] + nodes[ast.ImportFrom]:
            used.update(Reference(alias.lineno, name) for alias, name in _imported(node))
        for node in nodes[ast.Attribute] + nodes[ast.Call]:
            if name := _dotted(node, aliases):
                used.add(Reference(node.lineno, name))
                if type(node) is ast.Attribute and type(node.ctx) is ast.Store:
                    assigned.add(name)
    patched = tuple(f"{name}." for name in assigned)
    return sorted(
        each
        for each in used
        if each.name.startswith(_ROOTS) and not f"{each.name}.".startswith(patched)
    )


def _nodes_of(scope: ast.AST) -> _Nodes:
    """Inner functions are among them, but not their contents. `ast.walk` takes twice as long."""
    nodes: _Nodes = collections.defaultdict(list)
    waiting: list[Any] = [*vars(scope).values()]
    for node in waiting:
        kind = type(node)
        if kind is list:
            waiting += node
        elif fields := _CHILDREN.get(kind):
            nodes[kind].append(node)
            for field in fields:
                waiting.append(getattr(node, field))
        elif kind in _LEAVES:
            nodes[kind].append(node)
    return nodes


def _aliases_in(scope: ast.AST, nodes: _Nodes, outer: dict[str, str]) -> dict[str, str]:
    """Within a scope an alias wins over other values, as in `except ImportError: npu = None`."""
    local = set()
    if not isinstance(scope, ast.Module):
        local |= {node.arg for node in nodes[ast.arg]}
        local |= {node.id for node in nodes[ast.Name] if type(node.ctx) is ast.Store}
    aliases = {name: value for name, value in outer.items() if name not in local}
    for node in nodes[ast.Import] + nodes[ast.ImportFrom]:
        for alias, name in _imported(node):
            if type(node) is ast.Import and not alias.asname:
                name = name.partition(".")[0]
            if name.startswith("torch"):
                aliases[alias.asname or alias.name.partition(".")[0]] = name
            elif alias.name != "*":
                aliases.pop(alias.asname or alias.name, None)
    for node in sorted(nodes[ast.Assign], key=lambda node: node.lineno):
        if value := _dotted(node.value, aliases):
            aliases.update({each.id: value for each in node.targets if type(each) is ast.Name})
    return aliases


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[ast.alias, str]]:
    prefix = "" if isinstance(node, ast.Import) else f"{'.' * node.level}{node.module or ''}."
    for alias in node.names:
        yield alias, (prefix + alias.name).removesuffix(".*")


def _dotted(node: Any, aliases: dict[str, str]) -> str | None:
    """The full name of `a.b.c`, or of `getattr(a.b, "c")` with no default."""
    path = ""
    while type(node) is not ast.Name:
        if type(node) is ast.Attribute:
            node, path = node.value, f".{node.attr}{path}"
            continue
        match node:
            case ast.Call(ast.Name("getattr"), [node, ast.Constant(str(part))]):
                path = f".{part}{path}"
            case _:
                return None
    return aliases[node.id] + path if node.id in aliases else None
