"""A card's hidden storage orders. They never change a tensor's shape, dtype or values."""

import enum
from typing import NoReturn


class Format(enum.IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        known = ", ".join(f"{member.value} ({member.name})" for member in cls)
        raise ValueError(f"{value!r} is not an npu format. The formats are {known}.")
