"""A unittest case for npu."""

import random
import unittest
from typing import Any

import torch

from anynpu.testing import comparison, environment


class TestCase(unittest.TestCase):
    """Selects the device once for the class, and seeds torch and `random` before each test."""

    precision = 1e-5
    exact_dtype = False

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        environment.set_npu_device()

    def setUp(self) -> None:
        super().setUp()
        seed = environment.seed()
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Compares tensors on any device, arrays, numbers, or sequences of them.

        Shapes must match, and so must dtypes unless `auto_trans_dtype` casts `x`. With t = `prec16`
        for float16 and `prec` otherwise, it fails if more than a share t of the elements differ by
        more than t, both absolutely and relatively. bfloat16 must be `allclose` within `prec16`,
        and bool exactly equal.
        """
        if difference := comparison.rtol_difference(x, y, prec, prec16, auto_trans_dtype):
            self._fail_with(difference, message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Looks inside containers and tensors, and lets numbers differ by `prec`."""
        prec, message = self._precision_and_message(prec, message)
        exact_dtype = self.exact_dtype if exact_dtype is None else exact_dtype
        if difference := comparison.absolute_difference(x, y, prec, allow_inf, exact_dtype):
            self._fail_with(difference, message)

    def assertNotEqual(
        self, x: Any, y: Any, prec: float | str | None = None, message: str = ""
    ) -> None:
        prec, message = self._precision_and_message(prec, message)
        if not comparison.absolute_difference(x, y, prec, allow_inf=True, exact_dtype=False):
            self._fail_with(f"{x!r} and {y!r} are equal to within {prec:g}", message)

    def _precision_and_message(self, prec: float | str | None, message: str) -> tuple[float, str]:
        if isinstance(prec, str):  # where unittest takes its message
            return self.precision, prec
        return self.precision if prec is None else prec, message

    def _fail_with(self, difference: str, message: str | None) -> None:
        self.fail(f"{difference} : {message}" if message else difference)


def run_tests() -> None:
    unittest.main()
