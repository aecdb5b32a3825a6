"""`rayvec recommend --histories` and `rayvec embed`: an answer for each key of an input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayvec.cluster.checks import admit_nodes
from rayvec.cluster.shared_files import SharedFiles
from rayvec.input.findings import Findings
from rayvec.input.later import lent_reading, naming_what_is_lent
from rayvec.input.sources import Source, source_of
from rayvec.input.tables.arrow_types import is_list
from rayvec.jobs.connecting import address_for
from rayvec.jobs.keyed_input import KeyedSpool, Portion
from rayvec.model.trained import TrainedModel
from rayvec.options.given import Given
from rayvec.options.groups import COLUMN_OPTIONS, TABLE_OPTIONS
from rayvec.options.resolving import resolve
from rayvec.options.sections import Config
from rayvec.progress import Progress, counted
from rayvec.runtime.connection import open_runtime
from rayvec.store.token_columns import TEXT
from rayvec.vectors.answerers import Answerer
from rayvec.vectors.targets import check_target, write_target
from rayvec_workers.errors import WARNER, RayvecError, shown, warn
from rayvec_workers.storage.location import Location
from rayvec_workers.storage.retries import best_effort


@dataclass(frozen=True)
class Question:
    """An input that is to be answered, and how it is read."""

    source: Source
    config: Config
    keep: tuple[str, ...]
    output: Location

    @classmethod
    def of(
        cls, model: TrainedModel, paths: list[str], keep: Sequence[str], given: Given, output: str
    ) -> Question:
        """The input is read as the run's own was, but for what is `given`."""
        source, path = source_of(paths), Location.of(output)
        if source.corpus:
            raise RayvecError(
                f"{paths[0]} is a prepared corpus, which has no keys. Give its input."
            )
        if not path.name.lower().endswith(".parquet"):
            raise RayvecError(f"The answers are written as Parquet. End {path} with .parquet.")
        if any(path.is_same(entry.path) for entry in source.entries):
            raise RayvecError(f"{path} is part of the input. Name another file.")
        check_target(path, model)
        lent = lent_reading(model.spec, source, given) if model.spec else {}
        if keep or given.values.get("edges") is False:  # the rows are neither events nor edges
            dropped = TABLE_OPTIONS if lent.get("edges") else COLUMN_OPTIONS
            is_grouped = lent.get("edges") or lent.get("group_by")
            lent = {k: v for k, v in lent.items() if not (is_grouped and k in ("edges", *dropped))}
        config = resolve(given, lent=lent)
        if keep and (config.input.group_by or config.input.edges):
            raise RayvecError("The key of a session or a node is always kept. Drop --keep.")
        return cls(source, config, tuple(dict.fromkeys(keep)), path)


def _answer(
    portion: Portion, spool: KeyedSpool, keys: pa.Schema, answerer: Answerer
) -> tuple[pa.Table, int]:
    """Runs as a task. Also returns the number of rows that have no known token."""
    table, tokens = spool.batch(portion, keys)
    if not (is_list(tokens.type) or spool.options.column):
        _check_not_events(table, answerer.model)
    columns, unknown = answerer.answer(tokens, table[0] if spool.options.edges else None)
    return pa.table([*table.columns, *columns], schema=_schema(keys, answerer)), unknown


def _check_not_events(keys: pa.Table, model: TrainedModel) -> None:
    """Refuses rows that look like the run's events, as each would get an answer of its own."""
    names = [*model.input_options.session_key]
    has_key = names and {*names} <= {*keys.column_names}
    if has_key and len(keys.group_by(names).aggregate([])) < len(keys):
        raise RayvecError(
            f"Several rows have the same {shown(names[0])}, as events do. Drop --keep, and each "
            "session gets an answer with its key. To answer for each row, name its --column."
        )


def _schema(keys: pa.Schema, answerer: Answerer) -> pa.Schema:
    return pa.schema([*keys, *answerer.schema])


def write_answers(question: Question, answerer: Answerer, progress: Progress) -> None:
    source, config, output = question.source, question.config, question.output
    # Its name is always the same, so the next command removes one that a killed command left.
    scratch, model = output.parent / f".{output.name}.scratch", answerer.model
    users = model.tokens.take(model.edges.users) if model.edges and config.input.edges else None
    spool = KeyedSpool(scratch, config.input, keep=question.keep, width=answerer.width, users=users)
    if taken := set(spool.key_names) & set(answerer.schema.names):
        raise RayvecError(f"The answers have a column {shown(min(taken))} too. Rename the input's.")
    scratch.remove()
    try:
        with open_runtime(address_for(source, config), progress) as runtime:
            runtime.watch(lambda: config.cluster.stall_seconds, WARNER.get())
            (probe := scratch / "probe.json").write_json({}, durable=False)
            admit_nodes(SharedFiles(source.files(), [probe]), config, runtime, trains=False)
            progress.stage("reading")
            with naming_what_is_lent(config):
                portions, findings = spool.portions(source, runtime)
            if not portions:
                raise RayvecError("The input is empty: it holds nothing to answer. Check it.")
            _check_findings(findings, question, model)
            keys = spool.key_schema(findings)

            def fill(file: BinaryIO) -> None:
                rows = unknown = 0
                answers = runtime.map(_answer, portions, spool, keys, answerer)
                with pq.ParquetWriter(file, _schema(keys, answerer)) as writer:
                    for done, (table, count) in enumerate(answers, 1):
                        writer.write_table(table)
                        rows, unknown = rows + len(table), unknown + count
                        progress.count(done, len(portions), "part")
                _tell(rows, unknown, answerer)
                read = [f", from the column {shown(name)}" for name in findings.token_columns]
                progress.note(
                    f"{output}: {counted(rows, 'row')}{read[0] if read and question.keep else ''}"
                )

            write_target(output, model, fill)
    finally:
        with best_effort():
            scratch.remove()


def _check_findings(findings: Findings, question: Question, model: TrainedModel) -> None:
    options, account = question.config.input, findings.account
    for column, where in findings.kinds.items():  # under --bipartite
        if not pc.any(pc.starts_with(model.tokens.cast(TEXT), f"{column}:")).as_py():
            raise RayvecError(
                f"{model.path} has nodes such as {shown(model.tokens[0].as_py())}, and none of the "
                f"column {shown(column)} in {where}. Give the columns the names that they had."
            )
    if account.null_rows:
        warn(f"Skipped {counted(account.null_rows, 'row')} with a missing value.")
    if account.empty_lines and not (question.keep or options.edges or options.group_by):
        warn(
            f"The table has {counted(account.empty_lines, 'blank line')}, which `row` does not "
            "count. To tell the rows apart, give it a column of ids, and --keep that."
        )
    replace(findings, has_tokens={}).tell(options, question.source.from_folders)


def _tell(rows: int, unknown: int, answerer: Answerer) -> None:
    if unknown == rows:
        raise RayvecError(
            f"{answerer.model.path} knows no token of the input; its own are such as "
            f"{shown(answerer.model.tokens[0].as_py())}. Check --column and --token-separator."
        )
    if unknown:
        warn(
            f"{unknown:,} of {counted(rows, 'row')} have no known token, and get {answerer.blank}."
        )
