"""Times vLLM's own Qwen n-gram module with its `disk_offload` and through us, cold, on real text.

A step is what vLLM does for the table: it hashes, stages the rows, and takes them. The staging,
which is all that differs, is also reported by itself as reading. The sides take turns on the same
tokens. Each turn starts with the table out of the page cache and a new engine, and each round
has a passage of its own.

It needs vLLM, and no GPU:

    understage synth qwen FOLDER --size 6GiB
    pip install '.[vllm]'
    python engines/vllm/bench_vllm.py FOLDER
"""

from __future__ import annotations

import argparse
import gc
import gzip
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# vLLM reads these when it is imported. Without the first, it points a socket at a public address.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_TARGET_DEVICE="cpu",
    CUDA_VISIBLE_DEVICES="",
    VLLM_LOGGING_LEVEL="ERROR",
)

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import ModelRegistry
from vllm.models.qwen4_exp.nvidia.ngram_embedding import Qwen4ExpNGramEmbedding, stage_host_rows

import understage

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import copy_uncached, drop_from_page_cache

ASSETS = Path(__file__).resolve().parents[2] / "assets"
ARCHITECTURE = "Qwen4ExpForCausalLM"
STOCK = "disk_offload"
CACHED = "understage with a disk cache"
CHUNK_TOKENS = 2048


class TableOnly(torch.nn.Module):
    """Stands for the model, which a synthetic checkpoint has no weights for."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.stem = f"layers.{config.ple_layer_ids[0] - 1}.ple.ple_embedding"
        self.module = Qwen4ExpNGramEmbedding(
            config, config.ple_embed_dim, 0, CHUNK_TOKENS, data_parallel_rank=0, prefix=self.stem
        )

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        named = ((name.partition(f"{self.stem}.")[2], tensor) for name, tensor in weights)
        self.module.load_weights((name, tensor) for name, tensor in named if name)

    # vLLM takes a class that has these for a language model.
    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...
    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...


def configure(folder: Path, settings: dict[str, str] | None) -> Any:
    """With our settings, or for `disk_offload` if there are none."""
    config = EngineArgs(
        model=str(folder),
        load_format="safetensors" if settings is None else "understage",
        additional_config={"understage": {"experts": False, **(settings or {})}},
        hf_overrides={"architectures": [ARCHITECTURE]},
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=CHUNK_TOKENS,
        use_tqdm_on_load=False,
    ).create_engine_config()
    # On the command line, vLLM allows this only with CUDA.
    config.engram_config.disk_offload = settings is None
    encoding = understage.Checkpoint(folder).tables[0].encoding
    stated = {"e4m3": "float8_e4m3fn", "nvfp4": "nvfp4"}.get(encoding)
    config.model_config.hf_text_config.ple_embedding_dtype = stated
    return config


def load_cold(config: Any, folder: Path) -> Any:
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
    # Pages that are still mapped would stay in the cache.
    gc.collect()
    for path in folder.glob("*.safetensors"):
        drop_from_page_cache(path)
    return model


@dataclass
class Turn:
    rows: torch.Tensor
    seconds: dict[str, float]


@torch.inference_mode()
def run(module: Any, tokens: torch.Tensor, sizes: Sequence[int]) -> Turn:
    """Runs steps of these sizes through one sequence."""
    history = module.ngram_size - 1
    table = module.ngram_embedding
    seconds = {"step": 0.0, "reading": 0.0}

    def stage_rows(num_tokens: int) -> None:
        began = time.perf_counter()
        type(table).stage_rows(table, num_tokens)
        seconds["reading"] += time.perf_counter() - began

    table.stage_rows = stage_rows
    results, start = [], history
    for size in sizes:
        context = tokens[None, start - history : start]
        step = (tokens[start : start + size], torch.tensor([0, size]), context)
        began = time.perf_counter()
        stage_host_rows([(module, table)], *step)
        rows = module(None, *step)
        seconds["step"] += time.perf_counter() - began
        results.append(rows.view(torch.uint8).clone())
        start += size
    # An engine with a disk cache must not be writing during the next turn.
    if hasattr(table, "share"):
        table.share.engine.close()
    return Turn(torch.cat(results), seconds)


def report(phase: str, tokens: int, turns: dict[str, list[Turn]]) -> None:
    for part in ("step", "reading"):
        theirs = [turn.seconds[part] for turn in turns[STOCK]]
        print(f"{phase}, {part}: {STOCK} {tokens / statistics.median(theirs):,.0f} tokens/s")
        for side in list(turns)[1:]:
            ours = [turn.seconds[part] for turn in turns[side]]
            ratios = [other / one for other, one in zip(theirs, ours)]
            print(
                f"  {side}: {tokens / statistics.median(ours):,.0f} tokens/s, "
                f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a checkpoint with Qwen's table")
    parser.add_argument("--text", choices=["prose", "code"], default="prose")
    parser.add_argument("--rounds", type=int, choices=range(1, 13), default=9, metavar="1..12")
    parser.add_argument("--disk-cache", type=Path, help="add us with a copy of this filled one")
    arguments = parser.parse_args()
    folder = arguments.folder
    text = gzip.decompress((ASSETS / f"{arguments.text}.txt.gz").read_bytes())
    tokens = torch.tensor([int(token) for token in text.split()])
    phases = {"prefill": [CHUNK_TOKENS] * 4, "decode": [1] * 2048}

    ModelRegistry.register_model(ARCHITECTURE, TableOnly)
    scratch = tempfile.TemporaryDirectory(dir=folder.parent)
    cache = Path(scratch.name) / "cache"
    configs = {STOCK: configure(folder, None), "understage": configure(folder, {})}
    if arguments.disk_cache:
        configs[CACHED] = configure(folder, {"disk_cache": str(cache)})
    with set_current_vllm_config(configs[STOCK]):
        init_distributed_environment(1, 0, f"file://{cache.resolve()}.group", 0, "gloo")
        initialize_model_parallel(1)
    # vLLM's worker does this too, so that no collection scans its modules during a step.
    gc.freeze()

    start = 0
    for phase, sizes in phases.items():
        turns: dict[str, list[Turn]] = {side: [] for side in configs}
        for number in range(arguments.rounds):
            for side in list(configs)[:: -1 if number % 2 else 1]:
                if side == CACHED:
                    copy_uncached(arguments.disk_cache, cache)
                module = load_cold(configs[side], folder).module
                turns[side].append(run(module, tokens[start:], sizes))
            if not all(torch.equal(own[-1].rows, turns[STOCK][-1].rows) for own in turns.values()):
                raise SystemExit(f"the sides gave different rows in {phase}")
            start += sum(sizes)
        report(phase, sum(sizes), turns)
    scratch.cleanup()
    # Triton reports leaks if its objects are still frozen at the exit.
    gc.unfreeze()


if __name__ == "__main__":
    main()
