"""Which of a slow test's cases run in CI."""

import pytest


def sampled(cases, sample):
    """Every case, with those outside `sample` left to `make test-full`."""
    assert set(sample) <= set(cases)
    return [
        each if each in sample else pytest.param(each, marks=pytest.mark.full) for each in cases
    ]
