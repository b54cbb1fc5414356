"""Keeps a kernel inside the memory of its arguments. Outside it is the Python process's own."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


class CheckedAccess(interpreter.InterpreterBuilder):
    # Where each argument's storage starts and ends. None once the kernel may point anywhere.
    _extents: set[tuple[int, int]] | None

    def allow(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._extents = {(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages}

    def create_int_to_ptr(self, src: TensorHandle, dst_type: tl.dtype) -> TensorHandle:
        self._extents = None
        return super().create_int_to_ptr(src, dst_type)

    def create_masked_load(
        self, ptrs: TensorHandle, mask: Any, *args: Any, **kwargs: Any
    ) -> TensorHandle:
        mask = _as_handle(mask)
        stray = self._stray(ptrs, mask)
        if stray.any():
            # Kernels that discard such values work on a device, whose memory has slack.
            warnings.warn(
                "A Triton kernel loads from outside the memory of its arguments. Those elements "
                "are treated as masked; on a device they would be undefined.",
                RuntimeWarning,
                stacklevel=1,
            )
            mask = TensorHandle(mask.data & ~stray, tl.int1)
        return super().create_masked_load(ptrs, mask, *args, **kwargs)

    def create_masked_store(self, ptrs: TensorHandle, value: Any, mask: Any, *rest: Any) -> None:
        mask = _as_handle(mask)
        self._check_write(ptrs, mask)
        super().create_masked_store(ptrs, value, mask, *rest)

    def create_atomic_rmw(
        self, operation: Any, ptr: TensorHandle, val: Any, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        self._check_write(ptr, mask)
        return super().create_atomic_rmw(operation, ptr, val, mask, *rest)

    def create_atomic_cas(self, ptr: TensorHandle, *rest: Any) -> TensorHandle:
        self._check_write(ptr, _as_handle(np.ones(ptr.data.shape, bool)))
        return super().create_atomic_cas(ptr, *rest)

    def _check_write(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        if count := self._stray(pointers, mask).sum():
            raise IndexError(
                f"A Triton kernel stores {count} elements outside the memory of its arguments. "
                "Is a mask missing?"
            )

    def _stray(self, pointers: TensorHandle, mask: TensorHandle) -> Any:
        if self._extents is None:
            return np.False_
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        stray = mask.data.astype(bool)
        for start, end in self._extents:
            stray = stray & ((pointers.data < start) | (pointers.data > max(end - size, -1)))
        return stray


def _as_handle(mask: Any) -> TensorHandle:
    """Block pointers and descriptors pass a bare array."""
    return mask if isinstance(mask, TensorHandle) else TensorHandle(mask, tl.int1)
