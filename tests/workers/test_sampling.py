"""The Huffman tree, the noise, the windows and the generator."""

import heapq

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayvec_workers.method.examples import Examples, Objective, draw_examples
from rayvec_workers.method.generator import draw, initial_rows
from rayvec_workers.method.huffman import code_lengths, huffman_tree, leaf_ranges
from rayvec_workers.method.noise import alias_table
from reference import Case, make_model, path_of, splitmix

counts = st.lists(st.integers(1, 50) | st.integers(1, 2**50), min_size=2, max_size=60).map(
    lambda values: np.array(sorted(values, reverse=True))
)


@given(counts)
def test_code_lengths_are_optimal(counts):
    heap, optimal = sorted(counts.tolist()), 0
    while len(heap) > 1:
        optimal += (merged := heapq.heappop(heap) + heapq.heappop(heap))
        heapq.heappush(heap, merged)
    lengths = code_lengths(huffman_tree(counts)).tolist()
    assert (
        sum(count * length for count, length in zip(counts.tolist(), lengths, strict=True))
        == optimal
    )


@given(counts)
def test_hierarchical_probabilities_sum_to_one(counts):
    tree, scores = huffman_tree(counts), np.random.default_rng(0).normal(0, 3, len(counts) - 1)
    chances = [
        np.prod([1 / (1 + np.exp(-sign * scores[node])) for node, sign in path_of(word, tree)])
        for word in range(len(counts))
    ]
    assert sum(chances) == pytest.approx(1)


@given(counts)
def test_a_nodes_range_holds_the_words_below_it(counts):
    tree, inner = huffman_tree(counts), len(counts) - 1
    first, stop = leaf_ranges(tree)
    for word in range(len(counts)):
        above = np.flatnonzero(
            (first[:inner] <= first[inner + word]) & (first[inner + word] < stop[:inner])
        )
        assert set(above) == {node for node, _ in path_of(word, tree)}


@given(counts, st.sampled_from([0.75, 0.0, 1.0, -0.5]))
def test_alias_table_holds_the_noise_distribution(counts, exponent):
    table = alias_table(counts, exponent)
    stay = (table >> np.uint64(32)) / 2**32
    mass = stay + np.bincount((table & np.uint64(2**32 - 1)).astype(int), 1 - stay, len(counts))
    weights = counts.astype(float) ** exponent
    np.testing.assert_allclose(mass / len(counts), weights / weights.sum(), atol=1e-8)


def test_drawn_negatives_and_windows_match_their_formulas():
    size, target = 100_000, 3
    case = Case(make_model(20, negative=4, window=5), [[[target] * size]])
    objective, batch = Objective.of(case.model, case.counts), case.batch()
    drawn = Examples.room_for(batch, objective)
    draw_examples(batch, 0, objective, drawn)
    own = drawn.negatives[np.arange(size) % 64 < 16]
    seen = np.bincount(own.ravel(), minlength=20)
    expected = own.size * case.counts**0.75 / (case.counts**0.75).sum()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected)).all()
    reaches = np.bincount((np.arange(size) - drawn.left)[5:])
    assert reaches[0] == 0 and len(reaches) == 6
    assert (np.abs(reaches[1:] - size / 5) < 4 * np.sqrt(size / 5)).all()


def test_generator_is_splitmix64():
    assert draw(0, np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    assert draw(2**64 - 1, np.array([2**40])).tolist() == [splitmix(2**64 - 1, 2**40)]


def test_initial_rows_depend_on_seed_and_id_alone():
    ids = np.array([0, 5, 2**31 - 1], np.int32)
    rows = initial_rows(1, ids, 301)
    assert (rows[1:] == initial_rows(1, ids[1:], 301)).all()
    assert len(np.unique(np.vstack([rows, initial_rows(2, ids, 301)]), axis=0)) == 6
