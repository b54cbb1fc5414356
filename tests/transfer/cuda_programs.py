"""Programs for CUDA. test_transfer.py runs them in one process, since the transfer is for good."""

import io
import pickle
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_npu

NPU0, NPU1 = torch.device("npu:0"), torch.device("npu:1")


def torch_cuda_is_torch_npu():
    from torch.cuda.amp import GradScaler
    from torch.cuda.random import manual_seed_all

    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert torch.cuda.CUDAGraph is torch.npu.NPUGraph and GradScaler is torch.npu.amp.GradScaler
    assert manual_seed_all is torch.npu.manual_seed_all
    assert torch.cuda.DoubleTensor([1]).type() == "torch.npu.FloatTensor"
    with torch.cuda.device("cuda:1"), torch.cuda.stream(torch.cuda.Stream()):
        kept = torch.ones(1000).cuda()
        assert torch.cuda.current_stream() != torch.cuda.default_stream()
        torch.cuda.synchronize(torch.device("cuda"))
    assert torch.cuda.default_generators is torch.npu.default_generators
    assert kept.device == NPU1 and torch.cuda.memory_allocated("cuda:1") >= kept.nbytes


def devices_become_npu():
    x = torch.ones(2)
    for cuda in ("cuda:1", torch.device("cuda", 1), 1):
        made = [
            torch.zeros(2, device=cuda),
            torch.tensor([1], device=cuda),
            torch.randn_like(x, device=cuda),
            torch.randperm(2, generator=torch.Generator(cuda), device=cuda),
            x.to(cuda),
            x.to(device=cuda, dtype=torch.half),
            x.cuda(cuda, non_blocking=True),
            x.new_full([1], 2, device=cuda),
            nn.Linear(2, 2, device=cuda).weight,
            nn.Linear(2, 2).to(cuda).weight,
            nn.Linear(2, 2).cuda(cuda).weight,
            nn.Linear(2, 2, device="meta").to_empty(device=cuda).weight,
            nn.LazyLinear(2).cuda(cuda)(x.to(cuda)),
            torch.signal.windows.hann(2, device=cuda),
            torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2), cuda).module.weight,
            torch.nested.nested_tensor([x], device=cuda),
            torch.testing.make_tensor(2, dtype=torch.float, device=cuda),
            x.untyped_storage().cuda(cuda),
        ]
        with torch.device(cuda):
            made.append(torch.empty(1))
        assert [each.device for each in made] == [NPU1] * len(made)
    torch.set_default_device("cuda")
    assert torch.empty(1).device == NPU0
    torch.set_default_device(None)
    assert torch.utils._pytree.tree_map(torch.Tensor.cuda, [x])[0].device == NPU0
    assert x.cuda().is_cuda and not x.is_cuda and x.pin_memory().is_pinned()
    assert x.type("torch.cuda.HalfTensor").device == x.type(torch.cuda.HalfTensor).device == NPU0
    assert torch.get_device_module("cuda") is torch.npu and torch.Event("cuda").device.type == "npu"
    assert isinstance(torch.default_generator, torch.Generator)
    assert pickle.loads(pickle.dumps(torch.zeros))(1, device="cuda").device == NPU0
    assert torch.device("cuda").type == "cuda" and x.to("cpu") is x


