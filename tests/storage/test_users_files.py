"""Only what rayvec wrote is skipped, replaced or removed, under whatever name it is reached."""

import errno
import os
import shutil
import stat
import threading

import pytest

import rayvec
from helpers import bytes_of, interrupted, prepare, report_of, snapshot, topic_lines, train_inline
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.runtime.inline import Inline
from rayvec_workers.storage.location import Location

TEXT = "\n".join(map(" ".join, topic_lines(300)))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(*names, text="mine"):
    for name in names:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "w") as file:
            file.write(text)
    return dict.fromkeys(names, text)


def are_intact(files):
    return {name: Location.of(name).read().to_pybytes().decode() for name in files} == files


@pytest.fixture
def run():
    put("a.txt", text=TEXT)
    train_inline("a.txt", "run")
    os.symlink("run", "latest")


def test_an_input_that_is_the_work_dir_is_read_whole(corpus_file):
    put("mail/work/a", "mail/vectors/b", "mail/rayvec-corpus-notes/c", "mail/report.html")
    shutil.copy(corpus_file, "mail/d")
    interrupted("mail", "run", work_dir="mail")
    train_inline("mail", "run", work_dir="mail")
    assert report_of("run")["input"]["files"] == 5 and report_of("run")["resumed_from_round"] == 3


@pytest.mark.parametrize("output", ["data", "link"])
def test_an_input_that_is_the_output_is_read_whole(output):
    files = put("data/corpus.json", text='{"text": "from json"}\n')
    files |= put("data/encoded.txt", "data/vocabulary.parquet.txt", "data/report.html", text=TEXT)
    os.symlink("data", "link")
    for dim in (4, 4, 8):
        assert "json" in train_inline("data", output, dim=dim, overwrite=True)
        assert report_of("data")["input"]["files"] == 4 and are_intact(files)


def test_a_half_moved_result_is_no_input(monkeypatch):
    put("data/a.txt", text=TEXT)
    move, allowed = Location.move_to, iter(range(2))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Location, "move_to", lambda *paths: (next(allowed), move(*paths)))
        train_inline("data", "data")
    assert len(train_inline("data", "data")) and report_of("data")["input"]["files"] == 1


def test_overwriting_removes_the_old_runs_files_and_no_others(corpus_file):
    train_inline(corpus_file, "run", phrases=1)
    assert main(["report", "run"]) == 0
    files = put("run/vectors/notes.txt", "run/output_vectors/old/part-00000.parquet")
    interrupted(corpus_file, "run", dim=8, overwrite=True)
    files |= put("run/work/notes.txt", "run/work/checkpoint/copy/checkpoint.json")
    assert train_inline(corpus_file, "run", dim=8).dim == 8 and are_intact(files)
    assert sorted(os.listdir("run")) == [
        "output_vectors",
        "report.json",
        "run.json",
        "vectors",
        "work",
    ]
    assert sorted(os.listdir("run/work")) == ["checkpoint", "notes.txt"]


def test_a_users_page_and_phrases_are_not_the_runs(run, capsys):
    files = put("run/report.html", "run/phrases.jsonl")
    assert rayvec.load("run").tokenize("a b") == ["a", "b"]
    assert main(["report", "run"]) == 2 and "Move it away" in capsys.readouterr().err
    with pytest.raises(RayvecError, match=r"phrases\.jsonl exists.*Move it away"):
        train_inline("a.txt", "run", phrases=1, overwrite=True)
    assert are_intact(files)


def test_a_file_that_comes_during_training_is_not_replaced_and_no_work_is_lost(run):
    class Meddling(Inline):
        def start(self, *arguments, **options):
            put("new/report.json")
            return super().start(*arguments, **options)

    with pytest.raises(RayvecError, match=r"report\.json exists.*Move it away"):
        train_inline("a.txt", "new", Meddling())
    os.rename("new/report.json", "new/mine.json")
    train_inline("a.txt", "new", runtime="no training is needed")
    assert bytes_of("new") == bytes_of("run") and are_intact({"new/mine.json": "mine"})


def test_a_users_unfinished_download_is_not_taken_for_ours(run):
    files = put("new/work/big.iso.partial")
    with pytest.raises(RayvecError, match=r"work exists.*Move it away"):
        train_inline("a.txt", "new")
    assert are_intact(files)
    os.rename("new/work/big.iso.partial", "new/work/.0123456789ab.partial")
    train_inline("a.txt", "new")
    assert not os.path.exists("new/work")


def test_preparing_again_keeps_a_users_files(run):
    rayvec.prepare("a.txt", "corpus", min_count=1, phrases=1)
    files = put("corpus/encoded/notes.txt")
    rayvec.prepare("a.txt", "corpus", min_count=2, overwrite=True)
    assert sorted(os.listdir("corpus")) == ["corpus.json", "encoded", "vocabulary.parquet"]
    assert are_intact(files) and len(train_inline("corpus", "new", min_count=2))


