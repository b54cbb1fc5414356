"""`torch_npu.optim`, against PyTorch's plain optimisers on the CPU."""

import copy

import pytest
import torch

import torch_npu


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"weight_decay": 0.3}), ("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9})],
)
def test_steps_match_the_plain_optimiser(name, options):
    plain, x = torch.nn.Linear(5, 3), torch.randn(4, 5)
    model = copy.deepcopy(plain).npu()
    reference = getattr(torch.optim, name)(plain.parameters(), 0.1, **options)
    fused = getattr(torch_npu.optim, f"NpuFused{name}")(model.parameters(), 0.1, **options)
    with torch_npu.profiler.profile() as profile:
        for _ in range(3):
            plain(x).square().sum().backward()
            model(x.npu()).square().sum().backward()
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            torch.testing.assert_close(fused.clip_grad_norm_fused_(0.5).cpu(), expected)
            for optimizer in (reference, fused):
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    assert f"aten::_fused_{name.lower()}_" in {event.name for event in profile.events()}
