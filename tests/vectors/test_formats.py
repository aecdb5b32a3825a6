import bz2
import gzip
import pickle
import tempfile
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
from gensim.models import KeyedVectors
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rayvec
from helpers import snapshot, train_inline, vectors_of
from rayvec import RayvecError
from rayvec.model.formats import parquet

EXTENSIONS = [".bin", ".txt", ".vec", ".parquet", ".safetensors"]
odd = st.text(min_size=1, max_size=5) | st.sampled_from(
    ["a b", "a%20b", "a\nb", "\xa0", "1", "2 3", "nan", "\ufeff", "\0"]
)
tokens = st.lists(odd, min_size=1, max_size=6, unique=True)
ids = st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=6, unique=True)


@settings(max_examples=200)
@given(tokens | ids, st.integers(1, 4), st.sampled_from(EXTENSIONS), st.data())
def test_odd_tokens_and_values_round_trip(tokens, dim, extension, data):
    finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
    values = data.draw(arrays(np.float32, (len(tokens), dim), elements=finite))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "out" + extension)
        vectors_of(Path(folder, "in.parquet"), tokens, values).export(path, escape=True)
        loaded = rayvec.load(path)
        assert loaded.to_numpy().tobytes() == values.tobytes()
        if extension in (".parquet", ".safetensors"):
            assert loaded.tokens == tokens
        else:
            assert list(map(urllib.parse.unquote, loaded.tokens)) == list(map(str, tokens))
            theirs = KeyedVectors.load_word2vec_format(path, binary=extension == ".bin")
            assert theirs.index_to_key == loaded.tokens and (theirs.vectors == values).all()


@settings(max_examples=400)
@given(
    st.sampled_from(EXTENSIONS),
    st.floats(0, 1),
    st.binary(max_size=3),
    st.sampled_from([0, 1, 3, 10**6]),
)
def test_a_damaged_file_gives_only_our_own_error(extension, place, inserted, removed):
    with tempfile.TemporaryDirectory() as folder:
        path, values = Path(folder, "out" + extension), np.arange(12).reshape(4, 3) / 7
        vectors_of(Path(folder, "in.parquet"), ["a", "bé", "c", "d"], values).export(path)
        data = path.read_bytes()
        at = int(place * len(data))
        path.write_bytes(data[:at] + inserted + data[at + removed :])
        try:
            loaded = rayvec.load(path)
            assert np.isfinite(loaded.to_numpy()).all() and len(loaded.to_numpy()) == len(
                set(loaded)
            )
        except RayvecError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    "name",
    [
        "finalfusion_similarity.bin",
        "finalfusion_similarity.txt",
        "finalfusion_similarity.nodims",
        "finalfusion_utf8-incomplete.bin",
        "gensim_euclidean_vectors.bin",
        "gensim_toy-model.vec",
    ],
)
def test_other_tools_files_load_as_in_gensim(data, name, tmp_path):
    path = data / "vectors" / name
    settings = {"binary": name.endswith(".bin"), "no_header": name.endswith("nodims")}
    theirs = KeyedVectors.load_word2vec_format(path, unicode_errors="replace", **settings)
    (tmp_path / "packed").write_bytes(gzip.compress(path.read_bytes()))
    for ours in (rayvec.load(path), rayvec.load(tmp_path / "packed")):
        assert ours.tokens == theirs.index_to_key and (ours.to_numpy() == theirs.vectors).all()


