"""Times SGLang's own Qwen n-gram module with its table in memory, and through us from the disk.

SGLang's table has no disk to wait for, so this shows what serving a table from the disk costs. The
model is a tiny random one around a table of 0.5 GiB with the published row width. Our side starts
each round with a new engine, and each round has a passage of prose of its own.

It needs SGLang, and no GPU:

    pip install '.[sglang]' -r tools/requirements.txt
    python engines/sglang/bench_sglang.py FOLDER_ON_THE_DISK
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
for folder in ("common", "sglang", "transformers"):
    sys.path.append(str(ROOT / "engines" / folder / "tests"))
sys.path.append(str(ROOT / "tests/python"))
# The tests' own ways to make a model, and to load it on a CPU. The first keeps SGLang on 127.0.0.1.
_, bundled, host, tiny_models = map(
    importlib.import_module, ("server_fixtures", "bundled", "host", "tiny_models")
)

import torch  # noqa: E402
from sglang.srt.model_executor.forward_batch_info import ForwardMode  # noqa: E402
from sglang.srt.models import qwen4_exp  # noqa: E402

VOCABULARY = 248_320
MODEL = {
    "vocab_size": VOCABULARY,
    "ple_layer_ids": [1],
    "ple_embed_dim": 2560,
    "heads_per_ngram": 8,
    "ngram_size": 3,
    "ngram_vocab_size_base": 100_000,
    "indexer_budget": 2048,
    "full_attention_interval": 4,
}
PHASES = {"prefill": [2048] * 4, "decode": [1] * 2048}


@torch.inference_mode()
def run(loaded: Any, tokens: torch.Tensor, sizes: Sequence[int]) -> tuple[torch.Tensor, float]:
    """The rows of steps of these sizes through one sequence, and the seconds that they took."""
    [module] = host.modules_of(loaded, qwen4_exp.Qwen4ExpNGramEmbedding)
    results, start = [], 0
    began = time.perf_counter()
    for size in sizes:
        batch = SimpleNamespace(
            mode=ForwardMode.EXTEND,
            use_decode_fast_path=False,
            physical_tokens=size,
            ngram_context=tokens[None, start : start + size + module.ngram_size - 1],
            req_indices=torch.zeros(size, dtype=torch.long),
            token_offsets=torch.arange(size),
        )
        results.append(module(batch, None))
        start += size
    seconds = time.perf_counter() - began
    return torch.cat(results), seconds


def compare(folder: Path, rounds: int) -> None:
    tokens = torch.tensor(bundled.prose(rounds * 11_000, VOCABULARY))
    settings = host.configure(folder, load_format="auto")
    host.join_group(settings, folder / "rendezvous")
    stock = host.load(settings)
    for phase, sizes in PHASES.items():
        rates: list[tuple[float, float]] = []
        for _ in range(rounds):
            served = host.load(host.configure(folder))
            (theirs, their_seconds), (ours, our_seconds) = (
                run(side, tokens, sizes) for side in (stock, served)
            )
            if not torch.equal(ours, theirs):
                raise SystemExit(f"the sides gave different rows in {phase}")
            rates.append((sum(sizes) / their_seconds, sum(sizes) / our_seconds))
            tokens = tokens[sum(sizes) :]
        in_memory, from_disk = map(statistics.median, zip(*rates))
        ratio = statistics.median(ours / theirs for theirs, ours in rates)
        print(f"{phase}: {in_memory:,.0f} tokens/s in memory, {from_disk:,.0f} ours; {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the model is written, and removed again")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=5, metavar="1..9")
    arguments = parser.parse_args()
    pool = SimpleNamespace(ple_window_cache=None)
    qwen4_exp.get_req_to_token_pool = lambda: pool
    with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as scratch:
        compare(tiny_models.save("qwen4_exp", Path(scratch), qwen_changes=MODEL), arguments.rounds)


if __name__ == "__main__":
    main()
