"""The record of one of torch_npu's operators. All else about the operator follows from it.

Note [Whole operators]
On a card an operator is one node in a trace, and users' passes match that node. So it is here: a
dispatch mode sees the operator, and not the calls in its definition. Our own compiler asks for
those, with `library.expanding`. A capture's tape lies below the dispatcher, and holds them too.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._library import simple_registry
from torch.autograd import forward_ad

from anynpu.device.dynamo import never_compile
from anynpu.ops.core import gradients, library, limits, shortcut
from anynpu.ops.core.checks import Checks
from anynpu.ops.core.samples import Samples
from anynpu.ops.core.schemas import schema_of

Function = Callable[..., Any]

records: list["Operator"] = []


@dataclass(eq=False)
class Operator:
    """An overload of an operator of `torch.ops.npu`, or of `torch.ops.atb`.

    Attributes:
        definition: checks the arguments, and computes the results from aten operators and kernels.
            Its parameters have the schema's names and defaults. Its docstring is the user's help.
        samples: valid calls, from which the generic tests follow.
        name: `name` or `name.overload`. By default the definition's.
        namespace: "npu", or "atb" for an operator that is in `torch_npu.atb`.
        signature: the schema without the name. By default it follows from the annotations.
        shapes: makes empty results, for a definition that cannot run on fake tensors. The operator
            is then one call in compiled code. One meta tensor is enough to send a call here.
        functional: is traced in place of an operator that returns what it writes, which PyTorch
            cannot trace whole. By default the definition.
        differentiable: the arguments whose gradients autograd finds from the definition. For an
            operator with kernels, use `derivative` instead.
        outputs: the results that carry a gradient.
        on_host: the tensor arguments that are read at the call, and so belong on the CPU.
        is_composite: tracers and autograd see only the calls in the definition.
        acts_on_host: compilers keep its calls in order, and a graph runs them at each replay.
    """

    definition: Function
    samples: Samples | None = None
    name: str = ""
    namespace: str = "npu"
    signature: str = ""
    shapes: Function | None = None
    functional: Function | None = None
    differentiable: tuple[str, ...] = ()
    outputs: tuple[int, ...] = (0,)
    on_host: tuple[str, ...] = ()
    is_composite: bool = False
    acts_on_host: bool = False
    tags: tuple[torch.Tag, ...] = ()
    formulas: list[gradients.Formula] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.name = self.name or self.definition.__name__
        self.packet_name = self.name.partition(".")[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        library.check_active(self.packet_name)
        return self.op(*args, **kwargs)

    def derivative(self, *inputs: str) -> Callable[[Function], Function]:
        """Adds a formula for the gradients of these arguments. See `gradients.Formula`."""

        def add(function: Function) -> Function:
            self.formulas.append(gradients.Formula.of(function, inputs))
            return function

        return add

    @property
    def family(self) -> str:
        return self.definition.__module__.removeprefix("anynpu.").removeprefix("ops.").split(".")[0]

    @property
    def limits(self) -> list[limits.Table]:
        """What a card refuses though the definition does not. Strict mode applies them."""
        return limits.tables_of(self.family, self.packet_name)

    @property
    def has_backward(self) -> bool:
        return bool(self.formulas or self.differentiable)

    @property
    def is_expandable(self) -> bool:
        return not (self.shapes or self.acts_on_host)

    def register(self) -> None:
        signature = self.signature or schema_of(self.definition)
        op = self.op = library.define(self.namespace, self.name + signature, self.tags)
        arguments, npu = op._schema.arguments, library.of(self.namespace)
        self._names = [each.name for each in arguments]
        self._defaults = {each.name: each.default_value for each in arguments}
        self._required = [i for i, each in enumerate(arguments) if str(each.type) == "Tensor"]
        if self.is_composite:
            npu.impl(self.name, self._compute, "CompositeImplicitAutograd")
            return
        npu.impl(self.name, self._compute, "CompositeExplicitAutograd")
        if self.acts_on_host:
            npu.impl(self.name, lambda *_, **__: None, "Meta")
            npu._register_effectful_op(op.name(), torch.library.EffectType.ORDERED)
            torch.fx.node.has_side_effect(op.overloadpacket)
            return
        npu.impl(self.name, self._through_autograd, "Autograd")
        # `register_fake` does this too, but first searches every loaded module for its caller.
        fake = simple_registry.singleton.find(op.name()).fake_impl
        fake.register(functools.partial(self._apply, self.shapes or self.definition), __name__, npu)
        returns_written = any(each.alias_info for each in op._schema.returns)
        if self.functional or returns_written:
            library.trace_as(op, self.functional or self._compute, always=True)
        elif self.is_expandable:
            library.trace_as(op, self._compute, always=False)
        shortcut.offer(op, self)

    def arguments(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return self._defaults | dict(zip(self._names, args, strict=False)) | kwargs

    def _apply(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        for position in self._required:
            # PyTorch lets None through as an undefined tensor.
            if position < len(args) and args[position] is None:
                name = self._names[position]
                Checks(self.packet_name).fail(f"{name} must be a tensor, but is None")
        if not torch._C._is_any_autocast_enabled():
            return function(*args, **kwargs)
        with torch._C._DisableAutocast():
            return function(*args, **kwargs)

    def _compute(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._apply(self.definition, *args, **kwargs)

    def _redispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op._op(*args, **kwargs)

    def run_with_care(self, /, *args: Any, **kwargs: Any) -> Any:
        """An eager call that skips the dispatcher, but may need autograd or autocast."""
        if self.shapes and (args[0] if args else kwargs[self._names[0]]).is_meta:
            return self.op._op(*args, **kwargs)
        run = self._compute if torch._C._is_any_autocast_enabled() else self.definition
        return self._differentiate(run, args, kwargs)

    def _through_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        is_whole = self.shapes or torch._C._len_torch_dispatch_stack()
        return self._differentiate(self._redispatch if is_whole else self._compute, args, kwargs)

    def _differentiate(self, run: Function, args: Any, kwargs: Any) -> Any:
        if self.differentiable and run != self._redispatch:
            return run(*args, **kwargs)
        if forward_ad._current_level >= 0:
            gradients.refuse_tangents(self.packet_name, (args, kwargs))
        if not gradients.is_recorded(*args, **kwargs):
            return run(*args, **kwargs)
        if not self.has_backward:
            return gradients.call_without_backward(self.packet_name, run, args, kwargs)
        formulas = self.formulas or [
            gradients.Formula.recomputing(
                self._compute, self.differentiable, self._names, self.outputs
            )
        ]
        values = self.arguments(args, kwargs)
        call = functools.partial(run, *args, **kwargs)
        return gradients.call_with(formulas, values, call, self.outputs)


for _entry in (Operator._compute, Operator._through_autograd, Operator._apply):
    never_compile(_entry)


def operator(
    samples: Samples | None = None,
    *,
    overloads: Mapping[str, Mapping[str, Any]] | None = None,
    **fields: Any,
) -> Callable[[Function], Operator]:
    """Makes the function an `Operator`'s definition. `fields` are that class's.

    `overloads` has the function serve further ones, with the annotations in which each differs.
    PyTorch tries overloads in order. Put one that takes a tensor first: a failed match quotes it.
    """

    def declare(definition: Function) -> Operator:
        record = Operator(definition, samples, **fields)
        records.append(record)
        for overload, annotations in (overloads or {}).items():
            own: dict[str, Any] = {"name": f"{record.name}.{overload}"}
            own["signature"] = schema_of(definition, **annotations)
            records.append(Operator(definition, **fields | own))
            records[-1].formulas = record.formulas
        return record

    return declare


def is_host_operator(op: torch._ops.OpOverload) -> bool:
    return any(each.acts_on_host and each.op is op for each in records)
