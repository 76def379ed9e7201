"""Turns a model's operations into launches of the Triton kernels."""
