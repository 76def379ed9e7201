"""The expert cache's calls to the driver, at the real model's sizes."""

import pytest

from benchmarks.gpu.bookkeeping import measure
from pintpot.core.step import PAGE_TOKENS


@pytest.mark.full
def test_the_only_call_on_a_steps_path_is_to_clear_a_page_that_is_taken_back():
    on_path, overlapped, hit_rate = measure(depth=8192, tokens=4 * PAGE_TOKENS)
    assert on_path.driver_calls == 1 / PAGE_TOKENS
    assert 0 < overlapped.driver_calls < 30 and hit_rate > 0.7
