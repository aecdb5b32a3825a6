"""Keeps Ray on this machine, and gives the tests their Ray and their data."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import loopback  # noqa: F401

# Jobs run in the test's own process. Tests of Ray say so, or use the fixture `on_ray`.
os.environ.update(RAY_ADDRESS="none", TRITON_INTERPRET="1")
# Threads that spin while they wait would take the other test process's core.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `make test`, a process takes whole files, and one runs all the clusters in turn.

    That takes longest, so it starts first.
    """
    items.sort(key=lambda item: item.path.parent.name != "cluster")
    for item in items:
        group = "cluster" if item.path.parent.name == "cluster" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def data():
    if not (folder := os.environ.get("RAYVEC_DATA")):
        pytest.skip("needs real corpora: set RAYVEC_DATA (see docs/development.md)")
    return Path(folder)


@pytest.fixture(scope="module")
def on_ray():
    """A private Ray for one module. `rayvec.train` uses it, as it would any program's."""
    from rayvec.runtime.connection import connect

    with connect("local") as runtime:
        yield runtime


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    from helpers import topic_lines

    path = tmp_path_factory.mktemp("corpus") / "topics.txt"
    path.write_text("".join(" ".join(line) + "\n" for line in topic_lines()))
    return path
