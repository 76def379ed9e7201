"""Quality against size, as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from pintpot.evaluate.estimates import Estimate

LEFT, TOP, WIDTH, HEIGHT, BOTTOM = 76, 24, 520, 380, 56
LINE, CHARACTER = 18, 7.2  # of the legend's text
INK, GRID, MARKER = "#222", "#e3e3e3", "#1f5fa8"


class Point(NamedTuple):
    label: str
    size: float
    quality: Estimate


class _Axis(NamedTuple):
    ticks: list[float]
    share: Callable[[float], float]  # how far along a value lies, from 0 to 1


def plot(points: Sequence[Point], size_name: str, quality_name: str, logarithmic: bool) -> str:
    """Points carry numbers, and a legend their labels, since neighbours' would overlap."""
    bars = [_bar(point.quality, logarithmic) for point in points]
    across = _linear_axis([point.size for point in points])
    up = (_log_axis if logarithmic else _linear_axis)([end for bar in bars for end in bar])
    width = round(LEFT + WIDTH + 64 + CHARACTER * max(len(point.label) for point in points))
    height = max(TOP + HEIGHT + BOTTOM, TOP + LINE * (len(points) + 1))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"width": str(width), "font-family": "sans-serif", "font-size": "12"}

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        shown = {k: round(v, 1) if isinstance(v, float) else v for k, v in attributes.items()}
        SubElement(svg, tag, {k.replace("_", "-"): str(v) for k, v in shown.items()}).text = text

    def x(size: float) -> float:
        return LEFT + WIDTH * across.share(size)

    def y(quality: float) -> float:
        return TOP + HEIGHT * (1 - up.share(quality))

    add("title", f"{quality_name} against {size_name[0].lower()}{size_name[1:]}")
    add("rect", width=width, height=height, fill="white")
    for tick in across.ticks:
        add("line", x1=x(tick), x2=x(tick), y1=TOP, y2=TOP + HEIGHT, stroke=GRID)
        add("text", f"{tick:g}", x=x(tick), y=TOP + HEIGHT + 18, text_anchor="middle", fill=INK)
    for tick in up.ticks:
        add("line", x1=LEFT, x2=LEFT + WIDTH, y1=y(tick), y2=y(tick), stroke=GRID)
        add("text", f"{tick:g}", x=LEFT - 8, y=y(tick) + 4, text_anchor="end", fill=INK)
    add("text", size_name, x=LEFT + WIDTH / 2, y=TOP + HEIGHT + 42, text_anchor="middle", fill=INK)
    turned = f"translate(16 {TOP + HEIGHT / 2}) rotate(-90)"
    add("text", quality_name, transform=turned, text_anchor="middle", fill=INK)
    for number, (point, (low, middle, high)) in enumerate(zip(points, bars, strict=True), 1):
        at, label = x(point.size), "".join(c if c.isprintable() else "?" for c in point.label)
        add("line", x1=at, x2=at, y1=y(low), y2=y(high), stroke=MARKER)
        add("circle", cx=at, cy=y(middle), r=3.5, fill=MARKER)
        add("text", str(number), x=at + 6, y=y(middle) - 4, fill=MARKER)
        row = TOP + LINE * number - 6
        add("text", str(number), x=LEFT + WIDTH + 40, y=row, text_anchor="end", fill=MARKER)
        add("text", label, x=LEFT + WIDTH + 48, y=row, fill=INK)
    return tostring(svg, encoding="unicode") + "\n"


def _bar(quality: Estimate, logarithmic: bool) -> tuple[float, float, float]:
    value, error = quality.value, 0 if math.isnan(quality.error) else quality.error
    if not logarithmic:
        return value - error, value, value + error
    value = max(value, 1e-8)
    return max(value - error, value / 10), value, value + error


def _linear_axis(values: Sequence[float]) -> _Axis:
    span = max(values) - min(values) or abs(values[0]) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if span / (unit * times) <= 7)
    first = math.floor((min(values) - span / 50) / step)
    last = math.ceil((max(values) + span / 50) / step)
    ticks = [step * index for index in range(first, last + 1)]
    return _Axis(ticks, lambda value: (value / step - first) / (last - first))


def _log_axis(values: Sequence[float]) -> _Axis:
    first, last = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    ticks = [10.0**power for power in range(first, last + 1, -(-(last - first) // 12))]
    return _Axis(ticks, lambda value: (math.log10(value) - first) / (last - first))
