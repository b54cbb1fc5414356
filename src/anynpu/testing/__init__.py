"""Helpers for users' tests. `torch_npu.testing` gives them their compatible names."""
