#!/usr/bin/env python3
"""Times FreeToken's own row store and ours on a Qwen table, from Python, and compares their bytes.

The sides take turns. Each turn opens its store afresh, so it starts cold, and both read past the
page cache. FreeToken is given bare addresses, which is its cheapest call. We get NumPy arrays and
the whole history, with default settings.
"""

from __future__ import annotations

import argparse
import functools
import gzip
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

import understage
from cgroups import copy_uncached

FREETOKEN = "freetoken==0.2.1"
ASSETS = Path(__file__).parent.parent / "assets"
# The tokens of one call, and of the whole text.
WORKLOADS = {"decode": (1, 8192), "prefill": (2048, 32768), "long decode": (1, 131072)}

Array: TypeAlias = np.ndarray[Any, Any]
# Writes the rows of `count` tokens from `start` on.
Fetch = Callable[[int, int], object]
Side = Callable[[Array, Array], AbstractContextManager[Fetch]]


@functools.cache
def freetoken_module() -> Any:
    """Its row store alone, which needs torch and no GPU."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    folder = cache / "understage" / FREETOKEN.replace("==", "-")
    pattern = "freetoken/kernel/_row_store*.so"
    if not any(folder.glob(pattern)):
        install = ["install", "--quiet", "--no-deps", "--target", str(folder), FREETOKEN]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    spec = importlib.util.spec_from_file_location("_row_store", next(folder.glob(pattern)))
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_table(folder: Path) -> dict[str, Any]:
    """The arguments of FreeToken's store, from the checkpoint's own headers."""
    paths = sorted(folder.glob("*.safetensors"))
    shards, constants = {}, {}
    for number, path in enumerate(paths):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        for name, tensor in header.items():
            if ".ple_embedding." not in name:
                continue
            start, end = (8 + length + offset for offset in tensor["data_offsets"])
            if shard := re.search(r"\.shard_(\d+)\.weight$", name):
                shards[int(shard[1])] = (number, start)
                rows = tensor["shape"][0]
                row_bytes = (end - start) // rows
            elif tensor["dtype"] == "I64":
                values = np.fromfile(path, "<i8", (end - start) // 8, offset=start)
                constants[name.rpartition(".")[2]] = values.tolist()
    config = json.loads((folder / "config.json").read_text())["text_config"]
    return {
        "paths": [str(path) for path in paths],
        "extent_file": [shards[index][0] for index in range(len(shards))],
        "extent_base": [shards[index][1] for index in range(len(shards))],
        "rows_per_extent": rows,
        "row_bytes": row_bytes,
        "row_stride": row_bytes,
        "multipliers": constants["layer_multipliers"],
        "head_vocab_sizes": constants["ngram_heads_vocab_sizes"],
        "head_offsets": constants["ngram_heads_offsets"],
        "eos_token_id": config["eos_token_id"],
    }


@contextmanager
def freetoken(table: dict[str, Any], tokens: Array, out: Array) -> Iterator[Fetch]:
    store = freetoken_module().PleStore(**table)
    # It takes two tokens of history before the new ones.
    padded = np.concatenate([[table["eos_token_id"]] * 2, tokens])
    source, destination, stride = padded.ctypes.data, out.ctypes.data, out.strides[0]

    def fetch(start: int, count: int) -> None:
        store.stage(source + 8 * start, count, destination + stride * start)
        store.flush(0)

    yield fetch


@dataclass
class Ours:
    folder: Path
    has_cache: bool = False
    # What its disk cache starts as. Without this it starts empty.
    filled: Path | None = None
    reads_per_token: float = 0

    @contextmanager
    def __call__(self, tokens: Array, out: Array) -> Iterator[Fetch]:
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            cache = Path(scratch) / "cache" if self.has_cache else None
            if cache and self.filled:
                # A turn has a copy of its own, because a cache learns the text that it serves.
                copy_uncached(self.filled, cache)
            with understage.open(self.folder, disk_cache=cache) as engine:

                def fetch(start: int, count: int) -> None:
                    end = start + count
                    engine.gather(tokens[start:end], history=tokens[:start], out=out[start:end])

                yield fetch
                self.reads_per_token = engine.stats().reads / len(tokens)


def read_text(name: str, count: int, vocab_size: int) -> Array:
    if name == "unique":
        return np.random.default_rng(0).choice(vocab_size, count, replace=False)
    words = gzip.decompress((ASSETS / f"{name}.txt.gz").read_bytes()).split()
    return np.array([int(word) for word in words[:count]], np.int64)


def race(
    sides: dict[str, Side], tokens: Array, step: int, token_bytes: int, rounds: int
) -> dict[str, list[float]]:
    """Each side's tokens a second, in each round."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    first_rows = None
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            out = np.ones((len(tokens), token_bytes), np.uint8)
            with sides[name](tokens, out) as fetch:
                started = time.perf_counter()
                for start in range(0, len(tokens), step):
                    fetch(start, step)
                rates[name].append(len(tokens) / (time.perf_counter() - started))
            first_rows = out if first_rows is None else first_rows
            if not np.array_equal(out, first_rows):
                sys.exit(f"{name} gives other bytes than FreeToken")
    return rates


def describe_ratios(ours: list[float], theirs: list[float]) -> str:
    """The ratio of the two medians that are printed, and the range of the rounds' own ratios."""
    ratios = [one / other for one, other in zip(ours, theirs)]
    ratio = statistics.median(ours) / statistics.median(theirs)
    return f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="from `understage synth qwen`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["decode", "prefill"])
    texts = ["prose", "code", "unique"]
    parser.add_argument("--text", nargs="+", choices=texts, default=texts)
    parser.add_argument("--filling", action="store_true", help="add us with an empty disk cache")
    parser.add_argument("--disk-cache", type=Path, help="add us with a copy of this filled one")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    ours = {"ours": Ours(arguments.folder)}
    if arguments.filling:
        ours["filling"] = Ours(arguments.folder, has_cache=True)
    if arguments.disk_cache:
        ours["disk cache"] = Ours(arguments.folder, has_cache=True, filled=arguments.disk_cache)
    table = describe_table(arguments.folder)
    sides: dict[str, Side] = {"FreeToken": functools.partial(freetoken, table), **ours}
    token_bytes = len(table["head_offsets"]) * table["row_bytes"]
    for workload in arguments.workload:
        step, count = WORKLOADS[workload]
        for text in arguments.text:
            tokens = read_text(text, count, table["eos_token_id"])
            rates = race(sides, tokens, step, token_bytes, arguments.rounds)
            theirs = rates["FreeToken"]
            print(f"{workload}, {text}: FreeToken {statistics.median(theirs):,.0f} tokens/s")
            for name, side in ours.items():
                line = f"  {name}: {statistics.median(rates[name]):,.0f} tokens/s"
                line += f", {side.reads_per_token:.2f} reads a token"
                line += f", {describe_ratios(rates[name], theirs)} of FreeToken"
                if name != "ours":
                    line += f", {describe_ratios(rates[name], rates['ours'])} of ours"
                print(line, flush=True)


if __name__ == "__main__":
    main()
