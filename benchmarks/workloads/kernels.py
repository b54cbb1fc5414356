"""Large operators, which must reach the engine's fastest kernel with no copy on the way."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from benchmarks.harness import Context, Meter, Row, Target, against_plain, timed

Size = tuple[int, ...]


def rows(context: Context) -> Iterator[Row]:
    def row(
        name: str, sizes: str, flop: float, operator: Callable[..., torch.Tensor], *inputs: Size
    ) -> Row:
        def prepare(device: torch.device) -> Meter:
            tensors = [torch.randn(size).to(device, context.dtype) for size in inputs]
            return timed(functools.partial(operator, *tensors), device)

        title = f"{name.capitalize()}, {sizes}"
        target = Target("ratio", at_most=1.03)
        return Row(f"kernels/{name}", title, target, against_plain(prepare), work=(flop, "FLOP"))

    n = context.pick(cpu=1536, cuda=8192, quick=64)
    yield row("matmul", f"{n} x {n} x {n}", 2 * n**3, torch.matmul, (n, n), (n, n))

    images = context.pick(cpu=(8, 128, 56, 56), cuda=(128, 256, 56, 56), quick=(2, 8, 8, 8))
    batch, channels, height, width = images
    flop = 2 * batch * height * width * channels**2 * 9
    convolve = functools.partial(F.conv2d, padding=1)
    filters = (channels, channels, 3, 3)
    yield row("convolution", f"3 x 3 over {images}", flop, convolve, images, filters)

    size = context.pick(cpu=(1, 8, 2048, 64), cuda=(4, 32, 4096, 128), quick=(1, 2, 64, 64))
    batch, heads, length, head_size = size
    flop = 2 * batch * heads * length**2 * head_size  # the causal half
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    yield row("attention", f"causal, {size}", flop, attend, size, size, size)
