"""`rayvec plan`: what a run would need on this cluster."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rayvec.cluster.advice import advise
from rayvec.cluster.costs import project
from rayvec.cluster.needs import Workload
from rayvec.cluster.plan import make_plan
from rayvec.corpus.driver_memory import graph_memory
from rayvec.corpus.prepare import check_size
from rayvec.corpus.sample import Estimate, estimate
from rayvec.jobs.connecting import address_for
from rayvec.jobs.request import Request
from rayvec.model.features import find_features
from rayvec.options.given import Given
from rayvec.options.sections import Config
from rayvec.progress import SILENT, size
from rayvec.runtime import Node
from rayvec.runtime.connection import PRIVATE, open_runtime
from rayvec.runtime.machine import as_private_ray, is_connected
from rayvec.store.account import Account
from rayvec.store.pieces import PIECE_TOKENS
from rayvec.training.defaults import Extent, fitted_to
from rayvec_workers.errors import RayvecError


@dataclass(frozen=True)
class Forecast:
    """What `rayvec plan` prints."""

    exact: bool  # the tokens and the vocabulary; memory and traffic are always estimates
    fraction_read: float
    tokens_read: int
    vocabulary_size: int
    feature_rows: int  # of subwords and attributes, in both tables
    nodes: int
    trainers: int
    threads: int
    shards: int
    rounds: int
    table_bytes: int
    encoded_bytes: int
    driver_memory_bytes: int
    trainer_memory_bytes: int
    shard_memory_bytes: int
    traffic_bytes: int
    bytes_per_word: float
    busiest_node_bytes: int  # in and out, over the network
    exchange_share: float  # of the training time, if nodes have 10 Gbit/s
    advice: list[str]
    store_bytes: int  # the most in the object store that gets fullest; 0 without Ray
    store_size_bytes: int  # that store's

    def __str__(self) -> str:
        about = "" if self.exact else "about "
        source = (
            ""
            if self.exact
            else f" (from {self.fraction_read:.1%} of the input, without phrases or --init-from)"
        )
        store = f"{size(self.store_bytes)} of {size(self.store_size_bytes)}, on the fullest node"
        rows = {
            "tokens": f"{about}{self.tokens_read:,}{source}",
            "vocabulary": f"{about}{self.vocabulary_size:,}",
            **({"feature rows": f"{about}{self.feature_rows:,}"} if self.feature_rows else {}),
            "trainers": f"{self.trainers} (threads: {self.threads}, nodes: {self.nodes})",
            "shards": f"{self.shards}",
            "rounds": f"{self.rounds:,}",
            "tables": size(self.table_bytes),
            "encoded corpus": size(self.encoded_bytes),
            "memory": f"{size(self.trainer_memory_bytes)} a trainer, "
            f"{size(self.shard_memory_bytes)} a shard, "
            f"{size(self.driver_memory_bytes)} in the driver",
            **({"object store": store} if self.store_size_bytes else {}),
            "traffic": f"{size(self.traffic_bytes)} ({self.bytes_per_word:.1f} bytes a word); "
            f"{size(self.busiest_node_bytes)} in and out of the busiest node",
            "exchange": f"about {self.exchange_share:.0%} of the training time, on 10 Gbit/s",
        }
        return "\n".join([*(f"{name:16}{value}" for name, value in rows.items()), *self.advice])


def _nodes(address: str | None, config: Config) -> list[Node]:
    """Returns the job's nodes. One machine needs no Ray for that, unless it is to use GPUs."""
    if address == PRIVATE and not (is_connected() or config.cluster.uses_gpus):
        return [as_private_ray()]
    with open_runtime(address, SILENT) as runtime:
        return runtime.nodes()


def forecast(paths: list[str], given: Given) -> Forecast:
    request = Request.of(paths, given)
    config, source = request.config, request.source
    if source.corpus:
        found = Estimate.of_corpus(source.corpus, config.model.has_features)
    elif source.entries:
        found = estimate(source.entries, config.input, config.model.has_features)
    else:
        if not config.model.epochs:
            raise RayvecError("--epochs 0 trains nothing, so there is nothing to plan.")
        raise RayvecError("`rayvec plan` samples files, and not standard input. Save it to a file.")
    tokens, counts, text_bytes = found.tokens, found.counts, found.text_bytes
    check_size(len(counts), Account(tokens_read=tokens), config.input.min_count)
    extent = Extent(counts, int(counts.sum()), found.lines)
    config = replace(config, model=fitted_to(extent, config.model, config.from_data))
    if source.corpus:
        workload = Workload.of_corpus(config.model, source.corpus)
    else:
        pieces = -(-tokens // PIECE_TOKENS)
        workload = Workload.of(config.model, counts, extent.tokens, pieces)
        workload = replace(workload, lines_per_piece=found.lines / pieces)
    if config.model.has_features:
        table = request.attributes
        attributes = table.keyed(table.key_for(found.seen)) if table else None
        features = find_features(found.seen, config.model, attributes)
        workload = workload.with_features(features, counts)
    nodes = _nodes(address_for(source, config), config)
    plan = make_plan(workload, nodes, config.cluster).with_copies(nodes)
    timing, is_as_read = project(plan), not (config.input.phrases or config.input.edges)
    driver_memory = workload.driver_memory(text_bytes, config)
    if found.edges:
        driver_memory += graph_memory(len(counts), text_bytes, found.edges, config.input)
    stores = [(plan.stores.get(node.id, 0), node.store) for node in nodes if node.store]
    stored, store_size = max(stores, key=lambda pair: pair[0] / pair[1], default=(0, 0))
    return Forecast(
        exact=not config.refresh.init_from
        and (bool(source.corpus) or (found.fraction == 1 and is_as_read)),
        fraction_read=found.fraction,
        tokens_read=tokens,
        vocabulary_size=len(counts),
        feature_rows=sum(workload.model.feature_rows),
        nodes=len(nodes),
        trainers=len(plan.trainers),
        threads=max(place.threads for place in plan.trainers),
        shards=len(plan.shards),
        rounds=sum(1 for _ in plan.schedule.rounds()),
        table_bytes=workload.model.table_bytes,
        encoded_bytes=4 * int(counts.sum()),
        driver_memory_bytes=int(driver_memory),
        trainer_memory_bytes=int(plan.trainer_memory),
        shard_memory_bytes=int(plan.shard_memory),
        traffic_bytes=int(timing.traffic),
        bytes_per_word=timing.traffic / (tokens * config.model.epochs),
        busiest_node_bytes=int(timing.busiest_node),
        exchange_share=timing.exchange_share,
        advice=advise(plan, nodes, config.cluster),
        store_bytes=int(stored),
        store_size_bytes=store_size,
    )
