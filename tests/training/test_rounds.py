"""The round loop, with its actors in this process."""

import dataclasses
import itertools
import pickle
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from helpers import MODES, bytes_of, purity, report_of, topic_lines, train_inline, write_lines
from rayvec import RayvecError
from rayvec.cluster.schedule import Schedule
from rayvec.corpus.stream import Stream
from rayvec.runtime import WorkerLostError
from rayvec.runtime.inline import Inline
from rayvec.training import checkpointing, recovery
from rayvec.training.balancing import level_tables, levelling
from rayvec_workers.kernels.cpu.train import CpuKernel
from rayvec_workers.method import loads
from rayvec_workers.shard import Shard


@pytest.mark.parametrize("trainers", [1, 2, 3, 7])
def test_every_token_is_trained_exactly_once_an_epoch(trainers, corpus_file, tmp_path, monkeypatch):
    seen, train = [], CpuKernel.train

    def spying(kernel, batch):
        seen.extend(
            tuple(line)
            for line in np.split(batch.tokens, batch.line_starts[1:-1])
            if len(line) and batch.rates.any()
        )
        return train(kernel, batch)

    monkeypatch.setattr(CpuKernel, "train", spying)
    vectors = train_inline(corpus_file, tmp_path, trainers=trainers, shards=2, epochs=3)
    lines = topic_lines()
    for epoch in range(3):
        trained = seen[epoch * len(lines) : (epoch + 1) * len(lines)]
        assert Counter(tuple(vectors.tokens[at] for at in line) for line in trained) == Counter(
            map(tuple, lines)
        )
    assert len(seen) == 3 * len(lines)
    assert [epoch["tokens_trained"] for epoch in report_of(tmp_path)["epochs"]] == [
        sum(map(len, lines))
    ] * 3


@pytest.mark.parametrize(("architecture", "loss"), MODES)
@pytest.mark.parametrize(("trainers", "backend"), [(1, "numba"), (16, "numba"), (3, "torch")])
def test_every_mode_learns(architecture, loss, trainers, backend, corpus_file, tmp_path):
    options = {"architecture": architecture, "loss": loss, "trainers": trainers, "backend": backend}
    assert purity(train_inline(corpus_file, tmp_path, **options)) > 0.98
    first, second = report_of(tmp_path)["epochs"]
    assert first["loss"] > second["loss"] > 0


@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_the_merge_passes_a_quality_test_that_the_plain_mean_fails(
    architecture, loss, tmp_path, monkeypatch
):
    lines = topic_lines(7000, words=100)  # rare words, of which a mean keeps a sixteenth
    options = {"architecture": architecture, "loss": loss, "trainers": 16}
    merged = purity(train_inline(lines, tmp_path / "merged", **options))
    monkeypatch.setattr(
        "rayvec_workers.method.merge.curvature_aware", lambda sums, _: sums.changes / 16
    )
    assert merged > 0.9 > purity(train_inline(lines, tmp_path / "mean", **options))


