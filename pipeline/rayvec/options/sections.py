"""Every option, declared once: its flag, YAML key, keyword and help all come from its field here.

The sections travel to workers, so they are plain dataclasses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from rayvec.options.tokenizer_names import tokenizer_name
from rayvec_workers.errors import RayvecError

if TYPE_CHECKING:
    from rayvec.options.kinds import (
        ColumnName,
        ColumnNames,
        ColumnPair,
        Count,
        Duration,
        Encoding,
        Labels,
        Lengths,
        Markers,
        Number,
        Paths,
        PathText,
        Separator,
        Shares,
        Size,
        Tokenizer,
        Whole,
        Window,
    )

    Epochs = int  # users may also write 'auto', which `Config.of` takes out

TUNED_RATES = {"skipgram": {"ns": 0.05, "hs": 0.025}, "cbow": {"ns": 0.05, "hs": 0.05}}


def option(default: Any, description: str, **limits: Any) -> Any:
    details = {"default": default, "description": description, **limits}
    return field(default_factory=lambda: default, metadata=details)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def opposite_flag(switch: str) -> str:
    return flag(switch[3:] if switch.startswith("no_") else f"no_{switch}")


@dataclass(frozen=True)
class Section:
    """A group of options. A field that is made by `option` is one that users can give."""

    @classmethod
    def names(cls) -> list[str]:
        return [option.name for option in fields(cls) if option.metadata]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Picks out this section's options. Missing ones, newer than a stored run, default."""
        own = {f.name: values[f.name] for f in fields(cls) if f.name in values}
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in own.items()})


@dataclass(frozen=True)
class ModelOptions(Section):
    architecture: Literal["skipgram", "cbow"] = option(
        "skipgram", "predict from each word of the window, or from their mean"
    )
    loss: Literal["ns", "hs"] = option("ns", "negative sampling or hierarchical softmax")
    dim: Count = option(100, "length of a vector", le=2**14)
    window: Window | Literal["all"] = option(
        5, "farthest context word, or 'all' for the whole row as a set"
    )
    fixed_window: bool = option(False, "always use the full window, not one drawn from 1..window")
    negative: Count = option(5, "negatives for each target", le=1000)
    ns_exponent: Number = option(
        0.75, "negatives are drawn in proportion to count to this power", ge=-5, le=5
    )
    sample: Number = option(
        1e-4,
        "subsampling threshold t, raised on a small vocabulary unless given; 0 turns it off",
        ge=0,
        lt=1,
    )
    sample_rule: Literal["word2vec", "paper"] = option(
        "word2vec", "keep sqrt(t/f) + t/f of a word's tokens, or the paper's sqrt(t/f)"
    )
    epochs: Epochs = option(
        5, "passes over the corpus; 'auto' follows its size; 0 only takes new --attributes"
    )
    lr: Number | None = option(None, "first learning rate (default: tuned for the mode)", gt=0)
    min_lr: Number | None = option(
        None, "last learning rate (default: 0.0001, or --lr if that is less)", ge=0
    )
    seed: Whole = option(0, "seed of every random choice", ge=0, lt=2**63)
    context: Literal["both", "before"] = option(
        "both", "take the window from both sides of a token, or only from before it"
    )
    holdout: Whole = option(
        0,
        "keep an item of each of up to so many sessions out of training, to fit and score "
        "recommendations on",
        ge=0,
        le=10**5,
    )
    repeats: bool = option(False, "items of a history may come next, as groceries and songs do")
    subwords: Lengths | None = option(
        None, "lengths of character n-grams, as in 3-6, which give unseen words a vector"
    )
    buckets: Count = option(2_000_000, "rows that the n-grams are hashed into", le=10**8)
    attributes: PathText | None = option(
        None, "table of tokens and their attributes, such as brand and tags"
    )
    attribute_key: ColumnName | None = option(
        None, "that table's column of tokens (default: the one that matches the input's)"
    )

    @property
    def has_features(self) -> bool:
        return bool(self.subwords or self.attributes)

    @property
    def ngram_lengths(self) -> range:
        shortest, longest = map(int, (self.subwords or "1-0").split("-"))
        return range(shortest, longest + 1)

    @property
    def is_unordered(self) -> bool:
        """Whether each line is a set, such as a basket. Nothing then depends on its order."""
        return self.window == "all" and self.context == "both"

    @property
    def is_for_sessions(self) -> bool:
        """Whether the model is made to recommend."""
        return bool(self.holdout) or self.context == "before" or self.is_unordered

    @property
    def rates(self) -> tuple[float, float]:
        """The first and the last learning rate, with their defaults filled in."""
        first = self.lr or TUNED_RATES[self.architecture][self.loss]
        return first, min(1e-4, first) if self.min_lr is None else self.min_lr

    def learning_rate(self, progress: Any) -> Any:
        """Returns one linear decay over the whole run, as `progress` goes from 0 to 1."""
        first, last = self.rates
        return first + (last - first) * progress


