"""A job on the three-node loopback cluster, with its input and output on an S3 server."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import requests
from werkzeug import Request, Response

from helpers import ROOT, command, wait_for
from stores import S3, Store

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def s3():
    with S3() as store:
        yield store


@pytest.fixture(scope="module")
def dashboard():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = [sys.executable, ROOT / "deploy/local_cluster.py", f"--port={port}", "--store-mb=200"]
    with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("RAY_ADDRESS"))
            family = psutil.Process(process.pid).children(recursive=True)
            yield line.split("=")[-1].strip()
        finally:
            process.terminate()
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family), 30)


def keys(s3, prefix):
    return {key: size for key, size in s3.sizes().items() if key.startswith(prefix)}


def read_json(s3, key):
    return json.loads(s3.get(key))


@pytest.mark.slow
def test_a_job_trains_from_s3_to_s3_and_resumes_when_killed(s3, dashboard, tmp_path):
    rng, epochs = np.random.default_rng(0), 6
    for part in range(2):
        lines = rng.integers(8, size=(40_000, 1)) * 100 + rng.integers(25, size=(40_000, 20))
        text = "\n".join(" ".join(map(str, line)) for line in lines.tolist())
        s3.put(f"in put/part-{part}", text.encode())
    (tmp_path / "my.yaml").write_text(
        f"dim: 16\nsample: 0\nepochs: {epochs}\nshard_labels: market=on-demand\nshares: equal"
    )
    variables = [f"--env={name}={value}" for name, value in s3.variables.items()]
    submit = ["submit", "--address", dashboard, *variables]
    train = [
        "--",
        "train",
        "s3://bucket/in put/part-*",
        "--config",
        tmp_path / "my.yaml",
        "--output",
        "s3://bucket/run",
    ]

    first = command(*submit, "--no-wait", *train, "--checkpoint-seconds=0")
    assert first.returncode == 0 and first.stdout.startswith("raysubmit_"), first.stderr
    wait_for(
        lambda: any(key.endswith("checkpoint.json") for key in keys(s3, "run/work/")), 200, 0.2
    )
    psutil.Process(read_json(s3, "run/lease.json")["pid"]).kill()
    encoded = sum(size for key, size in keys(s3, "run/work/").items() if "/encoded/" in key)
    s3.requests.clear()

    second = command(*submit, *train)
    assert second.returncode == 0, second.stderr
    assert "resuming after round" in second.stderr and "counting" not in second.stderr
    report = read_json(s3, "run/report.json")
    assert report["resumed_from_round"] > 0 and (report["trainers"], report["tokens_read"]) == (
        2,
        1_600_000,
    )
    reads = [it.sent for it in s3.requests if it.method == "GET" and "/encoded/" in it.path]
    # Each trainer reads the files that its shares touch. The rounds of the first two epochs are one
    # file long at most, so both read both; later each reads its own. The last check reads one more.
    assert sum(reads) == (2 * 2 + (epochs - 2) + 0.5) * encoded and min(reads) > 2e6
    assert not [
        key for key, size in keys(s3, "run/").items() if size and ("work" in key or "lease" in key)
    ]

    environment = os.environ | s3.variables
    for _ in range(2):  # the second replaces the first
        assert (
            command("export", "s3://bucket/run", "s3://bucket/a.bin", env=environment).returncode
            == 0
        )
    for model in ("s3://bucket/run", "s3://bucket/a.bin"):
        answer = json.loads(command("neighbors", model, "301", "--json", env=environment).stdout)
        assert [int(row["token"]) // 100 for row in answer["301"]] == [3] * 10


@pytest.fixture
def proxy(dashboard):
    """Passes each request on. The first of its kind gets a 502, as do all once it `is_down`."""

    @Request.application
    def application(request):
        headers = {"Authorization": request.headers.get("Authorization")}
        answer = requests.request(
            request.method, dashboard + request.path, data=request.get_data(), headers=headers
        )
        is_first = (kind := (request.method, request.path)) not in seen
        seen.add(kind)
        is_down = store.is_down and "raysubmit_" in request.path
        return (
            Response(status=502)
            if is_first or is_down
            else Response(answer.content, answer.status_code)
        )

    with Store(application) as store:
        seen, store.is_down = set(), False
        yield store


IMPATIENT = """
import sys
from rayvec.cli import dashboard, main
dashboard.PAUSE_SECONDS, dashboard.OUTAGE_SECONDS = 0.1, 2
sys.exit(main.main())
"""


def submit_through(proxy, folder, *flags):
    words = ["submit", "--address", proxy.url, *flags, "--", "train", "missing.txt", "--output=run"]
    return subprocess.run(
        [sys.executable, "-c", IMPATIENT, *words], cwd=folder, capture_output=True, text=True
    )


def test_a_jobs_status_is_passed_on_whichever_answers_are_lost(proxy, tmp_path):
    done = submit_through(proxy, tmp_path, "--env=AWS_SECRET_ACCESS_KEY=hush", "--env=TOKENIZERS=1")
    assert done.returncode == 2 and f"'{tmp_path}/missing.txt' does not exist" in done.stderr
    assert "answers 502. Trying again" in done.stderr and "Traceback" not in done.stderr
    assert "can read AWS_SECRET_ACCESS_KEY. " in done.stderr and "hush" not in done.stderr
    assert [it.method for it in proxy.requests].count("POST") == 2  # and it ran once


@pytest.mark.slow
def test_a_dashboard_that_stays_away_is_not_taken_for_a_failed_job(proxy, tmp_path):
    proxy.is_down = True
    done = submit_through(proxy, tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "The job may be running: see `ray job logs --follow" in done.stderr.splitlines()[-1]


def test_a_wrong_token_or_address_is_explained(dashboard):
    job = ["--", "train", "/a", "--output", "/b"]
    done = command(
        "submit", "--address", dashboard, *job, env=os.environ | {"RAY_AUTH_TOKEN": "0" * 64}
    )
    assert done.returncode == 2 and "Set RAY_AUTH_TOKEN" in done.stderr, done.stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = command("submit", "--address", f"http://127.0.0.1:{unused.getsockname()[1]}", *job)
    assert done.returncode == 2 and "No Ray dashboard answers" in done.stderr, done.stderr
