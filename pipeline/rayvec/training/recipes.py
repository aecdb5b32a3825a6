"""From a config to the records that the stages take, and what differs between two runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rayvec import config as options
from rayvec.cluster.placement import Wishes
from rayvec.config import Config, flag, options_in
from rayvec.corpus.options import CorpusOptions, tokenizer_name
from rayvec.corpus.stream import Course
from rayvec.store.pieces import PIECE_TOKENS
from rayvec.store.prepared import Corpus
from rayvec.store.runs import Recipe
from rayvec_workers.errors import RayvecError, shown
from rayvec_workers.records import Model
from rayvec_workers.storage.location import Location

_TUNED = ("lr", "min_lr")


def wishes_of(config: Config) -> Wishes:
    return Wishes(
        trainers=config.trainers,
        threads=config.threads,
        shards=config.shards,
        shard_labels=config.shard_labels,
        trainer_memory=config.trainer_memory and int(config.trainer_memory),
        gpus=config.device == "cuda",
        wait_seconds=config.wait_seconds,
        stall_seconds=config.stall_seconds,
    )


def recipe_of(config: Config, source: dict[str, Any], prepared: Corpus | None = None) -> Recipe:
    names = options_in(options.MODEL, options.INPUT, options.REFRESH)
    settings = {name: getattr(config, name) for name in names}
    settings |= {
        "tokenizer": tokenizer_name(config.tokenizer),
        "lr": config.learning_rate,
        "min_lr": min(1e-4, config.learning_rate) if config.min_lr is None else config.min_lr,
        "init_from": config.init_from and Location.of(config.init_from).uri,
    }
    defaulted = [name for name in _TUNED if getattr(config, name) is None]
    return Recipe(settings | (prepared.options if prepared else {}), defaulted, source)


def model_of(settings: Mapping[str, Any], words: int) -> Model:
    whole_row = settings["window"] == "all"
    return Model(
        vocabulary_size=words,
        window=PIECE_TOKENS if whole_row else settings["window"],
        fixed_window=whole_row or settings["fixed_window"],
        **{
            name: settings[name]
            for name in ("dim", "architecture", "loss", "negative", "ns_exponent", "seed")
        },
    )


def course_of(settings: Mapping[str, Any]) -> Course:
    return Course(**{name: settings[name] for name in ("epochs", "lr", "min_lr", "seed")})


def as_configured(corpus: Corpus, config: Config) -> Corpus:
    """A prepared corpus decides the input's options; a run may only narrow its vocabulary."""
    have = corpus.options
    given = {
        k: v for k, v in CorpusOptions.of(config).recorded().items() if k in config.model_fields_set
    }
    min_count, max_vocab = given.pop("min_count", have["min_count"]), given.pop("max_vocab", None)
    if min_count < have["min_count"]:
        given["min_count"] = min_count
    if max_vocab and max_vocab > corpus.words == have["max_vocab"]:
        given["max_vocab"] = max_vocab
    if changes := changed_settings(have, given):
        raise RayvecError(
            f"{corpus.folder} was prepared with other settings: {'; '.join(changes)}. "
            "Leave these out, or prepare the corpus again."
        )
    return corpus.narrowed(min_count, max_vocab or have["max_vocab"])


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A setting that a later release added counts as having had its default."""
    before = {name: old.get(name, Config.model_fields[name].default) for name in new}
    return [
        f"{flag(name)} was {shown(before[name])} and is now {shown(value)}"
        for name, value in new.items()
        if before[name] != value
    ]


def changed_input(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if old.get("model") != new.get("model"):
        return ["the model of --init-from has changed"]
    if old["digest"] == new["digest"]:
        return []
    before, after = (
        {uri: rest for uri, *rest in side.get("first_files", [])} for side in (old, new)
    )
    if not before or not after:
        return ["the input has changed"]
    for uri in after:
        if before.get(uri) != after[uri]:
            return [f"the input file {uri} {'has changed' if uri in before else 'is new'}"]
    gone = [f"the input file {uri} is gone" for uri in before if uri not in after]
    return gone[:1] or ["the input's files, or their order, have changed"]


def differences(old: Recipe, new: Recipe) -> list[str]:
    """Tuned defaults may improve between releases, so two runs that left one alone agree on it."""
    left_alone = set(old.defaulted) & set(new.defaulted)
    settings = {name: value for name, value in new.settings.items() if name not in left_alone}
    return changed_settings(old.settings, settings) + changed_input(old.source, new.source)
