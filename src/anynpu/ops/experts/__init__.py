"""Mixture of experts: n tokens, each of which goes to K of E experts.

gating.py      chooses the experts
permute.py     sorts tokens by expert and back, differentiably
routing.py     the same for inference, with ranges, capacities and quantisation
sorting.py     the sort under both
"""
