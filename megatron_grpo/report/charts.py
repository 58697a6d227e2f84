"""The geometry of a line chart. The page's template turns it into SVG."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from megatron_grpo.report.runs import Points

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 54, 346, 10, 166
_MAX_POINTS = 150
_HOVER_BANDS = 30


@dataclass(frozen=True)
class Curve:
    run: int
    points: list[tuple[float, float]]  # in pixels
    spread: list[tuple[float, float]]  # the outline of each bucket's minimum and maximum, if steps were merged
    last: str


@dataclass(frozen=True)
class Chart:
    key: str
    title: str
    lines: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    bands: list[tuple[float, float, str]]  # left, width, and what hovering there says


def show(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0.0:.3g}".replace("e-0", "e-")


def ticks(low: float, high: float, integers: bool = False) -> list[float]:
    """Round values that cover low to high."""
    if high - low <= 1e-9 * max(abs(low), abs(high)) or high - low < 1e-290:
        low, high = (min(low, 0), max(high, 0)) if abs(low) > 1e-280 else (0, 1)  # a flat line
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= high - low)
    step = max(step, 1) if integers else step
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def build_chart(key: str, title: str, by_run: Sequence[Points], names: Sequence[str], steps: range) -> Chart:
    values = [value for points in by_run for _, value in points]
    y_values = ticks(min(values), max(values))
    first, last = steps[0], max(steps[-1], steps[0] + 1)

    def x(step: float) -> float:
        return round(LEFT + (step - first) / (last - first) * (RIGHT - LEFT), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (value - y_values[0]) / (y_values[-1] - y_values[0]) * (BOTTOM - TOP), 1)

    lines = []
    for run, points in enumerate(by_run):
        if points:
            size = math.ceil(len(points) / _MAX_POINTS)
            buckets = [list(zip(*points[i : i + size], strict=True)) for i in range(0, len(points), size)]
            means = [(x(fmean(at)), y(fmean(within))) for at, within in buckets]
            highs = [(x(fmean(at)), y(max(within))) for at, within in buckets]
            lows = [(x(fmean(at)), y(min(within))) for at, within in reversed(buckets)]
            lines.append(Curve(run, means, highs + lows if size > 1 else [], show(points[-1][1])))

    seen = sorted({step for points in by_run for step, _ in points})
    hovered = seen[:: -math.ceil(len(seen) / _HOVER_BANDS)][::-1]
    edges = [LEFT, *(x((a + b) / 2) for a, b in itertools.pairwise(hovered)), RIGHT]
    lookups = [dict(points) for points in by_run]
    bands = []
    for step, (left, right) in zip(hovered, itertools.pairwise(edges), strict=True):
        readings = [f"{name}: {show(at[step])}" for name, at in zip(names, lookups, strict=True) if step in at]
        bands.append((left, round(right - left, 1), "\n".join([f"step {step}", *readings])))

    labels = [show(value) for value in y_values]
    if len(set(labels)) < len(labels):  # a narrow range far from 0
        labels = [f"{value:.6g}" for value in y_values]
    x_ticks = [(x(step), f"{step:,.0f}") for step in ticks(first, last, integers=True) if first <= step <= last]
    return Chart(key, title, lines, x_ticks, list(zip(map(y, y_values), labels, strict=True)), bands)
