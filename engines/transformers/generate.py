"""Generates text from a mixture-of-experts model whose experts stay on disk.

python generate.py "Why is the sky blue?" --memory 2GiB
"""

import argparse
import resource
import time

import torch
import understage.transformers
from tqdm import tqdm
from transformers import AutoTokenizer
from transformers.generation import BaseStreamer


class Progress(BaseStreamer):
    def __init__(self, bar: tqdm, engine: understage.Engine) -> None:
        self.bar = bar
        self.engine = engine
        self.has_seen_prompt = False

    def put(self, _tokens: torch.Tensor) -> None:
        self.bar.set_postfix_str(f"{self.engine.stats().bytes_read / 1e9:.1f} GB read", False)
        self.bar.update(self.has_seen_prompt)
        self.has_seen_prompt = True

    def end(self) -> None:
        self.bar.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--memory", help="for the whole process; by default, what is free")
    parser.add_argument("--slots", type=int, help="experts in memory, for each layer")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    model = understage.transformers.load(
        arguments.model, memory=arguments.memory, slots=arguments.slots, device=arguments.device
    )
    engine = understage.transformers.engine_of(model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    progress = Progress(tqdm(total=arguments.tokens, unit="token", leave=False), engine)
    start = time.perf_counter()
    tokens = model.generate(
        **prompt.to(model.device), max_new_tokens=arguments.tokens, streamer=progress
    )
    seconds = time.perf_counter() - start
    answer = tokens[0, prompt["input_ids"].shape[1] :]
    print(tokenizer.decode(answer, skip_special_tokens=True))

    stats = engine.stats()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"\n{len(answer)} tokens in {seconds:.1f} s, "
        f"{1 - stats.expert_misses / stats.expert_requests:.0%} expert hits, "
        f"{stats.bytes_read / 1e9:.1f} GB read, {peak / 1e9:.2f} GB peak memory"
    )


if __name__ == "__main__":
    main()
