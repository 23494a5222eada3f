"""The build backend: maturin's, with the command and the llama.cpp plug-in added to the package.

maturin builds one library for a wheel. So these two are built first, and copied to where it finds
the package's other files.
"""

from __future__ import annotations

import json
import shutil
import subprocess
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

FOLDER = Path("bindings/python/understage/_bin")
NAMES = ("understage", "libunderstage_ggml.so")


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with _removed_afterwards():
        _build_programs(config_settings)
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    _build_programs(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))


@contextmanager
def _removed_afterwards() -> Iterator[None]:
    """An editable install's copies stay, because it runs them from there."""
    is_installed = FOLDER.exists()
    try:
        yield
    finally:
        if not is_installed:
            shutil.rmtree(FOLDER, ignore_errors=True)


def _build_programs(config_settings: Mapping[str, Any] | None) -> None:
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    command += ["-p", "understage", "-p", "understage-ggml", "--profile", options.profile]
    command += ["--target", options.target] if options.target else []
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    FOLDER.mkdir(exist_ok=True)
    for message in map(json.loads, output.splitlines()):
        for path in map(Path, message.get("filenames", [])):
            if path.name in NAMES:
                # Writing over a program that is running would fail.
                (FOLDER / path.name).unlink(missing_ok=True)
                shutil.copy(path, FOLDER)
