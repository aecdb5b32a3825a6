"""A trainer's side of the exchange: finding the rows that a batch needs, pulling and pushing."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rayvec_workers.compiled import readonly
from rayvec_workers.kernels import Packer
from rayvec_workers.layout import Layout
from rayvec_workers.method.generator import DITHER, derive
from rayvec_workers.method.loads import Loads
from rayvec_workers.method.packing import Coding
from rayvec_workers.method.requests import by_shard, set_slots
from rayvec_workers.method.stiffness import sample_moment, window_moment
from rayvec_workers.records import (
    INPUT,
    TABLES,
    Array,
    Batch,
    Bits,
    LocalTable,
    Model,
    Moment,
    Packed,
    Touched,
    Vocabulary,
    Wanted,
)
from rayvec_workers.shard import Shard
from rayvec_workers.shard_client import Future, ShardClient, sent_bytes
from rayvec_workers.threads import LEAST_PART

if TYPE_CHECKING:
    from rayvec_workers.kernels.cpu.composing import Composer

_JOBS_FOR_A_THREAD = 4


@dataclass(frozen=True)
class _GroupPart:
    """Some rows of one group of a request: a thread's work."""

    number: int  # the group's, in the request
    group: Wanted
    within: slice  # of the group
    local: slice  # of the local table

    @property
    def described(self) -> tuple[int, Bits, Array]:
        """As packing takes it: the key, the bits and the indexes."""
        return self.group.key, self.group.bits, readonly(self.group.indexes[self.within])


@dataclass(frozen=True)
class Survey:
    """The rows that a batch will touch."""

    tokens: list[Touched]  # by table
    touched: list[Touched]  # the same, with the rows of their features
    requests: list[list[Wanted]]  # by shard
    parts: list[list[_GroupPart]]  # by shard


@dataclass(frozen=True)
class Pulled:
    survey: Survey
    packed: dict[int, Packed]  # as they came, by shard
    tables: list[LocalTable]
    sent_bytes: int  # both ways


