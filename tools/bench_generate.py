"""Generates from Granite with stock transformers, with Understage, and with accelerate's disk
offload of the experts. Each runs in a process of its own, for its peak RSS.

It needs the `understage` package, torch, transformers and accelerate.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "Photosynthesis is the process by which",
    "Il était une fois",
    "To compute 17 times 23, first",
)
WAYS = ("stock", "understage", "accelerate")


def load(way: str, slots: int, scratch: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if way == "understage":
        import understage.transformers

        return understage.transformers.load(MODEL, slots=slots)
    if way == "stock":
        return AutoModelForCausalLM.from_pretrained(MODEL)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    leaves = (name for name, module in empty.named_modules() if not list(module.children()))
    places = {name: "cpu" for name in leaves if ".experts" not in name}
    places |= {name: "disk" for name, _ in empty.named_modules() if name.endswith(".experts")}
    return AutoModelForCausalLM.from_pretrained(MODEL, device_map=places, offload_folder=scratch)


def proc_value(file: str, key: str) -> int:
    match = re.search(rf"^{key}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def measure(way: str, slots: int, tokens: int) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    # With the file in the page cache, the ways that map it are at their best.
    with open(hf_hub_download(MODEL, "model.safetensors"), "rb") as file:
        while file.read(1 << 20):
            pass
    with tempfile.TemporaryDirectory() as scratch:
        model = load(way, slots, scratch)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        generated = []
        read_before = proc_value("io", "read_bytes")
        start = time.perf_counter()
        for prompt in PROMPTS:
            inputs = tokenizer(prompt, return_tensors="pt")
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            generated.append(model.generate(**inputs, **lengths, do_sample=False)[0].tolist())
        return {
            "tokens": generated,
            "tokens_per_second": len(PROMPTS) * tokens / (time.perf_counter() - start),
            "disk_bytes": proc_value("io", "read_bytes") - read_before,
            # Unlike getrusage, this does not count the parent's memory from before the exec.
            "peak_rss": proc_value("status", "VmHWM") * 1024,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--slots", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=16, help="new tokens for each prompt")
    parser.add_argument("--json", action="store_true", help="print one object, with the tokens")
    parser.add_argument("--child", choices=WAYS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments.child, arguments.slots, arguments.tokens)))
        return

    results: dict[str, Any] = {}
    for way in arguments.ways:
        command = [sys.executable, __file__, *sys.argv[1:], "--child", way]
        quiet = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        result = json.loads(subprocess.check_output(command, env=quiet))
        results[way] = result
        first = arguments.ways[0]
        agreement = "the same as" if result["tokens"] == results[first]["tokens"] else "NOT"
        if not arguments.json:
            print(
                f"{way:<10} {result['tokens_per_second']:6.2f} tokens/s  "
                f"{result['peak_rss'] / 1e9:5.2f} GB peak RSS  "
                f"{result['disk_bytes'] / 1e9:6.1f} GB from disk  tokens {agreement} {first}'s",
                flush=True,
            )
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
