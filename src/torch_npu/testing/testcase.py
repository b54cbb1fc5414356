"""A unittest case for npu."""

from anynpu.testing.testcase import TestCase, run_tests

__all__ = ["TestCase", "run_tests"]
