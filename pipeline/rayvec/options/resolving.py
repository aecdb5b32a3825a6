"""Working out each option's value. A command does this once, and its jobs receive the result."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from rayvec.options.given import NOTHING_GIVEN, OPTIONS, Given, means_baskets, shipped_config
from rayvec.options.groups import WALK_OPTIONS
from rayvec.options.sections import Config, InputOptions, Origin, flag
from rayvec_workers.errors import RayvecError


def resolve(
    given: Given = NOTHING_GIVEN, prepared: InputOptions | None = None, lent: Mapping[str, Any] = {}
) -> Config:
    """Joins the sources of options. Each of these wins over those before it:

    1. the shipped config that events or edges imply;
    2. the options that a `prepared` corpus was made with;
    3. those that an earlier model has `lent`;
    4. the file of --config, and then the flags or keywords.
    """
    of_corpus = vars(prepared) if prepared else {}
    inherited = {**of_corpus, **lent}
    implied = _implied(inherited | given.values)
    values = implied | inherited | given.values
    # Walks that end early are made up for unless a number is asked for, or was by the old model.
    may_restart = inherited.get("restarts_walks") if inherited.get("edges") else values.get("edges")
    values["restarts_walks"] = bool(may_restart) and "walks" not in given.values
    layers: dict[Origin, Mapping[str, Any]] = {
        "implied config": implied,
        "prepared corpus": of_corpus,
        "old model": lent,
    }
    origins = {
        name: origin for origin, layer in layers.items() for name in layer if name in OPTIONS
    }
    config = Config.of(values, origins | given.origins)
    _check_together(config, given.values)
    if given.shipped == "baskets" and "window" in given.values and not config.model.is_unordered:
        raise RayvecError(
            "--config baskets takes each basket whole, in no order. Drop --window and --context; "
            "or, if the order matters, pass --config sessions."
        )
    return config


def session_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the shipped config for sessions; under --window all, that for baskets."""
    return shipped_config("baskets" if means_baskets(options) else "sessions")


def _implied(options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("edges", options.get("input_format") == "adjacency"):
        return shipped_config("graph") | {"walks": InputOptions().walks}
    return session_defaults(options) if options.get("group_by") else {}


def _check_together(config: Config, given: Collection[str]) -> None:
    (lr, min_lr), input, cluster = config.model.rates, config.input, config.cluster
    rules = {
        "--min-lr must not exceed --lr": min_lr <= lr,
        "--order-by needs --group-by": not input.order_by or input.group_by,
        "--column, --group-by and --order-by must name different columns": (
            len(input.columns) == len(set(input.columns))
        ),
        "--time-format needs --order-by": not input.time_format or input.order_by,
        "--session-gap needs --order-by": not input.session_gap or input.order_by,
        "--attribute-key needs --attributes": "attribute_key" not in given
        or config.model.attributes
        or not config.model.attribute_key,
        "--input-format adjacency needs --edges": input.input_format != "adjacency" or input.edges,
        "An adjacency list has no columns, so drop --weight and --edge-columns": not (
            input.input_format == "adjacency" and (input.weight or input.edge_columns)
        ),
        "--token-separator splits the text itself, so drop --tokenizer": not input.token_separator
        or input.tokenizer == "whitespace",
        "--separator is for tables; in plain text, pass --token-separator": not input.separator
        or input.input_format != "text"
        or config.model.attributes,
        "--edges takes its fields apart by --separator, so drop --token-separator": not (
            input.edges and input.token_separator and not config.model.attributes
        ),
        "--edges takes its columns from --edge-columns, so drop --column and --group-by": not (
            input.edges and input.columns
        ),
        "--edges gives walks, which have no --phrases": not (input.edges and input.phrases),
        **{
            f"{flag(name)} needs --edges": input.edges or "edges" in given
            for name in WALK_OPTIONS
            if name in given and getattr(input, name) != OPTIONS[name].default
        },
        "--buckets needs --subwords": config.model.buckets == OPTIONS["buckets"].default
        or "subwords" in given
        or config.refresh.init_from,
        "--freeze and --count-decay need --init-from": config.refresh.init_from
        or not (config.refresh.freeze or config.refresh.count_decay < 1),
        "--epochs 0 trains nothing, and needs --init-from": config.model.epochs
        or config.refresh.init_from,
        "--epochs 0 has no epoch to score, so drop --eval and --validation": config.model.epochs
        or not (config.scoring.eval or config.scoring.validation),
        "--freeze keeps the old vectors as they are, so drop --align-to": not (
            config.refresh.freeze and config.refresh.align_to
        ),
        "--backend numba runs on --device cpu only": cluster.backend != "numba"
        or cluster.device == "cpu",
        "--backend triton needs --device cuda": cluster.backend != "triton" or cluster.uses_gpus,
        "--device takes no index: pass cuda, and Ray gives each trainer its GPU": (
            ":" not in cluster.device
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise RayvecError(f"{rule}.")
