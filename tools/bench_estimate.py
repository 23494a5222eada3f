#!/usr/bin/env python3
"""Compares what `estimate` says of a GGUF with what llama.cpp then gets, and prints a table's rows.

The experts in memory are those that the launcher announces for llama-server. The speed is from
bench_llama.py. That runs in a cgroup, which needs root, or a delegated one.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from cgroups import DiskLimit, run_limited

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("UNDERSTAGE", str(ROOT / "target/release/understage"))


def estimate(model: str, mib: int, disk_mb: int) -> Any:
    disk = DiskLimit(model, disk_mb * 10**6) if disk_mb else None
    result = run_limited([BINARY, "estimate", model, f"--memory={mib}MiB", "--json"], mib, disk)
    assert result, "estimate was killed"
    return json.loads(result[0])["sizes"][0]


def launched_mib(model: str, mib: int, server: str) -> float:
    command = [BINARY, "llama", f"--memory={mib}MiB", "--", server, "-m", model]
    command += ["--host", "127.0.0.1", "--port", "0"]
    # In a cgroup it would announce less than it grows to a moment later.
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr
        lines = (re.search(rb"understage: .*\d%.*?\(([\d.]+) (.)iB", x) for x in process.stderr)
        size, unit = next(filter(None, lines)).groups()
        process.terminate()
        process.communicate()
    return float(size) * (1024 if unit == b"G" else 1)


def bench(mib: int, disk_mb: int, arguments: argparse.Namespace) -> Any:
    command = [sys.executable, ROOT / "engines/llama-cpp/bench_llama.py", arguments.model]
    command += [f"--mib={mib}", f"--disk-mb={disk_mb}", f"--prompts={arguments.prompt}"]
    command += ["--sides=understage", *arguments.options]
    return json.loads(subprocess.check_output(list(map(str, command))))["sides"]["understage"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Others go to bench_llama.py.")
    parser.add_argument("model")
    parser.add_argument("--mib", type=int, nargs="+", required=True)
    parser.add_argument("--disk-mb", type=int, nargs="+", default=[0, 600], help="0 is full speed")
    parser.add_argument("--prompt", type=int, default=32, metavar="TOKENS")
    parser.add_argument("--server", help="llama-server, to compare the experts in memory too")
    parser.add_argument("--json", action="store_true", help="print all that both gave")
    arguments, options = parser.parse_known_args()
    arguments.options = options
    for mib in arguments.mib:
        held = arguments.server and round(launched_mib(arguments.model, mib, arguments.server))
        for disk_mb in arguments.disk_mb:
            said, got = estimate(arguments.model, mib, disk_mb), bench(mib, disk_mb, arguments)
            cells = [
                f"{mib:,}",
                f"{disk_mb} MB/s" if disk_mb else "full speed",
                f"{said['slot_bytes'] / 2**20:.0f}, {held}",
                "{:.1f} to {:.1f}".format(*said["tokens_per_second_range"]),
                f"{got['tokens_per_second']:.1f}",
                said["limit"],
            ]
            print(
                json.dumps([cells, said, got]) if arguments.json else " | ".join(cells), flush=True
            )


if __name__ == "__main__":
    main()
