"""The geometry of the page's line charts. A plotting library takes longer to import than the page takes to make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

COLOURS = ("#2166ac", "#e08214", "#1b9e77", "#d6334c", "#8062c0", "#8c564b", "#e377c2", "#17becf", "#b0a800", "#444c55")
WIDTH = 280
HEIGHT = 160  # of the plotted area
_MAX_POINTS = 400


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: list[tuple[float, float]]
    dashed: bool = False
    spreads: tuple[float, ...] = ()


@dataclass(frozen=True)
class Line:
    series: Series
    points: list[tuple[float, float]]  # in pixels
    whiskers: list[tuple[float, float, float]]  # x, top and bottom


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: Sequence[tuple[float, float]] = ()


def _compute_ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        low = low - (abs(low) or 1) / 10
        high = high + (abs(high) or 1) / 10
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _downsample_points(points: list[tuple[float, float]]) -> np.ndarray:
    """Means of neighbours, so that a long run makes no larger page."""
    values = np.array(points, float)
    return np.array([part.mean(0) for part in np.array_split(values, min(len(values), _MAX_POINTS))])


def build_chart(title: str, x_title: str, series: list[Series], *, log_x: bool = False) -> Chart | None:
    drawn = [(curve, _downsample_points(curve.points)) for curve in series if curve.points]
    if not drawn:
        return None
    xs = np.concatenate([points[:, 0] for _, points in drawn])
    ys = np.concatenate(
        [points[:, 1] + sign * np.array(curve.spreads or 0) for curve, points in drawn for sign in (-1, 1)]
    )
    x_ticks = sorted(set(xs)) if log_x else _compute_ticks(0, max(xs.max(), 4))
    y_ticks = _compute_ticks(ys.min(), ys.max())
    transform = math.log if log_x else float

    def to_pixel_x(x: float) -> float:
        span = transform(x_ticks[-1]) - transform(x_ticks[0])
        return round(WIDTH * ((transform(x) - transform(x_ticks[0])) / span if span else 0.5), 1)

    def to_pixel_y(y: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]), 1)

    lines = [
        Line(
            curve,
            [(to_pixel_x(x), to_pixel_y(y)) for x, y in points.tolist()],
            [
                (to_pixel_x(x), to_pixel_y(y + spread), to_pixel_y(y - spread))
                for (x, y), spread in zip(points.tolist(), curve.spreads, strict=False)
            ],
        )
        for curve, points in drawn
    ]
    return Chart(
        title,
        x_title,
        lines,
        [(to_pixel_x(x), f"{x:,.0f}") for x in x_ticks],
        [(to_pixel_y(y), f"{y:,.6g}") for y in y_ticks],
    )


def build_scatter_chart(title: str, x_title: str, points: list[list[float]]) -> Chart:
    """Both axes have the same range, and a dashed line marks where they are equal."""
    ticks = _compute_ticks(float(np.min(points)), float(np.max(points)))

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        span = ticks[-1] - ticks[0]
        return round(WIDTH * (x - ticks[0]) / span, 1), round(HEIGHT * (ticks[-1] - y) / span, 1)

    diagonal = Line(Series("equal", COLOURS[-1], [], dashed=True), [(0, HEIGHT), (WIDTH, 0)], [])
    x_ticks, y_ticks = ([(to_pixels(tick, tick)[axis], f"{tick:,.6g}") for tick in ticks] for axis in range(2))
    return Chart(title, x_title, [diagonal], x_ticks, y_ticks, [to_pixels(x, y) for x, y in points])
