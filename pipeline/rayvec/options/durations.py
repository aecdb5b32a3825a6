"""Lengths of time, as in --session-gap 1h30m."""

from __future__ import annotations

import re

_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_SECONDS)})(?![a-z]) ?")


def seconds_in(duration: str) -> float | None:
    """Returns None if the text is no length of time with a unit."""
    if _PART.sub("", duration) or not duration:
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(duration))
