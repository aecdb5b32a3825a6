"""Finding the rows that a batch touches, their loads, and the requests for them."""

import dataclasses
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from helpers import MODES
from rayvec.runtime.inline import Inline
from rayvec_workers.kernels import Backend
from rayvec_workers.layout import Layout
from rayvec_workers.method import sampling
from rayvec_workers.method.loads import _PRIVATE_WORDS, Loads
from rayvec_workers.method.requests import by_shard
from rayvec_workers.method.stiffness import PackedStiffness, drawn_by_load, triangle
from rayvec_workers.records import Bits, Touched, Vocabulary
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.threads import Threads
from rayvec_workers.trainer import Trainer
from reference import Case, awkward_cases, make_model, widened

CASES = {
    f"{a} {o}: {name}": case for a, o in MODES for name, case in awkward_cases(a, o, 40).items()
}


def counted(case):
    """Each row's load, by going through every pair update."""
    loads, rates = [[0.0] * case.model.rows(table) for table in (0, 1)], case.rates.tolist()
    for piece, words, rows, weights in case.terms():
        for row, weight in zip(rows, weights, strict=True):
            loads[1][row] += rates[piece] * abs(weight)
        for word in words:
            loads[0][word] += rates[piece] * sum(map(abs, weights))
    return list(map(np.array, loads))


def found(case, threads=1, loads=None):
    loads = loads or Loads(case.objective, case.model.vocabulary_size, Threads(threads))
    tables = [np.zeros(case.model.rows(table)) for table in (0, 1)]
    for table, touched in zip(tables, loads.of(case.batch()), strict=True):
        assert (np.diff(touched.ids) > 0).all() and (touched.loads > 0).all()
        table[touched.ids] = touched.loads
    return tables


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_rows_are_exactly_those_that_training_touches(name, threads, monkeypatch):
    monkeypatch.setattr(sampling, "SURE_DRAWS", np.inf)
    for got, wanted in zip(found(CASES[name], threads), counted(CASES[name]), strict=True):
        if (
            name == "skipgram ns: one-token lines among others"
        ):  # its few blocks skip some negatives
            got = np.where(wanted > 0, got, 0)
        assert ((got > 0) == (wanted > 0)).all()


