import pytest

from helpers import ROOT, make_config
from rayvec import RayvecError
from rayvec.cli.parser import given_by, parse
from rayvec.cli.submit import job_arguments
from rayvec.options.given import OPTIONS, shipped_configs
from rayvec.options.resolving import resolve
from rayvec.options.sections import flag


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": 3}, "Unknown option 'dims'. Did you mean dim"),
        ({"dim": 0}, "--dim must be greater than or equal to 1, not 0"),
        ({"dim": 2.5}, "--dim must be a valid integer"),
        ({"epochs": True}, "--epochs must be a number"),
        ({"lr": "nan"}, "--lr must be a finite number"),
        ({"window": "some"}, "--window must .* or must be 'all'"),
        ({"max_vocab": 1}, "--max-vocab must be greater than or equal to 2"),
        ({"trainers": 0}, "--trainers"),
        ({"negative": 0}, "--negative"),
        ({"sample": -1}, "--sample"),
        ({"loss": "softmax"}, "'ns' or 'hs'"),
        ({"tokenizer": "spaces"}, "'whitespace' or 'words'"),
        ({"encoding": "hex"}, "text encoding"),
        ({"shard_labels": "spot"}, "KEY=VALUE"),
        ({"trainer_memory": "much"}, "--trainer-memory"),
        ({"lr": 0.01, "min_lr": 0.1}, "--min-lr must not exceed --lr"),
        ({"order_by": "t"}, "needs --group-by"),
        ({"freeze": True}, "need --init-from"),
        ({"backend": "numba", "device": "cuda"}, "cpu only"),
        ({"backend": "triton"}, "needs --device cuda"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(RayvecError, match=message):
        make_config(options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dim: 3\nwindw: 2", r"'windw' in .*a\.yaml\. Did you mean window"),
        ("dim: -3", r"dim in .*a\.yaml must be"),
        ("dim: 3\nlr: 0.1\ndim: 4", "'dim' again on line 3"),
        ("dim: [3", r"not valid YAML.*line 1"),
        ("- 3", "option: value"),
        ("dim: !!python/object/apply:int [3]", "not valid YAML"),
    ],
)
def test_bad_files_are_refused_by_place(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(RayvecError, match=message):
        make_config({}, tmp_path / "a.yaml")


def test_flags_win_over_the_file(tmp_path):
    (tmp_path / "a.yaml").write_text("dim: 3\nsample: 1e-5\nlowercase: yes\nwindow: all", "utf-16")
    parsed = parse(
        ["train", "a", "--dim", "7", "b", "--no-lowercase", "--config", str(tmp_path / "a.yaml")]
    )
    config = resolve(given_by(parsed))
    model = config.model
    assert (model.dim, model.sample, config.input.lowercase, model.window) == (
        7,
        1e-5,
        False,
        "all",
    )
    assert parsed.input == ["a", "b"]


def test_shipped_configs_are_valid():
    configs = {name: make_config({}, name).model for name in shipped_configs()}
    assert {"ptb", "text8", "cluster"} <= configs.keys()
    assert (configs["ptb"].sample_rule, configs["ptb"].sample) == ("paper", 1e-5)


def test_a_jobs_command_means_the_same_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = [
        "train",
        "a b;*",
        "s3://x/y",
        "--config",
        "cluster",
        "--output=run",
        "--eval",
        "e",
        "--trainer-memory",
        "1GB",
        "--column=-$(x)",
    ]
    sent = parse(job_arguments(given))
    assert (sent.input, sent.config) == ([f"{tmp_path}/a b;*", "s3://x/y"], "cluster")
    absolute = {"output": f"{tmp_path}/run", "eval": [f"{tmp_path}/e"]}
    assert resolve(given_by(sent)) == make_config(
        given_by(parse(given)).flags | absolute, "cluster"
    )


def test_every_option_is_documented():
    page = (ROOT / "docs/options.md").read_text()
    assert [name for name in OPTIONS if f"`{flag(name)}`" not in page] == []
