"""The Triton kernels, compiled for GPUs that are not here, and interpreted."""

from types import SimpleNamespace

import pytest
import torch
from triton import JITFunction, knobs
from triton.compiler import CompiledKernel
from triton.runtime import driver

from anynpu.engines.cuda import constants, gpu
from anynpu.native import core
from anynpu.ops.attention import cuda, items, reference
from anynpu.ops.attention.description import Attention, Backward
from anynpu.ops.attention.training.call import Call as TrainingCall

from ..crosscompile import compiling_for, over_gpus
from ..interpreted import needs_interpreter
from .calls import Call
from .conftest import key_lengths_on_cpu, use_triton
from .test_kernels import FORMS


def decode(dtype, size, heads, rope=0, cache=None, queries=1):
    query, scales = torch.empty(1, queries, heads, size, dtype=dtype), torch.ones(1, 1, 1, 1)
    pool = torch.empty(2, 128, 1, 1, size, dtype=cache or dtype)
    extras = {"key_scale": scales, "value_scale": scales} if cache else {}
    if rope:
        extras = {"query_rope": query[..., :rope], "key_rope": pool[..., :rope]}
    table = torch.zeros(1, 1, dtype=torch.int32)
    inputs = query, pool, pool if rope else pool.clone()
    cuda.attend(Attention(query, None, *inputs, 0.1, True, (queries,), (9,), 128, table, **extras))


def train(dtype, size, has_extras=False):
    x, lse = torch.zeros(1, 80, 2, size, dtype=dtype), torch.zeros(1, 2, 80)
    tensors = x, x.clone(), x.clone(), None, None, None, None, torch.zeros(2, dtype=torch.int64)
    call = TrainingCall(*tensors, 2, "BSND", None, None, 2, 0, 0, None, 0.1, 0.9)
    if has_extras:
        scores, bits = torch.zeros(1, 2, 80, 80), torch.zeros(1600, dtype=torch.uint8)
        call = call._replace(pse=scores, hidden=scores.bool(), sink=lse[0, :, 0], dropout_mask=bits)
        call = call._replace(mode=5, prefix=[3], dropout_key=None)
    described = call.describe(x, maxima=lse.mT, totals=lse.mT)._replace(memo=None)
    cuda.attend(described)
    cuda.backward(described, Backward(x, lse, call.pse))


WORK = {
    "decode": lambda: decode(torch.bfloat16, 128, 4),
    "prefill": lambda: decode(torch.float16, 128, 4, queries=90),
    "int8 cache": lambda: decode(torch.float16, 64, 4, cache=torch.int8),
    "MLA": lambda: decode(torch.bfloat16, 512, 16, rope=64),
    "float32 MLA": lambda: decode(torch.float32, 512, 16, rope=64),
    "training": lambda: train(torch.bfloat16, 256),
    "training, every extra": lambda: train(torch.float16, 64, has_extras=True),
    "float32 training": lambda: train(torch.float32, 128),
}
QUICK = {("decode", 86), ("decode", 120), ("float32 MLA", 89), ("training, every extra", 90)}


@over_gpus
@pytest.mark.parametrize("name", WORK)
def test_it_compiles_and_fits_or_the_reference_runs(name, arch, monkeypatch, request):
    if arch != 75 and (name, arch) not in QUICK and not request.config.getoption("long"):
        pytest.skip("each compiles for seconds: it needs --long")
    references = []
    monkeypatch.setattr(reference, "attend", references.append)
    monkeypatch.setattr(reference, "backward", lambda call, _: references.append(call))
    use_triton(monkeypatch)
    monkeypatch.setattr(constants, "upload", lambda table, _: torch.from_numpy(table))
    monkeypatch.setattr(core, "keep_for_kernels", lambda _: None)
    monkeypatch.setattr(core, "fault_slot", lambda _: torch.zeros(2, dtype=torch.int64))
    monkeypatch.setattr(items, "key_lengths_of", key_lengths_on_cpu)
    with compiling_for(arch) as compiled:
        WORK[name]()
    is_too_large = name == "float32 MLA" and gpu.SAMPLES[arch].shared_memory < 2**17
    assert bool(references) == (arch == 75 or is_too_large) != bool(compiled)


@needs_interpreter
@pytest.mark.usefixtures("triton_only")
@pytest.mark.parametrize(
    "name",
    [
        "small",
        "window and sinks",
        "packed",
        "padded, bias",
        "decode, left padding",
        "latent decode",
    ],
)
def test_interpreted(name, submitted):
    form = FORMS[name]
    call = Call(form, [1, 1, 1] if form.decode else [1, 35, 0], [300, 40, 3])
    call.check(*call.run())
    assert len(submitted) == 1


class Loaded(CompiledKernel):
    """Notes what Triton's launcher would get."""

    def __init__(self, launches):
        self.module, self.function, self.packed_metadata = None, "function", "metadata"
        self.name = self.src = None
        self._run = lambda *args: launches.append(args)

    def _init_handles(self):
        pass


def forms_of(value):
    if isinstance(value, tuple):
        return tuple(map(forms_of, value))
    return (value.shape, value.stride(), value.dtype) if torch.is_tensor(value) else value


@needs_interpreter
@pytest.mark.usefixtures("triton_only")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_later_launch_goes_straight_to_tritons_launcher(is_hooked, monkeypatch):
    first, later = [], []

    def launcher(_, grid):
        return lambda *args, **_: first.append((*grid, *args)) or Loaded(later)

    gpus = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: "stream")
    monkeypatch.setattr(JITFunction, "__getitem__", launcher)
    monkeypatch.setattr(driver, "_active", gpus)
    if is_hooked:
        monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [print])
    call = Call(FORMS["decode"], [1, 1], [300, 40])
    call.run(), call.run()
    assert len(first) == 2  # the second merges
    for expected, args in zip(first, later, strict=True):
        assert args[3:6] == ("stream", "function", "metadata")
        assert args[7] is (knobs.runtime.launch_enter_hook if is_hooked else None)
        assert forms_of(args[:3] + args[9:]) == forms_of(expected)


@needs_interpreter
@pytest.mark.usefixtures("triton_only")
@pytest.mark.parametrize(("block", "length"), [(99, 20), (0, 10_000)])
def test_the_triton_kernel_reports_faults(block, length):
    call = Call(FORMS["decode"], [1], [20])
    call.arguments["block_table"][0, 1] = block
    with pytest.raises(RuntimeError, match=f"attention: .* {block or length}$"):
        call.run_paged_attention(torch.tensor([length], dtype=torch.int32, device="npu"))
        torch.npu.synchronize()
