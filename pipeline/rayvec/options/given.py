"""What a user gave a command: flags or keywords, and a YAML file. Mistakes in them are
explained."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

import pydantic

from rayvec.options import kinds
from rayvec.options.groups import COMMAND_OPTIONS, SWITCHES, all_fields
from rayvec.options.keywords import GENSIM
from rayvec.options.sections import SECTIONS, InputOptions, ModelOptions, Origin, flag
from rayvec_workers.errors import RayvecError, shown

if TYPE_CHECKING:
    from rayvec_workers.storage.location import Location


def _validator() -> type[pydantic.BaseModel]:
    """Returns one flat model of all the sections' fields."""
    fields: dict[str, Any] = {}
    for section in SECTIONS.values():
        types = get_type_hints(section, localns=vars(kinds), include_extras=True)
        for option in (field for field in dataclasses.fields(section) if field.metadata):
            fields[option.name] = (types[option.name], pydantic.Field(**option.metadata))
    rules = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    return pydantic.create_model("Options", __config__=rules, **fields)


_Validator = _validator()
OPTIONS = _Validator.model_fields
PATH_OPTIONS = [field.name for field in all_fields() if str(field.type).startswith("Path")]

# The word `none` takes back what a config or an old model gives one of these.
UNSETTABLE = [
    name
    for name in (*InputOptions.names(), *ModelOptions.names())
    if OPTIONS[name].default is None and name not in ("null_values", *SWITCHES)
]

_MOST_CONFIG_BYTES, _MOST_LEVELS = 2**18, 8

_REFUSALS = {
    "tune": "Tuning trains afresh, inside --output, and goes by --eval. Drop {}.",
    "prepare": "Preparing takes the input's options, and not {}. Give that to `train`.",
    "eval": "Evaluation takes options for reading its files, and not {}. Leave it out.",
}


@dataclass(frozen=True)
class Given:
    """The user's options, each valid by itself."""

    flags: Mapping[str, Any]  # or keywords
    from_file: Mapping[str, Any]  # those of --config that no flag overrides
    shipped: str | None = None  # the name of --config, if it is one of rayvec's own

    @classmethod
    def of(
        cls, command: str, flags: Mapping[str, Any], file: str | os.PathLike[str] | None = None
    ) -> Given:
        """Refuses an option that the command does not take.

        Several commands may share a file, so each takes from it what it has a use for.
        """
        path, shipped = (None, None) if file is None else _find_config(os.fspath(file))
        if shipped == "sessions" and means_baskets(flags):
            path, shipped = _find_config(str(shipped_configs()["baskets"]))
        from_file = _read_config(path) if path else {}
        if shipped == "baskets" and flags.get("init_from"):
            del from_file["architecture"]  # the old model lends its own
        sources = {name: f" in {file}" for name in from_file if name not in flags}
        values, taken = _validated({**from_file, **flags}, sources), COMMAND_OPTIONS[command]
        for name in sorted(set(values if command == "tune" else flags) - set(taken)):
            usual = "{} is a keyword of rayvec.tune. Call that, or leave it out."
            raise RayvecError(_REFUSALS.get(command, usual).format(flag(name)))
        from_file = {name: values[name] for name in sources if name in taken}
        return cls({name: values[name] for name in flags}, from_file, shipped)

    @property
    def values(self) -> dict[str, Any]:
        return {**self.from_file, **self.flags}

    @property
    def origins(self) -> dict[str, Origin]:
        file: Origin = "shipped config" if self.shipped else "config file"
        return {**dict.fromkeys(self.from_file, file), **dict.fromkeys(self.flags, "given")}


NOTHING_GIVEN = Given({}, {})


def means_baskets(options: Mapping[str, Any]) -> bool:
    return options.get("window") == "all" and options.get("context") != "before"


def shipped_config(name: str) -> dict[str, Any]:
    return Given.of("train", {}, shipped_configs()[name]).values


def _validated(options: Mapping[str, Any], sources: Mapping[str, str]) -> dict[str, Any]:
    """Returns the options in their proper types. `sources` tells messages where some came from."""
    unset = {name: None for name in UNSETTABLE if options.get(name) in ("none", ["none"])}
    try:
        valid = _Validator(**{**options, **unset})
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
    here = Path(__file__).parent.parent
    in_checkout = here.parent.name == "pipeline"  # a wheel carries them inside the package
    folder = (here.parent.parent if in_checkout else here) / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find_config(name: str) -> tuple[Location, str | None]:
    """Returns the file that --config stands for, and its name if it is a shipped one."""
    from rayvec_workers.storage.location import Location  # `rayvec --help` has no need of Arrow

    path, shipped = Location.of(name), shipped_configs()
    if path.entry():
        return path, next((n for n in shipped if path.is_same(Location.of(shipped[n]))), None)
    if (stem := name.removesuffix(".yaml").removeprefix("configs/")) not in shipped:
        raise RayvecError(
            f"The config {shown(name, 200)} is neither a file nor one of {', '.join(shipped)}."
        )
    return Location.of(shipped[stem]), stem


def _read_config(path: Location) -> dict[str, Any]:
    import yaml

    if (entry := path.entry()) and entry.size > _MOST_CONFIG_BYTES:
        raise RayvecError(f"{path} has over {_MOST_CONFIG_BYTES:,} bytes, the limit for a config.")
    data = path.read().to_pybytes()
    try:
        _check_extent(path, yaml.parse(data, yaml.SafeLoader))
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


def _check_extent(path: Location, events: Iterable[Any]) -> None:
    """Refuses deep nesting, and aliases of aliases, by which a few lines stand for gigabytes."""
    import yaml

    aliases = depth = 0
    for event in events:
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if max(aliases, depth) > _MOST_LEVELS:
            raise RayvecError(
                f"By line {event.start_mark.line + 1}, {path} has over {_MOST_LEVELS} "
                f"{'aliases' if aliases > depth else 'levels of nesting'}, the limit for a config. "
                "Write each option's value out."
            )
