"""Writes to a paged KV cache. operators.py checks a call, and launch.py gives it to a kernel."""
