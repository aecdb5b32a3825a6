"""A stored folder is not trusted: its names lead nowhere else, and a damaged one never passes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import rayvec
from helpers import (
    ROOT,
    bytes_of,
    click_sessions,
    interrupted,
    snapshot,
    topic_lines,
    wait_for,
    write_lines,
)
from rayvec import RayvecError
from rayvec.cli.main import main

HERE = ["--address=none", "--dim=8", "--epochs=2", "--threads=1", "--quiet"]
TRAIN = ["train", "a.txt", "--output=run", "--config=sessions", "--phrases=1", *HERE]
PREPARE = ["prepare", "a.txt", "--output=corpus", "--phrases=1", "--address=none", "--quiet"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("a.txt"), click_sessions(600))
    for name in ("mine", "corpus-0123456789ab", "rayvec-corpus-0123456789ab"):
        os.makedirs(f"outside/{name}")
        Path(f"outside/{name}/notes.txt").write_text("mine")
    before = snapshot("outside")
    yield
    assert snapshot("outside") == before


def edit(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["../../outside/mine", "../../outside/mine/notes.txt", "{}/mine"])
def test_a_manifests_names_lead_nowhere_else(name, capsys):
    name = name.format(os.path.abspath("outside"))
    assert main(TRAIN) == main(PREPARE) == 0
    edit("run/run.json", lambda it: it["parts"][0].append(name))
    edit("corpus/corpus.json", lambda it: it["files"][0].update(name=name))
    for command in (TRAIN, PREPARE):
        assert main([*command, "--min-count=2", "--overwrite"]) == 2
        assert "is damaged (rayvec gives no file the name" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "{}/mine",
        "{}/corpus-0123456789ab",
        "{}/rayvec-corpus-0123456789ab",
        "{}/rayvec-corpus-0123456789ab/../mine",
        "../outside/corpus-0123456789ab",
    ],
)
def test_nor_do_those_of_an_unfinished_run(name, corpus_file):
    interrupted(corpus_file, "run")
    name = name.format(os.path.abspath("outside"))
    edit("run/work/rayvec.json", lambda it: it["corpora"].append(name))
    assert main([*TRAIN, "--overwrite"]) in (0, 2)


@pytest.mark.parametrize("name", ["../outside/mine", "vectors/../../outside/mine", "notes.txt"])
def test_nor_do_those_of_a_half_moved_result(name, corpus_file):
    assert main(TRAIN) == 0
    interrupted(corpus_file, "other")
    shutil.copytree("run", "other/work/staged")
    Path("other/notes.txt").write_text("mine")
    Path("other/work/staged/.old-result.json").write_text(json.dumps({"files": [name]}))
    assert main([*TRAIN, "--output=other"]) == 2 and Path("other/notes.txt").exists()


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("vectors", "other/vectors"),
        ("output_vectors", "other/output_vectors"),
        ("work", "unfinished/work"),
        ("work/staged", "other"),
        ("work/checkpoint", "unfinished/work/checkpoint"),
        ("_rayvec-tuning", "outside"),
        ("lease.json", "outside/mine/notes.txt"),
    ],
)
def test_nothing_is_changed_through_a_link(link, target, corpus_file, capsys):
    assert main(TRAIN) == main([*TRAIN, "--output=other"]) == 0
    interrupted(corpus_file, "unfinished")
    if link.startswith("work/"):
        interrupted(corpus_file, "run", overwrite=True)
    shutil.rmtree(f"run/{link}", ignore_errors=True)
    os.symlink(os.path.abspath(target), f"run/{link}")
    before = snapshot("other") | snapshot("unfinished")
    assert main([*TRAIN, "--seed=1", "--overwrite"]) == 2 and "link" in capsys.readouterr().err
    assert snapshot("other") | snapshot("unfinished") == before
    os.unlink(f"run/{link}")
    assert main([*TRAIN, "--seed=1", "--overwrite"]) == 0


def test_a_copy_made_of_links_to_files_leaves_the_original_alone():
    assert main([*TRAIN, "--output=other"]) == main(["report", "other"]) == 0
    shutil.copytree(os.path.abspath("other"), "run", copy_function=os.symlink)
    before = snapshot("other")
    assert main(["report", "run"]) == main([*TRAIN, "--seed=1", "--overwrite"]) == 0
    assert snapshot("other") == before and bytes_of("run") != bytes_of("other")


def with_nan(manifest):
    manifest["ranking"]["popularity"] = float("nan")


DAMAGE = {
    "no vectors": lambda: shutil.rmtree("run/vectors"),
    "no output vectors": lambda: shutil.rmtree("run/output_vectors"),
    "no phrases": lambda: os.unlink("run/phrases.jsonl"),
    "other phrases": lambda: Path("run/phrases.jsonl").write_text("\n"),
    "another's output vectors": lambda: shutil.copy(
        "other/output_vectors/part-00000.parquet", "run/output_vectors"
    ),
    "a cut table": lambda: os.truncate("run/vectors/part-00000.parquet", 100),
    "a NaN in the ranking": lambda: edit("run/run.json", with_nan),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_refused_and_overwrite_makes_it_anew(damage, capsys):
    assert main(TRAIN) == main([*TRAIN, "--output=other", "--seed=1"]) == 0
    whole = bytes_of("run")
    DAMAGE[damage]()
    with pytest.raises(RayvecError, match="is damaged"):
        rayvec.load("run")
    assert main([*TRAIN, "--output=next", "--init-from=run"]) == 2
    assert main(TRAIN) == 2 and "pass --overwrite" in capsys.readouterr().err
    assert main([*TRAIN, "--overwrite"]) == 0 and bytes_of("run") == whole
    assert rayvec.load("run").recommend("1001")


def test_a_finished_run_is_read_whole_before_it_counts_as_finished():
    assert main([*TRAIN, "--dim=2000"]) == 0
    data = bytearray((part := Path("run/vectors/part-00000.parquet")).read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data)
    assert main([*TRAIN, "--dim=2000"]) == 2 and main([*TRAIN, "--dim=2000", "--overwrite"]) == 0
    assert rayvec.load("run").to_numpy().any()


@pytest.mark.parametrize("name", ["phrases.jsonl", "vocabulary.parquet", "encoded"])
def test_so_is_a_damaged_corpus(name):
    assert main(PREPARE) == 0
    os.rename(f"corpus/{name}", "gone")
    assert main(PREPARE) == main(["train", "corpus", "--output=run", *HERE]) == 2
    assert main([*PREPARE, "--overwrite"]) == main(["train", "corpus", "--output=run", *HERE]) == 0


@pytest.mark.parametrize("name", ["phrases.jsonl", "output_vectors"])
def test_a_run_of_an_older_format_must_have_its_files_too(name):
    os.rename(shutil.copytree(ROOT / "tests/fixtures/v1/run", Path("run")) / name, "gone")
    with pytest.raises(RayvecError, match="is damaged"):
        rayvec.load("run")


@pytest.mark.parametrize("target", ["a.txt", "scored.txt", "held/b.txt", "start.txt"])
def test_an_export_spares_all_that_a_run_rests_on(target, capsys):
    os.mkdir("held")
    for name in ("scored.txt", "held/b.txt"):
        shutil.copy("a.txt", name)
    assert (
        main(TRAIN) == main(["export", "run", "start.txt"]) == main([*PREPARE, "--phrases=0"]) == 0
    )
    others = ["--eval=scored.txt", "--validation=held", "--init-from=start.txt"]
    assert main(["train", "corpus", "--output=new", *others, *HERE]) == 0
    before = snapshot(".")
    assert main(["export", "new", target]) == 2 and "is the input" in capsys.readouterr().err
    assert snapshot(".") == before


STALLING = """
import time, rayvec, rayvec.vectors.export as export
export.write_word2vec = lambda *_, **__: time.sleep(100)
rayvec.load("run").export("out/a.bin")
"""


def test_the_next_export_removes_what_a_killed_one_left_and_spares_a_living_ones():
    assert main(TRAIN) == 0
    with subprocess.Popen([sys.executable, "-c", STALLING]) as process:
        try:
            (partial,) = wait_for(lambda: list(Path().glob("out/.*.partial")))
            assert main(["export", "run", "out/b.bin"]) == 0 and partial.exists()
        finally:
            process.send_signal(signal.SIGKILL)
    assert main(["export", "run", "out/a.bin"]) == 0
    assert sorted(os.listdir("out")) == ["a.bin", "b.bin"]


def test_no_escape_character_reaches_an_exception_or_the_page():
    name = "x\x1b[2J\x9b"
    Path(f"{name}.bin").write_bytes(b"\x93NUMPY")
    Path(f"{name}.parquet").write_bytes(b"PAR1\x15")
    calls = [(rayvec.load, it) for it in (name, f"{name}.bin", f"{name}.parquet")]
    for function, argument in [*calls, (rayvec.train, f"{name}.parquet")]:
        with pytest.raises(RayvecError) as error:
            function(argument, **{"address": "none"} if function is rayvec.train else {})
        assert not re.search("[\x1b\x9b]", "".join(traceback.format_exception(error.value)))
    lines = [[f"{name}{word}" for word in line] for line in topic_lines(300)]
    pairs = write_lines(
        Path(f"{name}.txt"), [(*line[:2], n) for n, line in enumerate(lines[:50]) if line[1:]]
    )
    rayvec.train(lines, name, eval=pairs, address="none", dim=4, epochs=2, quiet=True)
    assert main(["report", name]) == 0
    assert not re.search("[\x1b\x9b]", Path(name, "report.html").read_text())


def test_nothing_tells_users_to_install_the_projects_name():
    """That name is not ours on PyPI."""
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("pipeline/**/*.py*")]
    files += [*ROOT.glob("workers/**/*.py"), *ROOT.glob("deploy/*.*"), ROOT / "deploy/Dockerfile"]
    texts = {it: it.read_text() for it in files if it.suffix != ".pyc"}
    assert [
        it for it in texts if re.search(r"(?<![/\w])rayvec\[|[Ii]nstall\W+rayvec", texts[it])
    ] == []
