"""The one validated configuration. Flags, YAML keys, keywords and help all come from it."""

from __future__ import annotations

import codecs
import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, ByteSize, Field

from rayvec_workers.errors import RayvecError, shown


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _as_labels(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",")]
    if not all(key and sign for key, sign, _ in pairs):
        raise ValueError("must be written KEY=VALUE,KEY=VALUE")
    return {key.strip(): label.strip() for key, _, label in pairs}


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name.replace("utf-8-sig", "utf-8")
    except LookupError:
        raise ValueError("must be a text encoding that Python knows, such as latin-1") from None


Number = Annotated[float, BeforeValidator(_not_a_switch)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Count = Annotated[Whole, Field(ge=1, lt=2**31)]
PathText = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Paths = Annotated[tuple[PathText, ...], BeforeValidator(_as_list)]

# The groups of options. Those of the first three make a run what it is; the others may change
# when it resumes.
INPUT, MODEL, REFRESH, SCORING, CLUSTER, RUN = GROUPS = (
    "input",
    "model",
    "refresh",
    "scoring",
    "cluster",
    "run",
)


def _option(default: Any, group: str, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


class Config(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    architecture: Literal["skipgram", "cbow"] = _option(
        "skipgram", MODEL, "predict from each word of the window, or from their mean"
    )
    loss: Literal["ns", "hs"] = _option("ns", MODEL, "negative sampling or hierarchical softmax")
    dim: Count = _option(100, MODEL, "length of a vector", le=2**14)
    window: Count | Literal["all"] = _option(
        5, MODEL, "farthest context word, or 'all' for the whole row"
    )
    fixed_window: bool = _option(
        False, MODEL, "always use the full window, not one drawn from 1..window"
    )
    negative: Count = _option(5, MODEL, "negatives for each target", le=1000)
    ns_exponent: Number = _option(
        0.75, MODEL, "negatives are drawn in proportion to count to this power", ge=-5, le=5
    )
    sample: Number = _option(1e-4, MODEL, "subsampling threshold t; 0 turns it off", ge=0, lt=1)
    sample_rule: Literal["word2vec", "paper"] = _option(
        "word2vec", MODEL, "keep sqrt(t/f) + t/f of a word's tokens, or the paper's sqrt(t/f)"
    )
    epochs: Count = _option(5, MODEL, "passes over the corpus", le=10**5)
    lr: Number | None = _option(
        None, MODEL, "first learning rate (default: tuned for the mode)", gt=0
    )
    min_lr: Number | None = _option(
        None, MODEL, "last learning rate (default: 0.0001, or --lr if that is less)", ge=0
    )
    seed: Whole = _option(0, MODEL, "seed of every random choice", ge=0, lt=2**63)

    input_format: Literal["auto", "text", "parquet", "jsonl", "csv", "tsv", "tsv-unquoted"] = (
        _option("auto", INPUT, "format of the files; auto goes by extension, else text")
    )
    column: str | None = _option(
        None, INPUT, "column of text, lists or events (default: the only one that fits)"
    )
    group_by: str | None = _option(None, INPUT, "column that groups event rows into sessions")
    order_by: str | None = _option(
        None, INPUT, "column that orders a session's events (default: the input's order)"
    )
    encoding: Annotated[str, pydantic.AfterValidator(_known_encoding)] = _option(
        "utf-8", INPUT, "encoding of text files without a byte-order mark"
    )
    encoding_errors: Literal["strict", "replace", "ignore"] = _option(
        "strict", INPUT, "what to do with bytes that do not decode"
    )
    tokenizer: Literal["whitespace", "words"] | Callable[[str], Iterable[str]] = _option(
        "whitespace", INPUT, "'words' also splits off punctuation"
    )
    lowercase: bool = _option(False, INPUT, "fold tokens to lower case")
    min_count: Count = _option(5, INPUT, "drop tokens that occur less often")
    max_vocab: Count | None = _option(None, INPUT, "keep only the most frequent tokens", ge=2)
    phrases: Whole = _option(0, INPUT, "passes of phrase detection", ge=0, le=8)
    phrase_threshold: Number = _option(
        100.0, INPUT, "score that a phrase must exceed; it halves with each pass", gt=0
    )
    phrase_min_count: Whole = _option(
        5, INPUT, "the discount: a pair must occur more often than this", ge=0
    )

    init_from: PathText | None = _option(None, REFRESH, "model to continue from")
    freeze: bool = _option(False, REFRESH, "train only the new tokens")
    count_decay: Number = _option(
        1.0,
        REFRESH,
        "factor on the old counts; tokens that fall below --min-count retire",
        ge=0,
        le=1,
    )

    eval: Paths = _option(
        (), SCORING, "analogy, similarity or session file to score after each epoch; repeatable"
    )
    validation: Paths = _option(
        (), SCORING, "input to take held-out loss on after each epoch; repeatable"
    )

    address: str | None = _option(
        None,
        CLUSTER,
        "Ray cluster's HOST:PORT, 'auto' or 'local' (default: RAY_ADDRESS, "
        "a running cluster, else a private one)",
    )
    trainers: Count | None = _option(
        None, CLUSTER, "trainer actors (default: one a node, or one a GPU)", le=1000
    )
    threads: Count | None = _option(
        None, CLUSTER, "threads in each trainer (default: its share of the node's cores)", le=1024
    )
    shards: Count | None = _option(
        None, CLUSTER, "parameter-server actors (default: by nodes and memory)", le=1000
    )
    device: str = _option("cpu", CLUSTER, "cpu, cuda or another torch device")
    backend: Literal["numba", "torch", "triton"] | None = _option(
        None, CLUSTER, "kernels (default: numba on cpu, triton on cuda, else torch)"
    )
    shard_labels: Annotated[dict[str, str], BeforeValidator(_as_labels)] = _option(
        {}, CLUSTER, "put shards only on nodes with these Ray labels: KEY=VALUE,..."
    )
    trainer_memory: ByteSize | None = _option(
        None,
        CLUSTER,
        "memory for one trainer's rows, as in 4GB (default: 768MiB a thread)",
        ge=2**20,
    )
    wait_seconds: Number = _option(
        45.0, CLUSTER, "how long to wait for resources that the cluster lacks", ge=0
    )
    stall_seconds: Number = _option(
        60.0, CLUSTER, "replace an actor that gives no sign of life for so long", ge=1
    )

    output: PathText | None = _option(None, RUN, "folder for the result")
    work_dir: PathText | None = _option(
        None, RUN, "where the encoded corpus lives until the run ends (default: inside the output)"
    )
    checkpoint_seconds: Number = _option(300.0, RUN, "longest time between checkpoints", ge=0)
    overwrite: bool = _option(False, RUN, "replace a result made with other settings or input")
    quiet: bool = _option(False, RUN, "show warnings only")

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Config:
        rules = {
            "--min-lr must not exceed --lr": (self.min_lr or 0) <= self.learning_rate,
            "--order-by needs --group-by": not self.order_by or self.group_by,
            "--column, --group-by and --order-by must name different columns": len(
                names := [name for name in (self.column, self.group_by, self.order_by) if name]
            )
            == len(set(names)),
            "--freeze and --count-decay need --init-from": self.init_from
            or not (self.freeze or self.count_decay < 1),
            "--backend numba runs on --device cpu only": self.backend != "numba"
            or self.device == "cpu",
            "--backend triton needs --device cuda": self.backend != "triton"
            or self.device == "cuda",
            "--device takes no index: pass cuda, and Ray gives each trainer its GPU": ":"
            not in self.device,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)
        return self

    @property
    def learning_rate(self) -> float:
        return self.lr or _TUNED_RATES[self.architecture, self.loss]

    @property
    def backend_name(self) -> str:
        return self.backend or {"cpu": "numba", "cuda": "triton"}.get(self.device, "torch")

    def given(self) -> dict[str, Any]:
        """The options that the user set."""
        return {name: getattr(self, name) for name in self.model_fields_set}


_TUNED_RATES = {
    ("skipgram", "ns"): 0.05,
    ("skipgram", "hs"): 0.025,
    ("cbow", "ns"): 0.05,
    ("cbow", "hs"): 0.05,
}


def options_in(*groups: str) -> list[str]:
    fields = Config.model_fields.items()
    return [
        name for name, field in fields if field.json_schema_extra in [{"group": g} for g in groups]
    ]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_config(options: Mapping[str, Any], file: str | os.PathLike[str] | None = None) -> Config:
    """`options` win over the file's."""
    from_file = {} if file is None else read_config_file(os.fspath(file))
    try:
        return Config(**{**from_file, **options})
    except pydantic.ValidationError as error:
        problems: dict[Any, list[Any]] = {}
        for problem in error.errors():
            problems.setdefault(problem["loc"][0] if problem["loc"] else None, []).append(problem)
        lines = [
            _explained(
                name, found, f" in {file}" if name in from_file and name not in options else ""
            )
            for name, found in problems.items()
        ]
        raise RayvecError(" ".join(lines)) from None


def _explained(name: str | None, problems: list[Any], source: str) -> str:
    reasons = [
        problem["msg"]
        .removeprefix("Value error, ")
        .replace("Input should", "must")
        .replace("Value should", "must")
        for problem in problems
    ]
    if name is None:
        return f"{reasons[0]}."
    if problems[0]["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, list(Config.model_fields), 1)
        cure = f"Did you mean {close[0]}?" if close else "See `rayvec train --help`."
        return f"Unknown option {shown(name)}{source}. {cure}"
    where = f"{name}{source}" if source else flag(name)
    return f"{where} {', or '.join(reasons)}, not {shown(problems[0]['input'])}."


def shipped_configs() -> dict[str, Path]:
    here = Path(__file__).parent
    in_checkout = here.parent.name == "pipeline"  # a wheel carries them inside the package
    folder = (here.parent.parent if in_checkout else here) / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_config_file(name: str) -> dict[str, Any]:
    """A YAML file, or one of the shipped ones by name."""
    import yaml

    from rayvec_workers.storage.location import Location

    path, shipped = Location.of(name), shipped_configs()
    if not path.entry():
        if (stem := name.removesuffix(".yaml").removeprefix("configs/")) not in shipped:
            raise RayvecError(
                f"The config {shown(name, 200)} is neither a file nor one of {', '.join(shipped)}."
            )
        path = Location.of(shipped[stem])
    data = path.read().to_pybytes()
    try:
        content, node = yaml.safe_load(data), yaml.compose(data, yaml.SafeLoader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise RayvecError(f"{path} is not valid YAML: {reason}") from error
    if content is None or node is None:
        return {}
    if not isinstance(content, dict):
        raise RayvecError(f"{path} must hold lines of `option: value`, such as `dim: 100`.")
    seen = set()
    for key, _ in node.value:
        if key.value in seen:
            raise RayvecError(
                f"{path} sets {shown(key.value)} again on line {key.start_mark.line + 1}. Keep one."
            )
        seen.add(key.value)
    return {str(key): value for key, value in content.items()}
