"""Routed experts that live in RAM, and the GPU's cache of them."""