ONE = np.float32(1.1).tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"3 2\na 1 2\nb 3 4\n", "claims 3 vectors, and the file holds 2"),
        (b"1 2\na 1 2\nb 3 4\n", "claims 1 vectors, and the file holds 2"),
        (b"2 3\na 1 2\nb 3 4\n", "Line 2 .* has 2 numbers"),
        (b"2 1\na 1 2\nb 3 4\n", "Line 2 .* has 2 numbers"),
        (b"2 2\na 1 2\nb 3 x\n", "Line 3 .*'x' for a number"),
        (b"2 2\na 1 2\nb 3 nan\n", "Vector 2 .* NaN"),
        (b"999999999999999 2\na " + 2 * ONE, "claims 999,999,999,999,999 vectors"),
        (b"1 999999999999\na " + 2 * ONE, "header .* is wrong"),
        (b"2 2\na " + 2 * ONE + b"b " + ONE, "breaks off at vector 2"),
        (b"0 5\n", "holds no vectors"),
        (b"", "is empty"),
        (b"Dear reader,\n", "not a word2vec file"),
        (pickle.dumps({"a": 1}), "a pickle"),
        (bz2.compress(b"1 1\na 1\n")[:-5], "truncated or damaged bzip2"),
        ((2**62).to_bytes(8, "little") + b'{"a": 1}', "not a word2vec file"),
        ((8).to_bytes(8, "little") + b'{"a": 1}', "without the tensors"),
    ],
)
def test_bad_files_are_named(content, message, tmp_path):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(RayvecError, match=message):
        rayvec.load(tmp_path / "a.bin")


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf2 2\r\na 1 2 \r\n\r\nb 3 4",
        b"a\t1\t2\nb\t3\t4\n",
        b"\n2 2\ra 1 2\rb 3 4\r",
        "2 2\na 1 2\nb 3 4".encode("utf-16"),
    ],
)
def test_text_as_editors_save_it(content, tmp_path):
    (tmp_path / "a.txt").write_bytes(content)
    loaded = rayvec.load(tmp_path / "a.txt")
    assert (loaded.tokens, loaded.to_numpy().tolist()) == (["a", "b"], [[1, 2], [3, 4]])


def test_safetensors_opens_in_its_own_library(run, tmp_path):
    from safetensors.numpy import load_file

    vectors = rayvec.load(run)
    vectors.export(tmp_path / "a.safetensors")
    tensors = load_file(tmp_path / "a.safetensors")
    assert (tensors["vectors"] == vectors.to_numpy()).all() and (
        tensors["counts"] == vectors.counts
    ).all()
    assert tensors["token_bytes"].tobytes().decode() == "".join(vectors)


def test_input_output_and_mean_vectors(run, corpus_file, tmp_path):
    vectors, tables = rayvec.load(run), {}
    for name in ("input", "output", "mean"):
        vectors.export(tmp_path / "a.bin", vectors=name)
        tables[name] = rayvec.load(tmp_path / "a.bin").to_numpy()
    assert (tables["mean"] == (tables["input"] + tables["output"]) / 2).all()
    assert (tables["input"] != tables["output"]).any()
    with pytest.raises(RayvecError, match="inner nodes"):
        train_inline(corpus_file, tmp_path / "hs", loss="hs").export(tmp_path / "b.bin", "mean")


def test_to_gensim_and_to_torch(run):
    vectors = rayvec.load(run)
    keyed, embedding = vectors.to_gensim(), vectors.to_torch()
    assert (keyed["t1w2"] == vectors["t1w2"]).all()
    assert keyed.get_vecattr(vectors.tokens[3], "count") == vectors.counts[3]
    assert (embedding.weight[vectors.tokens.index("t1w2")].numpy() == vectors["t1w2"]).all()


def test_a_failed_export_harms_nothing(tmp_path, monkeypatch):
    vectors = vectors_of(tmp_path / "in.parquet", ["a b", "c"], np.eye(2))
    (tmp_path / "old.txt").write_text("mine")
    before = snapshot(tmp_path)
    for name, message in {
        "old.txt": "'a b'.*escape=True",
        "a.npy": "End it with",
        "in.parquet": "model itself",
    }.items():
        with pytest.raises(RayvecError, match=message):
            vectors.export(tmp_path / name)
    monkeypatch.setattr(parquet.ParquetRows, "blocks", lambda _: (1 / 0 for _ in "x"))
    with pytest.raises(ZeroDivisionError):
        vectors.export(tmp_path / "old.txt", escape=True)
    assert snapshot(tmp_path) == before


def test_vectors_of_a_replaced_run_are_never_mixed_with_the_new(corpus_file, tmp_path):
    old = train_inline(corpus_file, tmp_path)
    train_inline(corpus_file, tmp_path, seed=1, overwrite=True)
    with pytest.raises(RayvecError, match="has changed since it was loaded"):
        old["t0w0"]
