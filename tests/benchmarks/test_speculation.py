import re

import pytest

from benchmarks import streams
from benchmarks.speculation import main


@pytest.mark.full
def test_steps_and_failing_drafts_on_a_tiny_model(standin, capsys):
    flags = ["-s", "steps,failing", "-r", "1", "-p", "16", "-n", "8", "-t", "1"]
    assert main(["-m", str(standin(mtp=True)), *flags]) == 0
    output = capsys.readouterr().out
    assert "| 1 |" in output and "| 8 |" in output and "| Decode 8 |" in output


@pytest.mark.full
def test_four_streams_on_a_tiny_model(standin):
    row = streams.table([standin()], threads=1, rounds=1)
    assert re.search(r"\| \d+ \| \d+ \| \d\.\d\d \(", row)
