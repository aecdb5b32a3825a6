"""The text of --shares, which is also how a run records its shares.

`0:1,1/2988:100,52` says that from piece 0 on two trainers had equal shares, and from piece 2988 on
shares of 100 to 52.
"""

import re

FITTED, EQUAL = "fitted", "equal"

Weights = tuple[int, ...]  # by trainer

_WEIGHT = "[1-9][0-9]{0,8}"


def parse_shares(text: str) -> dict[int, Weights]:
    """Returns the weights, by the piece from which on they hold."""
    found: dict[int, Weights] = {}
    for entry in text.split("/"):
        match = re.fullmatch(f"([0-9]{{1,18}}):({_WEIGHT}(?:,{_WEIGHT})*)", entry)
        if not match or int(match[1]) <= max(found, default=-1):
            raise ValueError(
                f"must be {FITTED}, {EQUAL}, or the `shares` of a run's report.json, "
                "as in 0:1,1/2988:100,52"
            )
        found[int(match[1])] = tuple(map(int, match[2].split(",")))
    return found


def with_shares(text: str, cursor: int, weights: Weights) -> str:
    """Returns a record that also says that these weights hold from `cursor` on."""
    entry = ",".join(map(str, weights))
    if text.endswith(f":{entry}"):
        return text
    return f"{text}/{cursor}:{entry}".removeprefix("/")
