"""Small jobs: a second call on 200 sentences, the whole command on PTB, and what Ray would add."""

from __future__ import annotations

import argparse
import gzip
import statistics
import time

from common import (
    ON_RAY,
    RAYVEC,
    arguments,
    corpus_of,
    measure,
    run_parts,
    show,
    sized,
    standard,
    train,
)
from peers import run_gensim

SETTINGS = standard("skipgram-ns", threads=2)


def second_call(given: argparse.Namespace) -> None:
    from gensim.models import Word2Vec

    import rayvec

    with gzip.open(given.data / "ptb/ptb.train.txt.gz", "rt") as file:
        sentences = [next(file).split() for _ in range(200)]
    calls = {
        "rayvec": lambda: rayvec.train(sentences, min_count=1, sample=1e-3, quiet=True),
        "gensim": lambda: Word2Vec(sentences, min_count=1, sg=1),
    }
    for tool, call in calls.items():
        seconds = []
        for _ in range(6):
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began)
        show(tool=tool, first=seconds[0], second=seconds[1], later=statistics.median(seconds[2:]))


def ptb(given: argparse.Namespace) -> None:
    """Each time is the median of three."""
    text, run = given.work / "ptb.txt", given.work / "ptb"
    text.write_bytes(gzip.decompress((given.data / "ptb/ptb.train.txt.gz").read_bytes()))
    commands = {
        "rayvec": lambda: train(text, run, **SETTINGS, address="none")[0],
        "gensim": lambda: run_gensim(text, run, SETTINGS)[0],
        "on_ray": lambda: train(text, run, **SETTINGS, address=ON_RAY)[0],
        "help": lambda: measure([*RAYVEC, "--help"]),
    }
    rows = [[command().seconds for command in commands.values()] for _ in range(sized(3, 1))]
    found = dict(zip(commands, map(statistics.median, zip(*rows, strict=True)), strict=True))
    show(**found, of_gensims=found["rayvec"] / found["gensim"])


def sizes(given: argparse.Namespace) -> None:
    """This process against a private Ray, on the corpus once and ten times over."""
    text, large = corpus_of(given), given.work / "tenfold.txt"
    large.write_bytes(text.read_bytes() * 10)
    for source, changes in ((text, {}), (large, {"min_count": 50})):
        found = {
            address: train(source, given.work / "sizes", **SETTINGS | changes, address=address)
            for address in ("none", ON_RAY)
        }
        show(
            megabytes=source.stat().st_size // 10**6,
            **{f"{name}_seconds": it.seconds for name, (it, _) in found.items()},
            **{f"{name}_training": it["train_seconds"] for name, (_, it) in found.items()},
        )
    large.unlink()


if __name__ == "__main__":
    run_parts(arguments(__doc__), second_call, ptb, sizes)
