"""Speed against depth, as an SVG with a panel for each curve."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Curve = Sequence[tuple[int, float]]
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 260, 50, 30, 50, 45


def speed_against_depth(title: str, curves: Mapping[str, Curve]) -> str:
    panels = [
        f'<g transform="translate({WIDTH * place})">\n{_panel(f"{title}: {name}", curve)}\n</g>'
        for place, (name, curve) in enumerate(curves.items())
    ]
    size = f'width="{WIDTH * len(curves)}" height="{HEIGHT}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *panels, "</svg>\n"])


def _panel(title: str, curve: Curve) -> str:
    deepest, fastest = max(curve[-1][0], 1), max(speed for _, speed in curve)
    unit: float = 10 ** math.floor(math.log10(fastest / 4))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * 5 >= fastest)
    lines = math.ceil(fastest / step)

    def x(depth: float) -> int:
        return round(LEFT + depth / deepest * (WIDTH - LEFT - RIGHT))

    def y(speed: float) -> int:
        return round(HEIGHT - BOTTOM - speed / (lines * step) * (HEIGHT - TOP - BOTTOM))

    parts = [_text(LEFT, 22, f"{title}, tokens/s", "start")]
    for speed in (n * step for n in range(lines + 1)):
        parts.append(f'<path d="M{LEFT} {y(speed)}H{x(deepest)}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 6, y(speed) + 4, f"{speed:g}", "end"))
    points = " ".join(f"{x(depth)},{y(speed)}" for depth, speed in curve)
    parts.append(f'<polyline points="{points}" fill="none" stroke="#b45309" stroke-width="2"/>')
    for depth, speed in curve:
        parts.append(f'<circle cx="{x(depth)}" cy="{y(speed)}" r="3" fill="#b45309"/>')
        parts.append(_text(x(depth) + 4, y(speed) - 7, f"{speed:.0f}", "start"))
        parts.append(_text(x(depth), y(0) + 16, f"{depth:,}", "middle"))
    parts.append(_text(x(deepest / 2), HEIGHT - 8, "tokens in the cache", "middle"))
    return "\n".join(parts)


def _text(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
