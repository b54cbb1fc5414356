"""Helpers for tests. Importing them points PyTorch's device-generic tests at npu."""

from anynpu.testing import environment as _environment

_environment.point_generic_tests_at_npu()
