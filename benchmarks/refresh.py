"""Ten daily refreshes on Diginetica, beside training afresh on all the same sessions.

The first model has 60,000 sessions, and a day has 6,000. A refresh trains on the last day alone, or
on a window of the last five. Every model is scored on the 10,000 sessions after its last.
"""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import rayvec
from common import arguments, fresh, show, sized

FIRST, DAY, DAYS, LATER = sized((60_000, 6000, 10, 10_000), (1500, 300, 2, 300))
RECIPES = {
    "days": (DAY, {}),
    "windows": (5 * DAY, {}),
    "decay": (DAY, {"count_decay": 0.9}),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with gzip.open(given.data / "sessions/diginetica.train.txt.gz", "rt") as file:
        sessions = file.readlines()
    (work := given.work / f"refresh-{given.seed}").mkdir(parents=True, exist_ok=True)

    def saved(start: int, stop: int) -> Path:
        (path := work / f"{start}-{stop}.txt").write_text("".join(sessions[start:stop]))
        return path

    def train(name: str, start: int, stop: int, **options: Any) -> Path:
        run, options = fresh(work / name), {"seed": given.seed, "threads": 1, **options}
        vectors = rayvec.train(saved(start, stop), run, address="none", quiet=True, **options)
        (held_out,) = vectors.report["epochs"][-1]["eval"]
        printed = [round(100 * held_out["recall"][0][it], 1) for it in ("low", "recall", "high")]
        later = 100 * vectors.evaluate(saved(stop, stop + LATER))["recall"][0]["recall"]
        is_within = printed[0] <= later <= printed[2]
        show(run=name, items=len(vectors), printed=printed, later=later, is_within=is_within)
        return run

    first = train("first", 0, FIRST, config="sessions")
    train("afresh", 0, FIRST + DAYS * DAY, config="sessions")
    for recipe in given.recipes:
        (window, options), old = RECIPES[recipe], first
        for day in range(1, DAYS + 1):
            stop = FIRST + day * DAY
            old = train(f"{recipe}-{day}", stop - window, stop, init_from=old, **options)


if __name__ == "__main__":
    main()
