"""Building HTML so that text stays text: everything is escaped unless it is already `Html`."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from rayvec_workers.errors import printable


class Html(str):
    """Markup that is safe as it stands."""


def join(parts: Iterable[object]) -> Html:
    return Html("".join(p if isinstance(p, Html) else html.escape(printable(p)) for p in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """Makes an element. In attribute names a trailing _ is dropped, and the others are dashes."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(printable(value))}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{listed}>{join(children)}</{name}>")


def _cell(content: object) -> Html:
    """Makes a table's cell. Long text may break anywhere; a number must not."""
    is_figure = re.fullmatch(r"[-\d,.%]{1,20}( \w{1,2})?", str(content))
    return tag("td", content, class_="figure") if is_figure else tag("td", content)


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Html:
    lines = [tag("tr", *(tag("th", name) for name in header))] if header else []
    lines += [tag("tr", *map(_cell, row)) for row in rows]
    return tag("table", *lines)
