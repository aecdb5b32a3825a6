"""Tokens that lie past the first 2 GiB of a vocabulary's text, where int32 offsets end."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayvec
from helpers import bytes_of, topic_lines, train_inline
from rayvec.model.loading import open_model
from rayvec.store import token_columns
from rayvec.training import refresh
from rayvec.vectors import answer_tables
from rayvec.vectors.model import Vectors
from rayvec_workers.storage.location import Location


@pytest.fixture(scope="module")
def far(run):
    """The run, as if its tokens were the last of many. What lies before them is never touched."""
    model = open_model(Location.of(run))
    _, offsets, text = model.tokens.buffers()
    data = np.zeros(2**31 + text.size, np.uint8)
    data[2**31 :] = np.frombuffer(text, np.uint8)
    buffers = pa.py_buffer(np.frombuffer(offsets, np.int64) + 2**31), pa.py_buffer(data)
    tokens = pa.LargeStringArray.from_buffers(len(model.tokens), *buffers)
    with pytest.raises(pa.ArrowInvalid):
        tokens.cast(pa.string())
    return dataclasses.replace(model, tokens=tokens)


@pytest.mark.parametrize("name", ["a.parquet", "a.safetensors", "a.bin", "a.txt"])
def test_exports_are_the_same(far, run, name, tmp_path):
    Vectors(far).export(tmp_path / name)
    rayvec.load(run).export(tmp_path / f"near-{name}")
    assert (tmp_path / name).read_bytes() == (tmp_path / f"near-{name}").read_bytes()


def test_a_parquet_column_is_written_from_blocks_and_stays_string(far, tmp_path, monkeypatch):
    monkeypatch.setattr(token_columns, "BLOCK_BYTES", 100)
    Vectors(far).export(tmp_path / "a.parquet")
    tokens = pq.read_table(tmp_path / "a.parquet")["token"]
    assert tokens.type == pa.string() and tokens.to_pylist() == far.tokens.to_pylist()


def test_blocks_are_bounded_by_their_text(monkeypatch):
    monkeypatch.setattr(token_columns, "BLOCK_BYTES", 1000)
    tokens = pa.array(["a"] * 200 + ["b" * 300] * 50, pa.large_string())
    blocks = [it["token"] for it in token_columns.stored_blocks(pa.table({"token": tokens}))]
    assert max(map(token_columns.text_bytes, blocks)) <= 1300
    assert pa.concat_arrays(blocks).to_pylist() == tokens.to_pylist()


def test_all_neighbors_are_written_in_groups_bounded_by_their_text(far, run, tmp_path, monkeypatch):
    monkeypatch.setattr(answer_tables, "TEXT_AT_ONCE", 500)
    answer_tables.export_neighbors(far, Location.of(tmp_path / "a.parquet"), 2)
    file, near = pq.ParquetFile(tmp_path / "a.parquet"), rayvec.load(run)
    assert file.num_row_groups == 4 and file.schema_arrow.types[1] == pa.list_(pa.string())
    last = file.read().to_pylist()[-1]
    assert last["neighbors"] == [token for token, _ in near.most_similar(last["token"], topn=2)]


def test_sessions_are_scored(far, run, corpus_file):
    score = Vectors(far).evaluate(corpus_file, kind="sessions")
    assert score["covered"] and score == rayvec.load(run).evaluate(corpus_file, kind="sessions")


def test_training_continues_from_it(far, run, tmp_path, monkeypatch):
    lines = topic_lines(500, seed=1, topics=9)
    train_inline(lines, tmp_path / "near", init_from=run)
    monkeypatch.setattr(refresh, "open_model", lambda path: far)
    train_inline(lines, tmp_path / "far", init_from=run)
    assert bytes_of(tmp_path / "far") == bytes_of(tmp_path / "near")
