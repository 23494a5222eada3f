#!/usr/bin/env python3
"""Writes a Q4_K model with random weights that routes as a real model did, for speed tests.

Token t takes the experts of the trace's step t, and greedy decoding goes from t to t + 1. So the
prompt 0, 1, 2, ... and what follows it replay the trace in any llama.cpp program. Past the last
step it starts again, which a cache could learn, so generate no step twice.

The first half of the hidden state has three copies of which token this is, and nothing writes to
it. The second half gets the output of attention and of the experts, so the logits depend on their
bytes. A layer's norm shows its router the first copy and one of the others. The first alone gives
choices of which a fifth are wrong, and the other corrects them. So the next layer's router, run on
this layer's input, is right about as often as in published models.
"""

from __future__ import annotations

import argparse
import gzip
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

WIDTH, HEADS, KV_HEADS, HEAD = 2048, 32, 4, 128
HALF = WIDTH // 2
WRONG_GUESSES = 0.2
F32, Q4_K = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q4_K


@dataclass
class Tensor:
    """Its values are made only when they are written, because all of them would not fit."""

    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    make: Callable[[], NDArray[Any]]


class TraceModel:
    def __init__(self, trace: Path, expert_width: int) -> None:
        with gzip.open(trace, "rt") as lines:
            header, *steps = map(json.loads, lines)
        # Three copies of a token must fit in half of the hidden state.
        self.steps = np.array(steps[: HALF // 3])
        self.tokens, self.layers, self.top_k = self.steps.shape
        self.experts = header["experts"]
        self.expert_width = expert_width
        self.random = np.random.default_rng(0)

    def tensors(self) -> dict[str, Tensor]:
        by_token = (self.tokens, WIDTH)
        tensors = {
            "token_embd": Tensor(F32, by_token, lambda: self._by_token(3, 32, noise=0.3)),
            "output_norm": _ones(WIDTH),
            "output": Tensor(F32, by_token, lambda: np.roll(self._by_token(1, 4, 0.01), 1, axis=0)),
        }
        for layer in range(self.layers):
            own = {
                "attn_norm": _ones(WIDTH),
                "attn_q_norm": _ones(HEAD),
                "attn_k_norm": _ones(HEAD),
                "attn_q": self._matrix(HEADS * HEAD, WIDTH),
                "attn_k": self._matrix(KV_HEADS * HEAD, WIDTH),
                "attn_v": self._matrix(KV_HEADS * HEAD, WIDTH),
                "attn_output": self._matrix(WIDTH, HEADS * HEAD, zero_rows=HALF),
                "ffn_norm": Tensor(F32, (WIDTH,), partial(self._norm, layer)),
                "ffn_gate_inp": Tensor(F32, (self.experts, WIDTH), partial(self._router, layer)),
                "ffn_gate_exps": self._matrix(self.experts, self.expert_width, WIDTH),
                "ffn_up_exps": self._matrix(self.experts, self.expert_width, WIDTH),
                "ffn_down_exps": self._matrix(
                    self.experts, WIDTH, self.expert_width, zero_rows=HALF
                ),
            }
            tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in own.items()}
        return tensors

    def keys(self) -> dict[str, int]:
        return {
            "vocab_size": self.tokens,
            "context_length": 32768,
            "embedding_length": WIDTH,
            "block_count": self.layers,
            "feed_forward_length": self.expert_width,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD,
            "attention.value_length": HEAD,
            "expert_count": self.experts,
            "expert_used_count": self.top_k,
            "expert_feed_forward_length": self.expert_width,
        }

    def _matrix(self, *shape: int, zero_rows: int = 0) -> Tensor:
        def make() -> NDArray[np.uint8]:
            values, size = gguf.GGML_QUANT_SIZES[Q4_K]
            data = bytearray(self.random.bytes(math.prod(shape) // values * size))
            blocks = np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1, size)
            # A block starts with its scale and its minimum. These give rows of about unit length.
            scale = 1 / (260 * shape[-1] ** 0.5)
            blocks[..., :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
            blocks[..., :zero_rows, :, :4] = 0
            return blocks.reshape(*shape[:-1], -1)

        return Tensor(Q4_K, shape, make)

    def _by_token(self, copies: int, size: float, noise: float) -> NDArray[np.float32]:
        rows, each = np.zeros((self.tokens, WIDTH), np.float32), np.arange(self.tokens)
        rows[:, HALF:] = noise * self.random.standard_normal((self.tokens, HALF))
        for copy in range(copies):
            rows[each, copy * self.tokens + each] = size
        return rows

    def _norm(self, layer: int) -> NDArray[np.float32]:
        weights, hidden = np.ones(WIDTH, np.float32), 2 - layer % 2
        weights[hidden * self.tokens : (hidden + 1) * self.tokens] = 0
        return weights

    def _router(self, layer: int) -> NDArray[np.float32]:
        steps, tokens, top_k = self.steps[:, layer], self.tokens, self.top_k
        true = np.zeros((self.experts, tokens), np.float32)
        true[steps, np.arange(tokens)[:, None]] = 0.3 - 0.01 * np.arange(top_k)
        guess = true.copy()
        for token, chosen in enumerate(steps):
            # The least likely are wrong most often. A wrong guess is an expert of some other step.
            others = np.setdiff1d(self.random.choice(steps.ravel(), 8 * top_k), chosen)
            is_wrong = self.random.random(top_k) < np.linspace(0.25, 1.75, top_k) * WRONG_GUESSES
            for expert, other in zip(chosen[is_wrong], self.random.permutation(others)):
                guess[[expert, other], token] = 0, true[expert, token]
        weights, shown = np.zeros((self.experts, WIDTH), np.float32), 1 + layer % 2
        weights[:, :tokens] = guess
        weights[:, shown * tokens : (shown + 1) * tokens] = true - guess
        return weights


def _ones(width: int) -> Tensor:
    return Tensor(F32, (width,), lambda: np.ones(width, np.float32))


def write(model: TraceModel, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    # The first tokens are the printable characters, a space and a line break.
    words = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    words += [f"Ġw{token}" for token in range(len(words), model.tokens)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_merges(["Ā Ā"])
    writer.add_token_list(words[: model.tokens])
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(model.tokens - 1)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in model.keys().items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    tensors = model.tensors()
    for name, tensor in tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[tensor.kind]
        length = math.prod(tensor.shape) // values * size
        writer.add_tensor_info(f"{name}.weight", tensor.shape, np.dtype("f4"), length, tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.make())
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a recorded trace, gzipped")
    parser.add_argument("model", type=Path, help="the GGUF file to write")
    parser.add_argument("--expert-width", type=int, default=512)
    arguments = parser.parse_args()
    write(TraceModel(arguments.trace, arguments.expert_width), arguments.model)


if __name__ == "__main__":
    main()
