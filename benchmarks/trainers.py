"""Quality against the number of trainers, for the product's merge rule beside sum and mean.

The actors run in turn in this process, so 64 trainers need one core. Results add up in
WORK/trainers.jsonl, from which --plot draws.
"""

from __future__ import annotations

import itertools
import json
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

import rayvec
from common import MODES, arguments, corpus_of, scores, show, standard
from in_process import prepared, train_here
from rayvec_workers.errors import DivergedError
from rayvec_workers.method import merge


def rule_named(name: str, trainers: int) -> Any:
    scale = {"curvature": None, "sum": 1.0, "mean": 1 / trainers}[name]
    return (lambda sums, _: sums.changes * scale) if scale else merge.curvature_aware


def plot(log: Path, picture: Path) -> None:
    import matplotlib.pyplot as plt

    rows = [json.loads(line) for line in log.read_text().splitlines()]
    figure, panels = plt.subplots(1, 2, figsize=(9.5, 3.6), layout="constrained")
    for panel, (score, title) in zip(
        panels, {"analogy": "Analogies, %", "men": "MEN, Spearman"}.items(), strict=True
    ):
        for mode, rule in sorted(
            {(row["mode"], row["rule"]) for row in rows}, key=lambda it: (it[1], MODES.index(it[0]))
        ):
            own = [
                row
                for row in rows
                if row["mode"] == mode and (row["rule"] == rule or row["trainers"] == 1)
            ]
            counts = sorted({row["trainers"] for row in own})
            values = [
                mean(row.get(score, 0) for row in own if row["trainers"] == count)
                for count in counts
            ]
            style = {"mean": "k--o", "sum": "k:x"}.get(rule, "-o")
            label = (
                mode
                if rule == "curvature"
                else f"{mode}, {rule}" + " (0: diverged)" * (rule == "sum")
            )
            panel.plot(counts, values, style, label=label, markersize=4)
        ticks = sorted({row["trainers"] for row in rows})
        panel.set_xscale("log", base=2)
        panel.set(title=title, xlabel="trainers", xticks=ticks, xticklabels=ticks)
        panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--trainers", nargs="*", type=int, default=[1, 8, 64])
    parser.add_argument(
        "--rules", nargs="+", choices=["curvature", "sum", "mean"], default=["curvature"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--default-rate", action="store_true", help="in place of the standard one")
    parser.add_argument("--sessions", help="a name in sessions/, to train and score on instead")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    text, log = corpus_of(given), given.work / "trainers.jsonl"
    changes = {"lr": None} if given.default_rate else {}
    if given.sessions:
        text = given.data / f"sessions/{given.sessions}.train.txt.gz"
    if changes or given.sessions:
        log = given.work / "trainers-other.jsonl"  # not for the plot

    def score(model: Path) -> dict[str, float]:
        if not given.sessions:
            return scores(model, given.data)
        test = given.data / f"sessions/{given.sessions}.test.txt.gz"
        return rayvec.load(model).evaluate(test, kind="sessions")["metrics"]

    with tempfile.TemporaryDirectory(dir=given.work) as folder:
        corpus, output = prepared(text, Path(folder)), Path(folder, "vectors.bin")
        for seed, mode, rule, count in itertools.product(
            given.seeds, given.modes, given.rules, given.trainers
        ):
            settings, row = (
                standard(mode, seed=seed, **changes),
                {"mode": mode, "rule": rule, "trainers": count, "seed": seed},
            )
            try:
                with mock.patch.object(merge, "curvature_aware", rule_named(rule, count)):
                    state = train_here(corpus, settings, output, trainers=count, threads=1)
            except DivergedError:
                show(log, **row, diverged=True)
                continue
            traffic = (
                (state.pulled_bytes + state.pushed_bytes)
                / corpus.account.tokens_read
                / settings["epochs"]
            )
            show(log, **row, **score(output), rounds=state.round, bytes_per_word=traffic)
    if given.plot:
        plot(log, given.plot)


if __name__ == "__main__":
    main()
