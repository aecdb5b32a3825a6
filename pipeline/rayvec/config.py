"""Making a `Config` from flags, keywords and a YAML file, and explaining what is wrong in them."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_type_hints

import pydantic

from rayvec import option_types
from rayvec.keywords import GENSIM
from rayvec.options import WALK_OPTIONS, Config, InputOptions, all_fields, flag
from rayvec_workers.errors import RayvecError, shown

SECTIONS = {
    name: kind for name, kind in get_type_hints(Config).items() if name not in ("given", "implied")
}


def _validator() -> type[pydantic.BaseModel]:
    """One flat model of all the sections' fields."""
    fields: dict[str, Any] = {}
    for section in SECTIONS.values():
        types = get_type_hints(section, localns=vars(option_types), include_extras=True)
        for option in (it for it in dataclasses.fields(section) if it.metadata):
            fields[option.name] = (types[option.name], pydantic.Field(**option.metadata))
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    return pydantic.create_model("Options", __config__=rules, **fields)


_Validator = _validator()
OPTIONS = _Validator.model_fields
PATH_OPTIONS = [field.name for field in all_fields() if str(field.type).startswith("Path")]


def _check_together(config: Config) -> None:
    (lr, min_lr), input, cluster = config.model.rates, config.input, config.cluster
    rules = {
        "--min-lr must not exceed --lr": min_lr <= lr,
        "--order-by needs --group-by": not input.order_by or input.group_by,
        "--column, --group-by and --order-by must name different columns": (
            len(input.columns) == len(set(input.columns))
        ),
        "--time-format needs --order-by": not input.time_format or input.order_by,
        "--token-separator splits the text itself, so drop --tokenizer": not input.token_separator
        or input.tokenizer == "whitespace",
        "--separator is for tables; in plain text, pass --token-separator": not input.separator
        or input.input_format != "text",
        "--edges takes its fields apart by --separator, so drop --token-separator": not (
            input.edges and input.token_separator and not config.model.attributes
        ),
        "--edges takes the first two columns, so drop --column and --group-by": not (
            input.edges and input.columns
        ),
        "--edges gives walks, which have no --phrases": not (input.edges and input.phrases),
        **{
            f"{flag(name)} needs --edges": "edges" in config.given
            for name in WALK_OPTIONS
            if name in config.given and getattr(input, name) != OPTIONS[name].default
        },
        "--buckets needs --subwords": config.model.buckets == OPTIONS["buckets"].default
        or "subwords" in config.given
        or config.refresh.init_from,
        "--freeze and --count-decay need --init-from": config.refresh.init_from
        or not (config.refresh.freeze or config.refresh.count_decay < 1),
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


def make_config(
    options: Mapping[str, Any],
    file: str | os.PathLike[str] | None = None,
    prepared: InputOptions | None = None,
) -> Config:
    """Validates the options and the file's, and joins them. `options` win.

    Events and edges bring a shipped config of their own, which fills in the rest. For a prepared
    corpus, `prepared` has the options that say which of those it holds.
    """
    name = _config_name(options, file)
    from_file = {} if name is None else read_config_file(name)
    if options.get("init_from") and is_named(name, "baskets"):
        del from_file["architecture"]  # the old model lends its own
    sources = {key: f" in {file}" for key in from_file if key not in options}
    given = _validated({**from_file, **options}, sources)
    implied = _implied(given | (vars(prepared) if prepared else {}))
    implied = {key: value for key, value in implied.items() if key not in given}
    values = {k: v for k, v in (implied | given).items() if (k, v) != ("epochs", "auto")}
    values["restarts_walks"] = bool(given.get("edges")) and "walks" not in given
    sections = {key: kind.of(values) for key, kind in SECTIONS.items()}
    config = Config(**sections, given=given, implied=implied)
    _check_together(config)
    if is_named(name, "baskets") and not config.model.is_unordered:
        raise RayvecError(
            "--config baskets takes each basket whole, in no order. Drop --window and --context; "
            "or, if the order matters, pass --config sessions."
        )
    return config


def _config_name(options: Mapping[str, Any], file: str | os.PathLike[str] | None) -> str | None:
    name = None if file is None else os.fspath(file)
    if is_named(name, "sessions") and _means_baskets(options):
        return str(shipped_configs()["baskets"])
    return name


def is_named(file: str | os.PathLike[str] | None, shipped: str) -> bool:
    """Whether --config names this shipped config."""
    return file is not None and Path(file).stem == shipped and is_shipped(os.fspath(file))


def _means_baskets(options: Mapping[str, Any]) -> bool:
    return options.get("window") == "all" and options.get("context") != "before"


def session_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """The shipped config for sessions; under --window all, that for baskets."""
    return _shipped("baskets" if _means_baskets(options) else "sessions")


def _implied(options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("edges"):
        graph = {name: value for name, value in _shipped("graph").items() if name != "edges"}
        return graph | {"walks": InputOptions().walks}
    return session_defaults(options) if options.get("group_by") else {}


def _shipped(name: str) -> dict[str, Any]:
    return _validated(read_config_file(str(shipped_configs()[name])), {})


def _validated(options: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, Any]:
    """The options in their proper types. `sources` says where some came from, for messages."""
    try:
        valid = _Validator(**options)
    except pydantic.ValidationError as error:
        problems: dict[Any, list[Any]] = {}
        for problem in error.errors():
            problems.setdefault(problem["loc"][0], []).append(problem)
        lines = [_explained(name, found, sources.get(name, "")) for name, found in problems.items()]
        raise RayvecError(" ".join(lines)) from None
    return {name: getattr(valid, name) for name in valid.model_fields_set}


def _explained(name: str, problems: list[Any], source: str) -> str:
    messages = (problem["msg"].removeprefix("Value error, ") for problem in problems)
    reasons = [re.sub("(Input|Value) should", "must", message) for message in messages]
    if problems[0]["type"] == "extra_forbidden":
        close = difflib.get_close_matches(name, OPTIONS, 1)
        cure = f"Did you mean {close[0]}?" if close else "See `rayvec train --help`."
        return f"Unknown option {shown(name)}{source}. {GENSIM.get(name, cure)}"
    where = f"{name}{source}" if source else flag(name)
    value = problems[0]["input"]
    cure = " For none, use --loss hs." if name == "negative" and str(value) == "0" else ""
    return f"{where} {', or '.join(reasons)}, not {shown(value)}.{cure}"


def shipped_configs() -> dict[str, Path]:
    here = Path(__file__).parent
    in_checkout = here.parent.name == "pipeline"  # a wheel carries them inside the package
    folder = (here.parent.parent if in_checkout else here) / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def is_shipped(name: str) -> bool:
    from rayvec_workers.storage.location import Location

    path = Location.of(name)
    return not path.entry() or any(
        path.is_same(Location.of(it)) for it in shipped_configs().values()
    )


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
