"""A card's hidden storage orders. They never change a tensor's shape, dtype or values.

Here a format is only a tag on the storage, so views and `.data` share it, as they do on a card.
"""

import enum
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from anynpu.ops.checks import Checks
from anynpu.ops.registry import overloaded_operator, public_operator
from anynpu.ops.schemas import DType, Written

_TAG = "_npu_format"
_by_example_or_number = overloaded_operator(
    has_backward=True, Tensor={"acl_format": Tensor}, default={"acl_format": int}
)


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


_NUMBERS = tuple(map(int, Format))


@_by_example_or_number
def npu_format_cast(
    self: Tensor,
    acl_format: int | Tensor,
    *,
    customize_dtype: DType | None = None,
    input_dtype: DType | None = None,
) -> Tensor:
    """A copy with that format, or with that tensor's. The dtypes only size a card's tiles."""
    tag = _wanted(Checks("npu_format_cast"), self, acl_format)
    return _tagged(self.clone(memory_format=torch.contiguous_format), tag)


@_by_example_or_number
def npu_format_cast_(
    self: Written,
    acl_format: int | Tensor,
    *,
    customize_dtype: DType | None = None,
    input_dtype: DType | None = None,
) -> Written:
    """`npu_format_cast` in place."""
    return _tagged(self, _wanted(Checks("npu_format_cast_"), self, acl_format))


@public_operator
def get_npu_format(self: Tensor) -> int:
    """The number of a `Format`. It is ND unless the tensor's storage was given another."""
    Checks("get_npu_format").on_one_npu(self=self)
    return _format_of(self)


def empty_with_format(size: Sequence[int], *, acl_format: int = 2, **options: Any) -> Tensor:
    """`torch.empty` with a format, by default on the current npu device."""
    options["device"] = options.get("device") or "npu"
    return npu_format_cast_(torch.empty(size, **options), acl_format)


def _wanted(check: Checks, tensor: Tensor, acl_format: int | Tensor) -> int:
    if isinstance(acl_format, Tensor):
        check.on_one_npu(self=tensor, acl_format=acl_format)
        return _format_of(acl_format)
    check.on_one_npu(self=tensor)
    check.one_of("acl_format", acl_format, *_NUMBERS)
    return _format_of(tensor) if acl_format == Format.UNDEFINED else int(acl_format)


def _format_of(tensor: Tensor) -> int:
    return getattr(tensor.untyped_storage(), _TAG, Format.ND.value)


def _tagged(tensor: Tensor, tag: int) -> Tensor:
    setattr(tensor.untyped_storage(), _TAG, tag)
    return tensor
