"""`torch_npu.optim`: PyTorch's optimisers, with kernels that take many tensors at once."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class _Clipping(torch.optim.Optimizer):
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Clips the gradients of all groups together. Returns the norm that they had."""
        parameters = [each for group in self.param_groups for each in group["params"]]
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


class _FusedAdam(_Clipping, torch.optim.Adam):
    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        kwargs["fused"] = True
        super().__init__(params, *args, **kwargs)

    def _init_group(self, group: dict[str, Any], *lists: Any) -> bool:
        """The kernels pair elements by their place in memory. The CPU's does not check."""
        for parameter in group["params"]:
            if parameter.grad is None or parameter.grad.is_sparse:
                continue
            parameter.grad = _laid_out_as(parameter, parameter.grad)
            state = self.state[parameter]
            for name in state.keys() - {"step"}:
                state[name] = _laid_out_as(parameter, state[name])
        return super()._init_group(group, *lists)


class NpuFusedAdamW(_FusedAdam, torch.optim.AdamW):
    pass


class NpuFusedAdam(_FusedAdam):
    pass


class NpuFusedSGD(_Clipping, torch.optim.SGD):
    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        # Until PyTorch 2.14, the CPU's fused kernel leaves most 16-bit weights unchanged.
        kwargs["foreach"] = True
        super().__init__(params, *args, **kwargs)


def _laid_out_as(parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.stride() == parameter.stride():
        return tensor
    copy = torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
    if copy.stride() != parameter.stride():
        raise ValueError(
            f"A fused optimiser needs parameters with no gaps, but one has shape "
            f"{list(parameter.shape)} and strides {list(parameter.stride())}"
        )
    return copy
