"""Every option means the same in `train`, `prepare`, `tune`, `submit`, `eval` and a refresh.

Each has a tiny input that it visibly changes. Every way of asking must then give the same result,
or refuse the option by name.
"""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import yaml

import rayvec
from helpers import flags, report_of, topic_lines, write_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.cli.submit import job_arguments
from rayvec.cluster import checks
from rayvec.options.given import OPTIONS
from rayvec.options.sections import InputOptions
from rayvec.runtime.inline import Inline

# All that `tune` would search or fill in is fixed, so that its one trial is the run of `train`.
FIXED = {"architecture": "skipgram", "window": 3, "negative": 3, "ns_exponent": 0.75, "sample": 0}
FIXED |= {"lr": 0.05, "epochs": 2, "context": "both", "holdout": 0, "min_count": 1, "dim": 4}
FIXED |= {"threads": 1, "address": "none"}
EVENTS = {"column": "item", "group_by": "user"}
GRAPH = {"edges": True, "walks": 2, "walk_length": 6}
OLD = {"init_from": "old"}


@dataclasses.dataclass
class Case:
    value: object
    input: str = "text.txt"
    beside: dict = dataclasses.field(default_factory=dict)


CASES = {
    "architecture": Case("cbow"),
    "loss": Case("hs"),
    "dim": Case(6),
    "window": Case("all"),
    "fixed_window": Case(True),
    "negative": Case(7),
    "ns_exponent": Case(-0.5),
    "sample": Case(0.005),
    "sample_rule": Case("paper", beside={"sample": 0.005}),
    "epochs": Case("auto", "edges.txt", GRAPH | {"walks": 20, "walk_length": 40}),
    "lr": Case(0.02),
    "min_lr": Case(0.04),
    "seed": Case(5, "edges.txt", GRAPH),
    "context": Case("before"),
    "holdout": Case(20),
    "repeats": Case(True, beside={"holdout": 20}),
    "subwords": Case("2-3", beside={"buckets": 2_000_000}),
    "buckets": Case(7, beside={"subwords": "2-3"}),
    "attributes": Case("tags.csv", "parted.txt", {"token_separator": ";", "lowercase": True}),
    "attribute_key": Case("like", beside={"attributes": "alike.csv"}),
    "input_format": Case("text", "text.csv"),
    "column": Case("other", "two.csv"),
    "group_by": Case("user", "events.csv", {"column": "item"}),
    "order_by": Case("rank", "events.csv", EVENTS),
    "session_gap": Case(2, "events.csv", EVENTS | {"order_by": "clock"}),
    "encoding": Case("latin-1", "latin.txt"),
    "encoding_errors": Case("ignore", "latin.txt"),
    "tokenizer": Case("words"),
    "lowercase": Case(True),
    "min_count": Case(30),
    "max_vocab": Case(20),
    "phrases": Case(1, beside={"phrase_threshold": 1}),
    "phrase_threshold": Case(1, beside={"phrases": 1}),
    "phrase_min_count": Case(0, beside={"phrases": 1, "phrase_threshold": 1}),
    "no_header": Case(True, "bare.csv", {"column": "2", "group_by": "1"}),
    "separator": Case("::", "events.dat", EVENTS),
    "token_separator": Case(";", "parted.txt"),
    "null_values": Case("t0w0", "events.csv", EVENTS),
    "time_format": Case("%d/%m/%Y", "events.csv", EVENTS | {"order_by": "day"}),
    "edges": Case(True, "edges.txt"),
    "edge_columns": Case("2,1", "edges.txt", GRAPH | {"directed": True}),
    "bipartite": Case(True, "edges.txt", GRAPH | {"eval": "kinds.txt"}),
    "weight": Case("3", "edges.txt", GRAPH),
    "directed": Case(True, "edges.txt", GRAPH),
    "walks": Case(3, "edges.txt", GRAPH),
    "walk_length": Case(9, "edges.txt", GRAPH),
    "return_p": Case(0.1, "edges.txt", GRAPH),
    "explore_q": Case(0.1, "edges.txt", GRAPH),
    "init_from": Case("old"),
    "freeze": Case(True, beside=OLD),
    "count_decay": Case(0.5, beside=OLD),
    "align_to": Case("old"),
    "eval": Case("parted.txt", beside={"token_separator": ";"}, input="parted2.txt"),
    "validation": Case("text.txt"),
    "address": Case("127.0.0.1:1"),
    "trainers": Case(2),
    "threads": Case(3, "tiny.txt", {"epochs": 1}),
    "shards": Case(2),
    "shares": Case("0:1,9", beside={"trainers": 2}),
    "device": Case("nowhere"),
    "backend": Case("torch"),
    "shard_labels": Case("market=on-demand"),
    "trainer_memory": Case("1MiB", "wide.txt", {"dim": 128, "shards": 2, "epochs": 1}),
    "wait_seconds": Case(7),
    "stall_seconds": Case(77),
    "work_dir": Case("scratch"),
    "checkpoint_seconds": Case(0),
    "overwrite": Case(True),
    "quiet": Case(True),
}
# These have tests of their own below; and every run here is found by its --output.
OF_A_SEARCH = {"trials": 2, "budget_seconds": 0.001}


