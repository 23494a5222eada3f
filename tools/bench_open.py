#!/usr/bin/env python3
"""Times `understage inspect` on Qwen's published FP8 layout, and on smaller and larger ones.

The files are sparse, so that 175 GB of tensors take the disk space of their headers. Times are for
the whole process, with the headers in the page cache.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
FILES = 131
LAYERS = 48
EXPERTS = 512
SHARDS = 128
SHARD_ROWS = 2_500_012
PROJECTIONS = {"gate": (640, 2560), "up": (640, 2560), "down": (2560, 640)}
DTYPE_BYTES = {"F8_E4M3": 1, "BF16": 2}
TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"
# BF16 0x3951. It is the only payload that opening reads.
SCALE = b"\x51\x39"
CONFIG = {
    "model_type": "qwen4_exp",
    "text_config": {
        "eos_token_id": 248_044,
        "hidden_size": 2560,
        "ple_layer_ids": [2],
        "split_ngram_parts": SHARDS,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 10,
    },
}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="a folder to work in, on a file system with sparse files")
    add("--rounds", type=int, default=9, help="default: %(default)s")
    add(
        "--binary",
        type=Path,
        default=os.environ.get("UNDERSTAGE", ROOT / "target/release/understage"),
        help="default: $UNDERSTAGE, or the release build",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is missing; run: cargo build --release")
    return arguments


def tensors(layers: int) -> Iterator[Tensor]:
    yield Tensor(f"{TABLE}.weight_scale", "BF16", (1,))
    for shard in range(SHARDS):
        yield Tensor(f"{TABLE}.shard_{shard}.weight", "F8_E4M3", (SHARD_ROWS, 160))
    for layer in range(layers):
        for expert in range(EXPERTS):
            for projection, (rows, columns) in PROJECTIONS.items():
                stem = f"model.language_model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
                yield Tensor(f"{stem}.weight", "F8_E4M3", (rows, columns))
                yield Tensor(f"{stem}.weight_scale_inv", "BF16", (rows // 128, columns // 128))


def write_file(path: Path, held: list[Tensor]) -> int:
    """Returns the size of its header."""
    header = {}
    end = 0
    # Sorted as the safetensors package does, which puts the table's scale first in its file.
    for name, dtype, shape in sorted(held, key=lambda t: (t.dtype, TABLE not in t.name, t.name)):
        size = math.prod(shape) * DTYPE_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + SCALE)
    os.truncate(path, 8 + len(text) + end)
    return len(text)


def write_checkpoint(folder: Path, layers: int, files: int) -> tuple[int, int]:
    """Returns the number of tensors, and the bytes in all headers."""
    listed = list(tensors(layers))
    weight_map = {}
    header_bytes = 0
    for number in range(files):
        name = f"model-{number + 1:05}-of-{files:05}.safetensors"
        held = listed[number * len(listed) // files : (number + 1) * len(listed) // files]
        header_bytes += write_file(folder / name, held)
        weight_map.update({tensor.name: name for tensor in held})
    index = json.dumps({"weight_map": weight_map}, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(index)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return len(listed), header_bytes


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_open(binary: Path, folder: Path) -> tuple[float, float]:
    """Seconds on the clock, and on all processors together."""
    clock = time.perf_counter()
    processor = processor_seconds()
    if subprocess.run([binary, "inspect", folder], stdout=subprocess.DEVNULL).returncode != 0:
        sys.exit(f"{binary} could not open {folder}")
    return time.perf_counter() - clock, processor_seconds() - processor


def main() -> None:
    arguments = parse_arguments()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("files  tensors  headers MB  median ms  processor ms  ms for each MB")
    for share in (0.25, 0.5, 1, 2):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            folder = Path(name)
            files = round(FILES * share)
            count, header_bytes = write_checkpoint(folder, round(LAYERS * share), files)
            rounds = [time_open(arguments.binary, folder) for _ in range(arguments.rounds + 1)][1:]
        clock, processor = (1000 * statistics.median(each) for each in zip(*rounds))
        megabytes = header_bytes / 1e6
        print(
            f"{files:5}  {count:7}  {megabytes:10.1f}  {clock:9.0f}  {processor:12.0f}"
            f"  {clock / megabytes:14.1f}"
        )


if __name__ == "__main__":
    main()
