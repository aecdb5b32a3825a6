"""Exports that serve: one file that answers as the run does, and a model2vec folder."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import rayvec
from helpers import click_sessions, snapshot, topic_lines, train_inline, vectors_of, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main

WORDS = [[*line, "new", "york"] for line in topic_lines(1500)]


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@pytest.fixture(scope="module", params=["words", "items", "tree"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "words":
        options = {"subwords": "2-4", "phrases": 1, "phrase_threshold": 2, "lowercase": True}
        return train_inline(WORDS, folder / "run", **options), ["t0w1", "NEW_YORK"]
    rows = [["item,kind"], *([f"{item},k{item % 120 // 10}"] for item in range(1000, 1125))]
    options = {"holdout": 200, "repeats": True, "attributes": write_lines(folder / "a.csv", rows)}
    loss = "hs" if request.param == "tree" else "ns"
    return train_inline(click_sessions(1500), folder / "run", loss=loss, **options), [1001, 1124]


def test_a_whole_file_answers_as_the_run_does(trained, tmp_path):
    vectors, history = trained
    vectors.export(path := tmp_path / "a.safetensors", whole=True)
    loaded, texts = rayvec.load(path), ["New York t0wx 1001"]
    assert (loaded.tokens, loaded.report) == (vectors.tokens, vectors.report)
    assert loaded.recommend(history, 30) == vectors.recommend(history, 30)
    assert loaded.most_similar(history) == vectors.most_similar(history)
    assert (loaded.embed(texts, "sif") == vectors.embed(texts, "sif")).all()
    assert loaded.tokenize(texts[0]) == vectors.tokenize(texts[0])
    assert [token in loaded for token in history] == [token in vectors for token in history]
    assert (load_file(path)["vectors"] == vectors.to_numpy()).all()


@pytest.mark.parametrize(("precision", "error"), [("float16", 2**-11), ("int8", 1 / 254)])
def test_smaller_rows_are_within_half_a_step(precision, error, trained, tmp_path):
    vectors, history = trained
    vectors.export(path := tmp_path / "a.safetensors", whole=True, precision=precision)
    loaded, rows = rayvec.load(path), vectors.to_numpy()
    assert load_file(path)["vectors"].dtype == precision
    assert (abs(loaded.to_numpy() - rows) <= 1.001 * error * abs(rows).max(1, keepdims=True)).all()
    near, exact = (dict(it.recommend(history, len(vectors))) for it in (loaded, vectors))
    assert near == pytest.approx(exact, abs=0.3)


def test_a_whole_file_is_continued_with_its_settings_and_ranking(tmp_path):
    old = train_inline(click_sessions(1500), tmp_path / "a", holdout=200, context="before")
    old.export(path := tmp_path / "a.safetensors", whole=True)
    new = rayvec.train(init_from=path, epochs=0, quiet=True)
    assert new.report["settings"]["context"] == "before"
    assert dict(new.recommend([1001])) == pytest.approx(dict(old.recommend([1001])), abs=1e-5)


def test_a_damaged_or_newer_whole_file_is_refused(run, tmp_path):
    rayvec.load(run).export(path := tmp_path / "a.safetensors", whole=True, precision="int8")
    data = path.read_bytes()
    for changed, message in (
        (data[:-1], "damaged"),
        (data.replace(b'"vectors_scales"', b'"subword_scales"'), "damaged"),
        (data.replace(b'"spec": {', b'"spec": ['), "damaged"),
        (data.replace(b'version": "2"', b'version": "3"'), "newer rayvec"),
    ):
        path.write_bytes(changed)
        with pytest.raises(RayvecError, match=message):
            rayvec.load(path)


def test_parquet_holds_float16_and_the_rest_is_refused(run, tmp_path, capsys):
    assert main(["export", str(run), str(tmp_path / "a.parquet"), "--precision=float16"]) == 0
    wanted = rayvec.load(run).to_numpy().astype(np.float16)
    assert (rayvec.load(tmp_path / "a.parquet").to_numpy() == wanted).all()
    for words, message in (
        ("b.bin --precision=float16", "cannot hold"),
        ("b.parquet --precision=int8", "cannot hold"),
        ("b --format=model2vec --precision=int8", "cannot hold"),
        ("b.parquet --whole", ".safetensors"),
        ("b.safetensors --whole --vectors=mean", "Drop"),
    ):
        assert main(["export", str(run), *f"{tmp_path}/{words}".split()]) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(RayvecError, match="too large for float16"):
        vectors_of(tmp_path / "c.parquet", ["a"], [[1e6]]).export(
            tmp_path / "b", format="model2vec", precision="float16"
        )
    assert not list(tmp_path.glob("b*"))


TEXTS = [
    "New York, New  York! It's t0w1;t0w2 in new yorker land.",
    "renew york\tcafe\u0301 ΟΔΟΣ t1w1\xa0t1w2 👍🏽 [UNK] a+b",
    "\ufefft2w1 never_seen new york; t2w2 ;t3w1",
    " ".join(f"t{n // 300}w{n % 25}" for n in range(2000)),
]
SPLITTING = {
    "plain": {},
    "words": {"tokenizer": "words", "lowercase": True},
    "phrases": {"phrases": 1, "phrase_threshold": 5},
    "all": {"tokenizer": "words", "lowercase": True, "phrases": 1, "phrase_threshold": 5},
    "parted": {"token_separator": ";"},
}


@pytest.mark.parametrize("name", SPLITTING)
def test_model2vec_and_sentence_transformers_agree_with_embed(name, tmp_path):
    from model2vec import StaticModel
    from sentence_transformers import SentenceTransformer

    lines = [*map(" ".join, topic_lines(300)), *TEXTS[:3] * 9, TEXTS[3]]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    vectors = train_inline(tmp_path / "a.txt", tmp_path / "run", **SPLITTING[name])
    precision = "float16" if name == "words" else "float32"
    vectors.export(folder := tmp_path / "folder", format="model2vec", precision=precision)
    texts = [*TEXTS, "t0w1; zz new york", "t0w2 ;york new renew york ", f"{TEXTS[1]};zz"]
    wanted = vectors.embed(texts)
    has_vector = wanted.any(axis=1)
    found = StaticModel.from_pretrained(folder).encode(texts).astype(np.float32)
    assert cosines(found[has_vector], wanted[has_vector]).min() > 0.9999
    np.testing.assert_allclose(found[:4], wanted[:4], atol=2e-3 if name == "words" else 1e-5)
    found = SentenceTransformer(str(folder), device="cpu").encode(texts).astype(np.float32)
    assert cosines(found[has_vector], wanted[has_vector]).min() > 0.9999


def test_a_folder_replaces_only_an_earlier_export(run, tmp_path):
    vectors, folder = rayvec.load(run), tmp_path / "folder"
    vectors.export(folder, format="model2vec")
    (folder / "README.md").write_text("mine")
    vectors.export(folder, vectors="output", format="model2vec")
    assert (
        load_file(folder / "model.safetensors")["embeddings"][:-1] == vectors.to_numpy("output")
    ).all()
    assert len(list(folder.iterdir())) == 5
    from model2vec import StaticModel

    StaticModel.from_pretrained(folder).save_pretrained(folder := tmp_path / "tuned")
    before = snapshot(folder)
    with pytest.raises(RayvecError, match="was not exported by rayvec"):
        vectors.export(folder, format="model2vec")
    assert snapshot(folder) == before
    with pytest.raises(RayvecError, match="your own tokenizer"):
        rayvec.train([["a", "b"]] * 9, tokenizer=str.split, quiet=True).export(
            tmp_path / "b", format="model2vec"
        )
