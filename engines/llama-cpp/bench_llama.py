#!/usr/bin/env python3
"""Runs llama-cpp-python with Understage and with its rivals, in turns, from a cold start.

Each run is a process in a new cgroup, whose limit counts the page cache too. Understage gets that
limit as its memory figure, and no other setting. Making a cgroup needs root, or a delegated one.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "tools"))
from cgroups import MIB, DiskLimit, drop_from_page_cache, run_limited  # noqa: E402

TEXT = HERE.parents[1] / "LICENSE"
SIDES = {
    "stock": "llama.cpp alone, without the repacking for which it would be killed",
    "page-cache": "the same, with its dense weights locked and its chosen experts read ahead",
    "understage": "with the plug-in",
    "in-memory": "llama.cpp alone, with its defaults and no limit on its memory",
}


def use_page_cache_well(llama_cpp: Any, model: str) -> object:
    """It returns what must be kept while the model runs."""
    import gguf

    include = Path(llama_cpp.__file__).parents[1] / "include"
    with tempfile.TemporaryDirectory() as folder:
        source, built = HERE / "page_cache_baseline.c", f"{folder}/baseline.so"
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", f"-I{include}", source, "-o", built], check=True
        )
        callback = ctypes.CDLL(built).read_chosen_experts
    reader = gguf.GGUFReader(model)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    numbers = [os.open(model, os.O_RDONLY)]
    for layer in range(sum(name.endswith("ffn_down_exps.weight") for name in tensors)):
        for plane in ("gate", "up", "down"):
            tensor = tensors.pop(f"blk.{layer}.ffn_{plane}_exps.weight")
            numbers += [tensor.data_offset, tensor.n_bytes // int(tensor.shape[2])]
    for tensor in tensors.values():
        start, length = map(ctypes.c_void_p, (tensor.data.ctypes.data, tensor.n_bytes))
        if ctypes.CDLL(None).mlock(start, length):
            raise OSError(f"cannot lock {tensor.name}")
    places = (ctypes.c_int64 * len(numbers))(*numbers)
    defaults = llama_cpp.llama_context_default_params()
    defaults.cb_eval = ctypes.cast(callback, type(defaults.cb_eval))
    defaults.cb_eval_user_data = ctypes.addressof(places)
    llama_cpp.llama_cpp.llama_context_default_params = lambda: defaults
    return reader, places


def bytes_read() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def generate(
    side: str, model: str, mib: int, prompt_tokens: int, new_tokens: int, first: int | None
) -> None:
    """The measured process."""
    import llama_cpp

    if side == "understage":
        import understage

        understage.llama_cpp.enable(memory=mib * MIB if mib else None)
    if side in ("stock", "page-cache"):
        defaults = llama_cpp.llama_cpp.llama_model_default_params()
        defaults.use_extra_bufts = False
        llama_cpp.llama_cpp.llama_model_default_params = lambda: defaults
    _kept = side == "page-cache" and use_page_cache_well(llama_cpp, model)
    threads = len(os.sched_getaffinity(0))
    context = max(1024, prompt_tokens + new_tokens + 1)
    llama = llama_cpp.Llama(model, n_ctx=context, n_threads=threads, verbose=False)
    if first is None:
        prompt = llama.tokenize(" ".join(TEXT.read_text().split()).encode())[:prompt_tokens]
    else:
        prompt = [(first + position) % llama.n_vocab() for position in range(prompt_tokens)]
    marks = [(time.monotonic(), bytes_read())]
    for _ in llama.generate(prompt, temp=0):
        marks.append((time.monotonic(), bytes_read()))
        if len(marks) > new_tokens + 1:
            break
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([marks, int(status["VmHWM"].split()[0]) / 1024]))


def measure(side: str, prompt_tokens: int, arguments: argparse.Namespace) -> dict[str, Any] | None:
    """`None` if the process was killed for its memory."""
    drop_from_page_cache(arguments.model)
    mib = 0 if side == "in-memory" else arguments.mib
    disk = DiskLimit(arguments.model, arguments.disk_mb * 10**6) if arguments.disk_mb else None
    job = [side, arguments.model, mib, prompt_tokens, arguments.tokens, arguments.first_step]
    launched = time.monotonic()
    result = run_limited([sys.executable, __file__, "--generate", json.dumps(job)], mib, disk)
    if result is None:
        return None
    marks, peak_mib = json.loads(result[0])
    (loaded, before), (answered, after_prompt), (ended, after) = marks[0], marks[1], marks[-1]
    return {
        "first_token_seconds": answered - launched,
        "prompt_tokens_per_second": prompt_tokens / (answered - loaded),
        "prompt_gib_read": (after_prompt - before) / (1 << 30),
        "tokens_per_second": arguments.tokens / (ended - answered),
        "mib_per_token": (after - after_prompt) / MIB / arguments.tokens,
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
    parser.add_argument(
        "--disk-mb", type=int, default=0, help="holds the disk to so many MB a second"
    )
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 512], metavar="TOKENS")
    parser.add_argument(
        "--first-step",
        type=int,
        help="for a model from make_trace_model.py: the prompt replays its trace from there",
    )
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3)
    sides = "; ".join(f"{name}: {meaning}" for name, meaning in SIDES.items())
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES)[:3], help=sides)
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
            "disk_mb": arguments.disk_mb,
            "prompt_tokens": prompt_tokens,
            "sides": {side: summarise(its_runs) for side, its_runs in runs.items()},
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--generate"]:
        generate(*json.loads(sys.argv[2]))
    else:
        main()
