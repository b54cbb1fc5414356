"""Expands a test over dtypes and formats."""

from anynpu.testing.variants import Dtypes, Formats, instantiate_tests

__all__ = ["Dtypes", "Formats", "instantiate_tests"]