@pytest.mark.parametrize(("architecture", "loss"), MODES)
def test_several_trainers_of_several_threads_learn_as_those_of_one_do(
    architecture, loss, corpus_file, tmp_path
):
    options = {"architecture": architecture, "loss": loss, "trainers": 3, "shards": 2, "epochs": 3}
    train_inline(corpus_file, tmp_path / "one", **options)
    assert purity(train_inline(corpus_file, tmp_path / "four", threads=4, **options)) > 0.98
    one, four = report_of(tmp_path / "one"), report_of(tmp_path / "four")
    assert (four["trainers"], four["threads"]) == (3, 4)
    assert [epoch["pairs"] for epoch in four["epochs"]] == [it["pairs"] for it in one["epochs"]]
    assert four["epochs"][-1]["loss"] == pytest.approx(one["epochs"][-1]["loss"], rel=0.05)


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_threads_train_the_words_past_those_that_each_tallies_alone(loss, tmp_path):
    words = loads._PRIVATE_WORDS + 8000
    groups = np.random.default_rng(0).permutation(words).reshape(-1, 4)
    lines = pa.array(np.tile(groups, 2).tolist())
    options = {"loss": loss, "trainers": 2, "shards": 2, "dim": 16, "epochs": 3, "lr": 0.1}

    def learnt(threads):
        """The share of rare words that are nearer to a word of their line than to another."""
        vectors = train_inline(lines, tmp_path / str(threads), threads=threads, **options)
        rows = vectors.to_numpy() - vectors.to_numpy().mean(0)
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        word, mate = np.argsort(np.array(vectors.tokens, int))[groups[:, :2]].T
        nearer = (rows[word] * (rows[mate] - rows[np.roll(mate, 1)])).sum(1) > 0
        return nearer[word >= loads._PRIVATE_WORDS].mean()

    one, four = learnt(1), learnt(4)
    assert four > 0.6 and four == pytest.approx(one, abs=0.04)
    first, second = (report_of(tmp_path / name)["epochs"][-1] for name in "14")
    assert first["pairs"] == second["pairs"]
    assert second["loss"] < 1.01 * first["loss"]  # averaging the tree's top nodes can lower it


def test_an_untrained_models_loss_is_log_2_for_each_output(tmp_path):
    lines = [["a", "b", "c", "d"]] * 50  # a balanced tree: two nodes on every path
    train_inline(lines, tmp_path, loss="hs", lr=1e-9, window="all")
    for epoch in report_of(tmp_path)["epochs"]:
        assert (epoch["pairs"], epoch["loss"]) == (50 * 12, pytest.approx(2 * np.log(2), rel=1e-5))


@pytest.mark.parametrize("trainers", [1, 3])
def test_the_same_seed_gives_the_same_bytes(trainers, corpus_file, tmp_path):
    def run(name, **options):
        train_inline(corpus_file, tmp_path / name, trainers=trainers, sample=1e-2, **options)
        return bytes_of(tmp_path / name)

    assert run("a") == run("b", checkpoint_seconds=0) != run("c", seed=1)


def test_a_lone_trainer_without_room_for_the_model_exchanges_rows(tmp_path):
    lines = topic_lines(topics=8, words=400)
    kept = train_inline(lines, tmp_path / "a", dim=64, loss="hs").to_numpy()
    exchanged = train_inline(
        lines, tmp_path / "b", dim=64, loss="hs", trainer_memory=2**20
    ).to_numpy()
    assert report_of(tmp_path / "b")["rounds"] > 10 * report_of(tmp_path / "a")["rounds"]
    assert 0 < np.abs(kept - exchanged).max() < 0.02 * np.abs(kept).max()


def test_balancing_changes_no_score(corpus_file, tmp_path, monkeypatch):
    balanced = train_inline(corpus_file, tmp_path / "a", trainers=8)
    monkeypatch.setattr("rayvec.training.start.balance_tables", lambda actors: None)
    plain = train_inline(corpus_file, tmp_path / "b", trainers=8)
    scores = [it.to_numpy() @ it.to_numpy("output").T for it in (balanced, plain)]
    np.testing.assert_allclose(*scores, atol=1e-4)
    offset, plain_offset = (it.to_numpy().mean(0) for it in (balanced, plain))
    assert np.linalg.norm(offset) < 0.9 * np.linalg.norm(plain_offset)
    assert -balanced.to_numpy("output").mean(0) @ offset == pytest.approx(
        3 * offset @ offset, rel=1e-3
    )


