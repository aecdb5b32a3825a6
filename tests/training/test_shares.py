"""Shares that fit each node's speed, and runs that repeat from their record of them."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chaos import Chaos
from helpers import bytes_of, report_of, train_inline
from rayvec import RayvecError
from rayvec.cluster.needs import Workload
from rayvec.cluster.plan import make_plan
from rayvec.options.sections import ClusterOptions, ModelOptions
from rayvec.options.shares import parse_shares, with_shares
from rayvec.runtime import Node
from rayvec_workers.records import RoundReport

TWO = {"trainers": 2, "threads": None, "epochs": 9, "dim": 4, "checkpoint_seconds": 0}


class Uneven(Chaos):
    """The second node reports `slowness(round)` times the first one's time for a token."""

    def __init__(self, slowness, *arguments, **options):
        super().__init__(*arguments, **options)
        self.slowness = slowness

    def call(self, actor, method, *arguments):
        result = super().call(actor, method, *arguments)
        if not isinstance(result, RoundReport):
            return result
        factor = self.slowness(self.steps.count("commit") // 2)
        seconds = result.tally.tokens / 1000 * (1 if self.living[actor] == "node-00" else factor)
        tally = dataclasses.replace(result.tally, compute_seconds=seconds)
        return dataclasses.replace(result, tally=tally)


def weights_of(folder):
    return list(parse_shares(report_of(folder)["shares"]).values())


def test_a_slow_node_gets_less_until_it_is_fast_again(corpus_file, tmp_path):
    train_inline(corpus_file, tmp_path, Uneven(lambda done: 2 if done < 6 else 1), **TWO)
    first, slow, *_, last = weights_of(tmp_path)
    assert (first, slow) == ((1, 1), (100, 50)) and last[1] > 80


@pytest.mark.parametrize(
    ("slowness", "nodes", "options"),
    [(1.1, 2, {}), (2, 2, {"threads": 1}), (2, 2, {"shares": "equal"}), (2, 1, {})],
)
def test_shares_stay_equal(slowness, nodes, options, corpus_file, tmp_path):
    train_inline(corpus_file, tmp_path, Uneven(lambda _: slowness, nodes=nodes), **TWO | options)
    assert weights_of(tmp_path) == [(1, 1)]


@pytest.mark.parametrize("strike", [None, "trainer", "shard", "SIGTERM"])
def test_a_run_repeats_to_the_byte_from_its_record(strike, corpus_file, tmp_path):
    plan = [*[("after commit", None), ("train", None)] * 5, ("train", strike)]
    runtime = Uneven(lambda done: 3 if done < 4 else 0.5, plan)
    if strike == "SIGTERM":
        with pytest.raises(KeyboardInterrupt):
            train_inline(corpus_file, tmp_path / "first", runtime, **TWO)
    train_inline(corpus_file, tmp_path / "first", runtime, **TWO)
    shares = report_of(tmp_path / "first")["shares"]
    assert not runtime.plan and len(weights_of(tmp_path / "first")) > 2
    train_inline(corpus_file, tmp_path / "again", Chaos(), **TWO, shares=shares)
    train_inline(corpus_file, tmp_path / "equal", Chaos(), **TWO, shares="equal")
    assert report_of(tmp_path / "again")["shares"] == shares
    assert bytes_of(tmp_path / "first") == bytes_of(tmp_path / "again")
    assert bytes_of(tmp_path / "first") != bytes_of(tmp_path / "equal")


def test_a_record_of_other_trainers_is_named_once(corpus_file, tmp_path, capsys):
    train_inline(corpus_file, tmp_path, Chaos(), **TWO, shares="0:3,1,1")
    assert capsys.readouterr().err.count("3 weights from piece 0 on, and the run has 2") == 1


@pytest.mark.parametrize("text", ["fast", "", "0:1,0", "0:1,,2", "5:1,1/5:2,1", "1,1", "0:1/"])
def test_bad_shares_are_refused(text, corpus_file, tmp_path):
    with pytest.raises(RayvecError, match="must be fitted, equal, or the `shares` of a run"):
        train_inline(corpus_file, tmp_path, shares=text)


@given(st.lists(st.sampled_from([(1,), (1, 1), (11, 1), (1, 11), (1, 1, 1)]), min_size=1))
def test_a_record_gives_each_round_its_weights_back(rounds):
    text = ""
    for cursor, weights in enumerate(rounds):
        text = with_shares(text, cursor, weights)
    found = parse_shares(text)
    assert [found[max(at for at in found if at <= n)] for n in range(len(rounds))] == rounds


@pytest.mark.parametrize("pieces", [40_000, 5 * 10**6])
def test_no_fitted_share_outgrows_its_limit_or_its_node(pieces):
    counts = (10**9 / np.arange(1, 2 * 10**6)).astype(np.int64)
    load = Workload.of(ModelOptions(epochs=20), counts, 2000 * pieces, pieces)
    plan = make_plan(load, nodes := [Node(f"{n}", 16, 10**11) for n in range(4)], ClusterOptions())
    need = plan.trainer_memory + plan.shard_memory
    tight = [dataclasses.replace(node, memory=int(need) + 1) for node in nodes]
    roomy, bound = (plan.with_weights((100, 20, 20, 20), it) for it in (nodes, tight))
    assert roomy.longest_share <= 16 * 12_000 and not bound.overfull(tight)
    assert (roomy.longest_share > plan.longest_share) == (pieces == 40_000)
    assert bound.schedule.opening <= plan.schedule.opening
