"""The command as users run it, each time on a private Ray of its own."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import time
import uuid

import psutil
import pytest
from gensim.models import KeyedVectors

import rayvec
from helpers import (
    MODES,
    RAYVEC,
    ROOT,
    SMALL,
    bytes_of,
    command,
    flags,
    report_of,
    train_inline,
    wait_for,
)
from rayvec.cli.main import main
from rayvec.runtime import Placement
from rayvec.runtime.on_ray import OnRay
from rayvec.runtime.quietly import init_ray
from rayvec.signals import handled_by, interrupt


@pytest.fixture(autouse=True)
def on_a_private_ray(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")


@pytest.fixture
def family(monkeypatch):
    """Lists the living processes that this test's commands started."""
    monkeypatch.setenv("RAYVEC_TEST_MARK", mark := uuid.uuid4().hex)

    def living():
        found = psutil.process_iter(["environ", "status"])
        return [
            p
            for p in found
            if (p.info["environ"] or {}).get("RAYVEC_TEST_MARK") == mark
            and p.info["status"] != "zombie"
        ]

    return living


def test_one_cpu_is_enough_and_the_output_is_ours_alone(family, corpus_file, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", (logs := tempfile.TemporaryDirectory()).name)
    one_cpu = {min(os.sched_getaffinity(0))}
    done = command(
        "train",
        corpus_file,
        "--output",
        tmp_path,
        "--json",
        preexec_fn=lambda: os.sched_setaffinity(0, one_cpu),
    )
    assert done.returncode == 0 and not family(), done.stderr
    assert json.loads(done.stdout) == report_of(tmp_path) and report_of(tmp_path)["threads"] == 1
    assert done.stderr.startswith("starting a private Ray\n")
    assert report_of(tmp_path)["runtime"] == "ray" and not os.listdir(f"{logs.name}/ray")
    ours = (
        "starting",
        "reading",
        "encoding",
        "training with 1 trainer",
        "epoch",
        "writing",
        "warning: Subs",
    )
    assert [
        line
        for line in done.stderr.splitlines()
        if not line.startswith(ours) and "tokens in" not in line
    ] == []
    assert "words/s" in done.stderr and "loss" in done.stderr and "left" in done.stderr


def test_a_failure_is_a_line_and_leaves_nothing(family, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9 au lait")
    done = command("train", tmp_path / "a.txt", "--output", tmp_path / "run", "--quiet")
    assert (done.returncode, done.stdout, family()) == (2, "", [])
    assert done.stderr.count("\n") == 1 and "--encoding" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_to_the_group_checkpoints_and_ray_stays_on_loopback(
    number, family, corpus_file, tmp_path, monkeypatch
):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    ours, theirs = pty.openpty()
    arguments = [
        "train",
        corpus_file,
        *flags(**SMALL | {"quiet": False, "epochs": 20_000}, output=tmp_path),
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [*RAYVEC, *arguments], stderr=theirs, start_new_session=True, env=environment
    ) as process:
        os.close(theirs)
        screen = b""
        try:
            while b" left" not in screen:
                screen += os.read(ours, 4096)
            sockets = [it for member in family() for it in member.net_connections()]
            commands = [" ".join(member.cmdline()) for member in family()]
        finally:
            os.killpg(process.pid, number)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
    addresses = {
        end.ip.removeprefix("::ffff:") for it in sockets for end in (it.laddr, it.raddr) if end
    }
    assert addresses and addresses <= {"127.0.0.1", "::1"}
    assert not [line for line in commands if "dashboard.py" in line]  # it would ask where it runs
    assert (
        process.returncode == 1 and "━".encode() in screen and b"The same command resumes" in screen
    )
    assert list(tmp_path.glob("work/checkpoint/*/checkpoint.json")) and not family()


@pytest.mark.parametrize("processes", [2, 3, 4])
def test_ctrl_c_while_ray_starts_leaves_nothing(processes, family, corpus_file, tmp_path):
    arguments = [*RAYVEC, "train", corpus_file, "--output", tmp_path / "run"]
    with subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        wait_for(lambda: len(family()) >= processes)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate()[1].endswith("rayvec: Interrupted.\n")
    wait_for(lambda: not family(), 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.txt --output run", "does not exist"),
        ("train .", "--output"),
        ("train . --output run --dims 3", "Did you mean --dim?"),
        ("train . --output run --dim 0", "--dim must be"),
        ("train . --output run --config nothing", "one of baskets, cluster"),
        ("neighbors missing a", "does not exist"),
        ("neighbors . a", "holds no run"),
        ("neighbors . a --topn 0", "whole number"),
        ("report .", "holds no run"),
        ("submit -- train a", "dashboard's URL"),
        ("fly", "invalid choice"),
    ],
)
def test_mistakes_are_told_in_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), os.listdir()) == ("", 1, []) and message in err


