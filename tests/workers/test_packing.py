"""Rows in 4, 6 and 8 bits."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayvec_workers.compiled import readonly
from rayvec_workers.method.packing import Coding, pack_changes, pack_rows, unpack_rows
from rayvec_workers.records import Bits, Wanted
from reference import pushed, unpacked


def pulled(table, group, shards=1, shard=0):
    """The packed rows, and what a trainer makes of them in rows with padding."""
    count, dim = len(group.indexes), table.shape[1]
    coding = Coding.of(dim, shards, shard)
    described = (coding, group.key, group.bits, readonly(group.indexes))
    packed, rows = coding.room_for(count, group.bits.pull), np.full((count, dim + 3), 7, np.float32)
    pack_rows(*described, np.float32(table), packed)
    unpack_rows(*described, readonly(packed), rows)
    assert (rows[:, dim:] == 7).all()
    return packed, rows


def everything(count, bits, key=0):
    return Wanted(0, Bits(bits, bits), key, np.arange(count, dtype=np.int32), None)


@given(st.integers(1, 70), st.sampled_from([4, 6, 8]), st.integers(0, 2**63 - 1))
def test_rows_come_back_within_half_a_step(dim, bits, key):
    rng = np.random.default_rng(key)
    table = np.float32(rng.normal(size=(40, dim)) * 10.0 ** rng.integers(-20, 20, (40, 1)))
    table[7] = 0
    group = Wanted(0, Bits(bits, bits), key, np.arange(1, 40, 2, dtype=np.int32), None)
    packed, rows = pulled(table, group, 5, 3)
    assert 0 <= packed.shape[1] - (2 + dim * bits / 8) < 3
    peaks = np.abs(table[1::2]).max(1, keepdims=True)
    assert (np.abs(rows[:, :dim] - unpacked(packed, group, dim, 5, 3)) <= 1e-5 * peaks).all()
    assert (np.abs(rows[:, :dim] - table[1::2]) <= 1.01 * peaks / (2**bits - 1)).all()
    _, changes = pushed(group, table[1::2], 5, 3)
    assert (np.abs(changes - table[1::2]) <= 1.01 * peaks / (2**bits - 1)).all()


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_the_rounding_of_a_pull_is_no_change(bits):
    group, coding = everything(50, bits), Coding.of(9, 1, 0)
    packed, rows = pulled(np.random.default_rng(0).normal(size=(50, 9)), group)
    push = coding.room_for(50, bits)
    pack_changes(coding, 0, group.bits, readonly(group.indexes), readonly(packed), rows, push)
    assert not unpacked(push, group, 9, is_push=True).any()


def test_rounding_has_no_bias_even_far_below_a_step():
    changes = np.tile([1, 0.01, -0.003, 0.5, 0], (20_000, 1))
    first, second = (pushed(everything(20_000, 4, key), changes)[1] - changes for key in (1, 2))
    assert np.abs(first.mean(0)).max() < 2e-3
    np.testing.assert_allclose(first.std(0), 1 / 7.5 / 12**0.5, rtol=0.05)
    assert (
        abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
    )  # so trainers' errors cancel


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, np.uint32(2**32 - 1).view(np.float32)])
def test_a_row_that_has_diverged_still_shows_it(bad):
    table = np.ones((2, 5), np.float32)
    table[1, 4] = bad
    with np.errstate(invalid="ignore"):
        for rows in (pulled(table, everything(2, 8))[1], pushed(everything(2, 4), table)[1]):
            assert np.isfinite(rows).all(1).tolist() == [True, False]


@given(st.sets(st.integers(0, 300) | st.integers(0, 2**31 - 1), max_size=50))
def test_any_indexes_travel_whole(indexes):
    sent = Wanted(1, Bits(6, 4), 5, np.array(sorted(indexes), np.int32), None)
    came = pickle.loads(pickle.dumps(sent))
    assert (came.indexes.tolist(), came.indexes.dtype) == (sorted(indexes), np.int32)
    assert (came.table, came.bits, came.key, came.loads) == (1, (6, 4), 5, None)


@pytest.mark.parametrize("bits", [Bits(8, 8), Bits(6, 6), Bits(6, 4), Bits(4, 4)])
@pytest.mark.parametrize("dim", [1, 7, 100])
def test_a_device_unpacks_and_packs_as_the_host_does(dim, bits, monkeypatch):
    import torch

    from rayvec_workers.kernels.gpu import packing

    monkeypatch.setattr(packing, "blocks", lambda count, *_: [slice(20), slice(20, count)])
    rng, coding, key = np.random.default_rng(dim), Coding.of(dim, 3, 2), 2**63 - 5
    indexes = readonly(np.sort(rng.choice(900, 50, replace=False)).astype(np.int32))
    table = (rng.normal(size=(900, dim)) * 10.0 ** rng.integers(-9, 3, (900, 1))).astype(np.float32)
    table[indexes[0]] = 0
    pack_rows(coding, key, bits, indexes, table, pulled := coding.room_for(50, bits.pull))
    described = coding, key, bits, indexes, readonly(pulled)
    device = packing.DevicePacker(torch.device("cpu"))
    unpack_rows(*described, expected := np.zeros((50, dim + 3), np.float32))
    device.unpack(*described, rows := torch.zeros(50, dim + 3))
    peaks = np.abs(expected).max(axis=1, keepdims=True)
    assert (np.abs(rows.numpy() - expected) <= 1e-6 * peaks).all() and not rows[:, dim:].any()

    expected[:, :dim] += (rng.normal(size=(50, dim)) * peaks).astype(np.float32)
    expected[1, 0] = np.nan
    pack_changes(*described, expected, on_host := coding.room_for(50, bits.push))
    device.pack(*described, torch.tensor(expected), push := np.empty_like(on_host))
    assert (push[:, :2] == on_host[:, :2]).all()  # the peaks, which also show the NaN
    assert (np.delete(push != on_host, 1, axis=0)).sum() <= 1  # a value may lie on a step's edge
