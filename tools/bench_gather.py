#!/usr/bin/env python3
"""Compares the reads a second of `understage gather` with fio's, on the same table.

The two take turns, because a drive's speed drifts more than the difference between them.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOKENS = ROOT / "assets/prose.txt.gz"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a folder on the drive to measure; the table is kept there")
    add("--size", default="4GiB", help="size of the table (default: %(default)s)")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--fio-seconds", type=int, default=5, help="length of a fio round (default: %(default)s)")
    add("--pipeline", type=Path, help="passed to gather")
    add("--config", type=Path, help="passed to gather")
    add(
        "--binary",
        type=Path,
        default=os.environ.get("UNDERSTAGE", ROOT / "target/release/understage"),
        help="default: $UNDERSTAGE, or the release build",
    )
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.fio_seconds) < 1:
        parser.error("--rounds and --fio-seconds must be at least 1")
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is missing; run: cargo build --release")
    if not shutil.which("fio"):
        parser.error("fio is not installed")
    return arguments


def run(*command: str | Path) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed with status {result.returncode}\n{result.stdout}".strip())
    return result.stdout


def prepare_table(binary: Path, folder: Path, size: str) -> Path:
    table = folder / f"qwen-{size}"
    if not table.exists():
        # Renamed when whole, so that an interrupted run is never reused.
        partial = folder / f"qwen-{size}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        run(binary, "synth", "qwen", partial, "--size", size)
        os.sync()
        partial.rename(table)
    return table


def shard_files(table: Path) -> list[Path]:
    weight_map = json.loads((table / "model.safetensors.index.json").read_text())["weight_map"]
    files = sorted({table / file for name, file in weight_map.items() if ".shard_" in name})
    for file in files:
        status = file.stat()
        if status.st_blocks * 512 < 0.99 * status.st_size:
            sys.exit(f"{file} is sparse or compressed, so its reads may not reach the drive")
    return files


def fio_reads_per_second(files: list[Path], seconds: int) -> float:
    names = ":".join(str(file).replace(":", r"\:") for file in files)
    job = "--name=rows --ioengine=io_uring --direct=1 --rw=randread --bs=512 --iodepth=128"
    job += " --allow_file_create=0 --norandommap --randrepeat=0 --file_service_type=random"
    job += f" --time_based --runtime={seconds}"
    output = run("fio", "--readonly", "--output-format=json", *job.split(), f"--filename={names}")
    # fio may print notes before its report.
    return float(json.loads(output[output.index("{") :])["jobs"][0]["read"]["iops"])


def gather(arguments: argparse.Namespace, table: Path) -> dict[str, Any]:
    settings = {"pipeline": arguments.pipeline, "config": arguments.config}
    flags = [f"--{name}={path}" for name, path in settings.items() if path]
    output = run(arguments.binary, "gather", table, "--tokens", TOKENS, "--json", *flags)
    report: dict[str, Any] = json.loads(output)
    return report


def main() -> None:
    arguments = parse_arguments()
    arguments.binary = arguments.binary.resolve()
    table = prepare_table(arguments.binary, arguments.folder, arguments.size)
    files = shard_files(table)

    print("round  fio reads/s  gather reads/s  tokens/s  ratio")
    ratios = []
    for number in range(1, arguments.rounds + 1):
        limit = fio_reads_per_second(files, arguments.fio_seconds)
        report = gather(arguments, table)
        reads, tokens = (report[count] / report["seconds"] for count in ("reads", "tokens"))
        ratios.append(reads / limit)
        row = f"{number:5}  {limit:11,.0f}  {reads:14,.0f}  {tokens:8,.0f}  {ratios[-1]:5.2f}"
        print(row, flush=True)
    print(f"engine: {json.dumps(report['engine'])}")
    print(f"median ratio: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
