"""What docs/internals/routing.md says that Granite's router does."""

import re
from typing import NamedTuple

from tests.support.manual import ROOT

PAGE = (ROOT / "docs" / "internals" / "routing.md").read_text("utf-8")


class Measured(NamedTuple):
    used: float
    cached: float
    text: str
    busiest: float
    hits: float
    predicted: float


def measured():
    rows = re.findall(r"(?m)^\| (\d) \| (\d+)% \| (\w+) \| (.*) \|$", PAGE)
    for used, cached, text, figures in rows:
        busiest, hits, _, predicted, *_ = (float(cell) / 100 for cell in figures.split("|"))
        yield Measured(int(used) / 32, int(cached) / 100, text, busiest, hits, predicted)
