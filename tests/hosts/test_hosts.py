"""Separate hosts, which get notice, are cut off or powered off, and have their own disks."""

import contextlib
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import yaml
from threadpoolctl import threadpool_limits

from helpers import ROOT, bytes_of, flags, report_of, train_inline, write_lines
from hosts import NO_HOSTS, Cluster, Command, unused_hosts

pytestmark = [pytest.mark.skipif(not unused_hosts(), reason=NO_HOSTS), pytest.mark.timeout(600)]

OPTIONS = {"dim": 100, "sample": 0, "min_count": 1, "epochs": 24, "trainers": 2, "threads": 1}
UNDER_WAY = r"round ends at 0\.[2-9]"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("in") / "a.txt"
    return write_lines(
        path, rng.integers(20, size=(30_000, 1)) * 500 + rng.integers(500, size=(30_000, 20))
    )


@pytest.fixture(scope="module")
def calm(corpus, tmp_path_factory):
    """Gives the bytes of an undisturbed run of so many trainers."""

    def calm(trainers=2, epochs=OPTIONS["epochs"]):
        options = OPTIONS | {"trainers": trainers, "shards": trainers, "epochs": epochs}
        if not (folder := corpus.with_name(f"calm-{trainers}-{epochs}")).exists():
            with threadpool_limits(1):  # as in an actor
                train_inline(corpus, folder, **options)
        return bytes_of(folder)

    return calm


@pytest.fixture
def cluster():
    with Cluster(workers=2) as cluster:
        yield cluster


@pytest.fixture
def train(corpus, tmp_path):
    def train(cluster, host=None, input=corpus, **options):
        words = flags(**OPTIONS | {"output": tmp_path / "run"} | options)
        return cluster.rayvec("train", input, *words, host=host)

    return train


@contextlib.contextmanager
def paused(run):
    """The process that entered the host stops when the command does, so it is woken too."""
    run.send(signal.SIGSTOP)
    yield
    run.send(signal.SIGCONT)
    run.process.send_signal(signal.SIGCONT)


def repeats_no_round(run):
    ends = [line for _, line in run.lines if line.startswith("round ends")]
    return ends == sorted(set(ends))


def is_plain(run):
    return not any(word in run.output for word in ("Traceback", "(raylet)", "gcs_", ".cc:"))


def checkpoints(folder):
    return list(folder.glob("run/work/checkpoint/*/checkpoint.json"))


def ray_lists(cluster, host):
    script = "import ray; ray.init(); print([n['NodeName'] for n in ray.nodes() if n['Alive']])"
    (asking := Command(cluster.head, sys.executable, "-c", script)).status()
    return f"'10.77.0.{host}'" in asking.output


def test_a_notice_costs_no_round_and_a_new_host_takes_the_shard_on(cluster, train, calm, tmp_path):
    (run := train(cluster, epochs=200)).says(UNDER_WAY)  # it trains on while the new host starts
    cluster.give_notice(cluster.workers[1])
    moved = run.says("2 shards on 1 node")
    with paused(run):  # or it could finish before the host has started
        cluster.add()
    run.says("2 shards on 2 nodes", since=moved)
    assert run.status() == 0 and repeats_no_round(run) and "warning" not in run.output, run.output
    report = report_of(tmp_path / "run")
    assert (report["failures"], report["preemptions"]) == (0, 1)
    assert bytes_of(tmp_path / "run") == calm(epochs=200)


@pytest.mark.parametrize("trainers", [1, 2])
def test_when_every_worker_gets_notice_the_run_saves_and_waits(trainers, train, calm, tmp_path):
    with Cluster(workers=trainers) as cluster:
        (run := train(cluster, trainers=trainers, checkpoint_seconds=999)).says(UNDER_WAY)
        for host in cluster.workers:
            cluster.give_notice(host)
        run.says("Waiting up to")
        assert checkpoints(tmp_path)
        cluster.add()
        assert run.status() == 0 and repeats_no_round(run), run.output
    assert bytes_of(tmp_path / "run") == calm(trainers)


def test_a_lone_trainer_moves_with_its_rows(cluster, train, calm, tmp_path):
    (run := train(cluster, trainers=1)).says(UNDER_WAY)
    cluster.give_notice(max(cluster.workers, key=cluster.actor_memory))
    assert run.status() == 0 and repeats_no_round(run), run.output
    assert "leaving the node" in run.output and "resuming" not in run.output
    assert bytes_of(tmp_path / "run") == calm(1)


@pytest.mark.parametrize("event", ["notice", "power-off"])
def test_a_host_goes_while_the_corpus_is_prepared(event, cluster, corpus, tmp_path):
    (large := tmp_path / "large.txt").write_bytes(corpus.read_bytes() * 80)
    run = cluster.rayvec("prepare", large, f"--output={tmp_path}/corpus")
    run.says("reading and counting")
    time.sleep(1)
    host = cluster.workers[0]
    cluster.give_notice(host) if event == "notice" else cluster.do("power-off", host)
    assert run.status() == 0 and f"{80 * 600_000:,} tokens" in run.output, run.output


