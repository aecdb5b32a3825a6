"""`rayvec tune`, in this process. tests/cluster has trials side by side."""

import itertools
import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import rayvec
from helpers import (
    bytes_of,
    click_sessions,
    lines_of,
    report_of,
    snapshot,
    topic_lines,
    user_item_edges,
    write_lines,
)
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.cli.submit import job_arguments
from rayvec.corpus.prepare import Preparer
from rayvec.evaluation.files import read_questions
from rayvec.store.study import Study, Trial
from rayvec.tuning import search, trial
from rayvec.tuning.judge import Judge
from rayvec.tuning.links import draw_edges
from rayvec_workers.storage.location import Location

QUICK = {"address": "none", "dim": 8, "threads": 1, "epochs": 3, "quiet": True}


@pytest.fixture
def files(tmp_path):
    sessions = write_lines(tmp_path / "sessions", click_sessions(1500))
    return sessions, write_lines(tmp_path / "held-out", click_sessions(600, seed=1))


def trials_of(run):
    return [{**it, "seconds": 0} for it in report_of(run)["tuning"]["trials"]]


def test_the_best_trial_becomes_an_ordinary_run(files, tmp_path, capsys, monkeypatch):
    prepared, prepare = [], Preparer.prepare
    monkeypatch.setattr(Preparer, "prepare", lambda *it: prepared.append(1) or prepare(*it))
    run, fixed = tmp_path / "run", ["--dim=8", "--epochs=3", "--negative=4", "--address=none"]
    command = [
        "tune",
        str(files[0]),
        f"--eval={files[1]}",
        f"--output={run}",
        "--trials=12",
        *fixed,
    ]
    assert main([*command, "--config=sessions"]) == 0
    out, err = capsys.readouterr()
    report, trials = report_of(run), trials_of(run)
    best = trials[int(re.search(r"the best is trial (\d+)", err)[1]) - 1]
    assert len(prepared) == 1 and len(trials) == 12 and "trial 12, " in err
    assert {it["state"] for it in trials} >= {"finished", "poor"}
    assert set(best["settings"]) == {"window", "ns_exponent", "sample", "lr", "context"}
    assert (best["settings"] | {"negative": 4, "epochs": 3}).items() <= report["settings"].items()
    assert sorted(it.name for it in run.iterdir()) == [
        "output_vectors",
        "report.json",
        "run.json",
        "vectors",
    ]
    assert json.loads((run / "run.json").read_text())["ranking"] == best["ranking"]

    # Its score is that of the published vectors, on cases apart from those that chose it.
    judge = Judge.of([read_questions(Location.of(files[1]))])
    (unseen,), (score,) = judge.unseen, report["epochs"][-1]["eval"]
    assert (len(judge.choosing[0].last), score["questions"]) == (400, 200)
    cases = np.split(np.array(unseen.items.to_pylist()), unseen.starts[1:-1])
    again = rayvec.load(run).evaluate(write_lines(tmp_path / "unseen", cases), train=files[0])
    assert again["recall"] == score["recall"] and "recall@10 of counts" in out

    before = snapshot(run)
    settings = [f"--{name.replace('_', '-')}={value}" for name, value in best["settings"].items()]
    assert main(command) == 0
    assert (
        main(["train", str(files[0]), f"--output={run}", "--min-count=1", *fixed, *settings]) == 0
    )
    assert capsys.readouterr().err.count("already finished") == 2 and snapshot(run) == before
    assert main(["report", str(run)]) == 0 and "Tuning" in (run / "report.html").read_text()


def test_an_interrupted_search_resumes_and_a_finished_one_goes_on(files, tmp_path, monkeypatch):
    options, started, run_trial = {"eval": files[1], **QUICK}, [], search.run_trial
    rayvec.tune(files[0], tmp_path / "calm", trials=6, **options)

    def failing(task):
        started.append(task.trial.number)
        if started == [1, 2, 3]:
            raise KeyboardInterrupt
        return run_trial(task)

    monkeypatch.setattr(search, "run_trial", failing)
    with pytest.raises(KeyboardInterrupt):
        rayvec.tune(files[0], tmp_path / "run", trials=4, **options)
    with pytest.raises(RayvecError, match="a search made otherwise: `dim` was 8 and is now 9"):
        rayvec.tune(files[0], tmp_path / "run", trials=4, **options | {"dim": 9})
    rayvec.tune(files[0], tmp_path / "run", trials=4, **options)
    vectors = rayvec.tune(files[0], tmp_path / "run", trials=6, **options)
    assert started == [1, 2, 3, 3, 4, 5, 6] and trials_of(tmp_path / "run") == trials_of(
        tmp_path / "calm"
    )
    assert vectors.recommend([1001]) == rayvec.load(tmp_path / "calm").recommend([1001])


