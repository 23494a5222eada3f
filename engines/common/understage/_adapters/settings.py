"""The settings of a server's plug-in: the JSON object `understage` on its command line."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomllib

from .._errors import ConfigError
from .._native import _parse_size

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "memory": ((int, str), 'bytes or a size such as "8GiB"'),
    "tables": ((bool,), "true or false"),
    "experts": ((bool,), "true or false"),
    "slots": ((int,), "a positive integer"),
    "config": ((str, dict), "the path of a TOML file, or an object with its keys"),
    "disk_cache": ((str,), "the path of a file"),
    "disk_cache_size": ((int, str), 'bytes or a size such as "4GiB"'),
}
# The plug-in chooses these keys of the engine's configuration.
_RESERVED_KEYS = (
    "device",
    "rows.enabled",
    "experts.layers",
    "experts.layout",
    "experts.join_gate_up",
)
_BUILT_IN_PIPELINES = ("inline", "fused", "staged")


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any]
    """The engines' configuration, with the sections `memory`, `rows` and `experts` always there."""
    memory: int | None
    """For each rank's engines together."""
    tables: bool = True
    experts: bool = True
    slots: int | None = None
    disk_cache: str | None = None
    disk_cache_size: int | str | None = None

    @property
    def has_disk_cache(self) -> bool:
        return self.disk_cache is not None or "disk_cache" in self.config["rows"]

    def check_all_apply(self, has_tables: bool, has_experts: bool) -> None:
        """Refuses a setting for something that is not served."""
        if not has_tables and (self.has_disk_cache or self.disk_cache_size):
            raise ConfigError("understage.disk_cache is for tables, and none is served")
        if not has_experts and (self.slots or self.config["experts"]):
            raise ConfigError("understage.slots and [experts] are for experts, and none is served")

    def for_rank(self, rank: int, ranks: int) -> Settings:
        """Gives each of several ranks its own copy of each file that an engine writes."""
        if ranks == 1:
            return self
        config = dict(self.config)
        for section, key in (("rows", "disk_cache"), ("experts", "record")):
            if key in config[section]:
                config[section] = {**config[section], key: f"{config[section][key]}.rank{rank}"}
        disk_cache = self.disk_cache and f"{self.disk_cache}.rank{rank}"
        return dataclasses.replace(self, config=config, disk_cache=disk_cache)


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

    config = _read_config(given.pop("config", {}))
    # Two engines may share the figure, so neither is given all of it.
    configured_memory = config["memory"].pop("total", None)
    memory = given.pop("memory", configured_memory)
    given.setdefault("slots", config["experts"].pop("slots", None))
    return Settings(config, None if memory is None else _parse_size(memory), **given)


def _read_config(source: str | dict[str, Any]) -> dict[str, Any]:
    config = _read_file(Path(source)) if isinstance(source, str) else dict(source)
    if not isinstance(config.get("memory", {}), dict):
        config["memory"] = {"total": config["memory"]}
    for name in ("memory", "rows", "experts"):
        section = config.get(name, {})
        if not isinstance(section, dict):
            raise ConfigError(f"{name} in understage.config is {section!r}, expected a table")
        config[name] = dict(section)
    for reserved in _RESERVED_KEYS:
        name, _, key = reserved.rpartition(".")
        if key in (config[name] if name else config):
            raise ConfigError(
                f"understage.config sets {reserved}, which the plug-in chooses; leave it out"
            )
    return config


def _read_file(path: Path) -> dict[str, Any]:
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as cause:
        raise ConfigError(f"cannot read understage.config {path} as TOML: {cause}") from cause
    # Paths in a file count from its folder.
    paths = [(config.get("rows"), "disk_cache"), (config.get("experts"), "record")]
    if config.get("pipeline") not in _BUILT_IN_PIPELINES:
        paths.append((config, "pipeline"))
    for section, key in paths:
        if isinstance(section, dict) and isinstance(section.get(key), str):
            section[key] = str(path.parent / section[key])
    return config