@pytest.mark.timeout(400)
@pytest.mark.slow  # it compiles from cold
def test_the_demo_runs_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
    ]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    script = (
        "import rayvec.options.given as c, rayvec.report as r, os;"
        "print(c.shipped_configs()['ptb'], os.listdir(r.__path__[0]))"
    )
    shipped = subprocess.check_output([sys.executable, "-c", script], text=True, **settings)
    assert shipped.startswith(f"{tmp_path}/site/") and "map.js" in shipped and "page.css" in shipped
    done = command("demo", **settings)
    assert done.returncode == 0, done.stderr
    rows = {
        word: rest
        for word, *rest in (
            line.replace(",", "").split() for line in done.stdout.splitlines() if line
        )
    }
    assert {"two", "four"} & set(rows["three"]) and "smaller" in rows["larger"]


OVERLAPPING = """
import sys, threading
import rayvec

lines = [line.split() for line in open(sys.argv[1])]
options = {"dim": 16, "sample": 0, "epochs": 2, "threads": 1, "min_count": 1, "trainers": 2}
reading = {name: threading.Event() for name in "ab"}

def sentences(name, wait):
    yield from lines[:100]
    reading[name].set()
    wait()
    yield from lines[100:]

def train(name, wait):
    rayvec.train(sentences(name, wait), f"{sys.argv[2]}/{name}", quiet=True, **options)

first = threading.Thread(target=train, args=["a", reading["b"].wait])
first.start()
reading["a"].wait()
try:
    rayvec.train(lines, address="127.0.0.1:9")
except rayvec.RayvecError as error:
    print(error)
train("b", first.join)  # so the thread that started Ray ends while this call needs it
"""


