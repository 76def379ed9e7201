"""Turns each engine's rounds into a Markdown table."""

from collections.abc import Mapping, Sequence
from statistics import median

Rounds = Sequence[Sequence[float]]
"""[round][column]"""


def table(headings: Sequence[str], results: Mapping[str, Rounds], higher_is_better: bool) -> str:
    """The first engine is compared with each other one round by round, since machines drift."""
    (our_name, ours), *_ = results.items()
    header = ["Engine"]
    for heading in headings:
        header += [heading, f"{our_name} is faster by"]
    lines = []
    for name, rounds in results.items():
        cells = [name]
        for column in range(len(headings)):
            pairs = [(a[column], b[column]) for a, b in zip(ours, rounds, strict=True)]
            gains = [a / b if higher_is_better else b / a for a, b in pairs]
            cells.append(spread([b for _, b in pairs], 1 if higher_is_better else 2))
            cells.append("" if name == our_name else spread(gains, 2))
        lines.append(cells)
    return markdown(header, lines)


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def spread(samples: Sequence[float], digits: int) -> str:
    return f"{median(samples):.{digits}f} ({min(samples):.{digits}f}-{max(samples):.{digits}f})"


def best_of(variants: Sequence[Rounds]) -> Rounds:
    """For each column, the variant with the highest median. Each round's best would add noise."""
    columns = zip(*(zip(*rounds, strict=True) for rounds in variants), strict=True)
    return list(zip(*(max(choices, key=median) for choices in columns), strict=True))