@dataclass(frozen=True)
class InputOptions(Section):
    input_format: Literal[
        "auto", "text", "parquet", "jsonl", "csv", "tsv", "tsv-unquoted", "adjacency"
    ] = option("auto", "format of the files; auto goes by extension, else text")
    column: ColumnName | None = option(
        None, "column of text, lists or events; a.b is a field (default: the only one that fits)"
    )
    group_by: ColumnNames | None = option(
        None, "column that groups event rows into sessions; repeatable"
    )
    order_by: ColumnName | None = option(
        None, "column that orders a session's events (default: the input's order)"
    )
    session_gap: Duration | None = option(
        None, "a pause in --order-by that ends a session, as in 30m; or a number in its own unit"
    )
    encoding: Encoding = option("utf-8", "encoding of text files without a byte-order mark")
    encoding_errors: Literal["strict", "replace", "ignore"] = option(
        "strict", "what to do with bytes that do not decode"
    )
    tokenizer: Tokenizer = option("whitespace", "'words' also splits off punctuation")
    lowercase: bool = option(False, "fold tokens to lower case")
    min_count: Count = option(5, "drop tokens that occur less often")
    max_vocab: Count | None = option(None, "keep only the most frequent tokens", ge=2)
    phrases: Whole = option(0, "passes of phrase detection", ge=0, le=8)
    phrase_threshold: Number = option(
        100.0, "score that a phrase must exceed; it halves with each pass", gt=0
    )
    phrase_min_count: Whole = option(
        5, "the discount: a pair must occur more often than this", ge=0
    )
    no_header: bool = option(False, "a CSV or TSV has no header: its columns are 1, 2, ...")
    separator: Separator | None = option(
        None, "between a table's columns; with it, a file of any name is a table"
    )
    token_separator: Separator | None = option(
        None, "between the tokens of a line or cell, in place of spaces"
    )
    null_values: Markers | None = option(
        None, "cells of event columns that mean missing, as A,B (default: NA, NULL and the like)"
    )
    time_format: str | None = option(None, "how --order-by writes times, as for strptime")
    edges: bool = option(False, "each row is an edge of a graph: train on random walks")
    edge_columns: ColumnPair | None = option(
        None, "the two columns of an edge's ends, as A,B, by name or position"
    )
    bipartite: bool | None = option(
        None, "the two ends are different kinds of thing, and a node is COLUMN:id"
    )
    weight: ColumnName | None = option(None, "column of the edges' weights, by name or position")
    directed: bool = option(False, "walk an edge only from its first node to its second")
    walks: Count = option(
        40, "walks from each node; unless it is given, those that end early are made up for"
    )
    walk_length: Count = option(80, "nodes in a walk", ge=2, le=2000)
    return_p: Number = option(
        1.0, "node2vec's p: a step back is 1/p times as likely", ge=1e-12, le=1e12
    )
    explore_q: Number = option(
        1.0, "node2vec's q: a step further away is 1/q times as likely", ge=1e-12, le=1e12
    )
    # No option: a stored run splits new text by the rules that it was trained with.
    tokenizer_version: int = 3
    # Nor is this: it is set once a table proves to tell 38 and 38.0 apart.
    keeps_decimals: bool = False
    # Nor this: without --walks, more walks are drawn where they end early.
    restarts_walks: bool = False

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> InputOptions:
        return cls.of({"tokenizer_version": 1, **values})

    @property
    def session_key(self) -> tuple[str, ...]:
        """The columns of --group-by."""
        return (self.group_by,) if isinstance(self.group_by, str) else self.group_by or ()

    @property
    def columns(self) -> list[str]:
        """The columns that --column, --group-by and --order-by name."""
        return [name for name in (self.column, *self.session_key, self.order_by) if name]

    @property
    def lacks_tokenizer(self) -> bool:
        """Whether these are stored options, which only name the user's own function."""
        return isinstance(self.tokenizer, str) and self.tokenizer.startswith("python:")

    @property
    def own_tokenizer(self) -> Callable[[str], Iterable[str]] | None:
        return self.tokenizer if callable(self.tokenizer) else None

    def stored(self) -> InputOptions:
        return replace(self, tokenizer=tokenizer_name(self.tokenizer))

    def restored(self, tokenizer: Tokenizer | None = None) -> InputOptions:
        """Undoes `stored`. That needs the user's own function again, if there was one."""
        if not self.lacks_tokenizer:
            return self
        if not callable(tokenizer):
            raise RayvecError(
                f"The corpus was split by your own tokenizer ({self.tokenizer}), "
                "which rayvec does not store. Pass it again, from Python."
            )
        return replace(self, tokenizer=tokenizer)


@dataclass(frozen=True)
class RefreshOptions(Section):
    init_from: PathText | None = option(None, "model to continue from")
    freeze: bool = option(False, "train only the new tokens")
    count_decay: Number = option(
        1.0, "factor on the old counts; tokens that fall below --min-count retire", ge=0, le=1
    )
    align_to: PathText | None = option(
        None, "model to rotate the finished vectors onto, so that the two can be compared"
    )


@dataclass(frozen=True)
class ScoringOptions(Section):
    eval: Paths = option(
        (), "analogy, similarity or session file to score after each epoch; repeatable"
    )
    validation: Paths = option((), "input to take held-out loss on after each epoch; repeatable")


