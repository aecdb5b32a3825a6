"""Unusual data and mixes of settings must find planted groups. benchmarks/sweep.py draws more."""

from dataclasses import replace

import numpy as np
import pytest

import rayvec
from helpers import topic_lines, train_inline
from rayvec import RayvecError
from rayvec_workers.kernels.cpu.train import CpuKernel
from rayvec_workers.records import Tally
from sweep import MARGIN, MODES, Draw


def assert_as_good_as_plain(draw, most_loss=1.1, **options):
    (found, loss), (plain, plain_loss) = draw.scores(**options), draw.plain.scores(**options)
    assert found > plain - MARGIN and loss < most_loss * plain_loss, draw
    return found


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 12))]
)
def test_a_draw_finds_the_groups_as_one_plain_trainer_does(seed):
    draw = Draw.of(seed)
    assert_as_good_as_plain(replace(draw, tokens=min(draw.tokens, 200_000)))


@pytest.mark.parametrize(
    ("mode", "features", "columns", "trainers"),
    [
        ("cbow-ns", "shared", 3, 1),
        ("cbow-ns", "shared", 8, 1),
        ("cbow-ns", "random", 8, 1),
        ("skipgram-ns", "shared", 8, 16),
        ("cbow-hs", "shared", 8, 16),
    ],
)
def test_useless_attributes_cost_next_to_nothing(mode, features, columns, trainers):
    draw = Draw(mode=mode, features=features, columns=columns, trainers=trainers)
    assert assert_as_good_as_plain(draw, most_loss=1.03, dim=100) > 0.99


def test_cbow_with_subwords_uses_all_its_dimensions():
    """From too small a start, its vectors stay in a few directions for most of a run."""
    draw = Draw(mode="cbow-ns", features="subwords", tokens=40_000)
    assert assert_as_good_as_plain(draw, dim=100) > 0.9


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "draw",
    [
        Draw(words=20, trainers=64, tokens=400_000),
        Draw(words=200, skew="one token", trainers=16, tokens=400_000),
        Draw(words=200, trainers=64, tokens=400_000),
    ],
    ids=["twenty items", "one token", "strong topics"],
)
def test_hot_rows_train_on_many_trainers_as_on_one(draw, mode):
    assert_as_good_as_plain(replace(draw, mode=mode), most_loss=1.03, epochs=3)


@pytest.mark.parametrize(("mode", "trainers"), [("skipgram-hs", 7), ("cbow-hs", 12)])
def test_a_hot_token_does_not_set_the_trees_upper_nodes_swinging(mode, trainers):
    draw = Draw(mode=mode, words=1500, skew="one token", line=40, window=10, tokens=600_000)
    assert_as_good_as_plain(replace(draw, trainers=trainers), most_loss=1.03)


def test_attributes_that_nearly_all_share_do_not_slow_a_short_run():
    draw = Draw(features="shared", columns=8, words=32, skew="one token", line=3, tokens=50_000)
    assert np.mean([assert_as_good_as_plain(replace(draw, seed=seed)) for seed in range(3)]) > 0.8


@pytest.mark.parametrize("mode", ["cbow-hs", "cbow-ns"])
@pytest.mark.parametrize("window", ["all", 100])
def test_cbow_learns_from_baskets_of_200(mode, window):
    assert Draw(mode=mode, line=200, window=window, tokens=400_000).scores(dim=100)[0] > 0.9


def test_a_token_that_fills_every_window_does_not_make_skipgram_diverge():
    assert Draw(words=14, skew="one token", line=40, window=10, tokens=100_000).scores()[0] > 0.9


@pytest.mark.parametrize(("loss", "is_refresh"), [("ns", False), ("hs", False), ("ns", True)])
def test_a_run_whose_last_merge_diverges_is_not_saved(loss, is_refresh, tmp_path, monkeypatch):
    """No round's loss shows it, and the vectors stay finite."""
    lines, options = topic_lines(350), {"trainers": 2, "epochs": 1, "loss": loss}
    if is_refresh:
        train_inline(lines, tmp_path / "old")
        options["init_from"] = tmp_path / "old"
    monkeypatch.setattr(
        "rayvec_workers.method.merge.curvature_aware", lambda sums, _: sums.changes * 50
    )
    with pytest.raises(RayvecError, match=r"diverged: the loss went from .*--lr below"):
        train_inline(lines, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_epoch_far_above_chance_ends_the_run_though_the_loss_would_come_down(
    monkeypatch, tmp_path
):
    train = CpuKernel.train
    monkeypatch.setattr(
        CpuKernel, "train", lambda *it: (tally := train(*it)) + Tally(loss=8.0 * tally.pairs)
    )
    with pytest.raises(RayvecError, match="diverged in epoch 1"):
        train_inline(topic_lines(350), tmp_path)


def test_an_old_model_that_fits_the_new_data_badly_has_not_diverged(tmp_path):
    old = train_inline(topic_lines(), tmp_path / "old", epochs=5)
    mixed = np.random.default_rng(0).choice(old.tokens, (2000, 10)).tolist()
    new = train_inline(mixed, tmp_path / "new", init_from=tmp_path / "old", freeze=True)
    assert new.report["epochs"][-1]["loss"] > 1.1 * 6 * np.log(2)
    assert rayvec.load(tmp_path / "new").to_numpy().shape == old.to_numpy().shape
