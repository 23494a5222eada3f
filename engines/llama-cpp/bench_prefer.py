#!/usr/bin/env python3
"""Measures what `prefer_resident` saves and what it costs, on a model and some texts.

Each run is a process that takes the start of a text as its prompt, and then the rest token by
token, as generation does. It is compared with a run that has the option off. For each text and
strength it prints the share of the bytes read, the mean KL divergence and the tokens a second.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import MIB, DiskLimit, run_limited

PROMPT_TOKENS = 32


def follow(model: str, text: str, tokens: int, cache_mib: int, strength: str, output: str) -> None:
    """The measured process. It writes each step's logits to `output`."""
    import llama_cpp

    import understage

    config = {"experts": {"cache_mib": cache_mib}}
    understage.llama_cpp.enable(always=True, prefer_resident=strength, config=config)
    threads, length = len(os.sched_getaffinity(0)), PROMPT_TOKENS + tokens
    llama = llama_cpp.Llama(model, n_ctx=length + 1, n_threads=threads, verbose=False)
    ids = llama.tokenize(Path(text).read_bytes())
    if len(ids) <= length:
        sys.exit(f"{text} has {len(ids)} tokens, expected more than {length}")
    llama.eval(ids[:PROMPT_TOKENS])
    logits = np.zeros((tokens, llama.n_vocab()), np.float32)
    before, start = understage.llama_cpp.stats(), time.monotonic()
    for row, token in zip(logits, ids[PROMPT_TOKENS:]):
        llama.eval([token])
        row[:] = np.ctypeslib.as_array(llama_cpp.llama_get_logits(llama.ctx), row.shape)
    seconds, after = time.monotonic() - start, understage.llama_cpp.stats()
    np.savez(output, logits=logits, following=ids[PROMPT_TOKENS + 1 : length + 1])
    figures = {
        "tokens_per_second": tokens / seconds,
        "mib_per_token": (after.bytes_read - before.bytes_read) / MIB / tokens,
        "replacements_per_token": after.expert_replacements / tokens,
    }
    print(json.dumps(figures))


def measure(text: str, strength: str, arguments: argparse.Namespace) -> tuple[dict[str, Any], Any]:
    """A run's figures, and its log-probabilities."""
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/logits.npz"
        job = [arguments.model, text, arguments.tokens, arguments.cache_mib, strength, output]
        command = [sys.executable, __file__, "--follow", json.dumps(job)]
        if arguments.disk_mb:
            result = run_limited(command, 0, DiskLimit(arguments.model, arguments.disk_mb * 10**6))
            printed = result[0] if result else sys.exit("the run was killed")
        else:
            printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        saved = dict(np.load(output))
    logs = saved["logits"] - saved["logits"].max(axis=1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(axis=1, keepdims=True))
    perplexity = float(np.exp(-logs[np.arange(len(logs)), saved["following"]].mean()))
    return {**json.loads(printed), "perplexity": perplexity}, logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", nargs="+", metavar="text")
    parser.add_argument("--cache-mib", type=int, required=True, help="the memory for experts")
    parser.add_argument("--strengths", nargs="+", default=["light", "strong"], metavar="STRENGTH")
    parser.add_argument("--tokens", type=int, default=512, help="how many follow the prompt")
    parser.add_argument(
        "--disk-mb", type=int, default=0, help="holds the disk to so many MB a second; needs root"
    )
    arguments = parser.parse_args()
    for text in arguments.texts:
        exact, exact_logs = measure(text, "0", arguments)
        for strength in ["0", *arguments.strengths]:
            run, logs = (
                measure(text, strength, arguments) if strength != "0" else (exact, exact_logs)
            )
            run["share_of_bytes"] = run["mib_per_token"] / (exact["mib_per_token"] or np.nan)
            run["mean_kl"] = float((np.exp(exact_logs) * (exact_logs - logs)).sum(axis=1).mean())
            figures = {name: round(figure, 4) for name, figure in run.items()}
            print(
                json.dumps({"text": Path(text).name, "strength": strength, **figures}), flush=True
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--follow"]:
        follow(*json.loads(sys.argv[2]))
    else:
        main()
