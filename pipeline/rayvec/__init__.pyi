# Written by `make stubs`, from the options and api.py.
# fmt: off
# ruff: noqa: E501
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from rayvec.vectors.model import Vectors, load
from rayvec_workers.errors import RayvecError

__all__ = ["RayvecError", "Vectors", "load", "prepare", "train", "tune"]
__version__: str

PathLike: TypeAlias = str | os.PathLike[str]

def train(
    input: Any,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    on_epoch: Callable[[dict[str, Any], Vectors], object] | None = None,
    input_format: Literal["auto", "text", "parquet", "jsonl", "csv", "tsv", "tsv-unquoted", "adjacency"] = "auto",
    column: str | int | None = None,
    group_by: str | int | Sequence[str | int] | None = None,
    order_by: str | int | None = None,
    session_gap: str | float | timedelta | None = None,
    encoding: str = "utf-8",
    encoding_errors: Literal["strict", "replace", "ignore"] = "strict",
    tokenizer: Literal["whitespace", "words"] | Callable[[str], Iterable[str]] = "whitespace",
    lowercase: bool = False,
    min_count: int = 5,
    max_vocab: int | None = None,
    phrases: int = 0,
    phrase_threshold: float = 100.0,
    phrase_min_count: int = 5,
    no_header: bool = False,
    separator: str | None = None,
    token_separator: str | None = None,
    null_values: str | Sequence[str] | None = None,
    time_format: str | None = None,
    edges: bool = False,
    edge_columns: str | Sequence[str | int] | None = None,
    bipartite: bool | None = None,
    weight: str | int | None = None,
    directed: bool = False,
    walks: int = 40,
    walk_length: int = 80,
    return_p: float = 1.0,
    explore_q: float = 1.0,
    architecture: Literal["skipgram", "cbow"] = "skipgram",
    loss: Literal["ns", "hs"] = "ns",
    dim: int = 100,
    window: int | Literal["all"] = 5,
    fixed_window: bool = False,
    negative: int = 5,
    ns_exponent: float = 0.75,
    sample: float = 0.0001,
    sample_rule: Literal["word2vec", "paper"] = "word2vec",
    epochs: int | Literal["auto"] = 5,
    lr: float | None = None,
    min_lr: float | None = None,
    seed: int = 0,
    context: Literal["both", "before"] = "both",
    holdout: int = 0,
    repeats: bool = False,
    subwords: str | tuple[int, int] | None = None,
    buckets: int = 2000000,
    attributes: PathLike | None = None,
    attribute_key: str | int | None = None,
    init_from: PathLike | None = None,
    freeze: bool = False,
    count_decay: float = 1.0,
    align_to: PathLike | None = None,
    eval: PathLike | Sequence[PathLike] = (),
    validation: PathLike | Sequence[PathLike] = (),
    address: str | None = None,
    trainers: int | None = None,
    threads: int | None = None,
    shards: int | None = None,
    shares: str | None = None,
    device: str = "cpu",
    backend: Literal["numba", "torch", "triton"] | None = None,
    shard_labels: Mapping[str, str] | str = {},
    trainer_memory: int | str | None = None,
    wait_seconds: float = 45.0,
    stall_seconds: float = 60.0,
    work_dir: PathLike | None = None,
    checkpoint_seconds: float | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Vectors:
    """Trains word vectors into the folder `output`, and returns them, to be loaded lazily.

    `input` is a path or several, an iterable of token lists, a Ray Dataset, or a table or a column
    of Arrow, pandas or Polars. Options win over the YAML file `config`. `on_epoch` is called after
    each epoch, with its record and a copy of the vectors. If it returns True, the run ends there.

    The same call again resumes an unfinished run, and does nothing to a finished one. Without
    `output`, the run lies in a temporary folder for as long as the returned vectors live.

    Options:
        input_format: format of the files; auto goes by extension, else text
        column: column of text, lists or events; a.b is a field (default: the only one that fits)
        group_by: column that groups event rows into sessions; repeatable
        order_by: column that orders a session's events (default: the input's order)
        session_gap: a pause in `order_by` that ends a session, as in 30m; or a number in its own
            unit
        encoding: encoding of text files without a byte-order mark
        encoding_errors: what to do with bytes that do not decode
        tokenizer: 'words' also splits off punctuation
        lowercase: fold tokens to lower case
        min_count: drop tokens that occur less often
        max_vocab: keep only the most frequent tokens
        phrases: passes of phrase detection
        phrase_threshold: score that a phrase must exceed; it halves with each pass
        phrase_min_count: the discount: a pair must occur more often than this
        no_header: a CSV or TSV has no header: its columns are 1, 2, ...
        separator: between a table's columns; with it, a file of any name is a table
        token_separator: between the tokens of a line or cell, in place of spaces
        null_values: cells of event columns that mean missing, as A,B (default: NA, NULL and the
            like)
        time_format: how `order_by` writes times, as for strptime
        edges: each row is an edge of a graph: train on random walks
        edge_columns: the two columns of an edge's ends, as A,B, by name or position
        bipartite: the two ends are different kinds of thing, and a node is COLUMN:id
        weight: column of the edges' weights, by name or position
        directed: walk an edge only from its first node to its second
        walks: walks from each node; unless it is given, those that end early are made up for
        walk_length: nodes in a walk
        return_p: node2vec's p: a step back is 1/p times as likely
        explore_q: node2vec's q: a step further away is 1/q times as likely
        architecture: predict from each word of the window, or from their mean
        loss: negative sampling or hierarchical softmax
        dim: length of a vector
        window: farthest context word, or 'all' for the whole row as a set
        fixed_window: always use the full window, not one drawn from 1..window
        negative: negatives for each target
        ns_exponent: negatives are drawn in proportion to count to this power
        sample: subsampling threshold t, raised on a small vocabulary unless given; 0 turns it off
        sample_rule: keep sqrt(t/f) + t/f of a word's tokens, or the paper's sqrt(t/f)
        epochs: passes over the corpus; 'auto' follows its size; 0 only takes new `attributes`
        lr: first learning rate (default: tuned for the mode)
        min_lr: last learning rate (default: 0.0001, or `lr` if that is less)
        seed: seed of every random choice
        context: take the window from both sides of a token, or only from before it
        holdout: keep an item of each of up to so many sessions out of training, to fit and score
            recommendations on
        repeats: items of a history may come next, as groceries and songs do
        subwords: lengths of character n-grams, as in 3-6, which give unseen words a vector
        buckets: rows that the n-grams are hashed into
        attributes: table of tokens and their attributes, such as brand and tags
        attribute_key: that table's column of tokens (default: the one that matches the input's)
        init_from: model to continue from
        freeze: train only the new tokens
        count_decay: factor on the old counts; tokens that fall below `min_count` retire
        align_to: model to rotate the finished vectors onto, so that the two can be compared
        eval: analogy, similarity or session file to score after each epoch; repeatable
        validation: input to take held-out loss on after each epoch; repeatable
        address: Ray cluster's HOST:PORT, 'auto', 'local' for a private Ray, or 'none' for this
            process (default: RAY_ADDRESS, a running cluster, else by the job's size)
        trainers: trainer actors (default: one a node, or one a GPU)
        threads: threads in each trainer (default: its share of the node's cores)
        shards: parameter-server actors (default: by nodes and memory)
        shares: the trainers' parts of a round: 'fitted' to each node's speed, 'equal' for each
            thread, or the `shares` of a run's report, to repeat it (default: fitted; equal with
            threads=1)
        device: cpu, cuda or another torch device
        backend: kernels (default: numba on cpu, triton on cuda, else torch)
        shard_labels: put shards only on nodes with these Ray labels: KEY=VALUE,...
        trainer_memory: memory for one trainer's rows, as in 4GB (default: 768MiB a thread)
        wait_seconds: how long to wait for resources that the cluster lacks
        stall_seconds: replace an actor that gives no sign of life for so long
        work_dir: where the encoded corpus lives until the run ends (default: inside the output)
        checkpoint_seconds: least time between checkpoints (default: by what one costs)
        overwrite: replace a result that is damaged, or was made otherwise
        quiet: show warnings only
    """

def tune(
    input: Any,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    input_format: Literal["auto", "text", "parquet", "jsonl", "csv", "tsv", "tsv-unquoted", "adjacency"] = "auto",
    column: str | int | None = None,
    group_by: str | int | Sequence[str | int] | None = None,
    order_by: str | int | None = None,
    session_gap: str | float | timedelta | None = None,
    encoding: str = "utf-8",
    encoding_errors: Literal["strict", "replace", "ignore"] = "strict",
    tokenizer: Literal["whitespace", "words"] | Callable[[str], Iterable[str]] = "whitespace",
    lowercase: bool = False,
    min_count: int = 5,
    max_vocab: int | None = None,
    phrases: int = 0,
    phrase_threshold: float = 100.0,
    phrase_min_count: int = 5,
    no_header: bool = False,
    separator: str | None = None,
    token_separator: str | None = None,
    null_values: str | Sequence[str] | None = None,
    time_format: str | None = None,
    edges: bool = False,
    edge_columns: str | Sequence[str | int] | None = None,
    bipartite: bool | None = None,
    weight: str | int | None = None,
    directed: bool = False,
    walks: int = 40,
    walk_length: int = 80,
    return_p: float = 1.0,
    explore_q: float = 1.0,
    architecture: Literal["skipgram", "cbow"] = "skipgram",
    loss: Literal["ns", "hs"] = "ns",
    dim: int = 100,
    window: int | Literal["all"] = 5,
    fixed_window: bool = False,
    negative: int = 5,
    ns_exponent: float = 0.75,
    sample: float = 0.0001,
    sample_rule: Literal["word2vec", "paper"] = "word2vec",
    epochs: int | Literal["auto"] = 5,
    lr: float | None = None,
    min_lr: float | None = None,
    seed: int = 0,
    context: Literal["both", "before"] = "both",
    holdout: int = 0,
    repeats: bool = False,
    subwords: str | tuple[int, int] | None = None,
    buckets: int = 2000000,
    attributes: PathLike | None = None,
    attribute_key: str | int | None = None,
    eval: PathLike | Sequence[PathLike] = (),
    address: str | None = None,
    trainers: int | None = None,
    threads: int | None = None,
    shards: int | None = None,
    shares: str | None = None,
    device: str = "cpu",
    backend: Literal["numba", "torch", "triton"] | None = None,
    shard_labels: Mapping[str, str] | str = {},
    trainer_memory: int | str | None = None,
    wait_seconds: float = 45.0,
    stall_seconds: float = 60.0,
    checkpoint_seconds: float | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    trials: int | None = None,
    budget_seconds: float | None = None,
) -> Vectors:
    """Searches for the settings that score best on `eval`, and returns the best run's vectors.

    Without `eval`, it holds out an item of some sessions, or some of a graph's edges. Options that
    you give stay fixed, and a shipped `config` is where the search starts. Its settings stay unless
    a trial clearly beats them. `report["tuning"]` lists the trials.

    The same call again resumes, and with a higher limit goes on. It needs Optuna.

    Options:
        input_format: format of the files; auto goes by extension, else text
        column: column of text, lists or events; a.b is a field (default: the only one that fits)
        group_by: column that groups event rows into sessions; repeatable
        order_by: column that orders a session's events (default: the input's order)
        session_gap: a pause in `order_by` that ends a session, as in 30m; or a number in its own
            unit
        encoding: encoding of text files without a byte-order mark
        encoding_errors: what to do with bytes that do not decode
        tokenizer: 'words' also splits off punctuation
        lowercase: fold tokens to lower case
        min_count: drop tokens that occur less often
        max_vocab: keep only the most frequent tokens
        phrases: passes of phrase detection
        phrase_threshold: score that a phrase must exceed; it halves with each pass
        phrase_min_count: the discount: a pair must occur more often than this
        no_header: a CSV or TSV has no header: its columns are 1, 2, ...
        separator: between a table's columns; with it, a file of any name is a table
        token_separator: between the tokens of a line or cell, in place of spaces
        null_values: cells of event columns that mean missing, as A,B (default: NA, NULL and the
            like)
        time_format: how `order_by` writes times, as for strptime
        edges: each row is an edge of a graph: train on random walks
        edge_columns: the two columns of an edge's ends, as A,B, by name or position
        bipartite: the two ends are different kinds of thing, and a node is COLUMN:id
        weight: column of the edges' weights, by name or position
        directed: walk an edge only from its first node to its second
        walks: walks from each node; unless it is given, those that end early are made up for
        walk_length: nodes in a walk
        return_p: node2vec's p: a step back is 1/p times as likely
        explore_q: node2vec's q: a step further away is 1/q times as likely
        architecture: predict from each word of the window, or from their mean
        loss: negative sampling or hierarchical softmax
        dim: length of a vector
        window: farthest context word, or 'all' for the whole row as a set
        fixed_window: always use the full window, not one drawn from 1..window
        negative: negatives for each target
        ns_exponent: negatives are drawn in proportion to count to this power
        sample: subsampling threshold t, raised on a small vocabulary unless given; 0 turns it off
        sample_rule: keep sqrt(t/f) + t/f of a word's tokens, or the paper's sqrt(t/f)
        epochs: passes over the corpus; 'auto' follows its size; 0 only takes new `attributes`
        lr: first learning rate (default: tuned for the mode)
        min_lr: last learning rate (default: 0.0001, or `lr` if that is less)
        seed: seed of every random choice
        context: take the window from both sides of a token, or only from before it
        holdout: keep an item of each of up to so many sessions out of training, to fit and score
            recommendations on
        repeats: items of a history may come next, as groceries and songs do
        subwords: lengths of character n-grams, as in 3-6, which give unseen words a vector
        buckets: rows that the n-grams are hashed into
        attributes: table of tokens and their attributes, such as brand and tags
        attribute_key: that table's column of tokens (default: the one that matches the input's)
        eval: analogy, similarity or session file to score after each epoch; repeatable
        address: Ray cluster's HOST:PORT, 'auto', 'local' for a private Ray, or 'none' for this
            process (default: RAY_ADDRESS, a running cluster, else by the job's size)
        trainers: trainer actors (default: one a node, or one a GPU)
        threads: threads in each trainer (default: its share of the node's cores)
        shards: parameter-server actors (default: by nodes and memory)
        shares: the trainers' parts of a round: 'fitted' to each node's speed, 'equal' for each
            thread, or the `shares` of a run's report, to repeat it (default: fitted; equal with
            threads=1)
        device: cpu, cuda or another torch device
        backend: kernels (default: numba on cpu, triton on cuda, else torch)
        shard_labels: put shards only on nodes with these Ray labels: KEY=VALUE,...
        trainer_memory: memory for one trainer's rows, as in 4GB (default: 768MiB a thread)
        wait_seconds: how long to wait for resources that the cluster lacks
        stall_seconds: replace an actor that gives no sign of life for so long
        checkpoint_seconds: least time between checkpoints (default: by what one costs)
        overwrite: replace a result that is damaged, or was made otherwise
        quiet: show warnings only
        trials: most trials (default: 20, or any number under `budget_seconds`)
        budget_seconds: most time for the whole search
    """

def prepare(
    input: Any,
    output: PathLike,
    *,
    config: PathLike | None = None,
    input_format: Literal["auto", "text", "parquet", "jsonl", "csv", "tsv", "tsv-unquoted", "adjacency"] = "auto",
    column: str | int | None = None,
    group_by: str | int | Sequence[str | int] | None = None,
    order_by: str | int | None = None,
    session_gap: str | float | timedelta | None = None,
    encoding: str = "utf-8",
    encoding_errors: Literal["strict", "replace", "ignore"] = "strict",
    tokenizer: Literal["whitespace", "words"] | Callable[[str], Iterable[str]] = "whitespace",
    lowercase: bool = False,
    min_count: int = 5,
    max_vocab: int | None = None,
    phrases: int = 0,
    phrase_threshold: float = 100.0,
    phrase_min_count: int = 5,
    no_header: bool = False,
    separator: str | None = None,
    token_separator: str | None = None,
    null_values: str | Sequence[str] | None = None,
    time_format: str | None = None,
    edges: bool = False,
    edge_columns: str | Sequence[str | int] | None = None,
    bipartite: bool | None = None,
    weight: str | int | None = None,
    directed: bool = False,
    walks: int = 40,
    walk_length: int = 80,
    return_p: float = 1.0,
    explore_q: float = 1.0,
    seed: int = 0,
    address: str | None = None,
    wait_seconds: float = 45.0,
    overwrite: bool = False,
    quiet: bool = False,
) -> str:
    """Counts, finds phrases and encodes once. Returns the folder, a valid input of `train`.

    Options:
        input_format: format of the files; auto goes by extension, else text
        column: column of text, lists or events; a.b is a field (default: the only one that fits)
        group_by: column that groups event rows into sessions; repeatable
        order_by: column that orders a session's events (default: the input's order)
        session_gap: a pause in `order_by` that ends a session, as in 30m; or a number in its own
            unit
        encoding: encoding of text files without a byte-order mark
        encoding_errors: what to do with bytes that do not decode
        tokenizer: 'words' also splits off punctuation
        lowercase: fold tokens to lower case
        min_count: drop tokens that occur less often
        max_vocab: keep only the most frequent tokens
        phrases: passes of phrase detection
        phrase_threshold: score that a phrase must exceed; it halves with each pass
        phrase_min_count: the discount: a pair must occur more often than this
        no_header: a CSV or TSV has no header: its columns are 1, 2, ...
        separator: between a table's columns; with it, a file of any name is a table
        token_separator: between the tokens of a line or cell, in place of spaces
        null_values: cells of event columns that mean missing, as A,B (default: NA, NULL and the
            like)
        time_format: how `order_by` writes times, as for strptime
        edges: each row is an edge of a graph: train on random walks
        edge_columns: the two columns of an edge's ends, as A,B, by name or position
        bipartite: the two ends are different kinds of thing, and a node is COLUMN:id
        weight: column of the edges' weights, by name or position
        directed: walk an edge only from its first node to its second
        walks: walks from each node; unless it is given, those that end early are made up for
        walk_length: nodes in a walk
        return_p: node2vec's p: a step back is 1/p times as likely
        explore_q: node2vec's q: a step further away is 1/q times as likely
        seed: seed of every random choice
        address: Ray cluster's HOST:PORT, 'auto', 'local' for a private Ray, or 'none' for this
            process (default: RAY_ADDRESS, a running cluster, else by the job's size)
        wait_seconds: how long to wait for resources that the cluster lacks
        overwrite: replace a result that is damaged, or was made otherwise
        quiet: show warnings only
    """
