"""Writes the C++ function that launches a grouped kernel. It needs no GPU."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CodeCacheFuture, CudaKernelParamCache
from torch._inductor.codegen.cpp_wrapper_gpu import (
    CppWrapperGpu,
    DeferredTritonCallWrapper,
    UnwrapUnspecArg,
    cpp_string_literal,
)
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V

from anynpu.compiler.groups import cpp_switch
from anynpu.compiler.groups.cuda.description import Description, splits, without_description
from anynpu.compiler.groups.plan import LOAD_META, Plan, PlanError
from anynpu.settings import MAX_DEVICES

_DEFAULT_WARPS = 4
_COUNT_PROCESSORS = f"""\
static int processors_of[{MAX_DEVICES}];
int& processors = processors_of[device_idx_];
if (processors == 0) {{
    CUDA_DRIVER_CHECK(cuDeviceGetAttribute(
        &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device_idx_));
}}"""


@dataclasses.dataclass
class DeferredNpuTritonCallWrapper:
    """`generate` is called once tuning is over. It leaves a kernel with no groups to Inductor."""

    wrapper_name: str
    kernel_name: str
    kernel_name_to_body: dict[str, str]
    arg_types: list[Any]
    kernel_id: int = 0

    def generate(self, wrapper: CppWrapperGpu) -> None:
        params = CudaKernelParamCache.get(self.kernel_name)
        if params is None:
            raise RuntimeError(f"The kernel {self.kernel_name} has not been tuned.")
        meta = params["inductor_meta"]
        if not meta.get("group_enabled"):
            fields = self.wrapper_name, self.kernel_name, self.kernel_name_to_body, self.arg_types
            DeferredTritonCallWrapper(*fields).generate(wrapper)
            return
        if meta.get("extra_launcher_args"):
            raise RuntimeError(f"The grouped kernel {self.kernel_name} has extra_launcher_args.")
        given = meta.get("grouped_candidate_plan", {})
        plan = Plan.parse(given, meta.get("primary_group_axis"))
        binaries = [_load_meta(plan, name)["cubin_path"] for name in plan.variants]
        names = [name for name in params["def_args"] if name not in plan.passed_blocks]
        types = dict(zip(names, self.arg_types, strict=False))

        code = wrapper.prefix
        code.writelines(list(self._signature(types, wrapper)))
        with code.indent():
            if V.graph.aot_mode and (body := self.kernel_name_to_body.get(self.kernel_name)):
                code.splice(f"/*\n{without_description(body)}\n*/")
            if any(
                each.policy.rule and each.policy.rule.shared_with for each in plan.choices.values()
            ):
                code.splice(_COUNT_PROCESSORS)
            code.writelines(cpp_switch.choose(plan, params["def_args"], "processors"))
            code.writeline("if (grid_0 == 0 || grid_1 == 0 || grid_2 == 0) return;")
            _declare_arguments(code, wrapper, params, plan, types)
            code.writeline("switch (grouped_variant) {")
            for number, name in enumerate(plan.variants):
                launch = _launch(plan, name, given.get("barrier_counters"), names)
                code.writelines([f"case {number}: {{", *cpp_switch.indented(launch), "}"])
            code.writeline("}")
        code.writeline("}")
        files = wrapper.additional_files
        files += [path for path in dict.fromkeys(binaries) if path not in files]

    def _signature(self, types: Mapping[str, Any], wrapper: CppWrapperGpu) -> Iterator[str]:
        tensors = [name for name in types if isinstance(types[name], torch.dtype | UnwrapUnspecArg)]
        generic = [*tensors, "kernels"] if V.graph.aot_mode else tensors
        if generic:
            yield f"template <{', '.join(f'typename {name}_type_' for name in generic)}>"
        yield f"static inline void {self.wrapper_name}("
        for name, kind in types.items():
            scalar = (
                {float: "double", bool: "bool"}.get(kind, "int64_t") if name not in tensors else ""
            )
            yield f"    {scalar or f'const {name}_type_&'} {name},"
        yield "    int32_t device_idx_,"
        yield f"    {wrapper.device_codegen.cpp_stream_type()} stream_,"
        if V.graph.aot_mode:
            yield "    kernels_type_&,"
        yield "    const std::optional<std::string>& cubin_dir_ = std::nullopt"
        yield ") {"


class CppWrapperNpu(CppWrapperGpu):
    def __init__(self) -> None:
        # Only PyTorch 2.13 and later ask, and a caller's stand-in for a graph may not know of it.
        if not hasattr(V.graph, "is_dual_wrapper_mode"):
            V.graph.is_dual_wrapper_mode = False  # type: ignore[misc]
        super().__init__()

    def finalize_prefix(self) -> None:
        calls: dict[str, Any] = self._triton_call_wrappers
        for number, (name, call) in enumerate(calls.items()):
            bodies = call.kernel_name_to_body
            if Description.in_source(bodies.get(call.kernel_name, "")):
                _tune_unless_tuned(call.kernel_name, bodies[call.kernel_name])
                fields = name, call.kernel_name, bodies, call.arg_types
                calls[name] = DeferredNpuTritonCallWrapper(*fields, number)
        super().finalize_prefix()


def _tune_unless_tuned(kernel: str, definition: str) -> None:
    """Inductor may put off its own tuning until the first call. Groups need no tensors for it."""
    if not torch._inductor.config.triton.autotune_at_compile_time:
        loaded = eval(definition.strip(), {"async_compile": AsyncCompile()})
        if isinstance(loaded, CodeCacheFuture):
            loaded.result()


def _load_meta(plan: Plan, variant: str) -> Mapping[str, Any]:
    meta = plan.variants[variant].get("load_meta") or {}
    for key in LOAD_META:
        if key not in meta:
            raise PlanError("load_meta", f"that of the winner {variant!r} lacks {key!r}")
    if not variant.isidentifier() and not variant.isalnum():
        raise PlanError("variant_order", f"{variant!r} cannot be part of a C++ name")
    return meta


def _declare_arguments(
    code: IndentedBuffer, wrapper: CppWrapperGpu, params: Any, plan: Plan, types: Mapping[str, Any]
) -> None:
    meta = params["triton_meta"]
    left_out = {*meta.get("constants", ()), *plan.passed_blocks}
    names = [*(name for name in params["call_args"] if name not in left_out), *plan.passed_blocks]
    scratch = {key: params.get(key) for key in ("global_scratch", "profile_scratch")}
    addresses = wrapper.generate_args_decl(
        code,
        names,
        [types.get(name, int) for name in names],
        [meta.get("signature", {}).get(name) for name in names],
        scratch_spaces={key: size for key, size in scratch.items() if size is not None},
    )
    code.writeline(f"void* kernel_args_[] = {{{addresses}}};")


def _launch(plan: Plan, variant: str, counters: Any, arguments: list[str]) -> list[str]:
    config, meta = plan.variants[variant].get("config", {}), _load_meta(plan, variant)
    path, name = (cpp_string_literal(meta[key]) for key in ("cubin_path", "mangled_name"))
    warps, shared = int(config.get("num_warps", _DEFAULT_WARPS)), int(meta["shared_mem"])
    start = "reinterpret_cast<CUfunction>(kernel), grid_0, grid_1, grid_2"
    lines = [
        f"static void* grouped_kernel_{variant}[{MAX_DEVICES}];",
        f"void*& kernel = grouped_kernel_{variant}[device_idx_];",
        f"if (kernel == nullptr) kernel = loadKernel({path}, {name}, {shared}, cubin_dir_);",
    ]
    if splits(config):
        place, size = counters
        address = f"reinterpret_cast<CUdeviceptr>({arguments[place]}.data_ptr())"
        lines += [
            "if (grid_0 > 1) {",
            f"    CUDA_DRIVER_CHECK(cuMemsetD8Async({address}, 0, {int(size)}, stream_));",
            f"    CUDA_DRIVER_CHECK(cuLaunchCooperativeKernel({start},",
            f"        {32 * warps}, 1, 1, {shared}, stream_, kernel_args_));",
            "    break;",
            "}",
        ]
    return [*lines, f"launchKernel({start}, {warps}, {shared}, kernel_args_, stream_);", "break;"]
