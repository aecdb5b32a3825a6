import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import prepare, topic_lines
from rayvec.cluster.schedule import Schedule
from rayvec.corpus import encode
from rayvec.corpus.sample import estimate, scale_counts
from rayvec.corpus.stream import EncodedText, Flow, Stream, load_block
from rayvec.options.sections import InputOptions, ModelOptions
from rayvec.runtime.inline import Inline
from rayvec_workers.method.sampling import Limits
from rayvec_workers.method.subsampling import subsampled
from rayvec_workers.records import Batch
from rayvec_workers.storage.location import Location


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "STRIPE_TOKENS", 4000)
    monkeypatch.setattr(encode, "STRIPES_IN_A_TASK", 5)
    return prepare(topic_lines(), tmp_path)


def pieces(corpus, options, start, stop):
    edges = [start, *range((start // corpus.pieces + 1) * corpus.pieces, stop, corpus.pieces), stop]
    source = EncodedText.of(corpus, options)
    return pa.concat_tables(source.read(range(*pair)) for pair in itertools.pairwise(edges))


def stream_of(corpus, options, shares, flow, legs):
    def loader(items, tasks):
        legs.append(items)
        return Inline().loader(load_block, source)(items, tasks)

    return Stream(lambda: iter(shares), flow, loader, source := EncodedText.of(corpus, options))


@pytest.mark.parametrize("flow", [Flow(), Flow(100, 2), Flow(10**6, 3)])
@pytest.mark.parametrize(("weights", "cursor"), [((1,), 0), ((3, 1, 2), 0), ((1,) * 9, 23)])
def test_the_trainers_streams_make_up_the_run(corpus, flow, weights, cursor):
    options = ModelOptions(epochs=3, sample=1e-3)
    schedule = Schedule(corpus.pieces, 3, weights, 17)
    whole, taken = pieces(corpus, options, 0, schedule.end), []
    for trainer in range(len(weights)):
        shares = list(schedule.shares_of(trainer, cursor))
        stream = stream_of(corpus, options, shares, flow, legs := [])
        assert all(stream.take(it).equals(whole[it.start : it.stop]) for it in shares)
        for leg in legs:  # each file is read once in a leg
            visits = [excerpt.visit for item in leg for excerpt in item]
            assert len(set(visits)) == len(visits)
        taken += itertools.chain(*shares)
    assert sorted(taken) == list(range(cursor, schedule.end))


def test_a_stream_is_one_leg_ahead_and_refuses_another_share(corpus):
    shares = [range(start, start + 2) for start in range(0, 10, 2)]
    stream = stream_of(corpus, ModelOptions(), shares, Flow(), legs := [])
    assert len(legs) == 1
    stream.take(shares[0])
    assert len(legs) == 2
    with pytest.raises(RuntimeError, match="the stream is at"):
        stream.take(shares[2])


@pytest.mark.parametrize("rule", ["paper", "word2vec"])
def test_subsampling_matches_its_formula(corpus, rule):
    t, epochs, f = 3e-3, 20, corpus.counts / corpus.counts.sum()
    chance = np.minimum(1, np.sqrt(t / f) + (t / f if rule == "word2vec" else 0))
    options = ModelOptions(epochs=epochs, sample=t, sample_rule=rule)
    batch = Batch.from_arrow(pieces(corpus, options, 0, epochs * corpus.pieces))
    expected = epochs * corpus.counts * chance
    assert 0 < (chance == 1).sum() < len(chance)
    assert (
        np.abs(np.bincount(batch.tokens) - expected)
        <= 4.5 * np.sqrt(expected * (1 - chance)) + 1e-6
    ).all()


def test_each_epoch_is_shuffled_and_subsampled_afresh(corpus):
    def epochs(sample):
        table = pieces(corpus, ModelOptions(epochs=2, sample=sample), 0, 2 * corpus.pieces)
        assert len(set(table["key"].to_pylist())) == len(table)
        return table["lines"][: corpus.pieces].to_pylist(), table["lines"][
            corpus.pieces :
        ].to_pylist()

    first, second = epochs(0)
    assert first != second and sorted(first) == sorted(second)
    first, second = epochs(1e-3)
    assert sorted(first) != sorted(second)


def test_the_rate_falls_in_one_line_and_a_cursor_resumes_anywhere(corpus):
    options, end = ModelOptions(epochs=3, lr=0.1, min_lr=0.02, sample=1e-3), 3 * corpus.pieces
    whole = pieces(corpus, options, 0, end)
    np.testing.assert_allclose(whole["rate"], 0.1 - 0.08 * (np.arange(end) + 0.5) / end, rtol=1e-6)
    assert all(
        pieces(corpus, options, start, end).equals(whole[start:]) for start in range(1, end, 7)
    )


def test_a_small_input_is_counted_exactly_for_a_plan(corpus, corpus_file):
    found = estimate([Location.of(corpus_file).entry()], InputOptions(min_count=1))
    assert (found.fraction, found.tokens) == (1, corpus.account.tokens_read)
    assert found.counts.tolist() == corpus.counts.tolist()


@pytest.mark.parametrize("counts", [np.random.default_rng(0).zipf(1.8, 10**6), np.full(3000, 4000)])
def test_a_sample_predicts_the_vocabulary(counts):
    seen = np.random.default_rng(1).binomial(counts, 0.02)
    scaled = scale_counts(np.sort(seen[seen > 0])[::-1], 0.02, 5)
    assert len(scaled) == pytest.approx((counts >= 5).sum(), rel=0.3)


def test_a_sample_predicts_ids_that_mostly_occur_once():
    rng, ids = np.random.default_rng(0), 10**6
    counts = 1 + np.bincount((ids ** rng.random(ids)).astype(int) - 1, minlength=ids)
    seen = rng.binomial(counts, 0.1)
    assert len(scale_counts(np.sort(seen[seen > 0])[::-1], 0.1, 1)) == pytest.approx(ids, rel=0.3)


@given(st.lists(st.sampled_from([0, 1, 5, 2**15 - 6, 2**15]), max_size=6), st.integers(0, 99))
def test_subsampling_agrees_with_plain_numpy(lengths, seed):
    rng, starts = np.random.default_rng(seed), np.cumsum([0, *lengths])
    tokens = rng.integers(6, size=starts[-1], dtype=np.int32)
    limits = Limits(np.uint32([2**29, 2**30, 2**31, 0]), words=4)
    bits = np.random.PCG64(seed).random_raw(len(tokens)).view(np.uint32)[: len(tokens)]
    stays = bits >> 1 < np.array([2**29, 2**30, 2**31, 2**31, 0, 0])[tokens]
    new_starts, kept = subsampled(tokens, starts, limits, seed)
    assert kept.tolist() == tokens[stays].tolist()
    assert new_starts.tolist() == [stays[:start].sum() for start in starts]