@dataclass(frozen=True)
class ClusterOptions(Section):
    address: str | None = option(
        None,
        "Ray cluster's HOST:PORT, 'auto', 'local' for a private Ray, or 'none' for this process "
        "(default: RAY_ADDRESS, a running cluster, else by the job's size)",
    )
    trainers: Count | None = option(
        None, "trainer actors (default: one a node, or one a GPU)", le=1000
    )
    threads: Count | None = option(
        None, "threads in each trainer (default: its share of the node's cores)", le=1024
    )
    shards: Count | None = option(
        None, "parameter-server actors (default: by nodes and memory)", le=1000
    )
    shares: Shares | None = option(
        None,
        "the trainers' parts of a round: 'fitted' to each node's speed, 'equal' for each thread, "
        "or the `shares` of a run's report, to repeat it (default: fitted; equal with --threads 1)",
    )
    device: str = option("cpu", "cpu, cuda or another torch device")
    backend: Literal["numba", "torch", "triton"] | None = option(
        None, "kernels (default: numba on cpu, triton on cuda, else torch)"
    )
    shard_labels: Labels = option(
        {}, "put shards only on nodes with these Ray labels: KEY=VALUE,..."
    )
    trainer_memory: Size | None = option(
        None, "memory for one trainer's rows, as in 4GB (default: 768MiB a thread)"
    )
    wait_seconds: Number = option(
        45.0, "how long to wait for resources that the cluster lacks", ge=0
    )
    stall_seconds: Number = option(
        60.0, "replace an actor that gives no sign of life for so long", ge=1
    )

    @property
    def uses_gpus(self) -> bool:
        return self.device == "cuda"

    @property
    def needs_actors(self) -> bool:
        """Whether these ask for more than one trainer beside one shard."""
        return max(self.trainers or 1, self.shards or 1) > 1 or bool(self.shard_labels)

    @property
    def backend_name(self) -> str:
        return self.backend or {"cpu": "numba", "cuda": "triton"}.get(self.device, "torch")


@dataclass(frozen=True)
class RunOptions(Section):
    output: PathText | None = option(None, "folder for the result")
    work_dir: PathText | None = option(
        None, "where the encoded corpus lives until the run ends (default: inside the output)"
    )
    checkpoint_seconds: Number | None = option(
        None, "least time between checkpoints (default: by what one costs)", ge=0
    )
    overwrite: bool = option(False, "replace a result that is damaged, or was made otherwise")
    quiet: bool = option(False, "show warnings only")


@dataclass(frozen=True)
class TuningOptions(Section):
    trials: Count | None = option(
        None, "most trials (default: 20, or any number under --budget-seconds)", le=10**4
    )
    budget_seconds: Number | None = option(None, "most time for the whole search", gt=0)


# Where an option's value came from. One that has its plain default has no origin.
Origin: TypeAlias = Literal[
    "given",  # a flag or a keyword
    "config file",
    "shipped config",  # named by --config
    "implied config",  # by --group-by or --edges
    "prepared corpus",
    "old model",
    "data",  # it is settled once the corpus is counted, and has its plain default until then
    "search",  # of `rayvec tune`
    "earlier release",  # a default of a run that was stored without its origins
]

SECTIONS: dict[str, type[Section]] = {
    "input": InputOptions,
    "model": ModelOptions,
    "refresh": RefreshOptions,
    "scoring": ScoringOptions,
    "cluster": ClusterOptions,
    "run": RunOptions,
    "tuning": TuningOptions,
}


@dataclass(frozen=True)
class Config:
    """A command's resolved options. The first three sections must not change when a run resumes."""

    input: InputOptions
    model: ModelOptions
    refresh: RefreshOptions
    scoring: ScoringOptions
    cluster: ClusterOptions
    run: RunOptions
    tuning: TuningOptions
    origins: Mapping[str, Origin]

    @classmethod
    def of(cls, values: Mapping[str, Any], origins: Mapping[str, Origin]) -> Config:
        """Sorts values into their sections, and marks those that are left to the data."""
        unset = [name for name in ("sample", "lr", "min_lr") if values.get(name) is None]
        unset += ["epochs"] * (values.get("epochs") == "auto")
        values = {name: value for name, value in values.items() if name not in unset}
        sections: dict[str, Any] = {key: kind.of(values) for key, kind in SECTIONS.items()}
        return cls(**sections, origins={**origins, **dict.fromkeys(unset, "data")})

    def changed(self, origin: Origin, **values: Any) -> Config:
        """Returns a copy with these values."""
        old = {k: v for key in SECTIONS for k, v in vars(getattr(self, key)).items()}
        return Config.of(old | values, {**self.origins, **dict.fromkeys(values, origin)})

    def filled(self, origin: Origin, **values: Any) -> Config:
        """Returns a copy with those of these values that nothing has set yet."""
        open_values = {k: v for k, v in values.items() if self.origins.get(k, "data") == "data"}
        return self.changed(origin, **open_values)

    @property
    def from_data(self) -> list[str]:
        return [name for name, origin in self.origins.items() if origin == "data"]
