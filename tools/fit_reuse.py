#!/usr/bin/env python3
"""Fits the curve by which `estimate` predicts misses, to the misses of real routing traces.

The curve is `FIRST * (1 - spare) ** POWER`. `spare` is the share in memory of the experts beyond
those that one token takes. The constants are in src/engine/monitor/reuse.rs.
"""

from __future__ import annotations

import argparse
import gzip
import json
import math
import statistics
import tempfile
from pathlib import Path

from bench_policy import miss_percent, run

# Misses are counted after a short prompt's worth of steps, over a long answer's worth.
WARM_UP, STEPS = 32, 1000
SPARE_SHARES = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6]


def points(trace: Path, folder: Path) -> list[tuple[float, float]]:
    """The share of requests that miss, for each spare share."""
    with gzip.open(trace, "rt") as file:
        lines = file.readlines()[: 1 + STEPS]
    header, steps = json.loads(lines[0]), len(lines) - 1
    experts, top_k = header["experts"], header["top_k"]
    model, start, whole = (folder / name for name in ("model.gguf", "start", "whole"))
    shape = ["--expert-layers", header["layers"], "--experts", experts, "--top-k", top_k]
    run("synth", "deepseek", model, "--size", "1MiB", "--sparse", *shape)
    start.write_text("".join(lines[: 1 + WARM_UP]))
    whole.write_text("".join(lines))
    found = []
    for share in SPARE_SHARES:
        spare = round(share * (experts - top_k))
        early, overall = (
            miss_percent(model, part, str(top_k + spare), "--sharing", "pool") / 100
            for part in (start, whole)
        )
        missed = (overall * steps - early * WARM_UP) / (steps - WARM_UP)
        found.append((spare / (experts - top_k), missed))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path, metavar="TRACE", help="gzipped")
    measured = {}
    for trace in parser.parse_args().traces:
        with tempfile.TemporaryDirectory() as folder:
            measured[trace.name] = points(trace, Path(folder))
    # At each share the median trace counts, so that one text that repeats itself cannot flatter.
    medians = [sorted(each, key=lambda p: p[1])[len(each) // 2] for each in zip(*measured.values())]
    logs = [(math.log(1 - x), math.log(y)) for x, y in medians]
    power, log_first = statistics.linear_regression([x for x, _ in logs], [y for _, y in logs])
    first = math.exp(log_first)
    print(f"FIRST = {first:.2f}, POWER = {power:.2f}\nspare: missed, and that over the curve's")
    for name, each in measured.items():
        cells = (f"{x:.0%}: {y:.1%} {y / first / (1 - x) ** power:.2f}" for x, y in each)
        print(f"{name:28}", " | ".join(cells))


if __name__ == "__main__":
    main()
