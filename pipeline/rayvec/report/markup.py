"""The page's elements, tables and charts. All text is escaped, unless it is already `Markup`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from rayvec_workers.errors import printable

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 200, 52, 14, 10, 38


def join(parts: Iterable[object]) -> Markup:
    return Markup().join(part if isinstance(part, Markup) else printable(part) for part in parts)


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Makes an element. In attribute names a trailing _ is dropped, and the others are dashes."""
    listed = join(
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), printable(value))
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, listed, join(children))


def _cell(content: object) -> Markup:
    """Makes a table's cell. Long text may break anywhere; a number must not."""
    is_figure = re.fullmatch(r"[-\d,.%]{1,20}( \w{1,2})?", str(content))
    return tag("td", content, class_="figure") if is_figure else tag("td", content)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Markup:
    lines = [tag("tr", *(tag("th", name) for name in header))] if header else []
    lines += [tag("tr", *map(_cell, row)) for row in rows]
    return tag("table", *lines)


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers that span the range."""
    high = max(high, low + abs(low) * 1e-3 + 1e-9)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * k for k in (1, 2, 5, 10) if power * k >= (high - low) / 5)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def short(value: float) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(value) >= s), (1, "")
    )
    return f"{value / scale:.4g}{unit}"


def line_chart(
    title: str, points: Sequence[tuple[float, float]], from_zero: bool, unit: str = "seconds"
) -> Markup:
    """Draws points of (seconds or epochs, value) as an SVG line."""
    xs, ys = zip(*points, strict=True)
    across, up = _ticks(0, max(xs)), _ticks(0 if from_zero else min(ys), max(ys))
    if unit == "epochs":
        across = [tick for tick in across if math.isclose(tick, round(tick))]

    def x(value: float) -> float:
        return round(_LEFT + value / across[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (up[-1] - value) / (up[-1] - up[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    marks = [tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y(tick), y2=y(tick)) for tick in up]
    marks += [
        tag("text", short(tick), x=_LEFT - 6, y=y(tick) + 4, text_anchor="end") for tick in up
    ]
    marks += [
        tag("text", short(tick), x=x(tick), y=_HEIGHT - 22, text_anchor="middle") for tick in across
    ]
    marks.append(tag("text", unit, x=x(across[-1] / 2), y=_HEIGHT - 6, text_anchor="middle"))
    marks.append(tag("polyline", points=" ".join(f"{x(a)},{y(b)}" for a, b in points)))
    dotted = points if unit == "epochs" and len(points) <= 30 else points[-1:]
    marks += [tag("circle", cx=x(a), cy=y(b), r=3) for a, b in dotted]
    picture = tag(
        "svg",
        *marks,
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=title,
        class_="chart",
    )
    return tag("figure", tag("figcaption", title), picture)


def bar(fraction: float) -> Markup:
    return tag(
        "div", tag("div", style=f"width:{100 * max(0.0, min(1.0, fraction)):.1f}%"), class_="bar"
    )
