#!/usr/bin/env python3
"""Measures what a mirror adds, on two loop devices that are each held to a speed. It needs root.

One read-only image backs both devices. It holds a copy of a model from make_trace_model.py, and a
table with random contents. Each run is a new process, from a cold start. All must give the same
logits, or the same rows, as the first drive alone.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import bench_llama

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import DiskLimit, drop_from_page_cache, run_limited

UNDERSTAGE = [sys.executable, "-c", "from understage._command import main; main()"]
PROMPT_TOKENS = 32
QWEN_VOCABULARY = 248_000
# The rows' tokens in each request, and in all.
ROW_RUNS = {"rows-prefill": (2048, 3000), "rows-decode": (1, 2000)}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def make_image(model: Path, image: Path) -> None:
    with tempfile.TemporaryDirectory(dir=image.parent) as name, ExitStack() as undo:
        contents = Path(name)
        (contents / "model.gguf").touch()
        output_of("mount", "--bind", "-o", "ro", model, contents / "model.gguf")
        undo.callback(output_of, "umount", contents / "model.gguf")
        output_of(*UNDERSTAGE, "synth", "qwen", contents / "table", "--size", "512MiB")
        mib = sum(path.stat().st_size for path in contents.rglob("*")) * 1.03 // 2**20 + 64
        unfinished = image.with_suffix(".part")
        options = ["-q", "-F", "-m0", "-N64", "-O", "^has_journal", "-d", name]
        output_of("mkfs.ext4", *options, unfinished, f"{mib:.0f}M")
    drop_from_page_cache(unfinished)
    unfinished.rename(image)


@contextmanager
def mounted(image: Path, folder: Path) -> Iterator[Path]:
    folder.mkdir(exist_ok=True)
    with ExitStack() as undo:
        device = output_of("losetup", "--find", "--show", "--read-only", "--direct-io=on", image)
        undo.callback(output_of, "losetup", "--detach", device)
        output_of("mount", "-o", "ro,noload", device, folder)
        undo.callback(output_of, "umount", folder)
        yield folder


def generate(model: str, mirrors: list[str], mib: int, new_tokens: int) -> None:
    """The measured process. It adds a line with the digest of all the logits that it samples."""
    import llama_cpp

    import understage

    adapter: Any = understage.llama_cpp
    adapter.enable = functools.partial(adapter.enable, mirror=mirrors)
    digest, evaluate = hashlib.sha256(), llama_cpp.Llama.eval

    def evaluate_and_digest(llama: Any, tokens: list[int]) -> None:
        evaluate(llama, tokens)
        logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
        digest.update(ctypes.string_at(logits, 4 * llama.n_vocab()))

    llama_cpp.Llama.eval = evaluate_and_digest
    bench_llama.generate("understage", model, mib, PROMPT_TOKENS, new_tokens, 0)
    print(digest.hexdigest())


def run_generation(
    drives: list[Path], limits: list[DiskLimit], arguments: argparse.Namespace
) -> tuple[float, str]:
    """Tokens a second, and the digest of the logits."""
    model, *mirrors = [str(drive / "model.gguf") for drive in drives]
    drop_from_page_cache(model)
    job = json.dumps([model, mirrors, arguments.mib, arguments.tokens])
    result = run_limited([sys.executable, __file__, "--generate", job], arguments.mib, limits)
    if result is None:
        sys.exit("the process was killed for its memory")
    timings, digest = result[0].decode().splitlines()
    marks = json.loads(timings)[0]
    return arguments.tokens / (marks[-1][0] - marks[1][0]), digest


def run_rows(drives: list[Path], limits: list[DiskLimit], work: str) -> tuple[float, str]:
    """The same for the rows of random tokens, whose n-grams never repeat."""
    chunk, count = ROW_RUNS[work]
    table, *mirrors = [drive / "table" for drive in drives]
    with tempfile.TemporaryDirectory() as folder:
        tokens, rows = Path(folder, "tokens"), Path(folder, "rows")
        tokens.write_text(json.dumps(random.Random(0).sample(range(QWEN_VOCABULARY), count)))
        options = [f"--tokens={tokens}", f"--chunk={chunk}", f"--out={rows}", "--dtype=raw"]
        options += [f"--mirror={mirror}" for mirror in mirrors]
        result = run_limited([*UNDERSTAGE, "gather", str(table), "--json", *options], 0, limits)
        assert result is not None
        digest = hashlib.sha256(rows.read_bytes()).hexdigest()
    return count / json.loads(result[0])["seconds"], digest


def measure(work: str, drives: list[Path], arguments: argparse.Namespace) -> dict[str, Any]:
    first = arguments.disk_mb
    sides = [(first,), *((first, second) for second in arguments.mirror_mb)]
    rates: dict[tuple[int, ...], list[float]] = {side: [] for side in sides}
    digests = set()
    for number in range(arguments.rounds):
        for side in reversed(sides) if number % 2 else sides:
            # A row is a few hundred bytes, so its drive is limited by the number of reads.
            reads_per_mb = arguments.reads_per_mb if work in ROW_RUNS else 0
            used = drives[: len(side)]
            limits = [DiskLimit(on, mb * 10**6, mb * reads_per_mb) for on, mb in zip(used, side)]
            if work in ROW_RUNS:
                rate, digest = run_rows(used, limits, work)
            else:
                rate, digest = run_generation(used, limits, arguments)
            rates[side].append(round(rate, 2))
            digests.add(digest)
    if len(digests) > 1:
        sys.exit(f"{work}: the results differ between runs")
    alone = statistics.median(rates[sides[0]])
    return {
        "+".join(map(str, side)): {
            "tokens_per_second": its_rates,
            "times_one_drive": round(statistics.median(its_rates) / alone, 2),
        }
        for side, its_rates in rates.items()
    }


def main() -> None:
    works = ["generation", *ROW_RUNS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--mib", type=int, default=4096, help="the memory for generation")
    parser.add_argument("--disk-mb", type=int, default=300, help="the first drive's MB a second")
    parser.add_argument(
        "--mirror-mb", type=int, nargs="+", default=[300, 100], help="each speed of the second"
    )
    parser.add_argument(
        "--reads-per-mb",
        type=int,
        default=50,
        help="for rows, a drive is also held to so many reads for each of its MB; 0 for no limit",
    )
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--works", nargs="*", choices=works, default=works)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keeps the image there, for the next run"
    )
    arguments = parser.parse_args()
    model = arguments.model.resolve()
    with ExitStack() as undo:
        folder = arguments.keep or Path(
            undo.enter_context(tempfile.TemporaryDirectory(dir=model.parent))
        )
        folder.mkdir(exist_ok=True)
        image = folder / "image"
        if not image.exists():
            make_image(model, image)
        drives = [undo.enter_context(mounted(image, folder / name)) for name in ("a", "b")]
        os.environ["XDG_CACHE_HOME"] = str(folder.resolve())
        import understage

        # The copies are compared here, so that no measured run has to.
        for name in ("model.gguf", "table"):
            understage.open(drives[0] / name, mirror=drives[1] / name, memory="512MiB").close()
        for work in arguments.works:
            print(json.dumps({work: measure(work, drives, arguments)}), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--generate"]:
        generate(*json.loads(sys.argv[2]))
    else:
        main()