def test_levelling_matches_the_moments_and_changes_no_score(corpus_file, tmp_path, monkeypatch):
    seen = []

    def lopsided_and_levelled(actors):
        def tables():
            return [actors.client.read(t, slice(0, actors.model.vocabulary_size)) for t in (0, 1)]

        factors = np.linspace(1.5, 3, actors.model.dim, dtype=np.float32)
        actors.on_shards(Shard.multiply, [np.diag(factors), np.diag(1 / factors)])
        before = tables()
        level_tables(actors)
        seen.append((before, tables()))

    monkeypatch.setattr("rayvec.training.exchange.level_tables", lopsided_and_levelled)
    train_inline(corpus_file, tmp_path / "a", trainers=8, shards=2)
    assert len(seen) == report_of(tmp_path / "a")["rounds"] // 4
    before, after = seen[-1]
    np.testing.assert_allclose(*(v @ u.T for v, u in (before, after)), atol=1e-4)
    before, after = (np.linalg.norm(v.T @ v - u.T @ u) for v, u in (before, after))
    assert after < 0.05 * before

    seen.clear()
    train_inline(corpus_file, tmp_path / "b", trainers=8, init_from=tmp_path / "a")
    assert not seen


def test_levelling_never_stretches_the_inputs():
    axes = np.repeat(np.eye(2), 50, axis=0) * 100
    of_inputs, of_outputs = levelling([axes * [4, 1], axes * [1, 4]])
    np.testing.assert_allclose(of_inputs, np.diag([0.5, 1]), atol=1e-3)
    np.testing.assert_allclose(of_outputs, np.diag([2, 1]), atol=1e-3)


@pytest.mark.slow
def test_rare_vectors_do_not_run_away_in_a_long_run_of_two_trainers(tmp_path):
    lines = topic_lines(4000, topics=10, words=200)
    corpus, longest = write_lines(tmp_path / "a.txt", lines), []
    for trainers in (1, 2):
        options = {"dim": 32, "epochs": 400, "lr": 0.1, "trainers": trainers}
        vectors = train_inline(corpus, tmp_path / str(trainers), **options)
        longest.append(max(np.linalg.norm(vectors[token]) for token in set().union(*lines)))
    assert longest[1] == pytest.approx(longest[0], rel=0.2)


def test_levelling_does_not_depend_on_the_drivers_cores():
    samples, matrices = list(np.random.default_rng(0).normal(size=(2, 3333, 300))), []
    for threads in (1, 2):
        with threadpool_limits(threads):
            matrices.append(np.stack(levelling([rows**5 for rows in samples])).tobytes())
    assert matrices[0] == matrices[1]


class Failing(Inline):
    """Kills the actor that gets the nth call of a method, after it has done the work."""

    def __init__(self, method, nth):
        super().__init__()
        self.method, self.left, self.dead = method, nth, []

    def call(self, actor, method, *arguments):
        self.left -= method == self.method
        if not any(actor is dead for dead in self.dead):
            try:
                result = super().call(actor, method, *self.get(arguments))
            except WorkerLostError as error:
                return error
            if method != self.method or self.left != 0:
                return result
            self.dead.append(actor)
        return WorkerLostError("killed")

    def get(self, futures, meanwhile=None):
        for future in futures:
            if isinstance(future, WorkerLostError):
                raise future
        return list(futures)


@pytest.mark.parametrize("checkpoint_seconds", [0, 300])
@pytest.mark.parametrize(
    ("trainers", "method", "nth"),
    [
        *[(3, method, 9) for method in ("receive", "pull", "train", "stage", "commit")],
        *[(3, method, 1) for method in ("connect", "initialise", "multiply", "stretch", "run")],
        *[(1, method, nth) for method, nth in (("train_kept", 2), ("flush", 1), ("run", 2))],
    ],
)
def test_a_death_at_any_step_changes_no_byte(
    trainers, method, nth, checkpoint_seconds, corpus_file, tmp_path
):
    options = {"trainers": trainers, "shards": 2, "checkpoint_seconds": checkpoint_seconds}
    train_inline(corpus_file, tmp_path / "calm", **options)
    train_inline(corpus_file, tmp_path / "hit", Failing(method, nth), **options)
    assert bytes_of(tmp_path / "hit") == bytes_of(tmp_path / "calm")
    calm, hit = report_of(tmp_path / "calm"), report_of(tmp_path / "hit")
    assert (hit["epochs"], hit["failures"], hit["resumed_from_round"]) == (calm["epochs"], 1, 0)


