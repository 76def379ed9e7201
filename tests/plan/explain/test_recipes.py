"""The manual's plans are what `pintpot plan` prints."""

import re
import shlex

import pytest

from pintpot.cli import main
from tests.support.manual import ROOT

RECIPES = (ROOT / "docs" / "guide" / "hardware.md").read_text("utf-8")
ROWS = [row.split(" | ") for row in re.findall(r"(?m)^\| (`--.*) \|$", RECIPES)]
COMMANDS = re.findall(r"(?m)^    pintpot serve -m \$MODEL(.*?) +#", RECIPES)


def test_each_recipe_has_a_row():
    assert len(ROWS) == len(COMMANDS) > 0
    assert all(row[0].endswith(f"{flags}`") for row, flags in zip(ROWS, COMMANDS, strict=True))


@pytest.mark.full
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_a_row(full, capsys, row):
    assert main(["plan", "-m", str(full), *shlex.split(row[0].strip("`"))]) == 0
    out, err = capsys.readouterr()
    chosen = dict(re.findall(r"(?m)^(\w.*?)  +(\S.*?)  ", out))
    weights = "On the CPU" if "CPU" in chosen["placement"] else "All in VRAM"
    weights = f"Experts {chosen['experts']}" if "experts" in chosen else weights
    weights += ", repacked" * ("weights" in chosen)
    assert row[1:4] == [chosen["context"].removesuffix(" tokens"), chosen["KV cache"], weights]
    if weights == "All in VRAM":  # any other speed depends on this machine's CPU
        speeds = re.search(r"decode: (\d+) tokens/s with the context empty, (\d+)", out)
        assert row[4] == f"{speeds[1]} to {speeds[2]}"
        assert f"30,000 tokens takes {row[5]}." in out
    assert "from disk" not in err


@pytest.mark.full
def test_the_refusal_in_the_manual(full, capsys):
    page = (ROOT / "docs" / "reference" / "planning.md").read_text("utf-8")
    flags, *shown = re.search(r"\$ pintpot plan -m \S+ (.*)\n +(.*)\n +(.*)", page).groups()
    assert main(["plan", "-m", str(full), "--ram", "32GiB", *shlex.split(flags)]) == 1
    assert capsys.readouterr().err == " ".join(shown) + "\n"
