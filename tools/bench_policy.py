#!/usr/bin/env python3
"""Replays routing traces under each eviction policy, and prints their miss rates.

Misses do not depend on an expert's bytes, so the checkpoints are small and sparse.
"""

from __future__ import annotations

import argparse
import gzip
import json
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("UNDERSTAGE", ROOT / "target/release/understage")


def run(*arguments: object) -> str:
    command = [str(BINARY), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def miss_percent(model: Path, trace: Path, slots: str, *options: str) -> float:
    config = model.with_name("config.toml")
    config.write_text('pipeline = "inline"\nio = { direct = "off", check_download = false }\n')
    flags = ["--trace", trace, "--slots", slots, "--cache-mib", 8192, "--config", config]
    report = json.loads(run("replay", model, *flags, "--json", *options))
    return float(100 * report["misses"] / report["requests"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="TRACE:SLOTS", help="TRACE is gzipped")
    print(f"{'trace':28}slots    lru  forecast  ratio  pooled")
    for case in parser.parse_args().cases:
        name, slots = case.rsplit(":", 1)
        with gzip.open(name, "rt") as lines, tempfile.TemporaryDirectory() as folder:
            header = json.loads(lines.readline())
            model = Path(folder) / "model.gguf"
            shape = ["--expert-layers", header["layers"], "--experts", header["experts"]]
            # A batched trace lists several sequences' ids on a line.
            top_k = header["top_k"] // header.get("sequences", 1)
            run("synth", "deepseek", model, "--size", "1MiB", "--sparse", "--top-k", top_k, *shape)
            choices = [["--policy", "lru"], [], ["--sharing", "pool"]]
            lru, own, pool = (miss_percent(model, Path(name), slots, *each) for each in choices)
        rates = f"{lru:7.1f}{own:10.1f}{own / lru:7.3f}{pool:8.1f}"
        print(f"{Path(name).name:28}{slots:>5}{rates}", flush=True)


if __name__ == "__main__":
    main()