@pytest.mark.parametrize(
    "arguments",
    [
        "export latest run/vectors/part-00000.parquet",
        "export run latest/output_vectors/part-00000.parquet",
        "export run latest/vectors/more.bin",
        "export run/vectors/part-00000.parquet latest/output_vectors/part-00000.parquet",
        "export run.bin part.parquet",
        "export run.bin alias.bin",
        "export run corpus/vocabulary.parquet",
        "export run a.txt",
        "export latest/vectors alias.txt",
        "neighbors run/vectors --all --output run/vectors/part-00000.parquet",
        "neighbors run/vectors --all --output latest/vectors/neighbors.parquet",
    ],
)
def test_an_export_replaces_no_model_corpus_or_input(arguments, run, capsys):
    prepare("a.txt", "corpus")
    rayvec.load("run").export("run.bin")
    links = {"alias.bin": "run.bin", "alias.txt": "a.txt"}
    for name, target in (links | {"part.parquet": "run/vectors/part-00000.parquet"}).items():
        os.symlink(target, name)
    before = snapshot(".")
    assert main(arguments.split()) == 2 and "Name another file" in capsys.readouterr().err
    assert snapshot(".") == before


def test_an_export_spares_input_files_past_those_that_a_run_lists():
    put(*(f"data/{number:04}.txt" for number in range(1002)), text="a b")
    vectors = train_inline("data", "run")
    with pytest.raises(RayvecError, match="is the input"):
        vectors.export("data/1001.txt")
    for _ in range(2):
        vectors.export("data/vectors.txt")


def test_an_export_keeps_a_targets_permissions_and_link(run):
    put("store/v.bin")
    os.chmod("store/v.bin", 0o640)
    os.symlink("store/v.bin", "v.bin")
    rayvec.load("run").export("v.bin")
    assert os.readlink("v.bin") == "store/v.bin" and os.stat("v.bin").st_mode & 0o777 == 0o640
    assert rayvec.load("store/v.bin").tokens == rayvec.load("run").tokens


def test_an_export_writes_into_a_pipe(run):
    os.mkfifo("pipe.txt")
    writer = threading.Thread(target=rayvec.load("run").export, args=["pipe.txt"], daemon=True)
    writer.start()
    with open("pipe.txt") as pipe:
        assert len(pipe.readlines()) == len(rayvec.load("run")) + 1
    assert stat.S_ISFIFO(os.stat("pipe.txt").st_mode)


@pytest.mark.parametrize("model", ["latest", "latest/vectors", "run/vectors/part-00000.parquet"])
def test_a_refresh_never_replaces_its_own_model(model, run):
    before = snapshot("run")
    with pytest.raises(RayvecError, match="Choose a new --output"):
        train_inline("a.txt", "run", init_from=model, overwrite=True)
    assert snapshot("run") == before


def test_a_run_never_removes_its_own_input(corpus_file):
    interrupted(corpus_file, "run")
    (corpus,) = [name for name in os.listdir("run/work") if name.startswith("corpus-")]
    before = snapshot("run")
    with pytest.raises(RayvecError, match="would replace or remove"):
        train_inline(f"run/work/{corpus}", "run", dim=4, overwrite=True)
    assert snapshot("run") == before


def test_an_output_that_is_an_input_file_is_refused():
    files = put("data/a.txt", "data/b.txt", text=TEXT)
    with pytest.raises(RayvecError, match=r"a\.txt is a file"):
        train_inline("data", "data/a.txt")
    assert are_intact(files)


@pytest.mark.parametrize("options", [{"dim": 4, "overwrite": True}, {}])
def test_a_copy_of_a_run_leaves_the_originals_corpus(options, corpus_file, capsys):
    interrupted(corpus_file, "a", work_dir="scratch")
    shutil.copytree("a", "b")
    before = snapshot("scratch")
    train_inline(corpus_file, "b", work_dir="scratch", **options)
    assert snapshot("scratch") == before
    os.rename("a", "moved")
    train_inline(corpus_file, "moved", work_dir="scratch")
    assert not capsys.readouterr().err and not os.listdir("scratch")


@pytest.mark.parametrize("other_disk", [False, True])
def test_work_may_be_a_link_to_a_scratch_disk(other_disk, corpus_file, tmp_path, monkeypatch):
    replace = os.replace

    def within_a_disk(source, target):
        if len({"/scratch/" in os.path.realpath(path) for path in (source, target)}) > 1:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    if other_disk:
        monkeypatch.setattr(os, "replace", within_a_disk)
    os.mkdir("scratch"), os.mkdir("run"), os.symlink(tmp_path / "scratch", "run/work")
    train_inline(corpus_file, "calm", trainers=2)
    interrupted(corpus_file, "run")
    shutil.copytree("run", "copy", symlinks=True)
    with pytest.raises(RayvecError, match=r"where the run in .*/run keeps its work"):
        train_inline(corpus_file, "copy", dim=4, overwrite=True)
    train_inline(corpus_file, "run", trainers=2)
    assert bytes_of("run") == bytes_of("calm") and report_of("run")["resumed_from_round"] == 3
    assert os.path.islink("run/work") and not os.listdir("scratch")
