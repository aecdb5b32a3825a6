"""A run's spec, which is the settings and the input that it was made with, and how two differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rayvec.options import (
    FEATURE_OPTIONS,
    NO_OPTIONS,
    WALK_OPTIONS,
    Config,
    InputOptions,
    ModelOptions,
    RefreshOptions,
    flag,
)
from rayvec_workers.errors import shown
from rayvec_workers.storage.location import Location

_TUNED = ("lr", "min_lr")
# Defaults from before format version 4, in the shipped configs too, that are others now.
_FIXED_BEFORE = {("epochs", 1), ("epochs", 50), ("lr", 0.05), ("walks", 10)}


@dataclass(frozen=True)
class RunSpec:
    model: ModelOptions  # with the defaults that were used
    input: InputOptions
    refresh: RefreshOptions
    defaulted: list[str]  # the options that were left to rayvec, or to the old run
    source: dict[str, Any]  # the identity of the input
    from_data: list[str] | None = None  # see `Config.from_data`; None before format version 4
    also_read: list[dict[str, Any]] = field(default_factory=list)  # identities of other inputs

    @classmethod
    def of(
        cls, config: Config, input: InputOptions, source: dict[str, Any], kept: Sequence[str] = ()
    ) -> RunSpec:
        (lr, min_lr), old = config.model.rates, config.refresh.init_from
        table, unset = (
            config.model.attributes,
            [it for it in _TUNED if config.given.get(it) is None],
        )
        return cls(
            replace(
                config.model, lr=lr, min_lr=min_lr, attributes=table and Location.of(table).uri
            ),
            input.stored(),
            replace(config.refresh, init_from=old and Location.of(old).uri),
            list(dict.fromkeys([*kept, *unset, *config.implied, *config.from_data])),
            source,
            config.from_data,
        )

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> RunSpec:
        flat = content["settings"]
        sections = ModelOptions.of(flat), InputOptions.from_json(flat), RefreshOptions.of(flat)
        newer = content.get("from_data"), content.get("also_read", [])
        return cls(*sections, content["defaulted"], content["source"], *newer)

    def to_json(self) -> dict[str, Any]:
        return {
            "settings": self.stored_settings,
            "defaulted": self.defaulted,
            "source": self.source,
            "from_data": self.from_data,
            "also_read": self.also_read,
        }

    @property
    def settings(self) -> dict[str, Any]:
        """All the options by name, to be stored, shown or compared."""
        return vars(self.model) | vars(self.input) | vars(self.refresh)

    @property
    def stored_settings(self) -> dict[str, Any]:
        unused = () if self.model.has_features else FEATURE_OPTIONS
        return {name: value for name, value in self.settings.items() if name not in unused}

    def differences(self, new: RunSpec) -> list[str]:
        """Says what `new` changes. Defaults do not count, as releases may improve them."""
        left_alone = set(self.defaulted) & set(new.defaulted)
        if self.from_data is None:
            left_alone |= earlier_defaults(self.settings) & set(new.defaulted)
        if self.model.attributes and new.model.attributes:  # the table is known by its content
            left_alone.add("attributes")
        if not new.model.subwords:
            left_alone.add("buckets")
        settings = new.settings | ({"epochs": "auto"} if "epochs" in (new.from_data or ()) else {})
        settings = {name: value for name, value in settings.items() if name not in left_alone}
        return changed_settings(self.settings, settings) + changed_input(self.source, new.source)


def earlier_defaults(settings: Mapping[str, Any]) -> set[str]:
    """Which of these settings an earlier release may have chosen. It did not record them all."""
    usual = _FIXED_BEFORE | (vars(ModelOptions()) | vars(InputOptions())).items()
    return {name for name, value in settings.items() if (name, value) in usual}


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    unused = (*NO_OPTIONS, *(() if old.get("edges") else WALK_OPTIONS))
    return [
        f"{flag(name)} was {shown(old[name])} and is now {shown(value)}"
        for name, value in new.items()
        if old[name] != value and name not in unused
    ]


def changed_input(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if old.get("model") != new.get("model"):
        return ["the model of --init-from has changed"]
    if len({side["attributes"] for side in (old, new) if "attributes" in side}) > 1:
        return ["the table of --attributes has changed"]
    if old["digest"] == new["digest"]:
        seeds = old.get("seed"), new.get("seed")  # a corpus of walks has one
        is_other = None not in seeds and seeds[0] != seeds[1]
        return [f"--seed was {seeds[0]} and is now {seeds[1]}"] if is_other else []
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
