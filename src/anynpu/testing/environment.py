"""The environment variables that choose a test run's device and seed."""

import os

from anynpu import engines, npu
from anynpu.settings import SettingError


def get_npu_device() -> str:
    """The device that SET_NPU_DEVICE names, "npu:0" by default."""
    return f"npu:{_whole_number('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    device = get_npu_device()
    npu.set_device(device)
    return device


def seed() -> int:
    return _whole_number("SEED", 666)


def point_generic_tests_at_npu() -> None:
    """Has `instantiate_device_type_tests` make npu tests only, unless the user chose devices."""
    only, without = "PYTORCH_TESTING_DEVICE_ONLY_FOR", "PYTORCH_TESTING_DEVICE_EXCEPT_FOR"
    if engines.is_selected() and not (os.environ.get(only) or os.environ.get(without)):
        os.environ[without] = "cpu,cuda"


def _whole_number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise SettingError(f"{name}={text!r}: it must be a whole number, 0 or more.")
    return int(text)
