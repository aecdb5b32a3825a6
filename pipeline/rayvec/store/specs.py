"""A run's spec, which is the settings and the input that it was made with, and how two differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rayvec.options.groups import FEATURE_OPTIONS, NO_OPTIONS, WALK_OPTIONS
from rayvec.options.sections import Config, InputOptions, ModelOptions, Origin, RefreshOptions, flag
from rayvec_workers.errors import shown
from rayvec_workers.storage.location import Location

# Defaults from before format version 4, in the shipped configs too, that are others now.
_FIXED_BEFORE = {("epochs", 1), ("epochs", 50), ("lr", 0.05), ("walks", 10)}


# A value that rayvec chose may be another in a later release, and the command is still the same.
_CHOSEN: tuple[Origin, ...] = ("implied config", "old model", "data", "earlier release")


@dataclass(frozen=True)
class RunSpec:
    """The settings and the input that make a run what it is."""

    model: ModelOptions  # with the defaults that were used
    input: InputOptions
    refresh: RefreshOptions
    origins: dict[str, Origin]
    source: dict[str, Any]  # the identity of the input
    also_read: list[dict[str, Any]] = field(default_factory=list)  # identities of other inputs

    @classmethod
    def of(cls, config: Config, source: dict[str, Any], also_read: list[dict[str, Any]]) -> RunSpec:
        def uri(path: str | None) -> str | None:
            return path and Location.of(path).uri

        (lr, min_lr), model, refresh = config.model.rates, config.model, config.refresh
        model = replace(model, lr=lr, min_lr=min_lr, attributes=uri(model.attributes))
        refresh = replace(refresh, init_from=uri(refresh.init_from), align_to=uri(refresh.align_to))
        names = vars(model) | vars(config.input) | vars(refresh)
        origins = {name: config.origins[name] for name in names if name in config.origins}
        return cls(model, config.input.stored(), refresh, origins, source, also_read)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> RunSpec:
        flat = content["settings"]
        sections = ModelOptions.of(flat), InputOptions.from_json(flat), RefreshOptions.of(flat)
        spec = cls(
            *sections, content.get("origins", {}), content["source"], content.get("also_read", [])
        )
        if "origins" not in content:  # before format version 4
            for name in sorted({*content["defaulted"], *earlier_defaults(spec.settings)}):
                spec.origins[name] = "earlier release"
        return spec

    def to_json(self) -> dict[str, Any]:
        return {
            "settings": self.stored_settings,
            "origins": self.origins,
            "source": self.source,
            "also_read": self.also_read,
        }

    @property
    def settings(self) -> dict[str, Any]:
        """All the options by name, to be stored, shown or compared."""
        return vars(self.model) | vars(self.input) | vars(self.refresh)

    @property
    def raw_source(self) -> dict[str, Any]:
        """The identity of the input; for a prepared corpus, of what that was made from."""
        is_prepared = "prepared corpus" in self.origins.values() and self.also_read
        return self.also_read[0] if is_prepared else self.source

    @property
    def stored_settings(self) -> dict[str, Any]:
        unused = () if self.model.has_features else FEATURE_OPTIONS
        return {name: value for name, value in self.settings.items() if name not in unused}

    def differences(self, new: RunSpec) -> list[str]:
        """Says what `new` changes. A value that rayvec chose both times does not count."""
        settings = {
            name: value
            for name, value in new.settings.items()
            if not (self.origins.get(name) in _CHOSEN and new.origins.get(name) in _CHOSEN)
        }
        for name in settings.keys() & {"epochs", "sample"}:  # the data may not give the old value
            settings[name] = "auto" if new.origins.get(name) == "data" else settings[name]
        if self.model.attributes and new.model.attributes:  # the table is known by its content
            settings.pop("attributes", None)
        if not new.model.subwords:
            settings.pop("buckets", None)
        return changes_between(self.settings, self.source, settings, new.source)


def earlier_defaults(settings: Mapping[str, Any]) -> set[str]:
    """Returns which of these settings an earlier release may have chosen. It did not record them
    all."""
    usual = _FIXED_BEFORE | (vars(ModelOptions()) | vars(InputOptions())).items()
    return {name for name, value in settings.items() if (name, value) in usual}


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    unused = (*NO_OPTIONS, *(() if old.get("edges") else WALK_OPTIONS))
    is_walked = old.get("edges") and "walks" in new and new["walks"] == old["walks"]
    if is_walked and new.get("restarts_walks") not in (None, old.get("restarts_walks", False)):
        return [f"--walks was {'given' if new['restarts_walks'] else 'left out'}, and is not now"]
    return [
        f"{flag(name)} was {shown(old[name])} and is now {shown(value)}"
        for name, value in new.items()
        if old[name] not in (value, list(value) if isinstance(value, tuple) else value)
        and name not in unused
    ]


def changes_between(
    old_settings: Mapping[str, Any],
    old_input: Mapping[str, Any],
    settings: Mapping[str, Any],
    input: Mapping[str, Any],
) -> list[str]:
    """Says how settings and an input's identity differ from the old, as far as both are known."""
    changes = changed_settings(old_settings, settings) + _changed_input(old_input, input)
    if not changes and _differ(old_input, input, "content"):
        return ["your tokenizer splits the input otherwise"]
    return changes


def _differ(old: Mapping[str, Any], new: Mapping[str, Any], key: str) -> bool:
    return len({old.get(key), new.get(key)} - {None, ""}) > 1


def _changed_input(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if _differ(old, new, "model"):
        return ["the model of --init-from has changed"]
    if _differ(old, new, "aligned_to"):
        return ["the model of --align-to has changed"]
    if _differ(old, new, "attributes"):
        return ["the table of --attributes has changed"]
    if not _differ(old, new, "digest"):
        is_other = _differ(old, new, "seed")  # a corpus of walks has one
        return [f"--seed was {old['seed']} and is now {new['seed']}"] if is_other else []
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
