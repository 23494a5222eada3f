"""Times one layer of Qwen3-30B's experts, all in memory, in stock transformers and through us.

Stock runs BF16. We run the same weights, and their block FP8 form. The sides take turns, and every
turn routes to other experts, so the weights come from memory and not from the processor's cache.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import understage.transformers
from safetensors.torch import load_file, save_file

EXPERTS = 128
TOP_K = 8
HIDDEN = 2048
BLOCK = 128


def save_bf16(folder: Path) -> None:
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        num_hidden_layers=1,
        hidden_size=HIDDEN,
        moe_intermediate_size=768,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def save_fp8(source: Path, folder: Path) -> None:
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        blocks = tensors[name].float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).to(torch.float8_e4m3fn).view(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales.squeeze()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config))


def median_seconds(layers: dict[str, Any], tokens: int, turns: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {side: [] for side in layers}
    for turn in range(turns):
        states = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16)
        weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
        for side in reversed(layers) if turn % 2 else layers:
            start = time.perf_counter()
            layers[side](states, ids, weights.bfloat16())
            seconds[side].append(time.perf_counter() - start)
    return {side: statistics.median(own) for side, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default=".", help="where 1.8 GB of files go for the while")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=arguments.dir) as scratch, torch.no_grad():
        bf16, fp8 = Path(scratch, "bf16"), Path(scratch, "fp8")
        save_bf16(bf16)
        save_fp8(bf16, fp8)
        models = {
            "stock": transformers.AutoModelForCausalLM.from_pretrained(bf16),
            "bf16": understage.transformers.load(bf16),
            "fp8": understage.transformers.load(fp8),
        }
        layers = {side: model.model.layers[0].mlp.experts for side, model in models.items()}
        every_expert = torch.arange(EXPERTS).view(-1, TOP_K)
        for layer in layers.values():
            states = torch.ones(len(every_expert), HIDDEN, dtype=torch.bfloat16)
            layer(states, every_expert, torch.ones(every_expert.shape))
        for tokens, turns in ((1, 300), (64, 10)):
            seconds = median_seconds(layers, tokens, turns)
            ratios = {side: round(seconds[side] / seconds["stock"], 2) for side in ("bf16", "fp8")}
            print(
                json.dumps(
                    {"tokens": tokens, "stock_ms": round(seconds["stock"] * 1e3, 2), **ratios}
                )
            )


if __name__ == "__main__":
    main()
