"""Finds the best layout that fits: context, KV types, batch sizes and placement."""