@given(
    st.integers(1, 400),
    st.integers(1, 4),
    st.lists(st.integers(1, 16), min_size=1, max_size=9),
    st.integers(9, 300),
)
def test_rounds_tile_the_run_within_their_limits(pieces, epochs, weights, longest):
    schedule = Schedule(pieces, epochs, tuple(weights), longest)
    shares = [share for it in schedule.rounds() for share in schedule.shares(it.start)]
    assert [cursor for share in shares for cursor in share] == list(range(pieces * epochs))
    for it in schedule.rounds():
        assert 0 < len(it) <= longest and it.start // pieces == (it.stop - 1) // pieces


def test_frequent_failures_do_not_put_checkpoints_off(corpus_file, tmp_path, monkeypatch):
    class Churning(Failing):
        now, saves = 0.0, 0

        def call(self, actor, method, *arguments, **options):
            self.now += 100 * (method == "commit")
            self.saves += method == "copy_rows"
            self.left = self.left or 6 * (
                method == "train"
            )  # a trainer dies after every second round
            return super().call(actor, method, *arguments, **options)

    runtime = Churning("train", 6)
    clock = SimpleNamespace(monotonic=lambda: runtime.now, sleep=id)
    for module in (recovery, checkpointing):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(recovery.Recovery, "total_seconds", 1.0)
    train_inline(corpus_file, tmp_path, runtime, trainers=2, epochs=9, checkpoint_seconds=300)
    report = report_of(tmp_path)
    assert report["failures"] > 3 and runtime.saves == (report["rounds"] - 1) // 3


@pytest.mark.parametrize(
    ("is_local", "cost", "interval"), [(False, 0.1, 20), (False, 1, 50), (True, 1, 300)]
)
def test_checkpoints_are_as_frequent_as_is_cheap(
    is_local, cost, interval, corpus_file, tmp_path, monkeypatch
):
    class Timed(Inline):
        now, copies = 0.0, []

        def call(self, actor, method, *arguments):
            self.now += {"train_kept": 7, "copy_rows": cost}.get(method, 0)
            self.copies += [self.now] * (method == "copy_rows")
            return super().call(actor, method, *arguments)

    (runtime := Timed()).is_local = is_local
    monkeypatch.setattr(checkpointing, "time", SimpleNamespace(monotonic=lambda: runtime.now))
    train_inline(topic_lines(50), tmp_path, runtime, epochs=100)
    gaps = np.diff(runtime.copies) - cost
    assert len(gaps) and (interval <= gaps).all() and (gaps < interval + 8).all()


def test_rounds_are_longer_on_a_large_corpus_and_one_trainer_opens_it():
    small, large = (Schedule(pieces, 5, (16,) * 32, 10**7) for pieces in (8000, 5 * 10**6))
    assert (small.stop(2000), large.stop(100_000)) == (2200, 130_000)
    first, *others = large.shares(0)
    assert len(first) == 16 * 1500 and not any(others) and all(large.shares(first.stop))
    assert small.opening == small.end // 32
    assert len(list(Schedule(25, 5, (1,) * 64, 99).rounds())) > 25  # enough merges to learn in
    assert large.shares(100)[0] == range(100, first.stop)  # resumed from another plan


def test_the_number_of_shards_changes_no_more_than_the_last_bits(corpus_file, tmp_path):
    one, three = (
        train_inline(corpus_file, tmp_path / f"{n}", trainers=3, shards=n, epochs=1).to_numpy()
        for n in (1, 3)
    )
    np.testing.assert_allclose(one, three, atol=1e-3)


