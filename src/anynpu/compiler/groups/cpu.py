"""Has Inductor generate each C++ kernel with dynamic sizes twice: serial, and threaded."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
import wrapt
from torch._inductor.codegen import cpp
from torch._inductor.codegen.cpp_utils import cexpr_index
from torch._inductor.utils import parallel_num_threads, sympy_product
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from anynpu.compiler.groups import cpp_switch, session
from anynpu.compiler.groups.features import Feature
from anynpu.compiler.groups.report import Note, Outcome

# Work is elements times operations. Below this much, starting the threads costs more than it saves.
WORK = Feature("work", "outer_product", ("all loops",), (2**16,))
_FREE = ("get_index", "constant", "index_expr", "store_reduction")
_SLOW = re.compile("a?(sin|cos|tan)h?|exp.*|log[0-9].*|log|erf.*|pow|sigmoid|.?gamma|rand.*")
_COST_OF_SLOW = 12
_COSTS_OF_REDUCTIONS = {"argmax": 64, "argmin": 64, "welford_reduce": 10}

_CHUNK = 4096
_WELFORD_HELPER = re.compile(r", &scalar_welford_helper\d+")
_THREADING = re.compile(r"^ *#pragma omp (parallel|for|single)\b.*\n", re.M)
# Inductor's own allocates for each row, which is why it guards on a row's length.
_CASCADE = """\
#ifndef ANYNPU_CASCADE_SUM
#define ANYNPU_CASCADE_SUM
template <typename T, int kChunk>
struct InlineCascadeSum {
    T part = T(0), parts = T(0), total = T(0);
    int in_part = 0, in_parts = 0;
    explicit InlineCascadeSum(int64_t) {}
    C10_ALWAYS_INLINE T advance(const T& sum) {
        part = sum;
        if (C10_UNLIKELY(++in_part == kChunk)) {
            parts = parts + part, part = T(0), in_part = 0;
            if (++in_parts == kChunk) total = total + parts, parts = T(0), in_parts = 0;
        }
        return part;
    }
};
template <typename T, int kChunk>
C10_ALWAYS_INLINE T cascade_sum_combine(const T& value, InlineCascadeSum<T, kChunk>* sum) {
    return sum->advance(sum->part + value);
}
template <typename T, int kChunk>
C10_ALWAYS_INLINE T cascade_sum_combine(const T& value, int64_t lanes, InlineCascadeSum<T, kChunk>* sum) {
    return sum->advance(T::set(sum->part, sum->part + value, lanes));
}
template <typename T, int kChunk>
C10_ALWAYS_INLINE T cascade_sum_final(InlineCascadeSum<T, kChunk>* sum) {
    return sum->part + sum->parts + sum->total;
}
#endif
"""  # noqa: E501


class _Variants(NamedTuple):
    features: tuple[Feature, ...] = (WORK,)

    def outcomes(self) -> Mapping[int, Outcome]:
        return {0: Outcome("serial", {}), 1: Outcome("threaded", {})}


def apply() -> None:
    wrapt.wrap_function_wrapper(cpp.CppKernel, "need_use_acc_helper", _cascade_at_any_length)
    wrapt.wrap_function_wrapper(cpp, "replace_cascade_sum_with_add", _keep_columns_apart)
    wrapt.wrap_function_wrapper(cpp.CppKernel, "decide_parallel_depth", _thread_at_any_size)
    wrapt.wrap_function_wrapper(cpp.KernelGroup, "finalize_kernel", _add_up_work)
    wrapt.wrap_function_wrapper(cpp.KernelGroup, "codegen_group", _write_both_variants)
    wrapt.wrap_function_wrapper(cpp.CppScheduling, "define_kernel", _take_note)


def _refusal(kernel: Any) -> str | None:
    under_way = session.current()
    assert under_way
    if parallel_num_threads() == 1:
        return "it was compiled for one thread"
    reduces = kernel.reduction_depth is not None and kernel.reduction_depth < len(
        kernel.call_ranges
    )
    return under_way.refusal("reduction" if reduces else "pointwise")


def _cascade_at_any_length(
    original: Callable[..., bool], kernel: Any, args: Any, kwargs: Any
) -> bool:
    reduction, dtype, *_ = args
    length = sympy_product(kernel.call_ranges[kernel.reduction_depth :])
    if session.current() and length.free_symbols and (reduction, dtype) == ("sum", torch.float32):
        return not V.graph.sizevars.statically_known_leq(length, _CHUNK)
    return original(*args, **kwargs)


def _keep_columns_apart(original: Callable[..., None], _: None, args: Any, kwargs: Any) -> None:
    """Columns left over from the vectors share one helper, which mixes them up after 4,096 rows.

    Inductor takes it out of their sums, and forgets their variances.
    """
    original(*args, **kwargs)
    if session.current():
        lines = args[0]._lines
        lines[:] = [_WELFORD_HELPER.sub("", x) if isinstance(x, str) else x for x in lines]


def _thread_at_any_size(original: Callable[..., Any], kernel: Any, args: Any, kwargs: Any) -> Any:
    """Shares out enough loops for any size, and no fewer than Inductor does for the first."""
    stock = original(*args, **kwargs)
    if not session.current() or not has_free_symbols(kernel.call_ranges) or _refusal(kernel):
        return stock
    most, threads = args
    loops = kernel.call_ranges[most.start_depth : most.start_depth + most.parallel_depth]
    depth, shares = 0, 1
    for size in loops:
        # Inside a dynamic loop, which is probably long, the innermost is left to the compiler.
        is_innermost = most.start_depth + depth == len(kernel.call_ranges) - 1
        if shares >= 2 * threads or shares == threads:
            break
        if is_innermost and has_free_symbols(loops[:depth]):
            break
        depth, shares = depth + 1, shares * (int(size) if size.is_number else 3)
    return cpp.ParallelDepth(max(depth, stock.parallel_depth), most.start_depth)


def _add_up_work(original: Callable[..., None], group: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    kernel, nodes = args
    if session.current():
        work = sum(_work(each) for node in nodes for each in node.get_nodes())
        group.work = getattr(group, "work", 0) + kernel.rename_indexing(work)
        if has_free_symbols(work):
            group.refusal = getattr(group, "refusal", None) or _refusal(kernel)


def _work(node: Any) -> sympy.Expr:
    counts = node._body.op_counts
    costs = (_COST_OF_SLOW if _SLOW.fullmatch(name) else name not in _FREE for name in counts)
    cost = sum(each * count for each, count in zip(costs, counts.values(), strict=True))
    cost += _COSTS_OF_REDUCTIONS.get(node.node.get_reduction_type(), 0)
    return cost * sympy_product(size for sizes in node.get_ranges() for size in sizes)


def _write_both_variants(original: Callable[..., str], group: Any, args: Any, kwargs: Any) -> str:
    if not hasattr(group, "refusal"):
        return original(*args, **kwargs)
    group.stack.close()
    threaded = group.loops_code.getvalue().replace("CascadeSumHelper<", "InlineCascadeSum<")
    lines = threaded.splitlines()
    if not group.refusal:
        serial = _THREADING.sub("", threaded).replace("omp_get_thread_num()", "0")
        cases = {0: ["// serial", *serial.splitlines()], 1: ["// threaded", *lines]}
        lines = cpp_switch.switch([WORK], [cexpr_index(group.work)], cases)
    group.loops_code.clear()
    group.loops_code.writelines(lines)
    source = original(*args, **kwargs)
    if "InlineCascadeSum<" in source:
        source = source.replace('extern "C"', f'{_CASCADE}extern "C"', 1)
    return source


def _take_note(original: Callable[..., str], scheduling: Any, args: Any, kwargs: Any) -> str:
    name, group = original(*args, **kwargs), scheduling.kernel_group
    is_group = args[1] is group.scheduled_nodes  # and not a template, defined while one is open
    if (under_way := session.current()) and is_group and hasattr(group, "refusal"):
        under_way.notes.append(Note(name, group.refusal or _Variants()))
    return name