def test_every_option_has_a_case():
    assert {*CASES, *OF_A_SEARCH, "output"} == set(OPTIONS)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    lines = [line for line in topic_lines(400, topics=4, words=10) if len(line) > 4]
    styled = [[line[0].title(), f"{line[1]}!", *line[2:]] for line in lines]
    events = [
        (f"u{user}", item, rank, f"{rank % 28 + 1}/{rank % 12 + 1}/2025", rank + rank // 3)
        for user, line in enumerate(lines)
        for item, rank in zip(line, rng.permutation(len(line)), strict=True)
    ]
    header = [("user", "item", "rank", "day", "clock")]
    tables = {
        "text.txt": (" ", styled),
        "tiny.txt": (" ", styled[:40]),
        "wide.txt": (" ", rng.integers(6000, size=(1500, 8)).tolist()),
        "text.csv": (" ", styled),
        "parted.txt": (";", styled),
        "parted2.txt": (";", styled[::2]),
        "two.csv": (",", [("text", "other"), *((" ".join(a), " ".join(a[::-1])) for a in lines)]),
        "events.csv": (",", header + events),
        "events.dat": ("::", header + events),
        "bare.csv": (",", events),
        "edges.txt": (
            " ",
            [(f"n{a}", f"n{b}", b % 3 + 0.5) for a, b in rng.integers(30, size=(150, 2))],
        ),
        "kinds.txt": (" ", [(f"1:n{n}", f"2:n{n}", f"1:n{n + 1}") for n in range(20)]),
        "alike.csv": (",", [("token", "like"), *((f"t{t}w1", f"t{t}w2") for t in range(4))]),
        "tags.csv": (",", [("token", "tags"), *((f"T{t}W1", f"all;topic{t}") for t in range(5))]),
    }
    for name, (separator, rows) in tables.items():
        (folder / name).write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    (folder / "latin.txt").write_text(
        (folder / "text.txt").read_text().replace("w", "é"), "latin-1"
    )
    rayvec.train(folder / "tiny.txt", folder / "old", quiet=True, **FIXED)
    return folder


@dataclasses.dataclass
class Asking:
    """Runs commands from a folder that has the inputs, and says what they visibly did."""

    folder: Path
    capsys: object
    limits: dict
    is_taken: bool = False  # whether each output already holds another run

    def output(self, name):
        if self.is_taken:
            rayvec.train([["a", "b"]] * 9, name, quiet=True, **FIXED)
        return name

    def result(self, output, *commands):
        """Returns the first refusal, or else all that can be seen of the run."""
        for command in commands:
            self.capsys.readouterr()
            if main(list(map(str, command))):
                return self.capsys.readouterr().err.splitlines()[-1]
        vectors, report = rayvec.load(self.folder / output), report_of(self.folder / output)
        scratch, last = self.folder / "scratch", report["epochs"][-1]
        seen = {
            name: report[name] for name in ("trainers", "threads", "shards", "backend", "rounds")
        }
        seen |= {"tokens": vectors.tokens, "counts": vectors.counts.tolist(), **self.limits}
        seen["vectors"] = vectors.to_numpy().tobytes() if report["threads"] == 1 else None
        seen["scored on"] = [Path(score["name"].split(" (")[0]).name for score in last["eval"][:1]]
        seen["validation"] = last.get("validation_loss")
        seen["checkpoints"] = report["seconds"]["checkpoint"] > 0
        seen["progress"] = "starting" in self.capsys.readouterr().err
        seen["scratch"] = scratch.exists() and not scratch.rmdir()
        return seen

    def train(self, input, options, output="train"):
        return self.result(output, ["train", input, *flags(**options, output=self.output(output))])

    def prepare_and_train(self, input, options):
        reading = {name: options[name] for name in options if name in InputOptions.names()}
        rest = {name: options[name] for name in options if name not in reading}
        reading |= {name: options[name] for name in ("seed", "address") if name in options}
        prepare = ["prepare", input, *flags(**reading, output="prepared")]
        return self.result(
            "after", prepare, ["train", "prepared", *flags(**rest, output=self.output("after"))]
        )

    def tune(self, input, options):
        return self.result("tune", ["tune", input, *flags(**options, output=self.output("tune"))])

    def submit(self, input, options):
        """With the options in a config file, and from another folder, as a job is."""
        Path("job.yaml").write_text(yaml.safe_dump(options))
        arguments = job_arguments(
            ["train", input, "--config=job.yaml", f"--output={self.output('job')}"]
        )
        os.chdir(self.folder / "train" if Path("train").is_dir() else self.folder.parent)
        try:
            return self.result("job", arguments)
        finally:
            os.chdir(self.folder)


@pytest.fixture
def asking(inputs, tmp_path, monkeypatch, capsys):
    for path in inputs.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    # In one process nothing waits or stalls, so these two show only in what the runtime is told.
    limits, wait = {}, checks.when_schedulable
    monkeypatch.setattr(Inline, "watch", lambda _, limit, warn: limits.update(stall=limit()))
    monkeypatch.setattr(checks, "when_schedulable", lambda *a: limits.update(wait=a[2]) or wait(*a))
    return Asking(tmp_path, capsys, limits)


def score_of(score):
    """Without the baselines, which `eval` gives only if it is shown the training input."""
    recall = [row for row in score["recall"] if row["method"] in ("recommend", "cosine")]
    return score | {"recall": recall, "verdict": None}


@pytest.mark.parametrize("name", CASES)
def test_an_option_means_the_same_everywhere(name, asking):
    case = CASES[name]
    plain = FIXED | {"eval": case.input} | case.beside
    options, asking.is_taken = plain | {name: case.value}, name == "overwrite"
    expected = asking.train(case.input, options)
    assert expected != asking.train(case.input, plain, "plain")
    is_refused = name in ("address", "device", "shard_labels")
    assert isinstance(expected, str) == is_refused, expected
    no_scratch = {"scratch": False}  # a run on a prepared corpus makes none of its own
    assert asking.prepare_and_train(case.input, options) == (
        expected if is_refused else expected | no_scratch
    )
    assert asking.submit(case.input, options) == expected
    tuned = asking.tune(case.input, options)
    if name in ("init_from", "freeze", "count_decay", "align_to", "validation", "work_dir"):
        assert "`rayvec tune` takes no" in tuned and "Did you mean" not in tuned
        with pytest.raises(RayvecError, match=f"Drop `{name}`"):
            rayvec.tune(case.input, **{name: case.value})
    else:
        assert tuned == expected
    if is_refused:
        return

    for run in ("train", "after"):
        trained = report_of(run)["epochs"][-1]["eval"][0]
        assert trained["covered"]
        assert score_of(trained) == score_of(rayvec.load(run).evaluate(options["eval"]))
        refresh = ["train", case.input, *flags(init_from=run, output=f"{run}-more", epochs=1)]
        assert main(refresh) == (2 if name == "loss" else 0)
        if name != "loss":
            assert set(rayvec.load(f"{run}-more")) == set(rayvec.load(run))
            read = report_of(f"{run}-more")["input"]
            assert (read["lines"], read["tokens_read"]) == tuple(
                report_of(run)["input"][key] for key in ("lines", "tokens_read")
            )


@pytest.mark.parametrize("name", OF_A_SEARCH)
def test_a_searchs_limits_are_its_alone(name, asking):
    options = {key: value for key, value in FIXED.items() if key != "lr"} | {"eval": "text.txt"}
    limit = {name: OF_A_SEARCH[name]}
    command = job_arguments(
        ["tune", "text.txt", *flags(**options | {"trials": 3} | limit, output="a")]
    )
    assert main(command) == 0
    assert len(report_of("a")["tuning"]["trials"]) == {"trials": 2, "budget_seconds": 1}[name]
    for call in (rayvec.train, rayvec.prepare):
        with pytest.raises(RayvecError, match=name):
            call("text.txt", "b", **limit)


@pytest.mark.parametrize("name", sorted(set(CASES) - {*InputOptions.names(), "seed"}))
def test_prepare_uses_an_option_or_refuses_it(name, asking):
    if name not in ("address", "wait_seconds", "overwrite", "quiet"):
        with pytest.raises(RayvecError, match=f"not `{name}`"):
            rayvec.prepare("text.txt", "prepared", **{name: CASES[name].value})
    elif name == "address":
        with pytest.raises(RayvecError, match=r"127\.0\.0\.1:1"):
            rayvec.prepare("text.txt", "prepared", address=CASES[name].value)
    else:
        assert Path(rayvec.prepare("text.txt", "prepared", **{name: CASES[name].value})).is_dir()


def test_a_run_records_where_each_value_came_from(asking):
    Path("mine.yaml").write_text("dim: 4\nwindow: 2")
    rayvec.prepare("events.csv", "prepared", **EVENTS)
    first = rayvec.train("prepared", "a", config="mine.yaml", window=3).report["origins"]
    assert [
        first.get(name) for name in ("window", "dim", "negative", "group_by", "lr", "seed")
    ] == [
        "given",
        "config file",
        "implied config",
        "prepared corpus",
        "data",
        None,
    ]
    second = rayvec.train("events.csv", init_from="a", config="sessions").report["origins"]
    assert (second["group_by"], second["window"]) == ("old model", "shipped config")


@pytest.mark.parametrize("name", ["subwords", "max_vocab", "no_header"])
def test_what_an_old_model_lends_can_be_taken_back_in_a_job(name, asking):
    lending = {
        "subwords": "2-3",
        "max_vocab": 20,
        "no_header": True,
        "column": "2",
        "group_by": "1",
    }
    rayvec.train("bare.csv", "a", **FIXED | lending)
    taken_back = ["--header", *flags(**EVENTS)] if name == "no_header" else flags(**{name: "none"})
    input = "events.csv" if name == "no_header" else "bare.csv"
    assert main(job_arguments(["train", input, "--init-from=a", "--output=b", *taken_back])) == 0
    settings = report_of("b")["settings"]
    assert not settings.get(name) and all(settings[key] for key in lending if key != name)


def test_a_refresh_on_input_of_another_form_is_read_as_that_form(asking):
    old = rayvec.train("events.dat", "a", separator="::", **FIXED | EVENTS)
    lines = [["t0w0", "t0w1", "new"]] * 5
    for input in ("events.csv", lines, write_lines(Path("more.txt"), lines)):
        assert set(rayvec.train(input, init_from="a")) - {"new"} == set(old)
    assert old.evaluate("more.txt")["questions"] == 5


@pytest.mark.parametrize("name", ["eval", "validation"])
def test_a_file_to_score_that_is_added_to_a_finished_run_is_not_ignored(name, asking):
    first = rayvec.train("text.txt", "a", **FIXED, **{name: "tiny.txt"}).report
    assert rayvec.train("text.txt", "a", **FIXED).report == first
    with pytest.raises(RayvecError, match=rf"{name}.*text\.txt.*overwrite"):
        rayvec.train("text.txt", "a", **FIXED, **{name: "text.txt"})
    again = rayvec.train("text.txt", "a", overwrite=True, **FIXED, **{name: "text.txt"}).report
    assert again["epochs"] != first["epochs"]
    assert rayvec.train("text.txt", "a", **FIXED, **{name: "text.txt"}).report == again


@pytest.mark.parametrize("command", ["train", "prepare", "tune"])
def test_a_tokenizer_is_known_by_what_it_makes_of_the_input(command, asking):
    def tokenizer(line):
        return [word for word in line.split() if word not in Path("stop").read_text().split()]

    def made(**more):
        options = {"tokenizer": tokenizer, **more} | ({} if command == "prepare" else FIXED)
        options |= (
            {"eval": write_lines(Path("e"), [["t1w0", "t1w1"]] * 12)} if command == "tune" else {}
        )
        getattr(rayvec, command)("tiny.txt", "a", **options)
        manifest = Path("a", "corpus.json" if command == "prepare" else "run.json")
        return json.loads(manifest.read_text())["words"], manifest.stat().st_mtime_ns

    Path("stop").write_text("t0w0")
    words, _ = first = made()
    assert made() == made(overwrite=True) == first
    Path("stop").write_text("t0w0 t0w1")
    with pytest.raises(RayvecError, match="your tokenizer splits the input otherwise"):
        made()
    assert made(overwrite=True)[0] == words - 1


def test_tune_gives_the_warnings_of_attributes_once(asking, capsys):
    Path("more.csv").write_text("token,tag\nt0w0,a\nt0w1,a\nunseen,b\n,c\n")
    options = {key: value for key, value in FIXED.items() if key != "lr"}
    rayvec.tune("text.txt", attributes="more.csv", eval="text.txt", trials=2, quiet=True, **options)
    said = capsys.readouterr().err
    assert said.count("rows without a token") == said.count("tokens that get no vector") == 1


def test_warnings_past_the_twentieth_are_counted(tmp_path, capsys):
    for number in range(25):
        (tmp_path / f"{number:02}.csv").write_text("A title\nuser,text\n1,a b\n2,b a\n")
    report = rayvec.train(tmp_path, quiet=True, **FIXED).report
    said = capsys.readouterr().err.splitlines()
    assert [f"warning: {text}" for text in report["input"]["warnings"]] == said
    assert len(said) == 21 and "5 more warnings" in said[-1]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_a_lent_encoding_never_garbles_utf8(encoding, asking):
    Path("old.txt").write_text("café thé\n" * 9, encoding)
    Path("new.txt").write_text("café thé\n" * 9, "utf-8")
    old = rayvec.train("old.txt", "a", encoding=encoding, **FIXED)
    for input in ("old.txt", "new.txt"):
        assert set(rayvec.train(input, init_from="a")) == {"café", "thé"}
        assert old.evaluate(input, kind="sessions")["covered"] == 9


def test_lent_columns_give_way_to_an_input_that_has_no_use_for_them(asking):
    events = pyarrow.csv.read_csv("events.csv")
    old = rayvec.train(events, "a", order_by="rank", eval="text.txt", **FIXED | EVENTS)
    texts = pa.table({"user": [1, 2], "rank": [1, 2], "words": ["t0w0 t0w1"] * 2})
    plain = write_lines(Path("more.txt"), [["t0w0", "t0w1"]])
    for input, options in ((texts, {"column": "words"}), (texts["words"], {}), (plain, {})):
        assert set(rayvec.train(input, init_from="a", **options)) == set(old)
    with pytest.raises(RayvecError, match=r"no column 'rank'.*has lent.*`order_by`.*none"):
        rayvec.train(events.drop(["rank"]), init_from="a")
    assert len(rayvec.train(events.drop(["rank"]), init_from="a", order_by="none")) == len(old)


def test_a_graphs_ways_of_reading_are_lent_to_edges_alone(asking):
    Path("links.csv").write_text(
        "from,to,cost\n" + "".join(f"n{n},n{n % 5},2\n" for n in range(20))
    )
    Path("nodes.csv").write_text("node,tags\nn1,a;b\nn2,a\n")
    options = {"weight": "cost", "attributes": "nodes.csv", "token_separator": ";"}
    old = rayvec.train("links.csv", "a", **FIXED | GRAPH | options)
    assert set(rayvec.train([("n1", "n2")], init_from="a")) == set(old)
    assert old.evaluate(write_lines(Path("s.txt"), [["n1", "n2"]] * 12))["covered"] == 12


@pytest.mark.parametrize("given", [{"walks": 40}, {"sample": 1e-4}])
def test_a_value_that_is_given_is_not_taken_for_the_default_that_follows_the_data(given, asking):
    options = {"epochs": 1, "dim": 4, "quiet": True}
    options |= {"edges": True, "directed": True, "walk_length": 4} if "walks" in given else {}
    rayvec.train("edges.txt", "a", **options | given)
    with pytest.raises(RayvecError, match=f"{next(iter(given))}.* was"):
        rayvec.train("edges.txt", "a", **options)


def test_a_search_that_resumes_spares_a_run_that_was_trained_meanwhile(asking, monkeypatch):
    options = FIXED | {"eval": "text.txt"}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rayvec.tuning.search.run_trial", lambda _: 1 / 0)
        rayvec.tune("text.txt", "a", **options)
    rayvec.train("tiny.txt", "a", **FIXED)
    with pytest.raises(RayvecError, match="a run that was not tuned"):
        rayvec.tune("text.txt", "a", **options)


def test_input_in_memory_is_compared_under_the_defaults_that_its_run_had(asking):
    pairs = [(number, number // 2) for number in range(30)]
    options = {"edges": True, "epochs": 1, "dim": 4}
    first = rayvec.train(pairs, "a", walks=10, **options).report
    manifest = json.loads(Path("a/run.json").read_text())
    manifest["recipe"]["origins"]["walks"] = "implied config"  # as if the default had been 10
    Path("a/run.json").write_text(json.dumps(manifest))
    assert rayvec.train(pairs, "a", **options).report == first
    with pytest.raises(RayvecError, match="the input has changed"):
        rayvec.train(pairs[1:], "a", **options)


def test_a_lent_no_header_gives_way_to_a_file_that_has_one(asking):
    rayvec.train("bare.csv", "a", no_header=True, column="2", group_by="1", **FIXED)
    with pytest.raises(RayvecError, match=r"no column '2'.*has lent"):
        rayvec.train("events.csv", init_from="a")
    assert "item" not in rayvec.train("events.csv", init_from="a", **EVENTS)


def test_lent_edges_do_not_take_short_walks_for_edges(asking):
    rayvec.train("edges.txt", "a", **FIXED | GRAPH)
    walks = write_lines(Path("walks.txt"), [["n1", "n2", "n1", "n3"], ["n2", "n1", "n3", "n1"]])
    with pytest.raises(RayvecError, match="edges=False"):
        rayvec.train(walks, init_from="a")
