"""Finds a model's folder, on this machine or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub

import transformers

from .._adapters.schemes import Scheme, read_scheme
from .._errors import CheckpointError, UnsupportedError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def check(name_or_path: str | os.PathLike[str], hub_options: dict[str, Any]) -> Scheme:
    """Refuses a model whose config.json is not supported. It fetches no other file."""
    name = os.fspath(name_or_path)
    if os.path.isfile(name):
        raise UnsupportedError(f"{name} is a file, expected a Hugging Face folder")
    if _is_folder(name):
        return _check_config(Path(name, "config.json"))
    return _check_config(Path(huggingface_hub.hf_hub_download(name, "config.json", **hub_options)))


def fetch(name_or_path: str | os.PathLike[str], hub_options: dict[str, Any]) -> Path:
    name = os.fspath(name_or_path)
    if _is_folder(name):
        return Path(name)
    # Some makers publish the weights a second time, in a format of their own.
    wanted = {
        "allow_patterns": ["*.json", "*.safetensors"],
        "ignore_patterns": ["consolidated*", "original/*", "metal/*"],
    }
    return Path(huggingface_hub.snapshot_download(name, **wanted, **hub_options))


def _is_folder(name: str) -> bool:
    """A name that cannot be an id on the Hub is taken for a folder, even a missing one."""
    return os.path.isdir(name) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)


def _check_config(path: Path) -> Scheme:
    try:
        config = json.loads(path.read_bytes())
        family = config.get("model_type")
        scheme = read_scheme(config, path)
        is_known = family in transformers.CONFIG_MAPPING
    except (OSError, ValueError, AttributeError, TypeError) as cause:
        raise CheckpointError(f"cannot read {path} as a model's configuration: {cause}") from cause
    if not is_known:
        version = transformers.__version__
        raise UnsupportedError(
            f"{path}: model_type {family} is not supported by transformers {version}"
        )
    return scheme