def test_the_budget_ends_the_search(files, monkeypatch):
    """On a clock that each epoch moves by ten seconds."""
    now, train = [0.0], trial.train_as_requested

    class Clock:
        monotonic = staticmethod(lambda: now[0])

    def slow(request, progress, connect, watcher):
        def ticking(epoch):
            now[0] += 10
            return watcher.wants_epoch(epoch)

        now[0] += 0 if watcher.holds_out else 30  # the last run, on all the data
        return train(request, progress, connect, replace(watcher, wants_epoch=ticking))

    for module in ("tuning.search", "tuning.trial", "tuning.job", "jobs.request"):
        monkeypatch.setattr(f"rayvec.{module}.time", Clock)
    monkeypatch.setattr(trial, "train_as_requested", slow)
    study = rayvec.tune(files[0], budget_seconds=200, sample=0, negative=20, **QUICK).report[
        "tuning"
    ]
    assert 150 <= study["seconds"] <= 210 and len(study["trials"]) > 3
    study = rayvec.tune(files[0], budget_seconds=1, **QUICK).report["tuning"]
    assert [it["state"] for it in study["trials"]] == ["finished"]


@pytest.mark.parametrize("loss", ["ns", "hs"])
def test_word_files_choose_too(tmp_path, loss):
    words = [(topic, word) for topic in range(4) for word in range(4)]
    pairs = [
        (f"t{a}w{i}", f"t{b}w{j}", 1.0 + (a == b)) for a, i in words for b, j in words if i < j
    ]
    analogies = [(f"t{a}w0", f"t{a}w1", f"t{b}w0", f"t{b}w1") for a in range(4) for b in range(4)]
    files = [write_lines(tmp_path / "pairs", pairs), write_lines(tmp_path / "analogies", analogies)]
    vectors = rayvec.tune(
        iter(topic_lines(2000)), eval=files, trials=3, loss=loss, sample=0, **QUICK
    )
    report = vectors.report
    assert ("negative" in report["tuning"]["searched"]) == (loss == "ns")
    assert "context" not in report["tuning"]["searched"] and report["settings"]["min_count"] == 5
    scores = report["epochs"][-1]["eval"]
    assert [(it["kind"], it["questions"]) for it in scores] == [("similarity", 32), ("analogy", 6)]
    assert scores[0]["metrics"]["spearman"] > 0.5


def test_a_users_config_is_fixed_and_a_trial_may_diverge(files, tmp_path):
    (config := tmp_path / "my.yaml").write_text("window: 2\nlr: 1.0e+9\n")
    with pytest.raises(RayvecError, match="Every trial diverged"):
        rayvec.tune(files[0], tmp_path / "run", config=config, trials=2, **QUICK)
    study = json.loads((tmp_path / "run/_rayvec-tuning/study.json").read_text())
    assert study["searched"] == ["negative", "ns_exponent", "sample", "context"]
    rayvec.tune(files[0], tmp_path / "run", trials=1, overwrite=True, **QUICK)
    assert [it["state"] for it in trials_of(tmp_path / "run")] == ["finished"]


def test_mistakes_leave_the_output_as_it_was(files, tmp_path, monkeypatch):
    rayvec.train(files[0], tmp_path / "run", **QUICK)
    before = snapshot(tmp_path / "run")
    few = write_lines(tmp_path / "few", click_sessions(3))
    other = write_lines(tmp_path / "other", [[1, 2]] * 30)
    for options, message in (
        ({}, "holds a run that was not tuned"),
        ({"init_from": "a"}, "Drop `init_from`"),
        ({"overwrite": True, "eval": few}, "needs at least 9 cases"),
        ({"overwrite": True, "eval": other}, "cannot tell trials apart"),
    ):
        with pytest.raises(RayvecError, match=message):
            rayvec.tune(files[0], tmp_path / "run", **QUICK, **options)
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(RayvecError, match="pip install optuna"):
        rayvec.tune(files[0], tmp_path / "run")
    assert snapshot(tmp_path / "run") == before


