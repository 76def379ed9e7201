"""Checks a GPU's kernels against the CPU, at the first start and for `pintpot doctor`."""