class Transfer:
    """All that is as long as the vocabulary is made once. A pull clears the last one's slots."""

    def __init__(
        self,
        model: Model,
        words: Vocabulary,
        loads: Loads,
        width: int,
        packer: Packer,
        composers: Mapping[int, Composer],
    ) -> None:
        self.model, self.frozen, self.width, self.packer = model, words.frozen, width, packer
        self.loads, self.threads, self.composers = loads, loads.threads, composers
        self._slots = [np.zeros(model.rows(table), np.int32) for table in TABLES]
        self._slotted: list[Touched] = []

    def warm_up(self) -> None:
        self.loads.warm_up()
        self.survey(Batch.empty(), Layout(1), bits := Bits(8, 8))
        coding, indexes = Coding.of(self.model.dim, 1, 0), np.zeros(2, np.int32)
        table, _ = self.packer.tables([2, 0], self.width, self._slots, self.frozen)
        packed = np.zeros_like(coding.room_for(2, 8))
        described = (coding, 0, bits, readonly(indexes), readonly(packed), table.rows)
        self.packer.unpack(*described)
        self.packer.pack(*described, packed)
        set_slots(indexes, readonly(indexes), 1, 0, 0, 0)

    def survey(self, batch: Batch, layout: Layout, bits: Bits) -> Survey:
        tokens, shards = self.loads.of(batch), range(layout.shards)
        touched = list(tokens)
        for table, composer in self.composers.items():
            touched[table] = composer.rows_of(tokens[table])
        survey = Survey(tokens, touched, [[] for _ in shards], [[] for _ in shards])
        # Handing a thread a job holds the GIL, so more shards must not make many more jobs.
        least = sum(len(rows.ids) for rows in touched) // (_JOBS_FOR_A_THREAD * self.threads.count)
        for table, rows in enumerate(touched):
            key, start = derive(DITHER, table, *batch.keys[:1].tolist()) >> 1, 0
            for shard, indexes, loads in by_shard(
                rows, self.frozen[table], len(shards), self.threads
            ):
                request, group = survey.requests[shard], Wanted(table, bits, key, indexes, loads)
                for within in self.threads.parts(len(indexes), max(least, LEAST_PART)):
                    local = slice(start + within.start, start + within.stop)
                    survey.parts[shard].append(_GroupPart(len(request), group, within, local))
                request.append(group)
                start += len(indexes)
        return survey

    def pull(self, shards: ShardClient, survey: Survey, ticket: int) -> Pulled:
        """Fetches the rows. Each shard's are unpacked as they come, while the others' travel."""
        order = shards.in_turn(ticket)
        calls = [shards.call(shard, Shard.pull, ticket, survey.requests[shard]) for shard in order]
        tables, packed = self._empty_tables(survey), {}

        def unpacking() -> Iterator[Callable[[], None]]:
            for number, answer in shards.as_they_come(calls):
                packed[shard := order[number]] = answer
                coding = Coding.of(self.model.dim, len(order), shard)
                yield from (
                    partial(self._unpack, coding, answer, tables, p) for p in survey.parts[shard]
                )

        list(self.threads.imap(operator.call, unpacking()))
        size = sum(self.threads.map(sent_bytes, survey.requests)) + sent_bytes(packed)
        return Pulled(survey, packed, tables, size)

    def push(self, shards: ShardClient, pulled: Pulled, ticket: int) -> tuple[list[Future], int]:
        """Sends each shard its changes as soon as they are packed, while the next ones' are.

        Returns the calls, which end when the shards hold the changes, and their size.
        """
        pushes, jobs = {}, {}
        for shard in shards.in_turn(ticket):
            coding = Coding.of(self.model.dim, shards.layout.shards, shard)
            pushes[shard] = push = [
                coding.room_for(0 if group.loads is None else len(group.indexes), group.bits.push)
                for group in pulled.survey.requests[shard]
            ]
            parts = (part for part in pulled.survey.parts[shard] if len(push[part.number]))
            jobs[shard] = [partial(self._pack, coding, pulled, push, part) for part in parts]
        packed, calls = self.threads.imap(operator.call, itertools.chain(*jobs.values())), []
        for shard, push in pushes.items():
            list(itertools.islice(packed, len(jobs[shard])))
            calls.append(shards.call(shard, Shard.stage, ticket, push))
        return calls, sum(map(sent_bytes, pushes.values()))

    def moments(self, pulled: Pulled, batch: Batch, samples: int) -> list[Moment]:
        """Returns what the merge needs to know of each table, from so many sampled tokens."""
        model, tables, tokens = self.model, list(pulled.tables), pulled.survey.tokens
        for table, composer in self.composers.items():
            tables[table] = composer.compose(tables[table], tokens[table].ids, to_train=False)
        with np.errstate(all="ignore"):  # the driver reports divergence
            moments = [
                sample_moment(tables[table], tokens[table], model.dim, samples) for table in TABLES
            ]
            if model.architecture == "cbow":
                moments[INPUT] = window_moment(model, batch, tables[INPUT], moments[INPUT], samples)
        return moments

    def _empty_tables(self, survey: Survey) -> list[LocalTable]:
        # The GPU kernels look up some rows that they then mask, so no slot may point past the end.
        for slots, (ids, _) in zip(self._slots, self._slotted, strict=False):
            parts = [readonly(ids[part]) for part in self.threads.parts(len(ids))]
            self.threads.map(partial(set_slots, slots, shards=1, shard=0, first=0, step=0), parts)
        self._slotted = survey.touched
        sizes = [len(rows.ids) for rows in survey.touched]
        return self.packer.tables(sizes, self.width, self._slots, self.frozen)

    def _unpack(
        self, coding: Coding, pull: Packed, tables: Sequence[LocalTable], part: _GroupPart
    ) -> None:
        table, (key, bits, indexes) = tables[part.group.table], part.described
        packed = readonly(pull[part.number][part.within])
        self.packer.unpack(coding, key, bits, indexes, packed, table.rows[part.local])
        set_slots(table.slots, indexes, coding.shards, coding.shard, part.local.start, 1)

    def _pack(self, coding: Coding, pulled: Pulled, push: Packed, part: _GroupPart) -> None:
        before = readonly(pulled.packed[coding.shard][part.number][part.within])
        after = pulled.tables[part.group.table].rows[part.local]
        self.packer.pack(coding, *part.described, before, after, push[part.number][part.within])
