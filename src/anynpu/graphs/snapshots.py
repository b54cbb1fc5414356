"""Host memory among a pending callback's arguments, which is copied when the stream gets there."""

import ctypes
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

POINTER_MARKER = "host_tensor_ptr"
BUFFER_MARKER = "host_tensor_buffer"


@dataclass(frozen=True)
class _Region:
    address: int
    nbytes: int
    shape: object
    dtype: object

    def copy(self) -> tuple[object, ...]:
        copied = bytearray(_bytes_at(self.address, self.nbytes) if self.nbytes else 0)
        return BUFFER_MARKER, memoryview(copied), self.shape, self.dtype


def plan(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Checks the pointer specs in `arguments`, at any depth of tuples and lists, for `take`."""
    return tuple(_replace(each, _is_pointer_spec, _region) for each in arguments)


def take(planned: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments, with a buffer spec of what its memory holds now for each pointer spec."""
    return _replace(planned, lambda value: isinstance(value, _Region), _Region.copy)


def pointer_spec(tensor: torch.Tensor) -> tuple[str, int, int, tuple[int, ...], torch.dtype]:
    """Stands for the contents of `tensor`, which the caller must keep alive."""
    if not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"A snapshot needs a contiguous CPU tensor, but got one on {tensor.device} with shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return POINTER_MARKER, tensor.data_ptr(), tensor.nbytes, tuple(tensor.shape), tensor.dtype


def materialize(value: Any) -> Any:
    """A tensor for a buffer spec, also in lists. Anything else is returned as it is."""
    if isinstance(value, list):
        return [materialize(each) for each in value]
    if not _is_spec(value, BUFFER_MARKER, 4):
        return value
    _, buffer, shape, dtype = value
    if len(buffer) == 0:  # frombuffer refuses it
        return torch.empty(0, dtype=dtype, device="cpu").reshape(shape)
    return torch.frombuffer(buffer, dtype=dtype).reshape(shape).clone()


def _replace(value: Any, is_wanted: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    if is_wanted(value):
        return convert(value)
    if not isinstance(value, tuple | list):
        return value
    items = [_replace(each, is_wanted, convert) for each in value]
    return tuple(items) if isinstance(value, tuple) else items


def _is_spec(value: object, marker: str, length: int) -> bool:
    # Comparing an array with the marker would not give a truth value.
    return (
        isinstance(value, tuple)
        and len(value) == length
        and isinstance(value[0], str)
        and value[0] == marker
    )


def _is_pointer_spec(value: object) -> bool:
    return _is_spec(value, POINTER_MARKER, 5)


def _region(spec: tuple[Any, ...]) -> _Region:
    address, nbytes = _count("address", spec[1]), _count("nbytes", spec[2])
    if nbytes and not _is_readable(address, address + nbytes - 1):
        raise ValueError(
            f"A {POINTER_MARKER} spec must name host memory, but the {nbytes} bytes at "
            f"{address:#x} cannot be read"
        )
    return _Region(address, nbytes, *spec[3:])


def _count(name: str, value: Any) -> int:
    rule = (
        f"The {name} of a {POINTER_MARKER} spec must be a non-negative integer, but got {value!r}"
    )
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(rule) from None
    if number < 0:
        raise ValueError(rule)
    return number


def _is_readable(first: int, last: int) -> bool:
    """Lets the kernel read both ends: it answers with an error where the process would crash."""
    if first == 0 or last >= 2**64:
        return False
    reader, writer = os.pipe()
    try:
        for address in (first, last):
            os.write(writer, _bytes_at(address, 1))
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
    return True


def _bytes_at(address: int, count: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * count).from_address(address)
