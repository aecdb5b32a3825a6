"""Lengths of time, as in --session-gap 1h30m."""

from __future__ import annotations

import re

_UNITS = {
    "ms": 1e-3,
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86_400,
    "w|weeks?": 604_800,
}
_PART = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_UNITS)})(?![a-z]) ?")


def seconds_in(duration: str) -> float | None:
    """Returns None if the text is no length of time with a unit."""
    if _PART.sub("", duration) or not duration:
        return None
    return sum(
        float(number) * seconds
        for number, unit in _PART.findall(duration)
        for names, seconds in _UNITS.items()
        if re.fullmatch(names, unit)
    )
