"""The build backend: maturin's, with the command and the llama.cpp plug-in added to the package.

maturin builds one library for a wheel. So these two are built apart, and added to its wheel. That
writes nothing in the source tree, where builds for two processors could mix their files up.
"""

from __future__ import annotations

import base64
import hashlib
import json
import shutil
import stat
import subprocess
from argparse import ArgumentParser
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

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

SOURCE = Path("bindings/python")
FOLDER = "understage/_bin"
NAMES = ("understage", "libunderstage_ggml.so")


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    programs = _build_programs(config_settings)
    with TemporaryDirectory() as folder:
        name = str(maturin.build_wheel(folder, config_settings, metadata_directory))
        _copy_with_programs(Path(folder, name), Path(wheel_directory, name), programs)
    return name


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    folder = SOURCE / FOLDER
    folder.mkdir(exist_ok=True)
    for program in _build_programs(config_settings):
        # Writing over a program that is running would fail.
        (folder / program.name).unlink(missing_ok=True)
        shutil.copy(program, folder)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))


def _build_programs(config_settings: Mapping[str, Any] | None) -> list[Path]:
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    command += ["-p", "understage", "-p", "understage-ggml", "--profile", options.profile]
    command += ["--target", options.target] if options.target else []
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    messages = map(json.loads, output.splitlines())
    built = [Path(path) for message in messages for path in message.get("filenames", [])]
    return [path for path in built if path.name in NAMES]


def _copy_with_programs(source: Path, target: Path, programs: list[Path]) -> None:
    with ZipFile(source) as plain, ZipFile(target, "w") as whole:
        [record] = [
            each for each in plain.infolist() if each.filename.endswith(".dist-info/RECORD")
        ]
        lines = plain.read(record).decode().splitlines()
        for program in programs:
            data = program.read_bytes()
            member = ZipInfo(f"{FOLDER}/{program.name}")
            member.external_attr = (stat.S_IFREG | 0o755) << 16
            whole.writestr(member, data, ZIP_DEFLATED)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            lines.append(f"{member.filename},sha256={digest},{len(data)}")
        for member in plain.infolist():
            whole.writestr(
                member, "\n".join(lines) + "\n" if member is record else plain.read(member)
            )
