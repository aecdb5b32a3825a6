"""The merge rule, stage and commit, and saved rows."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from rayvec.runtime.inline import Inline
from rayvec_workers.errors import DamagedCheckpointError, DivergedError
from rayvec_workers.layout import Layout
from rayvec_workers.method.merge import Sums, curvature_aware
from rayvec_workers.method.stiffness import (
    PackedStiffness,
    Stiffness,
    sample_moment,
    square,
    triangle,
)
from rayvec_workers.records import Bits, LocalTable, Touched, Wanted
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import ShardClient
from rayvec_workers.storage.location import Location
from reference import make_model, pushed

rng = np.random.default_rng(0)


def random_stiffness(dim):
    rows = rng.normal(size=(500, dim)) * np.geomspace(1e-3, 3, dim)
    return Stiffness.of(rows.T @ rows / 500)


def test_merge_rule_matches_its_formula():
    stiffness, changes = random_stiffness(7), rng.normal(size=(200, 7)).astype(np.float32)
    loads = (
        rng.random((200, 5)) * 10.0 ** rng.integers(-4, 6, (200, 1)) * (rng.random((200, 5)) < 0.6)
    )
    loads[:, 0] += 1e-6
    total, c = loads.sum(1)[:, None], (loads.sum(1) ** 2 / (loads**2).sum(1))[:, None]
    x = total * (stiffness.values.astype(float) + 0.3 * total / 1e6)
    factors = np.expm1(-x) / (c * np.expm1(-x / c))
    expected = (changes @ stiffness.directions * factors) @ stiffness.directions.T
    stiffness = dataclasses.replace(stiffness, feedback=0.3 / 1e6)
    merged = curvature_aware(Sums(changes.copy(), loads.sum(1), (loads**2).sum(1)), stiffness)
    np.testing.assert_allclose(merged, expected, atol=3e-3)


def test_merged_trainers_go_as_far_as_one_would_on_a_quadratic():
    stiffness, start, load, trainers = random_stiffness(6), rng.normal(size=(1, 6)), 40.0, 16
    q, values = stiffness.directions, stiffness.values

    def change(load):
        return (start @ q * np.expm1(-load * values)) @ q.T

    summed = (trainers * change(load / trainers)).astype(np.float32)
    sums = Sums(summed.copy(), np.array([load]), np.array([load**2 / trainers]))
    np.testing.assert_allclose(curvature_aware(sums, stiffness), change(load), atol=2e-3)
    assert np.abs(summed - change(load)).max() > 1


def test_moment_is_weighted_by_load():
    rows = np.array([[1, 0], [0, 2], [9, 9]], np.float32)
    table = LocalTable(rows, np.array([0, 2, 0, 1, 0, 0]))
    moment = sample_moment(table, Touched(np.array([0, 1, 3]), np.array([3.0, 0, 1.0])), 2, 400)
    np.testing.assert_allclose(square(moment.mean), [[0.75, 0], [0, 1]])
    assert moment.load == 4


def shards_of(model, count):
    shards = [Shard(model, Layout(count), index) for index in range(count)]
    client(shards).each(Shard.initialise, [()] * count)
    return shards


def client(shards):
    return ShardClient(shards[0].model, shards[0].layout, Inline().caller(shards))


def whole(shards, table):
    return client(shards).read(table, slice(0, shards[0].model.rows(table)))


def push_to(shard, ticket, table, indexes, loads, changes):
    """Pulls and stages. Returns the changes as they are after rounding."""
    halves = (np.float32(loads).view(np.uint32) >> 16).astype(np.uint16)
    group = Wanted(table, Bits(6, (4, 8)[ticket % 2]), ticket, np.int32(indexes), halves)
    shard.pull(ticket, [group])
    packed, rounded = pushed(group, changes, shard.layout.shards, shard.index)
    shard.stage(ticket, [packed])
    return rounded


def test_staging_changes_nothing_and_a_redone_round_counts_once():
    (shard,) = shards = shards_of(make_model(4, 2), 1)
    before = whole(shards, 0)
    shard.seal(0, 7)
    push_to(shard, 1, 0, [1, 2], [1, 1], np.ones((2, 2)))
    change = push_to(shard, 2, 0, [2], [1], np.ones((1, 2)))
    shard.stage(0, [np.zeros((1, 3), np.uint8)])  # a dead trainer's, which comes late
    assert (whole(shards, 0) == before).all()
    shard.commit(7, [2], [PackedStiffness(triangle(np.eye(2)))] * 2)
    before[2] += change[0]
    np.testing.assert_allclose(whole(shards, 0), before, atol=1e-6)
    with pytest.raises(RuntimeError, match="has not staged round 7"):
        shard.commit(7, [2], [PackedStiffness(triangle(np.eye(2)))] * 2)


@pytest.mark.parametrize(("trainers", "threads", "rows"), [(1, 1, 5), (3, 1, 9000), (9, 4, 4000)])
def test_a_shard_merges_any_pushes_by_the_formula(trainers, threads, rows):
    shard = Shard(make_model(30_001, 5), Layout(3), 1, threads)
    shard.initialise()
    q, values = (stiffness := random_stiffness(5)).directions, stiffness.values.astype(float)
    for number in range(2):  # the second finds the scratch space used
        before, sums = shard.tables[1].copy(), np.zeros(shard.tables[1].shape)
        loads = np.zeros((len(sums), trainers))
        for k in range(trainers):
            at = np.sort(rng.choice(len(sums), rows, replace=False))
            loads[at, k] = 2.0 ** rng.integers(-8, 7, rows) * rng.integers(8, 16, rows)
            sums[at] += push_to(shard, k, 1, at, loads[at, k], rng.normal(size=(rows, 5)))
        shard.commit(number, range(trainers), [PackedStiffness(triangle(q * values @ q.T))] * 2)
        touched = loads.any(1)
        total, squares = ((loads[touched] ** n).sum(1, keepdims=True) for n in (1, 2))
        x, c = total * values, total**2 / squares
        expected = (sums[touched] @ q * np.expm1(-x) / (c * np.expm1(-x / c))) @ q.T
        np.testing.assert_allclose((shard.tables[1] - before)[touched], expected, atol=6e-3)
        assert (shard.tables[1] == before)[~touched].all()


def test_a_push_of_the_wrong_size_is_refused():
    (shard,) = shards_of(make_model(4, 2), 1)
    push_to(shard, 0, 0, [1, 2], [1, 1], np.ones((2, 2)))
    shard.stage(0, [np.zeros((1, 3), np.uint8)])
    with pytest.raises(RuntimeError, match="does not match"):
        shard.commit(0, [0], [PackedStiffness(triangle(np.eye(2)))] * 2)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (4, 6), (30, 2)])
def test_new_shards_take_over_the_rows(before, after):
    old = shards_of(model := make_model(23, 5, loss="hs"), before)
    client(old).write(1, slice(0, 22), rng.normal(size=(22, 5)))
    new = [Shard(model, Layout(after), index) for index in range(after)]
    client(new).each(Shard.take_over, [(client(old), 4)] * after)
    assert all((whole(old, table) == whole(new, table)).all() for table in (0, 1))
    assert {shard.round for shard in new} == {4}


@pytest.mark.parametrize("count", [1, 3, 20])
def test_rows_are_the_same_on_any_number_of_shards(count):
    model = make_model(11, 3, loss="hs")
    shards, expected = shards_of(model, count), whole(shards_of(model, 2), 0)
    expected[4:9], expected[[10, 0]] = rng.normal(size=(5, 3)), rng.normal(size=(2, 3))
    client(shards).write(0, slice(4, 9), expected[4:9])
    client(shards).write(0, np.array([10, 0]), expected[[10, 0]])
    assert (whole(shards, 0) == expected).all()
    assert (client(shards).read(0, np.array([7, 1, 7])) == expected[[7, 1, 7]]).all()


@pytest.mark.parametrize(("before", "after"), [(1, 3), (4, 6), (3, 1), (30, 2)])
def test_saved_rows_load_on_another_number_of_shards(tmp_path, before, after):
    model, folder = make_model(23, 5, loss="hs"), Location.of(tmp_path)
    old, new = shards_of(model, before), shards_of(make_model(23, 5, loss="hs", seed=1), after)
    client(old).write(1, slice(0, 22), rng.normal(size=(22, 5)))
    client(old).each(Shard.seal, [(0, 4)] * before)
    saved = [file for shard in old for file in shard.save(folder, 4)]
    client(new).each(Shard.restore, [(folder, saved, 4)] * after)
    assert all((whole(old, table) == whole(new, table)).all() for table in (0, 1))


@pytest.mark.parametrize("damage", [lambda data: data[:-4], lambda data: b"\1" + data[1:]])
def test_damaged_rows_are_detected(tmp_path, damage):
    (shard,) = shards_of(make_model(9, 2), 1)
    saved = shard.save(Location.of(tmp_path), 0)
    path = tmp_path / saved[1].name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedCheckpointError, match=path.name):
        shard.restore(Location.of(tmp_path), saved, 0)


def test_a_nan_is_never_saved(tmp_path):
    (shard,) = shards_of(make_model(9, 2), 1)
    shard.tables[0][8, 1] = np.nan
    with pytest.raises(DivergedError):
        shard.save(Location.of(tmp_path), 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("rayvec_workers.trainer, rayvec_workers.kernels.cpu.train", "ray rayvec torch"),
        ("rayvec_workers.shard", "ray rayvec torch numba"),
        ("rayvec.training.rounds, rayvec.corpus.prepare", "ray torch numba pydantic rich yaml"),
        ("rayvec.cli.main", "ray numba pyarrow numpy"),
        ("rayvec.cli.queries", "ray numba torch"),
        ("rayvec.vectors.model", "ray numba torch pydantic scipy"),
    ],
)
def test_processes_import_nothing_heavy_that_they_do_not_use(module, absent):
    script = f"import sys, {module}; print(*[m for m in {absent.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_a_shard_is_saved_only_as_the_round_that_it_holds(tmp_path):
    shard, folder = Shard(make_model(9, 2), Layout(1), 0), Location.of(tmp_path)
    for method, arguments in [("save", (folder, 3)), ("seal", (0, 3))]:
        with pytest.raises(RuntimeError, match="holds no rows"):
            getattr(shard, method)(*arguments)
    shard.initialise()
    with pytest.raises(RuntimeError, match="after round 0, not those after round 3"):
        shard.save(folder, 3)
    shard.write(0, np.array([1]), np.ones((1, 2)))
    with pytest.raises(RuntimeError, match="half changed"):
        shard.save(folder, 0)
    assert not list(tmp_path.iterdir())
    shard.seal(0, 3)
    assert len(shard.save(folder, 3)) == 2
