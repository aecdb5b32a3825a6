"""Reading, counting, phrases and sessions: beside gensim, and at ten times the size."""

from __future__ import annotations

import gzip
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from common import arguments, corpus_of, fresh, measure, show, sized

# Ray's start, with Ray Data's first execution and its workers' imports, is outside the clock.
_PREPARE = """
import json, sys, time, ray, rayvec
from ray._private.internal_api import get_memory_info_reply, get_state_from_address
ray.init(address="local", include_dashboard=False, object_store_memory=500 * 10**6)
source, output, warm, options = sys.argv[1:]
rayvec.prepare(warm, output + "-warm", min_count=1, quiet=True)
began = time.perf_counter()
rayvec.prepare(source, output, quiet=True, **json.loads(options))
seconds = time.perf_counter() - began
state = get_state_from_address(ray.get_runtime_context().gcs_address)
store = get_memory_info_reply(state).store_stats
print("RESULT", json.dumps({"seconds": seconds, "spilled_bytes": store.spilled_bytes_total}))
"""


def prepare(source: Path, work: Path, **options: Any) -> dict[str, Any]:
    (warm := work / "warm").mkdir(exist_ok=True)
    for number in range(
        sized(600, 2)
    ):  # several tasks' worth of files, so that every worker starts
        (warm / f"{number}.txt").write_text("a b\n")
    fresh(work / "prepared-warm")
    measured = measure(
        [
            sys.executable,
            "-c",
            _PREPARE,
            source,
            fresh(work / "prepared"),
            warm,
            json.dumps(options),
        ]
    )
    peaks = list((measured.peaks or {}).values())
    result = json.loads(measured.output.split("RESULT")[1].splitlines()[0])
    return result | {"driver_mb": round(peaks[0]), "largest_process_mb": round(max(peaks))}


def beside_gensim(corpus: Path, work: Path) -> None:
    from gensim.models import Word2Vec
    from gensim.models.phrases import Phrases
    from gensim.models.word2vec import LineSentence

    began = time.perf_counter()
    Word2Vec(min_count=5).build_vocab(corpus_file=str(corpus))
    theirs, plain = time.perf_counter() - began, prepare(corpus, work)["seconds"]
    show(
        case="count and encode",
        seconds=plain,
        gensim_build_vocab_seconds=theirs,
        ratio=theirs / plain,
    )

    began = time.perf_counter()
    phrases = Phrases(LineSentence(str(corpus)), min_count=5, threshold=10)
    tokens = sum(map(len, phrases[LineSentence(str(corpus))]))
    theirs = time.perf_counter() - began
    # gensim scales the score by its number of distinct words and pairs, and we by that of tokens.
    ours = prepare(
        corpus,
        work,
        phrases=1,
        phrase_threshold=10 * phrases.corpus_word_count / len(phrases.vocab),
    )
    rows = list(map(json.loads, (work / "prepared/phrases.jsonl").read_text().splitlines()))
    found = phrases.export_phrases()
    account = json.loads((work / "prepared/corpus.json").read_text())["account"]
    show(
        case="count, encode and one phrase pass",
        seconds=ours["seconds"],
        gensim_phrases_seconds=theirs,
        ratio=theirs / ours["seconds"],
        top_1000_in_gensims=sum(row["phrase"] in found for row in rows[:1000]),
        phrases=[len(rows), len(found)],
        tokens_after=[account["tokens_read"] - account["tokens_joined"], tokens],
    )
    prepare(corpus, work, phrases=2)
    show(
        case="two passes",
        new_york_city="new_york_city"
        in pq.read_table(work / "prepared/vocabulary.parquet")["token"].to_pylist(),
    )


def ten_times(corpus: Path, work: Path) -> None:
    text, path = corpus.read_bytes(), work / "large"
    for form, data in {
        "plain": text,
        "one line": text.replace(b"\n", b" "),
        "gzip": gzip.compress(text, 1),
    }.items():
        for times in (1, 10):
            with path.open("wb") as file:
                file.writelines([data] * times)
            show(case=form, times=times, **prepare(path, work, min_count=5 * times))
    with path.open("wb") as file:
        file.writelines([text] * 10)
        file.writelines(
            b"once%d%c" % (n, 32 if n % 50 else 10) for n in range(sized(20_000_000, 2000))
        )
    show(case="plain, with 20M one-off tokens", times=10, **prepare(path, work, min_count=50))
    path.unlink()


def sessions(_: Path, work: Path) -> None:
    """User u's event t is the item (u + 7t) mod 100,003, so every session can be checked."""
    from rayvec.store.pieces import Pieces
    from rayvec.store.prepared import ENCODED, Corpus
    from rayvec_workers.storage.location import Location

    users, length, items, path = sized(2_000_000, 2000), 10, 100_003, work / "events.parquet"
    user, step = np.divmod(np.random.default_rng(0).permutation(users * length), length)
    pq.write_table(pa.table({"user": user, "time": step, "item": (user + 7 * step) % items}), path)
    result = prepare(path, work, group_by="user", order_by="time")
    corpus = Corpus.open(Location.of(work / "prepared"))
    pieces = [Pieces.read(corpus.folder / ENCODED, file) for file in corpus.files]
    rows = (
        corpus.tokens().to_numpy()[np.concatenate([it.tokens for it in pieces])].reshape(-1, length)
    )
    right = (
        all((np.diff(it.line_starts) == length).all() for it in pieces)
        and (np.diff(rows) % items == 7).all()
        and np.array_equal(np.sort(rows[:, 0]), np.sort(np.arange(users) % items))
    )
    show(case="20M events", all_sessions_right=bool(right), **result)
    path.unlink()


def main() -> None:
    parts = {part.__name__: part for part in (beside_gensim, ten_times, sessions)}
    parser = arguments(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    for name in given.parts:
        parts[name](corpus_of(given), given.work)


if __name__ == "__main__":
    main()
