"""The engines that are started, and what each is checked for. vllm is imported only by a run."""

import importlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from programs.install import VERSIONS

_BASIC = ("chunked_prefill", "prefix_caching")
_ALL = (*_BASIC, "penalties", "sampling")


@dataclass(frozen=True)
class Engine:
    """`LLM.generate` on a tiny model. `steps` names functions of checks.py."""

    title: str
    model: str
    options: dict[str, Any] = field(default_factory=dict)
    steps: tuple[str, ...] = _BASIC
    # Operators that vllm-ascend's fusion passes must have put in the model.
    fused: tuple[str, ...] = ()

    def run(self, folder: Path) -> str:
        return importlib.import_module("programs.serving.checks").run(self, folder)


@dataclass(frozen=True)
class Script:
    title: str
    module: str

    def run(self, folder: Path) -> str:
        return importlib.import_module(f"programs.serving.{self.module}").run(folder)


def _graphs(mode: str) -> dict[str, Any]:
    return {"compilation_config": {"cudagraph_mode": mode}}


_W8A8 = {"quantization": "ascend"}
_TWO_RANKS = {"tensor_parallel_size": 2}
_LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
_NGRAM = {
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 3,
    },
    "disable_log_stats": False,
}
_SLEEP = {"enable_sleep_mode": True, "additional_config": {"weight_nz_mode": 0}}
_IMAGES = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
# vllm works out the cache's size as it would by default, and is then told to take less.
_DEFAULT_MEMORY = {
    "kv_cache_memory_bytes": None,
    "gpu_memory_utilization": None,
    "num_gpu_blocks_override": 32,
    "enforce_eager": True,
}

PLANS = {
    "eager": Engine("Qwen3, eager", "Qwen3", {"enforce_eager": True}, _ALL),
    "full-decode-only": Engine("Qwen3, FULL_DECODE_ONLY", "Qwen3", _graphs("FULL_DECODE_ONLY")),
    "piecewise": Engine("Qwen3, PIECEWISE", "Qwen3", _graphs("PIECEWISE")),
    "default": Engine("Qwen3", "Qwen3", steps=_ALL),
    "moe": Engine("Qwen3-MoE", "Qwen3-MoE"),
    "mla": Engine("DeepSeek-V3", "DeepSeek-V3", steps=(*_BASIC, "long_answers")),
    "sparse": Engine(
        "DeepSeek-V3.2", "DeepSeek-V3.2", {"max_model_len": 3072}, (*_BASIC, "long_prompt")
    ),
    "qwen3-next": Engine("Qwen3-Next", "Qwen3-Next", steps=("chunked_prefill",)),
    "vision": Engine("Qwen2.5-VL", "Qwen2.5-VL", _IMAGES, ("image",)),
    "w8a8": Engine("Qwen3, W8A8", "Qwen3", _W8A8, fused=("npu::npu_add_rms_norm_quant",)),
    "w8a8-moe": Engine(
        "Qwen3-MoE, W8A8", "Qwen3-MoE", _W8A8, fused=("npu::npu_add_rms_norm_quant",)
    ),
    "lora": Engine("Qwen3, two LoRA adapters", "Qwen3", _LORA, ("lora",)),
    "ngram": Engine("Qwen3, n-gram speculation", "Qwen3", _NGRAM, ("speculation",)),
    "sleep": Engine("Qwen3, sleep mode", "Qwen3", _SLEEP, ("sleep",)),
    "memory": Engine("Qwen3, default memory settings", "Qwen3", _DEFAULT_MEMORY, ("memory",)),
    "tensor-parallel": Engine("Qwen3, tensor parallel on two ranks", "Qwen3", _TWO_RANKS),
    "expert-parallel": Engine(
        "Qwen3-MoE, expert parallel on two ranks",
        "Qwen3-MoE",
        _TWO_RANKS | {"enable_expert_parallel": True},
    ),
    "serve": Script("`vllm serve` SmolLM2-135M-Instruct: chat, streaming", "server"),
    "token-time": Script(
        "A token of SmolLM2-135M-Instruct, without and with the super kernel", "token_time"
    ),
    "unit-tests": Script(
        "Its unit tests of attention, compilation, ops, quantization", "unit_tests"
    ),
}


@dataclass(frozen=True)
class Case:
    environment: str
    plan: Engine | Script

    @property
    def title(self) -> str:
        return self.plan.title

    def run(self, folder: Path) -> str:
        if self.environment == "vllm-0.27.1":  # its compiler's results cannot go in 2.13's cache
            os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
        return self.plan.run(folder)


CASES = {
    f"vllm-{version}/{name}": Case(f"vllm-{version}", plan)
    for version in VERSIONS
    for name, plan in PLANS.items()
}
# In 0.35.0 Qwen3 views its heads with a size of -1, which the pattern does not match.
CASES["vllm-0.27.1/default"] = Case(
    "vllm-0.27.1", replace(PLANS["default"], fused=("vllm::qkv_rmsnorm_rope",))
)
