"""Building HTML so that text stays text: everything is escaped unless it is already `Markup`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from rayvec_workers.errors import printable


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
