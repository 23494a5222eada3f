"""Generates from Granite with Understage and with accelerate's disk offload, in turns, cold.

Each run is a process in a new cgroup, whose limit counts the page cache too. Understage gets that
limit as its memory figure, and no other setting. `stock` is transformers alone, which maps the
file. It needs the `understage` package, torch, transformers and accelerate.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
from cgroups import MIB, DiskLimit, drop_from_page_cache, run_limited

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = (
    "Photosynthesis is the process by which",
    "def fibonacci(n):",
    "Il était une fois",
)
# A prompt of a given length is cut from this.
LONG_TEXT = Path(__file__).resolve().parents[2] / "docs" / "architecture.md"
SIDES = ("accelerate", "stock", "understage")


def load(side: str, mib: int, scratch: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if side == "understage":
        import understage.transformers

        return understage.transformers.load(MODEL, memory=mib * MIB or None)
    if side == "stock":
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


class Clock:
    """A streamer. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.monotonic())

    def end(self) -> None:
        pass


def generate(side: str, mib: int, prompts: int, tokens: int, length: int = 0) -> dict[str, Any]:
    """The measured process. With a `length`, its prompt is so many tokens of a long text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    generated = []
    clocks = [Clock() for _ in PROMPTS[:prompts]]
    with tempfile.TemporaryDirectory() as scratch:
        model = load(side, mib, scratch)
        for prompt, clock in zip([LONG_TEXT.read_text()] if length else PROMPTS, clocks):
            inputs = tokenizer(
                prompt, return_tensors="pt", truncation=True, max_length=length or None
            )
            lengths = {"min_new_tokens": tokens + 1, "max_new_tokens": tokens + 1}
            output = model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
            generated.append(output[0].tolist())
    decode_seconds = sum(clock.times[-1] - clock.times[1] for clock in clocks)
    run = {
        "tokens": generated,
        "tokens_per_second": len(clocks) * tokens / decode_seconds,
        "first_token_seconds": clocks[0].times[1] - clocks[0].times[0],
        "gib_read": proc_value("io", "read_bytes") / (1 << 30),
        # Unlike getrusage, this does not count the parent's memory from before the exec.
        "peak_rss_mib": proc_value("status", "VmHWM") / 1024,
    }
    if side == "understage":
        import understage.transformers

        stats = understage.transformers.engine_of(model).stats()
        run["hit_rate"] = 1 - stats.expert_misses / stats.expert_requests
        run["stalled_seconds"] = stats.expert_stall_ns / 1e9
        run["hints_used"] = stats.expert_hints_used
    return run


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1900, help="the limit; 0 is none")
    parser.add_argument("--tokens", type=int, default=24, help="how many to decode for each prompt")
    parser.add_argument("--prompt", type=int, default=0, help="the tokens of one long prompt")
    parser.add_argument("--disk", type=int, default=0, help="hold the disk to so many MB/s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))

    weights = folder / "model.safetensors"
    disk = DiskLimit(weights, arguments.disk * 10**6) if arguments.disk else None
    prompts = 1 if arguments.prompt else len(PROMPTS)

    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in arguments.sides}
    for number in range(arguments.rounds):
        # The order alternates, because a run's place in it can change its speed.
        for side in reversed(runs) if number % 2 else runs:
            drop_from_page_cache(weights)
            job = json.dumps([side, arguments.mib, prompts, arguments.tokens, arguments.prompt])
            result = run_limited([sys.executable, __file__, "--generate", job], arguments.mib, disk)
            if result is None:
                sys.exit(f"{side} was killed for its memory")
            runs[side].append({**json.loads(result[0]), "peak_mib": result[1]})

    texts = {json.dumps(run.pop("tokens")) for own in runs.values() for run in own}
    for side, own in runs.items():
        medians = {key: round(statistics.median(run[key] for run in own), 2) for key in own[0]}
        speeds = [round(run["tokens_per_second"], 2) for run in own]
        print(json.dumps({"side": side, **medians, "each_round": speeds}))
    if len(texts) > 1:
        sys.exit("the runs did not all give the same tokens")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--generate"]:
        print(json.dumps(generate(*json.loads(sys.argv[2]))))
    else:
        main()