def test_a_round_counts_when_the_next_ones_input_fails(corpus_file, tmp_path, monkeypatch):
    take, calls = Stream.take, itertools.count(1)

    def failing(stream, ranges):
        if next(calls) == 5:
            raise RayvecError("The input is gone.")
        return take(stream, ranges)

    train_inline(corpus_file, tmp_path / "calm", trainers=2)
    monkeypatch.setattr(Stream, "take", failing)
    with pytest.raises(RayvecError, match="gone"):
        train_inline(corpus_file, tmp_path / "hit", trainers=2)
    train_inline(corpus_file, tmp_path / "hit", trainers=2)
    assert report_of(tmp_path / "hit")["resumed_from_round"] == 2
    assert bytes_of(tmp_path / "hit") == bytes_of(tmp_path / "calm")


def test_the_reported_bytes_are_those_of_the_calls(tmp_path):
    class Counting(Inline):
        sent = 0

        def call(self, actor, method, *arguments):
            result = super().call(actor, method, *arguments)
            is_measuring = method == "pull" and arguments[0] < 0  # the last loss, after training
            if method in ("pull", "stage", "commit", "train") and not is_measuring:
                self.sent += len(pickle.dumps((arguments, result), 5))
            return result

    lines = topic_lines(topics=8, words=400)
    train_inline(lines, tmp_path, runtime := Counting(), trainers=3, shards=2, dim=40)
    report = report_of(tmp_path)
    assert report["pulled_bytes"] + report["pushed_bytes"] == pytest.approx(runtime.sent, rel=0.02)


class Growing(Failing):
    """Two more nodes join after the first round."""

    is_local, joined = False, 1

    def nodes(self):
        return [dataclasses.replace(self.node, id=f"{n}") for n in range(self.joined)]

    def call(self, actor, method, *arguments):
        self.joined = 3 if method in ("train", "train_kept") else self.joined
        return super().call(actor, method, *arguments)


@pytest.mark.parametrize("trainers", [None, 3])
def test_shards_grow_with_the_nodes_and_a_death_meanwhile_loses_nothing(
    trainers, corpus_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("rayvec.cluster.actors.SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("rayvec.cluster.plan.PIECES_FOR_A_TRAINER", 1)
    options = {"trainers": trainers, "epochs": 3}
    assert purity(train_inline(corpus_file, tmp_path / "a", Growing("none", 1), **options)) > 0.98
    train_inline(corpus_file, tmp_path / "b", Growing("take_over", 2), **options)
    calm, hit = report_of(tmp_path / "a"), report_of(tmp_path / "b")
    assert (calm["shards"], hit["shards"], hit["failures"]) == (3, 3, 1)
    assert "doing the round again" in capsys.readouterr().err
    assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b")


@pytest.mark.parametrize("stays", [True, False])
def test_rounds_go_on_while_a_new_node_starts_its_actors(stays, corpus_file, tmp_path, monkeypatch):
    events, running = [], []

    class Slow(Growing):
        def start(self, make, place, *arguments, **options):
            events.append(f"{make.__name__} on {place.node}")
            running.append(super().start(make, place, *arguments, **options))
            return running[-1]

        def stop(self, actor):
            running.remove(actor)

        def nodes(self):
            return super().nodes()[: 3 if stays or events.count("wait") < 3 else 1]

        def call(self, actor, method, *arguments):
            events.append(method)
            return super().call(actor, method, *arguments)

        def have_ended(self, futures):
            events.append("wait")
            return events.count("wait") > 3

    monkeypatch.setattr("rayvec.cluster.actors.SECONDS_BETWEEN_LOOKS", 0)
    monkeypatch.setattr("rayvec.cluster.plan.PIECES_FOR_A_TRAINER", 1)
    train_inline(corpus_file, tmp_path, Slow("none", 1), trainers=3, epochs=3)
    meanwhile = events[events.index("Trainer on 2") :]
    meanwhile = meanwhile[: meanwhile.index("take_over") if stays else None]
    assert meanwhile.count("commit") >= 3 and not running
    assert events.count("Trainer on 2") == events.count("Shard on 2") == 1
    report = report_of(tmp_path)
    assert (report["shards"], report["failures"]) == (3 if stays else 1, 0)
