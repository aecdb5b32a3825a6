"""fastText's .bin, against fastText itself and against gensim."""

import gzip
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gensim.models.fasttext import load_facebook_model, load_facebook_vectors
from hypothesis import given, settings
from hypothesis import strategies as st

import rayvec
from helpers import topic_lines, train_inline, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main

LINES = [[*line, "příliš", "東京都"] for line in topic_lines(300)]
ASKED = ["t1w1", "příliš", "東京都", "t1wx", "přílišný", "東京", "😀", "</s>x"]


def fasttext(*arguments, given=""):
    if not shutil.which("fasttext"):
        pytest.skip("needs the fasttext command")
    command = ["fasttext", *map(str, arguments)]
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def printed(model, words):
    lines = fasttext("print-word-vectors", model, given="\n".join(words)).splitlines()
    return np.array([line.split()[1:] for line in lines], float)


@pytest.mark.parametrize("options", [{"subwords": "3-6"}, {"subwords": "1-2", "loss": "hs"}])
def test_others_give_our_vectors_from_our_export(options, tmp_path):
    vectors, path = (
        train_inline(LINES, tmp_path / "run", buckets=20_000, **options),
        tmp_path / "a.bin",
    )
    assert main(["export", str(tmp_path / "run"), str(path), "--format", "fasttext"]) == 0
    ours = vectors[ASKED]
    assert ours[:6].any(axis=1).all()
    np.testing.assert_allclose(load_facebook_model(path).wv[ASKED], ours, atol=1e-5)
    np.testing.assert_allclose(rayvec.load(path)[ASKED], ours, atol=1e-5)
    np.testing.assert_allclose(printed(path, ASKED), ours, atol=2e-4)


def test_a_model_without_subwords_exports_too(tmp_path):
    vectors = train_inline(LINES, tmp_path / "run")
    vectors.export(path := tmp_path / "a.bin", format="fasttext")
    again = rayvec.load(path)
    assert (again.to_numpy("mean") == vectors.to_numpy("mean")).all()
    assert (again.tokens, again.counts.tolist()) == (vectors.tokens, vectors.counts.tolist())
    assert (load_facebook_vectors(path)[ASKED[:3]] == vectors[ASKED[:3]]).all()
    np.testing.assert_allclose(printed(path, ASKED[:3]), vectors[ASKED[:3]], atol=2e-4)
    with pytest.raises(KeyError):
        again["t1wx"]


def test_we_give_the_vectors_of_a_model_that_fasttext_trained(tmp_path):
    options = ["-dim", 9, "-bucket", 3000, "-minCount", 1, "-thread", 1, "-epoch", 1]
    text = write_lines(tmp_path / "a.txt", LINES)
    fasttext("skipgram", "-input", text, "-output", tmp_path / "a", *options)
    (tmp_path / "a.gz").write_bytes(gzip.compress((tmp_path / "a.bin").read_bytes()))
    theirs = printed(tmp_path / "a.bin", words := [*ASKED, "</s>"])
    for vectors in map(rayvec.load, (tmp_path / "a.bin", tmp_path / "a.gz")):
        np.testing.assert_allclose(vectors[words], theirs, atol=1e-4)
        assert [word in vectors for word in ASKED[2:4]] == [True, False]
    new = train_inline(LINES, tmp_path / "run", init_from=tmp_path / "a.bin", dim=9, freeze=True)
    assert (new[ASKED[:3]] == vectors[ASKED[:3]]).all() and new["t1wx"].any()


def test_supervised_and_quantised_models_are_refused_by_name(tmp_path):
    text = write_lines(tmp_path / "a.txt", [[f"__label__{line[0][:2]}", *line] for line in LINES])
    files = ["-input", text, "-output", tmp_path / "a"]
    fasttext("supervised", *files, "-dim", 4, "-bucket", 300, "-wordNgrams", 2, "-thread", 1)
    fasttext("quantize", *files)
    for name, kind in {"a.bin": "supervised", "a.ftz": "quantised"}.items():
        with pytest.raises(RayvecError, match=f"{name} is a.* {kind}"):
            rayvec.load(tmp_path / name)


def test_a_model_from_before_the_magic_number(data):
    path = data / "vectors/not_w2v_cp852_fasttext.bin"
    ours, theirs = rayvec.load(path), load_facebook_vectors(path, encoding="cp852")
    words = [word for word in theirs.index_to_key if word.isascii() and word != "</s>"]
    assert len(ours) == len(theirs)
    np.testing.assert_allclose(ours[[*words, "unseen"]], theirs[[*words, "unseen"]], atol=1e-6)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    vectors = train_inline([["ab", "bé", "c"]] * 3, folder / "run", dim=2, subwords=2, buckets=7)
    vectors.export(folder / "a.bin", format="fasttext")
    return (folder / "a.bin").read_bytes()


NUMBERS = st.sampled_from([-1, 0, 2**31 - 1, -(2**31), 2**16]).map(lambda it: struct.pack("<i", it))


@pytest.mark.filterwarnings("ignore:.*not UTF-8")
@settings(max_examples=600)
@given(st.integers(0, 290), st.binary(max_size=4) | NUMBERS, st.sampled_from([0, 1, 4, 4, 10**6]))
def test_a_damaged_file_gives_only_our_own_error(small, at, inserted, removed):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.bin")).write_bytes(small[:at] + inserted + small[at + removed :])
        try:
            vectors = rayvec.load(path)
            assert vectors.to_numpy().shape == (len(vectors), vectors.dim)
        except RayvecError as error:
            assert str(path) in str(error)


def test_claims_of_size_are_checked_and_not_allocated(small, tmp_path):
    most, path = 2**31 - 1, tmp_path / "a.bin"
    matrix = small.index(struct.pack("<2q", 10, 2))
    data = bytearray(small)
    data[40:44], data[matrix : matrix + 8] = struct.pack("<i", most), struct.pack("<q", most + 3)
    path.write_bytes(data)
    with pytest.raises(RayvecError, match="breaks off in its input matrix"):
        rayvec.load(path)
    path.write_bytes(small[:64] + struct.pack("<2i", most, most) + small[72:])
    with pytest.raises(RayvecError, match="damaged fastText model"):
        rayvec.load(path)


def test_a_model_with_a_label_and_an_empty_word_loads_as_in_fasttext(tmp_path):
    text = write_lines(tmp_path / "a.txt", [["__label__x", "oak", "oaks", "elm"]] * 3)
    (tmp_path / "a.vec").write_text("2 2\noak 1 2\n")  # it counts a row too many
    settings = ["-dim", 2, "-minCount", 1, "-bucket", 50, "-thread", 1, "-epoch", 1]
    settings += ["-pretrainedVectors", tmp_path / "a.vec"]
    fasttext("skipgram", "-input", text, "-output", tmp_path / "m", *settings)
    vectors, words = rayvec.load(tmp_path / "m.bin"), ["oaks", "elm", "oaken"]
    assert set(vectors) == {"", "</s>", "oak", "oaks", "elm"}
    np.testing.assert_allclose(vectors[words], printed(tmp_path / "m.bin", words), atol=2e-4)


def test_what_is_past_a_limit_is_not_called_damaged(small, tmp_path):
    for at, value in ((4, 13), (8, 2**17), (48, 100)):  # the version, dimensions and longest n-gram
        (tmp_path / "a.bin").write_bytes(small[:at] + struct.pack("<i", value) + small[at + 4 :])
        with pytest.raises(RayvecError, match="more than rayvec reads"):
            rayvec.load(tmp_path / "a.bin")
