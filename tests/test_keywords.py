"""`rayvec.train` as Python's users meet it: its signature, its help and its errors."""

import inspect
import pydoc
import subprocess
import sys

import pyarrow as pa
import pytest

import rayvec
from helpers import ROOT, topic_lines
from rayvec import RayvecError
from rayvec.cli.main import main
from rayvec.options.given import OPTIONS
from rayvec.options.keywords import as_keywords
from rayvec.options.signatures import stub_of


def test_help_lists_every_keyword():
    parameters, text = inspect.signature(rayvec.train).parameters, pydoc.render_doc(rayvec.train)
    assert set(parameters) == {*OPTIONS, "input", "config", "on_epoch"} - {
        "trials",
        "budget_seconds",
    }
    assert {"trials", "budget_seconds", "dim"} < set(inspect.signature(rayvec.tune).parameters)
    assert "dim: int = 100" in text and "dim: length of a vector" in text and "--" not in text
    assert "dim" not in inspect.signature(rayvec.prepare).parameters


def test_the_stub_is_current():
    stub = (ROOT / "pipeline/rayvec/__init__.pyi").read_text()
    assert stub == stub_of(rayvec.train, rayvec.tune, rayvec.prepare), "run `make stubs`"
    assert str(rayvec.__all__).replace("'", '"') in stub


def test_a_type_checker_sees_the_keywords(tmp_path):
    (tmp_path / "use.py").write_text(
        "import pathlib, rayvec\n"
        "rayvec.train('a', dim=3, init_from=pathlib.Path(), window='all', trainer_memory='4GB')\n"
        "rayvec.train('a', dims=3)\n"
        "rayvec.train('a', loss='nce')\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", f"--cache-dir={tmp_path}"]
    files = [tmp_path / "use.py", "pipeline/rayvec/__init__.pyi"]
    found = subprocess.run([*command, *files], cwd=ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in found.splitlines() if ": error" in line] == ["3", "4"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 2}, "Unknown option 'workers'. Use `threads`."),
        ({"vector_size": 9, "sg": 1}, 'Use `dim`. .* Use architecture="skipgram"'),
        ({"negative": 0}, '`negative` must be .* use loss="hs"'),
        ({"min_count": 0}, "^`min_count` must be"),
        ({"order_by": "t"}, "^`order_by` needs `group_by`"),
        ({"trials": 3}, "`trials` is a keyword of rayvec.tune"),
        ({"on_epoch": 3}, "on_epoch must be a function"),
        ({"column": "--dim"}, "has no column '--dim'. Give `column` one of"),
    ],
)
def test_mistakes_are_told_in_keywords_before_ray_starts(options, message, monkeypatch):
    monkeypatch.setattr("rayvec.runtime.connection.connect", None)
    with pytest.raises(RayvecError, match=message):
        rayvec.train(pa.table({"text": ["a b"]}), address="local", **options)


def test_gensims_names_for_the_input_and_on_the_command_line(capsys):
    with pytest.raises(RayvecError, match="Pass the sentences as the first argument"):
        rayvec.train(sentences=[["a"]])
    with pytest.raises(TypeError, match="input"):
        rayvec.train()
    assert main(["train", "a", "--workers=2"]) == 2 and "Use --threads" in capsys.readouterr().err


def test_warnings_and_methods_speak_of_keywords_too(capsys, tmp_path):
    vectors = rayvec.train(
        topic_lines(200, words=3), min_count=1, address="none", loss="hs", quiet=True, sample=1e-4
    )
    assert "Consider a higher `sample`, or sample=0." in capsys.readouterr().err
    with pytest.raises(RayvecError, match='Use vectors="input"'):
        vectors.export(tmp_path / "a.bin", "output")


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("Pass --overwrite to replace it", "Pass overwrite=True to replace it"),
        ("--lowercase was False (--min-count 2).", "`lowercase` was False (min_count=2)."),
        ("with --lr below 0.05, or --loss ns.", 'with `lr` below 0.05, or loss="ns".'),
        (
            "A node's '--dim' and \"it's --dim\" want --dim",
            "A node's '--dim' and \"it's --dim\" want `dim`",
        ),
        ("/a/--dim or --dim/b or --dims. See `rayvec train --dim`.", None),
    ],
)
def test_only_our_own_flags_are_respelled(message, wanted):
    assert as_keywords(message) == (wanted or message)
