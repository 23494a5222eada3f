#!/usr/bin/env python3
"""Runs llama-cpp-python alone and with Understage, in turns, from a cold start.

Each run is a process in a new cgroup, whose limit counts the page cache too. Understage gets that
limit as its memory figure, and no other setting. Making a cgroup needs root, or a delegated one.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import MIB, drop_from_page_cache, run_limited

TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
# Repacking is llama.cpp's default. It is the faster with room, and may be killed without.
SIDES = ("stock", "stock-repacked", "understage")
CONTEXT_TOKENS = 1024


def generate(side: str, model: str, mib: int, prompt_tokens: int, new_tokens: int) -> None:
    """The measured process."""
    import llama_cpp

    if side == "understage":
        import understage

        understage.llama_cpp.enable(memory=mib * MIB if mib else None)
    if side == "stock":
        defaults = llama_cpp.llama_cpp.llama_model_default_params()
        defaults.use_extra_bufts = False
        llama_cpp.llama_cpp.llama_model_default_params = lambda: defaults
    threads = len(os.sched_getaffinity(0))
    llama = llama_cpp.Llama(model, n_ctx=CONTEXT_TOKENS, n_threads=threads, verbose=False)
    prompt = llama.tokenize(" ".join(TEXT.read_text().split()).encode())[:prompt_tokens]
    times = []
    for _ in llama.generate(prompt, temp=0):
        times.append(time.monotonic())
        if len(times) > new_tokens:
            break
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    print(json.dumps({"times": times, "bytes": int(counters["read_bytes"])}))


def measure(side: str, prompt_tokens: int, arguments: argparse.Namespace) -> dict[str, Any] | None:
    """`None` if the process was killed for its memory."""
    drop_from_page_cache(arguments.model)
    job = [side, arguments.model, arguments.mib, prompt_tokens, arguments.tokens]
    launched = time.monotonic()
    result = run_limited([sys.executable, __file__, "--generate", json.dumps(job)], arguments.mib)
    if result is None:
        return None
    output, peak_mib = result
    run = json.loads(output)
    return {
        "first_token_seconds": run["times"][0] - launched,
        "tokens_per_second": arguments.tokens / (run["times"][-1] - run["times"][0]),
        "gib_read": run["bytes"] / (1 << 30),
        "peak_mib": peak_mib,
    }


def summarise(runs: list[dict[str, Any] | None]) -> dict[str, Any] | None:
    """The medians of the runs that ended."""
    ended = [run for run in runs if run]
    if not ended:
        return None
    return {key: round(statistics.median(run[key] for run in ended), 2) for key in ended[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--mib", type=int, default=0, help="the limit; by default there is none")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 512], metavar="TOKENS")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    arguments = parser.parse_args()
    for prompt_tokens in arguments.prompts:
        runs: dict[str, list[dict[str, Any] | None]] = {side: [] for side in arguments.sides}
        for number in range(arguments.rounds):
            # The order alternates, because a run's place in it can change its speed by a tenth.
            for side in reversed(runs) if number % 2 else runs:
                runs[side].append(measure(side, prompt_tokens, arguments))
        report = {
            "model": Path(arguments.model).name,
            "mib": arguments.mib,
            "prompt_tokens": prompt_tokens,
            "sides": {side: summarise(its_runs) for side, its_runs in runs.items()},
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--generate"]:
        generate(*json.loads(sys.argv[2]))
    else:
        main()
