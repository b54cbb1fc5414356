"""`make_graphed_callables`: a forward and a backward graph behind one autograd node."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from anynpu.device import devices, streams
from anynpu.graphs.capture import NPUGraph, Pool, graph, graph_pool_handle
from anynpu.graphs.records import is_npu_tensor, npu_tensors


def make_graphed_callables(
    callables: Callable[..., Any] | tuple[Callable[..., Any], ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
) -> Any:
    """Versions of functions or modules whose forward and backward passes are replays.

    A tuple of callables takes a tuple of argument tuples, and must be in the order in which they
    will run, since they share memory. Gradients reach the arguments and a module's parameters. A
    call's results last until the next call. A module is changed in place, and runs its own
    `forward` whenever its `training` is not what it is now.
    """
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "make_graphed_callables does not support the autocast caching: a graph would keep the "
            "casts of old weights. Set cache_enabled=False."
        )
    if not isinstance(callables, tuple):
        return make_graphed_callables(
            (callables,), (sample_args,), num_warmup_iters, allow_unused_input, pool
        )[0]
    if len(callables) != len(sample_args):
        raise RuntimeError(
            f"make_graphed_callables needs a tuple of sample_args for each of its {len(callables)} "
            f"callables, but got {len(sample_args)}."
        )
    taken: set[int] = set()
    passes = [
        _Passes(function, samples, allow_unused_input, taken)
        for function, samples in zip(callables, sample_args, strict=True)
    ]
    tensors = npu_tensors([(each.inputs, each.parameters) for each in passes])
    with devices.device(tensors[0].device if tensors else devices.current_device()):
        stream = streams.reserved_stream(streams.Reserved.CAPTURE)
        devices.synchronize()
        try:
            with streams.stream(stream):
                for each in passes:
                    for _ in range(num_warmup_iters):
                        each.warm_up()
        finally:
            streams.current_stream().wait_stream(stream)  # after a failure, nothing else would
        pool = graph_pool_handle() if pool is None else pool
        for each in passes:
            each.capture_forward(pool, stream)
        for each in reversed(passes):
            each.capture_backward(pool, stream)
    return tuple(each.replacement() for each in passes)


class _Passes:
    """The graphs of one callable, and the tensors that they are bound to.

    Autograd sends a leaf's gradient to the stream on which the leaf was first used. That may be
    the default stream, which cannot join a capture. So the captures use new leaves over the memory
    of the samples and the parameters, which also keeps the user's gradient hooks out of them.
    """

    def __init__(
        self, function: Callable[..., Any], samples: Any, allow_unused: bool, taken: set[int]
    ) -> None:
        self.function, self.allow_unused = function, allow_unused
        self.name = getattr(function, "__name__", type(function).__name__)
        self.parameters: list[nn.Parameter] = []
        if isinstance(function, nn.Module):
            _check_module(function)
            self.parameters = list(function.parameters())
        self.stand_ins = {id(each): _stand_in(each) for each in self.parameters}
        _check_samples(self.name, samples)
        leaves, self.input_spec = pytree.tree_flatten(tuple(samples))
        self.inputs = [_static_input(each, taken) for each in leaves]
        self.addresses = {each.data_ptr() for each in self.inputs}
        self.forward_graph, self.backward_graph = NPUGraph(), NPUGraph()
        # Stands for the call whose activations the graphs hold.
        self.latest_call: object = None

    def warm_up(self) -> None:
        outputs = _tensors(pytree.tree_leaves(self._forward()))
        if needed := [each for each in outputs if each.requires_grad]:
            self._backward(needed, list(map(torch.zeros_like, needed)))

    def capture_forward(self, pool: Pool, stream: torch.Stream) -> None:
        with graph(self.forward_graph, pool, stream):
            result = self._forward()
        self.result_leaves, self.result_spec = pytree.tree_flatten(result)

    def capture_backward(self, pool: Pool, stream: torch.Stream) -> None:
        outputs = _tensors(self.result_leaves)
        self.output_grads = [torch.empty_like(t) if t.requires_grad else None for t in outputs]
        if needed := [each for each in outputs if each.requires_grad]:
            with graph(self.backward_graph, pool, stream):
                self.grads = self._backward(needed, _tensors(self.output_grads))
        self.result_leaves = pytree.tree_map_only(Tensor, Tensor.detach, self.result_leaves)
        self.outputs = _tensors(self.result_leaves)

    def replacement(self) -> Callable[..., Any]:
        module = self.function
        if not isinstance(module, nn.Module):
            return self.call
        original, training = module.forward, module.training

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (self.call if module.training == training else original)(*args, **kwargs)

        module.forward = forward
        return module

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise TypeError(f"Graphed {self.name} takes no keywords, but got {list(kwargs)}")
        try:
            given = self.input_spec.flatten_up_to(args)
        except ValueError as error:
            raise RuntimeError(
                f"Graphed {self.name} takes arguments laid out like its sample_args: {error}"
            ) from None
        for position, tensor in enumerate(given):
            self._check_argument(position, tensor)
        outputs = iter(_Replay.apply(self, *given, *self.parameters))
        leaves = (next(outputs) if isinstance(t, Tensor) else t for t in self.result_leaves)
        return pytree.tree_unflatten(leaves, self.result_spec)

    def _check_argument(self, position: int, tensor: object) -> None:
        sample = self.inputs[position]
        if not isinstance(tensor, Tensor) or tensor.shape != sample.shape:
            raise RuntimeError(
                f"Input {position} of graphed {self.name} must be a tensor of its sample's shape, "
                f"{sample.shape}, but got {getattr(tensor, 'shape', tensor)!r}"
            )
        if tensor.requires_grad and not sample.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"Input {position} of graphed {self.name} requires grad, but its sample did not, "
                "so no gradient was captured for it."
            )

    def _forward(self) -> Any:
        with _parameters_replaced(self.function, self.stand_ins):
            return self.function(*pytree.tree_unflatten(self.inputs, self.input_spec))

    def _backward(self, outputs: list[Tensor], output_grads: list[Tensor]) -> list[Tensor | None]:
        """The gradient of each input, then of each parameter."""
        # A module may also reach a parameter by a reference of its own, past the stand-in.
        sources: list[list[Tensor]] = [[each] for each in self.inputs]
        sources += [[self.stand_ins[id(each)], each] for each in self.parameters]
        leaves = [leaf for source in sources for leaf in source if leaf.requires_grad]
        if not leaves:
            raise RuntimeError(
                f"make_graphed_callables: a result of {self.name} requires grad, but none of its "
                "sample_args or parameters does. Pass what it trains as an argument."
            )
        with (
            torch.autocast("npu", enabled=False),
            _parameters_replaced(self.function, self.stand_ins),
        ):
            found = torch.autograd.grad(outputs, leaves, output_grads, allow_unused=True)
        by_leaf = dict(zip(map(id, leaves), found, strict=True))
        grads: list[Tensor | None] = []
        for position, source in enumerate(sources):
            parts = _tensors([by_leaf.get(id(leaf)) for leaf in source])
            if not parts and source[0].requires_grad and not self.allow_unused:
                raise RuntimeError(
                    f"make_graphed_callables: input {position} of {self.name} (counting parameters "
                    "after arguments) requires grad, but appears to not have been used in the "
                    "graph. Set allow_unused_input=True if that is intended."
                )
            grads.append(sum(parts[1:], parts[0]) if parts else None)
        return grads


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *tensors: Tensor) -> tuple[Tensor, ...]:
        # An argument in the memory of a sample has to be read before any sample is written.
        moves = [
            (static, given.clone() if given.data_ptr() in passes.addresses else given)
            for static, given in zip(passes.inputs, tensors, strict=False)
            if not _is_same_memory(static, given)
        ]
        for static, given in moves:
            static.copy_(given)
        passes.forward_graph.replay()
        ctx.passes = passes
        ctx.call = passes.latest_call = object()
        outputs = tuple(each.detach() for each in passes.outputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(each for each, grad in zip(outputs, passes.output_grads, strict=True) if grad is None)
        )
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        if ctx.call is not passes.latest_call:
            raise RuntimeError(
                f"The activations of this call of graphed {passes.name} have been overwritten. "
                "A call allows one backward pass, which must come before the next call."
            )
        passes.latest_call = None
        for static, given in zip(passes.output_grads, grads, strict=True):
            if static is not None:
                static.zero_() if given is None else static.copy_(given)
        passes.backward_graph.replay()
        # Autograd would adopt a new alias as `.grad`, for the next replay to overwrite. It copies
        # a tensor that is held elsewhere.
        return None, *passes.grads


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


def _is_same_memory(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.stride() == b.stride() and a.dtype == b.dtype


def _static_input(sample: Tensor, taken: set[int]) -> Tensor:
    """A sample that is given twice stands for two inputs, which need memory of their own."""
    static = sample.detach()
    if sample.data_ptr() in taken:
        static = torch.empty_like(static, pin_memory=static.is_cpu).copy_(static)
    taken.add(sample.data_ptr())
    return static.requires_grad_(sample.requires_grad)


def _stand_in(parameter: nn.Parameter) -> nn.Parameter:
    alias = nn.Parameter(parameter.detach(), parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


@contextlib.contextmanager
def _parameters_replaced(function: object, stand_ins: dict[int, nn.Parameter]) -> Iterator[None]:
    """`torch.func.functional_call` does this too, but refuses scripted modules."""
    modules = function.modules() if isinstance(function, nn.Module) else ()
    places = [
        (module._parameters, name, parameter)
        for module in modules
        for name, parameter in module._parameters.items()
        if id(parameter) in stand_ins
    ]
    try:
        for table, name, parameter in places:
            table[name] = stand_ins[id(parameter)]
        yield
    finally:
        for table, name, parameter in places:
            table[name] = parameter


def _check_module(module: nn.Module) -> None:
    name = type(module).__name__
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise RuntimeError(
            f"make_graphed_callables: {name} must not have hooks, since a replay would not run "
            "them. Register them afterwards."
        )
    for key, buffer in module.named_buffers():
        if buffer.requires_grad:
            raise RuntimeError(
                f"make_graphed_callables: only parameters may be trainable, but the buffer {key} "
                f"of {name} has requires_grad=True."
            )


def _check_samples(name: str, samples: object) -> None:
    if not isinstance(samples, tuple | list):
        raise TypeError(
            f"make_graphed_callables: the sample_args of {name} must be a tuple, but got "
            f"{type(samples).__name__}"
        )
    for leaf in pytree.tree_leaves(samples):
        if not (is_npu_tensor(leaf) or (isinstance(leaf, Tensor) and leaf.is_pinned())):
            found = f"a tensor on {leaf.device}" if isinstance(leaf, Tensor) else repr(leaf)
            raise RuntimeError(
                f"make_graphed_callables: the sample_args of {name} must contain only Tensors, on "
                f"npu or pinned, since a graph would keep the first value of {found}"
            )
