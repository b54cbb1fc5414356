"""Small programs with one dynamic size, and ways to compile them at a chosen first size."""

import functools
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Program(NamedTuple):
    name: str
    title: str
    function: Callable[..., Tensor]
    shape: tuple[int | None, ...]  # None is the dynamic size
    large: int
    weights: tuple[tuple[int, ...], ...] = ()

    def inputs(self, size: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """The same on every device. A long axis repeats, since drawing it would take seconds."""
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        axis, period = self.shape.index(None), 509
        x = draw([each or period for each in self.shape]).to(device, dtype)
        x = x.index_select(axis, torch.arange(size, device=device) % period)
        return [x, *((draw(each) * each[-2] ** -0.5).to(device, dtype) for each in self.weights)]

    def __str__(self) -> str:
        return f"{self.title} ({', '.join(str(each or 'n') for each in self.shape)})"


def _gated(x: Tensor, A: Tensor, a: Tensor, B: Tensor, b: Tensor, P: Tensor, Q: Tensor) -> Tensor:
    t = x.transpose(0, 1)
    g = t * torch.tanh(torch.bmm(torch.tanh(torch.bmm(t, A) + a), B) + b)
    return torch.bmm(g, P), torch.bmm(t, Q)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


_GATED = (
    (32, 1600, 256),
    (32, 1, 256),
    (32, 256, 1600),
    (32, 1, 1600),
    (32, 1600, 64),
    (32, 1600, 32),
)
ON_GPU = (
    Program("softmax", "Softmax over", lambda x: x.softmax(-1), (1024, None), 32768),
    Program("mean", "Mean over the rows of", lambda x: x.mean(0), (None, 1024), 65536),
    Program("squares", "Sum of squares of", lambda x: x.float().square().sum(), (None, 256), 2**18),
    Program("rms-norm", "RMS norm of", lambda x: F.rms_norm(x, x.shape[1:]), (None, 4096), 32768),
    Program("swiglu", "SwiGLU of", _swiglu, (None, 8192), 16384),
    Program("gated", "Gated products of", _gated, (None, 32, 1600), 4096, _GATED),
    Program("argmax", "Argmax over", lambda x: x.argmax(-1), (8, None), 2**20),
    Program("variance", "Variance over the rows of", lambda x: x.var(0), (None, 512), 2**17),
    Program(
        "layer-norm", "Layer norm of", lambda x: F.layer_norm(x, x.shape[1:]), (None, 768), 2**16
    ),
    Program("transpose", "Transpose of", lambda x: x.T.contiguous(), (None, 512), 2**16),
)
# Narrow, so that the smallest size has fewer than 1,024 elements.
ON_CPU = tuple(
    program._replace(shape=tuple(each and 32 for each in program.shape), large=2**16)
    for program in ON_GPU
    if not program.weights
)


@functools.cache
def compiled(
    program: Program, first: int, device: torch.device, dtype: torch.dtype, *, tuned: bool = False
) -> Callable[..., Tensor]:
    """Has been called once at the size `first`. `tuned` adds coordinate descent there."""
    # Dynamo caches by code object and Inductor by graph, and neither knows of the first size.
    function = types.FunctionType(program.function.__code__.replace(), globals())
    fast = torch.compile(function, fullgraph=True, options={"coordinate_descent_tuning": tuned})
    x, *weights = program.inputs(first, device, dtype)
    torch._dynamo.mark_dynamic(x, program.shape.index(None))

    def call(*inputs: Tensor) -> Tensor:
        result = fast(*inputs)
        return result[0] if isinstance(result, tuple) else result

    with torch.compiler.config.patch(cache_key_tag=f"first size {first}"):
        call(x, *weights)
    return call