@pytest.mark.parametrize("context", ["both", "before"])
@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_loads_count_every_pair_update_where_nothing_is_left_to_chance(architecture, loss, context):
    model = make_model(2**12, 2, architecture, loss, fixed_window=True, window=3, context=context)
    rng = np.random.default_rng(0)
    pieces = [[rng.integers(3000, 3100, n).tolist() for n in (1, 2, 5, 90)] for _ in range(3)]
    case = Case(model, pieces)
    # Paths of one length, and negatives that are never the target.
    counts = np.where((np.arange(2**12) < 50) | (loss == "hs"), 10**12, 1)
    case.objective = type(case.objective).of(model, counts)
    for got, wanted in zip(found(case, 2), counted(case), strict=True):
        if case.objective.in_blocks:  # a ring's negatives are taken to share its load equally
            np.testing.assert_allclose(got[:50], wanted[:50], rtol=0.35)
            got, wanted = (np.append(it[:50].sum(), it[50:]) for it in (got, wanted))
        np.testing.assert_allclose(got, wanted, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_loads_are_the_mean_over_the_windows_that_may_be_drawn(architecture, loss):
    model = make_model(2**12, 2, architecture=architecture, loss=loss, window=4, negative=2)
    case = Case(model, [[[100], [101, 102], list(range(103, 112))]] * 1500)
    counts = np.where((np.arange(2**12) < 4) | (loss == "hs"), 10**12, 1)
    case.objective = type(case.objective).of(model, counts)
    for got, wanted in zip(found(case), counted(case), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0.05)


@pytest.mark.parametrize(("architecture", "threads"), [("skipgram", 3), ("cbow", 1)])
def test_a_long_batch_takes_all_output_rows_with_their_expected_loads(architecture, threads):
    model = make_model(9000, 2, architecture=architecture, fixed_window=True, window=2, negative=8)
    rng, counts = np.random.default_rng(0), np.repeat([50, 10, 5], 3000)
    long, short = (Case(model, rng.integers(0, 9000, (n, 4, 250)).tolist()) for n in (100, 2))
    long.objective = short.objective = type(long.objective).of(model, counts)
    loads = Loads(long.objective, 9000, Threads(threads))
    got, wanted = found(long, loads=loads), counted(long)
    assert got[1].all() and not wanted[1].min() > got[1].min()  # draws vary more than their mean
    np.testing.assert_allclose(got[0], wanted[0], rtol=0.02)
    np.testing.assert_allclose(*(it[1].reshape(3, -1).sum(1) for it in (got, wanted)), rtol=0.02)
    assert ((found(short, loads=loads)[1] > 0) == (counted(short)[1] > 0)).all()


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_threads_miss_no_row_past_those_that_each_tallies_alone(loss):
    words = _PRIVATE_WORDS + 15_000
    ids = np.random.default_rng(0).integers(_PRIVATE_WORDS - 15_000, words, (400, 1, 50))
    case = Case(make_model(words, 2, loss=loss), ids.tolist())
    loads = Loads(case.objective, words, Threads(4))
    for _ in range(2):  # a batch leaves nothing behind
        for exact, alone, shared in zip(
            counted(case), found(case), found(case, 4, loads), strict=True
        ):
            assert ((shared > 0) == (exact > 0)).all() and (shared <= alone * (1 + 1e-4)).all()
            assert shared.sum() == pytest.approx(alone.sum(), rel=0.01)


@pytest.mark.parametrize(("shards", "threads", "count"), [(1, 1, 0), (40, 1, 30), (7, 4, 20_000)])
def test_each_row_is_asked_of_its_shard_once_with_its_load(shards, threads, count):
    rng = np.random.default_rng(0)
    ids = np.sort(rng.choice(50_000, count, replace=False)).astype(np.int32)
    loads, frozen = np.float32(10 ** rng.uniform(-30, 9, 50_000)), rng.random(50_000) < 0.2
    asked = []
    for shard, indexes, sent in by_shard(
        Touched(ids, loads[ids]), frozen, shards, Threads(threads)
    ):
        asked += list(its := indexes * shards + shard)
        assert (np.diff(its) > 0).all() and (frozen[its] == (sent is None)).all()
        if sent is not None:
            np.testing.assert_allclose(widened(sent), loads[its], rtol=2**-7)
    assert sorted(asked) == ids.tolist()


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_a_round_allocates_nothing_as_long_as_the_vocabulary(loss):
    words = 5_000_000
    model = dataclasses.replace(make_model(words, 2), loss=loss)
    trainer = Trainer(model, Vocabulary(np.ones(words, np.int64)), 1, Backend())
    (shard := Shard(model, Layout(1), 0)).initialise()
    trainer.connect(ShardClient(model, Layout(1), Inline().caller([shard])))

    def one_round(tokens):
        lines = pa.array([[tokens]], pa.list_(pa.list_(pa.int32())))
        block = pa.table({"lines": lines, "key": np.uint64([1]), "rate": np.float32([0.1])})
        trainer.follow(lambda rows: SimpleNamespace(take=lambda _: rows, close=list), block)
        trainer.receive(0, Bits(6, 4), range(1))
        trainer.train(0, 64)
        shard.commit(shard.round, [0], [PackedStiffness(triangle(np.eye(2)))] * 2)

    one_round([5, 4_000_000, 17])
    tracemalloc.start()
    try:
        one_round([words - 1, 3_000_000])
        assert tracemalloc.get_traced_memory()[1] < words / 2
    finally:
        tracemalloc.stop()
    assert shard.tables[1].any() and np.count_nonzero(trainer.transfer._slots[0]) == 1


@pytest.mark.parametrize("rows", [5, 3000, 100_003])
def test_rows_are_drawn_at_even_steps_through_their_load(rows):
    loads = np.random.default_rng(rows).integers(1, 50, rows).astype(np.float32)
    loads[[0, -1]] = loads.sum() // 20
    by_unit = np.repeat(ids := 3 * np.arange(rows), loads.astype(int))
    steps = (np.arange(64) + 0.5) * len(by_unit) / 64
    expected = by_unit[np.ceil(steps).astype(int) - 1]
    assert drawn_by_load(Touched(ids, loads), 64).tolist() == expected.tolist()
