"""Test data, the test device, and skips."""

from anynpu.testing.environment import get_npu_device, set_npu_device
from anynpu.testing.skips import SkipIfNotGteCANNVersion, SupportedDevices
from anynpu.testing.tensors import create_common_tensor, create_dtype_tensor

__all__ = [
    "SkipIfNotGteCANNVersion",
    "SupportedDevices",
    "create_common_tensor",
    "create_dtype_tensor",
    "get_npu_device",
    "set_npu_device",
]