def checkpoints_load_onto_npu():
    saved, from_cuda = io.BytesIO(), io.BytesIO()
    torch.save([torch.ones(2).cuda(), torch.ones(2)], saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(from_cuda, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\5\0\0\0npu:0", b"\6\0\0\0cuda:1"))

    def devices(file, *where):
        return [str(each.device) for each in torch.load(io.BytesIO(file.getvalue()), *where)]

    with mock.patch("torch.load", wraps=torch.load):
        assert devices(from_cuda) == ["npu:1", "cpu"]
    assert devices(saved, "cuda:1") == ["npu:1", "npu:1"]
    assert devices(saved, {"cuda:0": "cuda:1"}) == ["npu:1", "cpu"]
    assert devices(from_cuda, {"cuda:1": "cpu", "cpu": "cuda:0"}) == ["cpu", "npu:0"]


def training_with_mixed_precision():
    for autocast, scaler in [
        (torch.cuda.amp.autocast, torch.cuda.amp.GradScaler()),
        (lambda: torch.autocast(device_type="cuda"), torch.amp.GradScaler("cuda")),
    ]:
        model, x = nn.LSTM(4, 4).cuda(), torch.randn(3, 4, device="cuda")
        head = nn.Linear(4, 1).cuda()
        optimizer, losses = torch.optim.AdamW([*model.parameters(), *head.parameters()], 0.02), []
        for _ in range(10):
            with autocast():
                assert torch.is_autocast_enabled("cuda")
                output = head(model(x)[0])
                losses.append(nn.functional.mse_loss(output, torch.ones_like(output)))
            optimizer.zero_grad()
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        assert output.dtype == torch.half and scaler.get_scale() > 1 and losses[-1] < losses[0]


def a_default_of_cuda_means_npu():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    x = torch.ones(1).cuda()
    for kind in (torch.amp.GradScaler, ShardedGradScaler):
        for scaler in (kind(init_scale=4.0), kind("cuda", 4.0)):
            assert scaler.scale(x).item() == 4 and scaler._device == "npu"
    assert torch.amp.GradScaler("cpu")._device == "cpu"
    with torch.random.fork_rng(devices=[0]):
        drawn = torch.rand_like(x)
    assert torch.rand_like(x).equal(drawn)


def autocast_with_no_device_means_npu():
    def question(x):
        return x + torch.is_autocast_enabled(), x.to(torch.get_autocast_gpu_dtype())

    x = torch.ones(1, 1).cuda()
    for asking in (question, torch.compile(question, backend="eager", fullgraph=True)):
        with torch.autocast("cuda", torch.bfloat16):
            total, cast = asking(x)
        assert (total.item(), cast.dtype, asking(x)[0].item()) == (2, torch.bfloat16, 1)
    torch.set_autocast_enabled(True)
    assert (x @ x).dtype == torch.half
    torch.set_autocast_enabled("cuda", False)
    assert (x @ x).dtype == torch.float


def graphs_and_the_profiler():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        with torch.cuda.nvtx.range("step {}", 1):
            x.neg_()
    assert x.tolist() == [-2, -2] and torch.profiler.profile is torch_npu.profiler.profile
    found = {each.key: each for each in profile.key_averages()}
    assert found["aten::neg_"].device_time_total > 0 and "step 1" in found


def compiled_code_is_redirected_too():
    def function(x):
        y = x.cuda() + torch.ones(2, 2, device="cuda") + x.to("cuda:0")
        with torch.autocast("cuda", dtype=torch.bfloat16):
            first = y @ y
        with torch.cuda.amp.autocast():
            second = y @ y
        return first, second, y * (y.is_cuda + torch.cuda.is_available() + x.is_cuda)

    def interrupted(x):
        x = nn.functional.relu(x.cuda())
        torch.cuda.synchronize()
        x = x.to("cuda", torch.half if x.sum().item() else torch.float)
        return layer(x.float()) + torch.zeros_like(x, device=x.device)

    layer = nn.TransformerEncoderLayer(2, 1, dropout=0, device="cuda")
    x = torch.randn(2, 2)
    with torch._dynamo.config.patch(error_on_recompile=True):
        whole = torch.compile(function, fullgraph=True)
        broken = torch.compile(interrupted, backend="aot_eager")
        for _ in range(2):
            torch.testing.assert_close([whole(x), broken(x)], [function(x), interrupted(x)])


def nccl_is_hccl():
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    cuda = torch.device("cuda:0")
    assert dist.is_nccl_available()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=cuda)
    assert dist.get_backend() == "hccl"
    assert isinstance(dist.group.WORLD._get_backend(NPU0), dist.ProcessGroupNCCL)
    assert (
        dist.get_backend(dist.new_group([0], backend="cpu:gloo,cuda:nccl")) == "cpu:gloo,npu:hccl"
    )
    assert DeviceMesh("cuda", [0]).device_type == "npu"
    for model in (
        nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=[cuda]),
        FullyShardedDataParallel(nn.Linear(2, 1), device_id=cuda),
        fully_shard(nn.Linear(2, 1), mesh=init_device_mesh("cuda", (1,))),
    ):
        model(torch.ones(2).cuda()).sum().backward()
        assert {each.grad.device for each in model.parameters()} == {NPU0}
    dist.destroy_process_group()


def scripting_and_triton_are_off():
    from torch.utils._triton import has_triton

    assert torch.jit.script(nccl_is_hccl) is nccl_is_hccl and not has_triton()


def libraries_still_see_the_real_cuda():
    def is_available_to(module):
        return eval("torch.cuda.is_available", {"__name__": module, "torch": torch})

    real = vars(torch.cuda)["is_available"]
    assert real is not torch.npu.is_available
    with mock.patch("torch.cuda.is_available") as mocked:
        assert torch.cuda.is_available is mocked
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", None)
    for module in ("torch._inductor.utils", "triton.testing", "transformers.utils.import_utils"):
        assert is_available_to(module) is real
    assert is_available_to("torchvision") is torch.npu.is_available


PROGRAMS = [
    torch_cuda_is_torch_npu,
    devices_become_npu,
    checkpoints_load_onto_npu,
    training_with_mixed_precision,
    a_default_of_cuda_means_npu,
    autocast_with_no_device_means_npu,
    graphs_and_the_profiler,
    compiled_code_is_redirected_too,
    nccl_is_hccl,
    scripting_and_triton_are_off,
    libraries_still_see_the_real_cuda,
]
