"""The product of one row with a matrix of weights, and what generated formulas call."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def matvec(
    weights,
    inputs,
    addends,
    out,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    """A program keeps the whole input in registers, and takes turns with the others at ROWS rows.

    Memory must be kept busy while one kernel ends and the next computes its prologue. So it loads
    its first rows before the input exists. Prefetching more than that into L2 is slower.
    """
    columns = tl.arange(0, WIDTH)[None, :]
    inside = columns < K
    first, step = tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS
    tile = _load_rows(weights, first, columns, N, K, ROW_STRIDE, ROWS)
    x = tl.where(inside, BEFORE(inputs, columns, inside, STARTS_EARLY), 0.0)  # it calls `wait`
    for start in tl.range(first, N, step, num_stages=1):
        following = _load_rows(weights, start + step, columns, N, K, ROW_STRIDE, ROWS)
        rows = start + tl.arange(0, ROWS)
        result = AFTER(addends, rows, rows < N, tile.to(tl.float32) * x)
        tl.store(out + rows * OUT_STRIDE, result, rows < N)
        tile = following


@triton.jit
def _load_rows(
    weights,
    start,
    columns,
    N: tl.constexpr,
    K: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
):
    rows = start + tl.arange(0, ROWS)[:, None]
    pointers = weights + rows.to(tl.int64) * ROW_STRIDE + columns
    # Each is read once, so it must not push the vectors and the KV cache out of L2.
    return tl.load(pointers, (rows < N) & (columns < K), 0.0, eviction_policy="evict_first")


@triton.jit
def wait(STARTS_EARLY: tl.constexpr):
    """For the kernel before this one. Only then may the next start, so none runs two ahead."""
    if STARTS_EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def total(x, inside):
    return tl.sum(tl.where(inside, x, 0.0))


@triton.jit
def centered(x, inside, SIZE: tl.constexpr):
    return x - total(x, inside) / SIZE


@triton.jit
def normalized(x, inside, SIZE: tl.constexpr, EPS: tl.constexpr):
    return x * tl.rsqrt(total(x * x, inside) / SIZE + EPS)
