"""No split of a file cuts, loses or repeats a token."""

import gzip
import json
import re
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import counts_of, lines_of, prepare
from rayvec.corpus import buckets, encode, spool

ATOMS = [
    "a",
    "b",
    "é",
    "e\u0301",
    "語",
    "😀",
    "_",
    " ",
    " ",
    "\t",
    "\xa0",
    "\u3000",
    "\u2028",
    "\x1c",
    "\n",
    "\r",
    "\r\n",
]
texts = st.lists(st.sampled_from(ATOMS), max_size=60).map(
    lambda atoms: "x " + "".join(atoms) + " y"
)


@settings(max_examples=150)
@given(
    texts,
    st.integers(1, 24),
    st.sampled_from(["plain", "gzip", "utf-16", "own tokenizer", "jsonl"]),
    st.booleans(),
)
def test_any_split_gives_the_same_lines(text, size, form, ended):
    rows = re.split(r"\r\n|\r|\n", text)
    expected = [unicodedata.normalize("NFC", row).split() for row in rows]
    if form == "jsonl":
        text = "\r\n".join(json.dumps({"t": row}, ensure_ascii=False) for row in rows)
    data = (text + "\n" * ended).encode("utf-16" if form == "utf-16" else "utf-8")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.jsonl" if form == "jsonl" else "a.txt")
        path.write_bytes(gzip.compress(data) if form == "gzip" else data)
        options = {"tokenizer": str.split} if form == "own tokenizer" else {}
        corpus = prepare(path, Path(folder, "corpus"), size, **options)
        assert lines_of(corpus) == [line for line in expected if line]
        assert counts_of(corpus) == Counter(token for line in expected for token in line)
        assert (corpus.account.lines, corpus.account.empty_lines) == (
            len(rows) - expected.count([]),
            expected.count([]),
        )


@pytest.mark.parametrize("seed", range(6))
def test_pieces_do_not_depend_on_chunks_or_reducers(seed, tmp_path, monkeypatch):
    """Tiny stripes, tasks, chunks and reducers, and lines that span several of each."""
    monkeypatch.setattr(encode, "STRIPE_TOKENS", 4000)
    monkeypatch.setattr(encode, "STRIPES_IN_A_TASK", 3)
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 7, 1999, 2000, 2001, 4000, 9000], 14)
    lines = [[f"w{word}" for word in rng.zipf(1.5, length)] for length in lengths]
    (tmp_path / "a.txt").write_text("\n".join(map(" ".join, lines)))
    whole = prepare(lines, tmp_path / "whole", min_count=2)

    monkeypatch.setattr(spool, "FLUSH_BYTES", 1)
    monkeypatch.setattr(buckets, "REDUCER_BYTES", 100_000)
    split = prepare(
        tmp_path / "a.txt", tmp_path / "split", int(rng.integers(2000, 9000)), min_count=2
    )
    counts = Counter(word for line in lines for word in line)
    cut = [line[at : at + 2000] for line in lines for at in range(0, len(line), 2000)]
    assert lines_of(split) == [[word for word in line if counts[word] >= 2] for line in cut]
    assert split.digest == whole.digest and len(split.files) > 1
    assert split.account.tokens_dropped_rare == list(counts.values()).count(1)


def test_a_single_line_of_100_mb(tmp_path):
    unit = " ".join(f"word{n}" for n in range(1000)) + " "
    times = 10**8 // len(unit) + 1
    (tmp_path / "a.txt").write_text(unit * times)
    corpus = prepare(tmp_path / "a.txt", tmp_path / "corpus")
    assert corpus.counts.tolist() == [times] * 1000
    assert (corpus.account.lines, corpus.account.tokens_kept) == (1, 1000 * times)


def test_vocabulary_is_the_same_in_any_file_order(tmp_path):
    paths = [tmp_path / name for name in "xyz"]
    for path, text in zip(paths, ["d c c e", "b b a d", "a e f e"], strict=True):
        path.write_text(text)
    for number, order in enumerate([paths, paths[::-1]]):
        corpus = prepare(order, tmp_path / f"{number}", 3, max_vocab=3)
        assert list(counts_of(corpus).items()) == [("e", 3), ("a", 2), ("b", 2)]


@given(st.lists(st.text(max_size=6), max_size=20), st.integers(0, 5))
def test_a_tokens_bucket_depends_on_it_alone(tokens, skip):
    together = buckets.bucket_of_tokens(pa.array(tokens, pa.string())[skip:])
    assert together.tolist() == [
        buckets.bucket_of_tokens(pa.array([token]))[0] for token in tokens[skip:]
    ]


def test_buckets_spread_ids_evenly():
    sizes = np.bincount(buckets.bucket_of_tokens(pa.array(range(256_000))), minlength=256)
    assert sizes.min() > 700 and sizes.max() < 1400