@pytest.mark.slow
def test_calls_in_two_threads_share_one_ray(family, corpus_file, tmp_path):
    script = [sys.executable, "-c", OVERLAPPING, corpus_file, tmp_path]
    done = subprocess.run(script, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0 and not family(), done.stderr
    assert "Another call in this process is using Ray at local" in done.stdout
    train_inline(corpus_file, tmp_path / "inline", trainers=2)
    assert bytes_of(tmp_path / "a") == bytes_of(tmp_path / "b") == bytes_of(tmp_path / "inline")


def test_a_ray_that_cannot_be_kept_on_this_machine_is_not_started(
    monkeypatch, family, corpus_file, tmp_path, capsys
):
    from ray._private.node import Node

    monkeypatch.delattr(Node, "start_api_server")
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    arguments = ["train", str(corpus_file), f"--output={tmp_path}", "--trainers=2", "--epochs=1"]
    assert main(arguments) == 2 and "might ask cloud metadata" in capsys.readouterr().err
    assert main([*arguments, "--address=none"]) == 0 and not family()


def test_ctrl_c_stops_a_start_of_ray_that_swallows_it(monkeypatch):
    def swallowing(**_):
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("ray.init", swallowing)
    with handled_by(interrupt), pytest.raises(KeyboardInterrupt):
        init_ray()


def test_a_program_on_ray_client_is_told_to_submit_a_job(corpus_file, monkeypatch):
    import ray.util.client

    monkeypatch.setattr(type(ray.util.client.ray), "is_connected", lambda _: True)
    with pytest.raises(rayvec.RayvecError, match=r"through ray://.*`rayvec submit --address http"):
        rayvec.train(corpus_file)


class TestOnOneRay:
    @pytest.mark.parametrize(("first", "second"), [("none", "local"), ("local", "none")])
    def test_ray_and_this_process_resume_each_other_to_the_byte(
        self, first, second, on_ray, corpus_file, tmp_path
    ):
        def train(name, address, **more):
            return rayvec.train(corpus_file, tmp_path / name, address=address, **SMALL | more)

        with pytest.raises(KeyboardInterrupt, match="Stopped after round 1"):
            train("resumed", first, dim=11, on_epoch=lambda *_: signal.raise_signal(signal.SIGINT))
        report = train("resumed", second, dim=11).report
        assert report["resumed_from_round"] == 1
        assert {report["runtime"], train("whole", first, dim=11).report["runtime"]} == {
            "ray",
            "process",
        }
        assert bytes_of(tmp_path / "resumed") == bytes_of(tmp_path / "whole")

    def test_python_front_with_more_actors_than_cores(self, on_ray, corpus_file, tmp_path):
        options = SMALL | {"trainers": 3, "shards": 2}
        folder = rayvec.prepare(corpus_file, tmp_path / "corpus", min_count=1)
        assert rayvec.prepare(corpus_file, tmp_path / "corpus", min_count=1) == folder
        with pytest.raises(
            rayvec.RayvecError, match=r"`min_count` was 1 and is now 5.*overwrite=True"
        ):
            rayvec.prepare(corpus_file, tmp_path / "corpus")
        rayvec.train(folder, output=tmp_path / "real", **options)
        train_inline(corpus_file, tmp_path / "inline", **options)
        assert bytes_of(tmp_path / "real") == bytes_of(tmp_path / "inline")
        assert (
            rayvec.prepare(corpus_file, tmp_path / "corpus", max_vocab=9, overwrite=True) == folder
        )
        assert len(rayvec.train(folder, epochs=1, quiet=True).to_numpy()) == 9

    def test_the_streams_worker_lives_on_while_trainers_hold_every_cpu(self, on_ray):
        import ray

        (node,) = on_ray.nodes()
        holder = OnRay().start(dict, Placement(node.id, cpus=ray.cluster_resources()["CPU"]))
        try:
            on_ray.wait_until_started([holder], 60)
            (pid,) = on_ray.map(lambda _: os.getpid(), [0])
            time.sleep(4)  # Ray ends a surplus worker after one idle second
            assert psutil.Process(pid).status() != "zombie"
        finally:
            on_ray.stop(holder)

    def test_the_driver_reads_no_stream_and_shards_listen_on_loopback(
        self, on_ray, corpus_file, tmp_path, monkeypatch
    ):
        call, addresses = type(on_ray).call, []

        def noting(runtime, actor, method, *arguments):
            if method == "commit" and not addresses:
                addresses.extend(runtime.direct_caller([actor]).addresses)
            return call(runtime, actor, method, *arguments)

        monkeypatch.setattr(type(on_ray), "call", noting)
        monkeypatch.setattr("ray.data.read_datasource", None)
        wait_for(lambda: not on_ray.nodes()[0].busy)
        rayvec.train(corpus_file, tmp_path, **SMALL | {"trainers": 2, "epochs": 1})
        assert [address.host for address in addresses] == ["127.0.0.1"]

    def test_plan_agrees_with_the_run(self, on_ray, corpus_file, tmp_path, capsys):
        options = flags(trainers=2, threads=1, min_count=90, epochs=2)
        assert main(["plan", str(corpus_file), "--json", *options]) == 0
        assert main(["train", str(corpus_file), "--json", "--output", str(tmp_path), *options]) == 0
        plan, report = map(json.loads, capsys.readouterr().out.splitlines())
        shared = ["tokens_read", "vocabulary_size", "trainers", "threads", "shards", "rounds"]
        assert plan["exact"] and [plan[key] for key in shared] == [report[key] for key in shared]

    @pytest.mark.parametrize(("architecture", "loss"), MODES)
    def test_ptb(self, on_ray, data, architecture, loss, tmp_path):
        options = {
            "architecture": architecture,
            "loss": loss,
            "epochs": 5,
            "config": "ptb",
            "sample": 1e-3,
        }
        vectors = rayvec.train(data / "ptb/ptb.train.txt.gz", tmp_path, **options)
        assert report_of(tmp_path)["tokens_read"] == 887_521
        for name in ("a.bin", "a.txt"):
            vectors.export(tmp_path / name)
            theirs = KeyedVectors.load_word2vec_format(tmp_path / name, binary=name == "a.bin")
            assert (
                theirs.index_to_key == vectors.tokens
                and (theirs.vectors == vectors.to_numpy()).all()
            )
        assert {"tuesday", "wednesday", "thursday", "friday"} & set(
            dict(theirs.most_similar("monday"))
        )


def test_the_textbook_example_learns(corpus_file):
    script = [
        sys.executable,
        ROOT / "docs/examples/textbook.py",
        corpus_file,
        "t3w0",
        "--sample=1",
        "--epochs=2",
    ]
    last = subprocess.check_output(script, text=True).splitlines()[-1].split()
    assert last[0] == "t3w0:" and [word[:2] for word in last[1:]] == ["t3"] * 5