def test_a_short_cut_and_a_slow_link_lose_nothing(cluster, train, calm, tmp_path):
    (run := train(cluster)).says(UNDER_WAY)
    cluster.do("unplug", host := cluster.workers[1])
    run.says("does not answer")
    cluster.do("plug", host)
    run.says("round ends", since=run.says("answers again"))
    slowly = f"tc qdisc add dev h{host} root tbf rate 20mbit burst 64k latency 400ms"
    subprocess.run(slowly.split(), check=True)
    assert run.status() == 0 and report_of(tmp_path / "run")["failures"] == 0, run.output
    assert bytes_of(tmp_path / "run") == calm()


def test_a_shard_that_was_cut_off_is_not_believed_when_it_returns(cluster, train, calm, tmp_path):
    (run := train(cluster, checkpoint_seconds=1, stall_seconds=15)).says(UNDER_WAY)
    cluster.do("unplug", host := cluster.workers[1])
    run.says("round ends", since=(back := run.says("resuming after round")))
    assert cluster.actor_memory(host)  # with rows of a later round than the others went back to
    cluster.do("plug", host)
    run.says("answers again", since=back)
    assert run.status() == 0 and is_plain(run), run.output
    assert bytes_of(tmp_path / "run") == calm() and report_of(tmp_path / "run")["failures"] == 1


def test_a_host_is_powered_off_and_the_run_does_not_wait_for_ray(cluster, train):
    (run := train(cluster, checkpoint_seconds=1, epochs=9999)).says(r"round ends at 0\.001")
    cluster.do("power-off", host := cluster.workers[1])
    run.says("round ends", since=run.says("resuming after round"))
    assert ray_lists(cluster, host)
    run.until(lambda: not ray_lists(cluster, host))
    run.says("round ends", since=time.monotonic() + 2)
    run.terminate()
    assert run.status() == 1 and is_plain(run) and run.output.count("A worker was lost") == 1, (
        run.output
    )


def test_sigterm_does_not_wait_for_ray_to_give_a_host_up(cluster, train):
    (run := train(cluster, checkpoint_seconds=1)).says(UNDER_WAY)
    cluster.do("unplug", host := cluster.workers[1])
    run.terminate()
    assert run.status() == 1 and "Stopped after round" in run.output and is_plain(run), run.output
    assert ray_lists(cluster, host)


def test_a_lost_head_ends_the_run_with_a_checkpoint_and_its_cause(cluster, train, tmp_path):
    (run := train(cluster, host=cluster.workers[0], checkpoint_seconds=999)).says(UNDER_WAY)
    cluster.do("power-off", cluster.head)
    assert run.status() == 2 and is_plain(run) and checkpoints(tmp_path), run.output
    assert run.lines[-1][1].startswith(f"rayvec: The cluster's head at {cluster.address} has not")


def test_the_manifests_hook_lets_a_job_save_before_all_its_pods_go(corpus, train, calm, tmp_path):
    job = yaml.safe_load((ROOT / "deploy/rayjob-cpu.yaml").read_text())["spec"]
    (head,) = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    words = flags(**OPTIONS, output=tmp_path / "run", checkpoint_seconds=999)
    with Cluster(workers=2, dashboard=True) as cluster:
        submit = ["ray", "job", "submit", f"--submission-id={job['jobId']}", "--"]
        following = Command(cluster.head, *submit, *shlex.split("rayvec train"), corpus, *words)
        following.says(r"epoch \d+/")
        for host in cluster.workers:
            cluster.give_notice(host)
        hook = Command(cluster.head, *head["lifecycle"]["preStop"]["exec"]["command"])
        assert hook.status() == 0, hook.output
        assert checkpoints(tmp_path) and not (tmp_path / "run/lease.json").exists()
    with Cluster(workers=2) as cluster:
        assert train(cluster).status() == 0
    assert (
        report_of(tmp_path / "run")["resumed_from_round"] and bytes_of(tmp_path / "run") == calm()
    )


def test_paths_that_only_one_host_sees_are_refused_and_true_copies_are_not(cluster, train, corpus):
    def refusal(**options):
        run = train(cluster, **options)
        assert run.status() == 2, run.output
        return run.lines[-1][1]

    def copy(hosts, script):
        for host in hosts:
            assert (
                Command(host, "bash", "-c", f"{script} && touch -d 2020-01-01 /mnt/a").status() == 0
            )

    copy([cluster.head], f"cp {corpus} /mnt/a")
    assert "cannot see /mnt/a" in refusal(input="/mnt/a")
    assert "cannot see /mnt/run" in refusal(output="/mnt/run")
    assert "cannot see /mnt/scratch" in refusal(work_dir="/mnt/scratch")
    copy(cluster.workers, f"tr 12 21 <{corpus} >/mnt/a")  # the same size, and the same time
    assert "/mnt/a has other content" in refusal(input="/mnt/a", overwrite=True)
    assert "/mnt/a has other content" in refusal(validation="/mnt/a", overwrite=True)
    copy(cluster.workers, f"cp {corpus} /mnt/a")
    assert train(cluster, input="/mnt/a", epochs=1, overwrite=True).status() == 0
