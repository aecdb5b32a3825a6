"""rayvec beside gensim (corpus_file mode) and fastText (subwords off), one command at a time.

Each case runs every tool on the same corpus, settings and threads, and prints the whole command's
time, training words/s, peak private memory and scores. `defaults` gives no tool any option, and
`quick` is rayvec's defaults with 3 epochs.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from common import (
    MODES,
    ON_RAY,
    Measured,
    arguments,
    corpus_of,
    measure,
    scores,
    show,
    standard,
    train,
)

CASES: dict[str, dict[str, Any]] = {
    **{mode: standard(mode) for mode in MODES},
    "skipgram-ns-300": standard("skipgram-ns", dim=300),
    "defaults": {},
    "quick": {"epochs": 3},
}
Outcome = tuple[Measured, float, Path]  # the command, training words/s, and the vectors


def run_rayvec(corpus: Path, output: Path, settings: dict[str, Any]) -> Outcome:
    measured, report = train(corpus, output, **settings)
    return measured, report["words_per_second"], output


def run_gensim(corpus: Path, output: Path, settings: dict[str, Any]) -> Outcome:
    script, output = Path(__file__).with_name("gensim_peer.py"), output.with_suffix(".bin")
    measured = measure([sys.executable, script, corpus, output, json.dumps(settings)])
    times = json.loads(measured.output.splitlines()[-1])
    return measured, times["words"] / times["train_seconds"], output


def run_fasttext(corpus: Path, output: Path, settings: dict[str, Any]) -> Outcome:
    names = {
        "dim": "dim",
        "ws": "window",
        "neg": "negative",
        "t": "sample",
        "minCount": "min_count",
    }
    names |= {"epoch": "epochs", "lr": "lr", "loss": "loss", "thread": "threads"}
    options = [word for flag, name in names.items() for word in (f"-{flag}", settings[name])]
    command = [
        "fasttext",
        settings["architecture"],
        "-input",
        corpus,
        "-output",
        output,
        "-maxn",
        0,
    ]
    measured = measure([*command, *options])
    speed = int(re.findall(r"words/sec/thread:\s*(\d+)", measured.output)[-1]) * settings["threads"]
    return measured, speed, output.with_suffix(".vec")


def run_on_ray(corpus: Path, output: Path, settings: dict[str, Any]) -> Outcome:
    return run_rayvec(corpus, output, settings | {"address": ON_RAY})


TOOLS = {
    "rayvec": run_rayvec,
    "rayvec-on-ray": run_on_ray,
    "gensim": run_gensim,
    "fasttext": run_fasttext,
}


def run_case(name: str, corpus: Path, given: argparse.Namespace) -> list[dict[str, Any]]:
    settings = CASES[name] | ({} if name == "defaults" else {"threads": given.threads})
    tools = ["rayvec"] + ["rayvec-on-ray"] * (name == "skipgram-ns")
    tools += ["gensim"] * (name != "quick") + ["fasttext"] * (name in given.fasttext)
    rows = []
    for tool in tools:
        measured, speed, model = TOOLS[tool](corpus, given.work / f"{tool}-{name}", settings)
        figures = {
            "seconds": measured.seconds,
            "words_per_second": round(speed),
            "peak_mb": round(measured.peak),
        }
        rows.append(
            show(
                given.work / "peers.jsonl",
                case=name,
                tool=tool,
                **figures,
                **scores(model, given.data),
            )
        )
    ours = [row for row in rows if row["tool"].startswith("rayvec")]
    for own, peer in itertools.product(ours, rows[len(ours) :]):
        training = own["words_per_second"] / peer["words_per_second"]
        whole = peer["seconds"] / own["seconds"]
        show(
            case=name,
            tool=own["tool"],
            against=peer["tool"],
            training=training,
            whole_command=whole,
        )
    return rows


def plot(rows: list[dict[str, Any]], picture: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panel = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for tool, marker in zip(TOOLS, "oDs^", strict=True):
        if own := [row for row in rows if row["tool"] == tool]:
            panel.scatter(
                [row["seconds"] for row in own],
                [row["analogy"] for row in own],
                marker=marker,
                label=tool,
                zorder=3,
            )
    for case in CASES:
        own = [row for row in rows if row["case"] == case]
        for peer in own[1:]:
            panel.plot(
                *([row[key] for row in (own[0], peer)] for key in ("seconds", "analogy")),
                color="0.85",
            )
        for row in own:
            panel.annotate(
                case,
                (row["seconds"], row["analogy"]),
                (5, -10 if case == "cbow-ns" else 3),  # it lies close to skipgram-ns
                textcoords="offset points",
                fontsize=8,
            )
    ticks = [10, 20, 50, 100, 200, 500, 1000, 2000, 5000]
    times = [row["seconds"] for row in rows]
    panel.set(xscale="log", xlabel="seconds, whole command", ylabel="analogies, %")
    panel.set_xticks(ticks, ticks)
    panel.set_xticks([], minor=True)
    panel.set_xlim(min(times) / 1.2, max(times) * 1.6)
    panel.margins(y=0.1)
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--fasttext", nargs="*", choices=list(CASES)[:5], default=list(CASES)[:5], help="its cases"
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    if given.fasttext and not shutil.which("fasttext"):
        sys.exit(
            "Install fasttext (Debian's package has that name), or pass --fasttext with no case."
        )
    corpus = corpus_of(given)
    (tiny := given.work / "tiny.txt").write_text("a b c d e\n" * 10)
    for loss in ("ns", "hs"):  # compiles the kernels
        train(tiny, given.work / "tiny", loss=loss)
    rows = [row for name in given.cases for row in run_case(name, corpus, given)]
    if given.plot:
        plot(rows, given.plot)


if __name__ == "__main__":
    main()
