"""The build backend: maturin's, with the engines, the command and the llama.cpp plug-in added.

maturin packs one library and one folder of Python. The rest is added to its wheel afterwards. That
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
ENGINES = Path("engines")
PROGRAM_FOLDER = "understage/_bin"
NAMES = ("understage", "libunderstage_ggml.so")


def build_wheel(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    files = {f"{PROGRAM_FOLDER}/{path.name}": path for path in _build_programs(config_settings)}
    for engine in ENGINES.iterdir():
        modules = engine.glob("understage/**/*.py")
        files.update({str(path.relative_to(engine)): path for path in modules})
    with TemporaryDirectory() as folder:
        name = str(maturin.build_wheel(folder, config_settings, metadata_directory))
        _copy_with_files(Path(folder, name), Path(wheel_directory, name), files)
    return name


def build_editable(
    wheel_directory: str,
    config_settings: Mapping[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    folder = SOURCE / PROGRAM_FOLDER
    folder.mkdir(exist_ok=True)
    for program in _build_programs(config_settings):
        # Writing over a program that is running would fail.
        (folder / program.name).unlink(missing_ok=True)
        shutil.copy(program, folder)
    for module in ENGINES.glob("*/understage/[!.]*"):
        link = SOURCE / "understage" / module.name
        if module.name != "__pycache__" and not link.is_symlink():
            link.symlink_to(module.resolve())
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


def _copy_with_files(source: Path, target: Path, files: Mapping[str, Path]) -> None:
    with ZipFile(source) as plain, ZipFile(target, "w") as whole:
        [record] = [
            each for each in plain.infolist() if each.filename.endswith(".dist-info/RECORD")
        ]
        lines = plain.read(record).decode().splitlines()
        for name, path in sorted(files.items()):
            data = path.read_bytes()
            member = ZipInfo(name)
            mode = 0o755 if name.startswith(PROGRAM_FOLDER) else 0o644
            member.external_attr = (stat.S_IFREG | mode) << 16
            whole.writestr(member, data, ZIP_DEFLATED)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            lines.append(f"{member.filename},sha256={digest},{len(data)}")
        for member in plain.infolist():
            whole.writestr(
                member, "\n".join(lines) + "\n" if member is record else plain.read(member)
            )