def test_a_job_keeps_a_shipped_config_as_the_start():
    arguments = job_arguments(["tune", "/in", "--config=sessions", "--output=/out", "--dim=8"])
    assert arguments == ["tune", "/in", "--config=sessions", "--dim=8", "--output=/out"]


def finished(number, parts):
    return Trial(number, {}, "finished", score=np.mean(parts), parts=list(parts))


def test_the_first_settings_stay_unless_a_trial_clearly_beats_them():
    rng = np.random.default_rng(0)
    cases, luck = rng.random(10), rng.normal(0, 0.01, 10)
    trials = [finished(1, cases), finished(2, cases + luck - luck.mean() + 0.004)]
    assert Study({}, [], {}, "", trials).best.number == 1
    trials.append(finished(3, cases + luck / 10 + 0.003))
    assert trials[1].score > trials[2].score and Study({}, [], {}, "", trials).best.number == 3


def test_a_clearly_better_trial_wins_and_is_trained_on_all_the_data(files, tmp_path):
    (config := tmp_path / "slow.yaml").write_text("sample: 0\nnegative: 20\nwindow: 2")
    options = {**QUICK, "epochs": 1, "config": config}
    report = rayvec.tune(files[0], tmp_path / "run", trials=10, **options).report
    trials, (epoch,) = report["tuning"]["trials"], report["epochs"]
    (best,) = [it for it in trials if it["settings"].items() <= report["settings"].items()]
    assert best["score"] > trials[0]["score"] and epoch["ranking"] == best["ranking"]
    assert epoch["tokens_trained"] == report["tokens_read"] and "tokens_held_out" not in epoch
    before = bytes_of(tmp_path / "run")
    again = rayvec.tune(files[0], tmp_path / "run", budget_seconds=1e-3, trials=11, **options)
    assert bytes_of(tmp_path / "run") == before and again.report["epochs"] == [epoch]


@pytest.mark.parametrize("directed", [False, True])
def test_a_graph_is_judged_by_edges_that_no_trial_walks(directed, tmp_path, monkeypatch):
    edges, held, walked = user_item_edges(300, 100, 10), [], []
    of, run_trial = draw_edges, search.run_trial
    monkeypatch.setattr(
        "rayvec.tuning.job.draw_edges", lambda *it: held.append(of(*it)) or held[-1]
    )

    def spying(task):
        corpus = task.request.source.corpus
        walked.append((corpus.tokens().to_pylist(), lines_of(corpus)))
        return run_trial(task)

    monkeypatch.setattr(search, "run_trial", spying)
    options = {"edges": True, "directed": directed, "address": "none", "quiet": True, "threads": 1}
    options |= {"dim": 16} if directed else {"dim": 16, "walks": 10, "walk_length": 20}
    tuned = rayvec.tune(edges, tmp_path / "tuned", trials=2, **options)
    (score,), (tokens, walks) = tuned.report["epochs"][-1]["eval"], walked[0]
    assert score["kind"] == "links" and score["metrics"]["auc"] > 0.65
    steps = {frozenset(step) for walk in walks for step in itertools.pairwise(walk)}
    kept_out = {frozenset((tokens[it >> 32], tokens[it % 2**32])) for it in held[0].edges}
    assert len(kept_out) > 100 and len(steps) > 2000 and not steps & kept_out
    settings = {name: tuned.report["settings"][name] for name in tuned.report["tuning"]["searched"]}
    rayvec.train(edges, tmp_path / "plain", **options, **settings)
    assert bytes_of(tmp_path / "tuned") == bytes_of(tmp_path / "plain")
    assert tuned.report["settings"]["context"] == "both"


def test_baskets_stay_without_order(files):
    report = rayvec.tune(files[0], window="all", trials=2, **QUICK).report
    assert "context" not in report["tuning"]["searched"] and report["settings"]["context"] == "both"
    assert not any(report["epochs"][-1]["ranking"]["last"])


def test_walks_of_ones_own_are_judged_by_edges_too():
    options = {"config": "graph", "edges": False, "phrases": 1, "trials": 1, **QUICK}
    report = rayvec.tune(topic_lines(1000), **options).report
    assert report["epochs"][-1]["eval"][0]["kind"] == "links"
