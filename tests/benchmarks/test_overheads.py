import pytest

from benchmarks import overheads


@pytest.mark.full
def test_the_benchmark_runs():
    """It checks for itself that each turn was cached, and that each answer kept to its script."""
    table = overheads.table(overheads.measure(rounds=1))
    assert [table.count(row) for row in ("agent's turn", "streamed token", "idle")] == [3, 4, 1]
