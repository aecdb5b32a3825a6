"""Large vocabularies, in small: many reducers and blocks, and a driver with little memory."""

import hashlib
import pickle
import uuid
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import counts_of, lines_of, prepare, train_inline
from rayvec import RayvecError
from rayvec.corpus import buckets, driver_memory, encode, spool, vocabulary
from rayvec.corpus.prepare import Preparer
from rayvec.corpus.sample import estimate
from rayvec.input.sources import source_of
from rayvec.options.sections import InputOptions
from rayvec.runtime import machine
from rayvec.runtime.inline import Inline
from rayvec.store import token_columns
from rayvec.training import results
from rayvec_workers.storage.location import Location

SPELLINGS = {
    "integers": lambda number: number * 7919 - 5000,
    "text": lambda number: ["", "é", "語", "😀", "\uff5e", "http://a/"][number % 6] + str(number),
    "uuids": lambda number: str(uuid.uuid5(uuid.NAMESPACE_OID, str(number))),
}


@pytest.fixture(autouse=True)
def tiny_parts(monkeypatch):
    monkeypatch.setattr(spool, "FLUSH_BYTES", 1)
    monkeypatch.setattr(buckets, "REDUCER_BYTES", 30_000)
    monkeypatch.setattr(token_columns, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(encode, "STRIPE_TOKENS", 4000)
    monkeypatch.setattr(encode, "STRIPES_IN_A_TASK", 2)


def made_lines(spelling="text", seed=0, words=4000):
    rng = np.random.default_rng(seed)
    numbers = rng.permutation(np.append(rng.zipf(1.3, 8000) % words, rng.integers(0, words, 8000)))
    return [list(map(SPELLINGS[spelling], line)) for line in numbers.reshape(-1, 20).tolist()]


def in_files(lines, folder):
    """Several Parquet files, so several chunks."""
    folder.mkdir()
    for start in range(0, len(lines), 200):
        pq.write_table(pa.table({"t": lines[start : start + 200]}), folder / f"{start:05}.parquet")
    return folder


def ranked(lines, min_count=1):
    counts = Counter(token for line in lines for token in line).items()
    return sorted((it for it in counts if it[1] >= min_count), key=lambda it: (-it[1], it[0]))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("min_count", "cap"), [(1, None), (3, None), (1, 1500), (1, 2), (99, 900)])
def test_the_order_and_the_ids_are_those_of_one_sort(spelling, min_count, cap, tmp_path):
    lines = made_lines(spelling)
    source = in_files(lines, tmp_path / "in")
    corpus = prepare(source, tmp_path / "out", min_count=min_count, max_vocab=cap)
    expected = dict(ranked(lines, min_count)[:cap])
    assert list(counts_of(corpus).items()) == list(expected.items())
    assert lines_of(corpus) == [[token for token in line if token in expected] for line in lines]
    files = repr([(file.tokens, file.content) for file in corpus.files])
    text = files + "\0".join(map(str, expected))
    assert corpus.digest == hashlib.sha256(text.encode()).hexdigest()
    stored = pq.read_schema(tmp_path / "out/vocabulary.parquet").field("token").type
    assert stored == (pa.int64() if spelling == "integers" else pa.string())


