"""Writes to KV caches.

operators.py   paged keys and values. launch.py gives a call to a kernel
scatter.py     rows at any indices
latent.py      the keys of latent attention
"""
