"""The settings of a server's plug-in: the JSON object `understage` on its command line."""

from __future__ import annotations

from dataclasses import dataclass

from .._errors import ConfigError
from .._native import _Config

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "memory": ((int, str), 'bytes or a size such as "8GiB"'),
    "mirror": ((str, list), "a path, or a list of paths"),
    "tables": ((bool,), "true or false"),
    "experts": ((bool,), "true or false"),
    "slots": ((int,), "a positive integer"),
    "config": ((str, dict), "the path of a TOML file, or an object with its keys"),
    "disk_cache": ((str,), "the path of a file"),
    "disk_cache_size": ((int, str), 'bytes or a size such as "4GiB"'),
}
_CHOSEN_KEYS = (
    "device",
    "rows.enabled",
    "experts.layers",
    "experts.layout",
    "experts.join_gate_up",
)


@dataclass(frozen=True)
class Settings:
    config: _Config
    tables: bool
    experts: bool

    def check_all_apply(self, has_tables: bool, has_experts: bool) -> None:
        """Refuses a setting for something that is not served."""
        if not has_tables:
            self.config.refuse(["rows.disk_cache"], "that is for tables, and none is served")
        if not has_experts:
            self.config.refuse(
                ["experts"], "slots and [experts] are for experts, and none is served"
            )


def read_settings(given: object, *, with_experts: bool) -> Settings:
    """`with_experts` says whether this plug-in can serve experts at all."""
    if not isinstance(given, dict):
        raise ConfigError(f"the setting understage is {given!r}, expected an object")
    given = {key: value for key, value in given.items() if value is not None}
    known = [key for key in _TYPES if with_experts or key not in ("tables", "experts", "slots")]
    for key, value in given.items():
        if key not in known:
            raise ConfigError(f"unknown setting understage.{key}, expected one of {known}")
        types, expected = _TYPES[key]
        if type(value) not in types or value == "" or (type(value) is int and value < 1):
            raise ConfigError(f"understage.{key} is {value!r}, expected {expected}")

    tables, experts = given.pop("tables", True), given.pop("experts", True)
    config = _Config(**given)
    config.refuse(_CHOSEN_KEYS, "the plug-in chooses that")
    config.refuse(["prefer_resident"], "that is only for llama.cpp and transformers")
    return Settings(config, tables, experts)