class Weighing(Inline):
    """Notes the bytes that go to each task and come from it."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def map(self, task, items, *shared):
        for item in items:
            result = task(item, *shared)
            self.sizes.append(len(pickle.dumps((item, shared, result))))
            yield result


def test_no_task_is_sent_the_vocabulary_or_merges_much_of_it(tmp_path, monkeypatch):
    merged, merge = [], vocabulary.merge_stretch

    def counting_merge(*arguments):
        part, places = merge(*arguments)
        merged.append(sum(map(len, places)))
        return part, places

    monkeypatch.setattr(vocabulary, "merge_stretch", counting_merge)
    lines, runtime = made_lines("uuids", words=10**6), Weighing()
    corpus = prepare(in_files(lines, tmp_path / "in"), tmp_path / "out", runtime=runtime)
    assert sum(merged) == corpus.words and max(merged) < corpus.words / 4

    words = pa.table({"token": corpus.tokens(), "count": corpus.counts})
    preparer = Preparer(Location.of(tmp_path / "again"), InputOptions(), runtime)
    assert preparer.prepare_for(source_of(tmp_path / "in"), words, []).digest == corpus.digest
    assert corpus.text_bytes == 36 * corpus.words and max(runtime.sizes) < corpus.text_bytes / 4


@pytest.mark.parametrize(("known", "given"), [(int, int), (int, str), (str, int), (str, str)])
def test_held_out_text_takes_the_ids_of_another_corpus(known, given, tmp_path):
    tokens = [token for token, _ in ranked(made_lines("integers"), 3)]
    words = pa.table({"token": list(map(known, tokens)), "count": np.ones(len(tokens), np.int64)})
    lines = made_lines("integers", seed=1)
    source = in_files([list(map(given, line)) for line in lines], tmp_path / "in")
    preparer = Preparer(Location.of(tmp_path / "out"), InputOptions(), Inline())
    found, kept = lines_of(preparer.prepare_for(source_of(source), words, [])), set(tokens)
    assert [list(map(int, line)) for line in found] == [
        [token for token in line if token in kept] for line in lines
    ]


def test_parts_of_the_result_take_their_tokens_from_any_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "VECTOR_FILE_BYTES", 20_000)
    lines = made_lines("uuids")
    prepare(lines, tmp_path / "corpus")
    assert pq.read_metadata(tmp_path / "corpus/vocabulary.parquet").num_row_groups > 20
    vectors = train_inline(tmp_path / "corpus", tmp_path / "run", dim=2, epochs=1, min_count=2)
    assert list(zip(vectors, vectors.counts.tolist(), strict=True)) == ranked(lines, 2)
    parts = [pq.read_table(path) for path in (tmp_path / "run/vectors").iterdir()]
    assert max(36 * len(part) for part in parts) <= 5000
    assert vectors.to_numpy("mean").shape == (len(vectors), 2)


def test_a_refresh_may_bring_no_frequent_token(tmp_path):
    old = train_inline(made_lines(), tmp_path / "old", epochs=1, min_count=5)
    new = [[*old.tokens[:2], "unseen"]]
    assert set(train_inline(new, tmp_path / "new", init_from=tmp_path / "old", min_count=5)) == set(
        old
    )


def test_a_damaged_vocabulary_is_found_before_training(tmp_path, capsys):
    prepare(made_lines(), tmp_path / "corpus")
    data = bytearray((path := tmp_path / "corpus/vocabulary.parquet").read_bytes())
    data[400] ^= 1
    path.write_bytes(data)
    with pytest.raises(RayvecError, match=r"vocabulary\.parquet is damaged"):
        train_inline(tmp_path / "corpus", tmp_path / "run", quiet=False)
    assert "training with" not in capsys.readouterr().err


@pytest.fixture
def small_driver(monkeypatch):
    monkeypatch.setattr(driver_memory, "ALWAYS_FITS_BYTES", 0)
    monkeypatch.setattr(driver_memory, "available_memory", lambda: 50_000)


@pytest.mark.usefixtures("small_driver")
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("cure", [{"min_count": 3}, {"max_vocab": 1000}])
def test_a_vocabulary_too_large_for_the_driver_is_refused(prepared, cure, tmp_path, monkeypatch):
    lines = made_lines("uuids")
    with monkeypatch.context() as patch:
        patch.setattr(driver_memory, "available_memory", lambda: 10**9)
        source = prepare(lines, tmp_path / "corpus").folder if prepared else lines
    message = rf"{len(ranked(lines)):,} words with 132 kB of text need about 59 kB.* 50 kB av"
    with monkeypatch.context() as patch, pytest.raises(RayvecError, match=message):
        patch.setattr(vocabulary, "merge_runs", None)  # the refusal comes first
        train_inline(source, tmp_path / "run", epochs=1)
    train_inline(source, tmp_path / "run", epochs=1, **cure)  # with no --overwrite


@pytest.mark.usefixtures("small_driver")
@pytest.mark.parametrize("use", ["phrases", "validation", "init_from"])
def test_uses_that_hold_every_token_need_more(use, tmp_path):
    lines = made_lines("uuids", words=1800)
    train_inline(lines, tmp_path / "old", epochs=1)
    values = {"validation": [str(in_files(lines, tmp_path / "in"))], "init_from": tmp_path / "old"}
    with pytest.raises(RayvecError, match=r"holds every token\. Raise --min-count"):
        train_inline(lines, tmp_path / "run", **{use: values.get(use, 1)})


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 1500000\nfile 2900000\nshmem 500000\n")
    (tmp_path / "memory.max").write_text("5000000\n")
    assert driver_memory.available_memory() == 3_000_000
    (tmp_path / "memory.max").write_text("max\n")
    assert driver_memory.available_memory() > 10**8


def test_a_plan_knows_the_length_of_the_tokens(tmp_path):
    lines = made_lines("uuids")
    (tmp_path / "a.txt").write_text("\n".join(map(" ".join, lines)))
    found = estimate([Location.of(tmp_path / "a.txt").entry()], InputOptions(min_count=2))
    assert found.text_bytes == 36 * len(ranked(lines, 2))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_buckets_spread_tokens_evenly(spelling):
    tokens = pa.array(list(map(SPELLINGS[spelling], range(64_000))))
    sizes = np.bincount(buckets.bucket_of_tokens(tokens), minlength=256)
    assert sizes.min() > 150 and sizes.max() < 375


def test_a_long_column_is_hashed_as_its_tokens_are_alone():
    tokens = ["", *map(SPELLINGS["uuids"], range(4000)), "x" * 2**17, "", "y", ""]
    alone = [buckets.bucket_of_tokens(pa.array([token]))[0] for token in tokens]
    assert buckets.bucket_of_tokens(pa.array(tokens)).tolist() == alone


@pytest.mark.parametrize(("least", "cap"), [(1, None), (3, None), (1, 700), (99, None)])
@pytest.mark.parametrize("kind", [str, int])
def test_summed_counts_are_sorted_by_many_tasks_as_by_one(kind, least, cap, tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "RUN_ROWS", 1100)
    monkeypatch.setattr("rayvec.corpus.buckets.REDUCER_BYTES", 9000)
    rng = np.random.default_rng(least)
    tokens, counts = list(map(kind, rng.permutation(5000).tolist())), rng.integers(9, size=5000)
    table = pa.table(
        {"token": pa.array(tokens, token_columns.TEXT if kind is str else None), "count": counts}
    )
    found, ids = vocabulary.sort_counts(table, least, cap, Location.of(tmp_path), Inline())
    expected = sorted((-n, it) for it, n in zip(tokens, counts, strict=True) if n >= least)[:cap]
    assert found.table()["token"].to_pylist() == [token for _, token in expected]
    places = {token: place for place, (_, token) in enumerate(expected)}
    assert ids.tolist() == [places.get(token, -1) for token in tokens]
    assert len(found.parts) > 1 or cap or not expected
