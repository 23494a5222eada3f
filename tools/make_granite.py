#!/usr/bin/env python3
"""Makes GGUF files of Granite 3.1 1B for the llama.cpp tests and benchmarks.

A model is named by its quantisation, such as Q8_0, or is `wide-N`: Q4_K_M with each expert N times
as wide. The extra columns of `down` are zeros. So the text and the routing stay Granite's, while
the bytes and the arithmetic grow.
"""

from __future__ import annotations

import argparse
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (it teaches NumPy BF16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ARCHITECTURE = "granitemoe"

# GGUF keys, and the keys of config.json that they come from.
COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "vocab_size": "vocab_size",
}
FACTORS = {
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# A layer's tensors that are only renamed.
RENAMED = {
    "attn_norm": "input_layernorm",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


def read_json(name: str) -> Any:
    return json.loads(Path(hf_hub_download(MODEL, name)).read_text())


def add_tokenizer(writer: Any, config: dict[str, Any]) -> None:
    tokenizer = read_json("tokenizer.json")
    kind = gguf.TokenType
    entries = {number: (text, kind.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        entries[token["id"]] = (
            token["content"],
            (kind.CONTROL if token["special"] else kind.USER_DEFINED),
        )
    numbers = range(config["vocab_size"])
    texts, kinds = zip(*(entries.get(n, (f"[PAD{n}]", kind.UNUSED)) for n in numbers))
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(texts)
    writer.add_token_types([int(each) for each in kinds])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json("tokenizer_config.json")["chat_template"])


def tensors(config: dict[str, Any], get: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
    head_size = config["hidden_size"] // config["num_attention_heads"]
    yield "token_embd", get("embed_tokens")
    yield "output_norm", get("norm")
    for layer in range(config["num_hidden_layers"]):
        for name, source in RENAMED.items():
            yield f"blk.{layer}.{name}", get(f"layers.{layer}.{source}")
        # transformers rotates the two halves of a head against each other, llama.cpp neighbours.
        for letter in "qk":
            matrix = get(f"layers.{layer}.self_attn.{letter}_proj")
            halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
            yield f"blk.{layer}.attn_{letter}", halves.swapaxes(1, 2).reshape(matrix.shape)
        gate, up = np.split(get(f"layers.{layer}.block_sparse_moe.input_linear"), 2, axis=1)
        yield f"blk.{layer}.ffn_gate_exps", gate
        yield f"blk.{layer}.ffn_up_exps", up


def convert(out: Path) -> None:
    config = read_json("config.json")
    writer = gguf.GGUFWriter(out, ARCHITECTURE)
    for key, source in COUNTS.items():
        writer.add_uint32(f"{ARCHITECTURE}.{key}", config[source])
    for key, source in FACTORS.items():
        writer.add_float32(f"{ARCHITECTURE}.{key}", config[source])
    add_tokenizer(writer, config)
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as file:
        for name, values in tensors(config, lambda name: file.get_tensor(f"model.{name}.weight")):
            is_exact = values.ndim == 1 or name.endswith("gate_inp")
            values = values.astype(np.float32)
            writer.add_tensor(f"{name}.weight", values if is_exact else values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def widened(tensor: Any, times: int) -> Any:
    """The stored bytes of an experts' tensor, as [expert, row, byte]."""
    if "_down_" not in tensor.name:
        return np.tile(tensor.data, (1, times, 1))
    # A block's values are multiples of its half-precision factors. The other bytes stay, so that
    # the file does not compress.
    factors = {"Q4_K": slice(0, 4), "Q6_K": slice(208, 210)}[tensor.tensor_type.name]
    blocks = np.array(tensor.data).reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
    blocks[:, factors] = 0
    return np.dstack([tensor.data, *[blocks.reshape(tensor.data.shape)] * (times - 1)])


def widen(source: Path, out: Path, times: int) -> None:
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(out, ARCHITECTURE)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            value = field.contents()
            value = value * times if key.endswith(".feed_forward_length") else value
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        shape, size = list(tensor.data.shape), tensor.n_bytes
        if "_exps" in tensor.name:
            shape[2 if "_down_" in tensor.name else 1] *= times
            size *= times
        writer.add_tensor_info(tensor.name, shape, tensor.data.dtype, size, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in reader.tensors:
        data = widened(tensor, times) if "_exps" in tensor.name else np.array(tensor.data)
        writer.write_tensor_data(data)
    writer.close()


def make(folder: Path, name: str, quantize: str) -> Path:
    """It keeps a file that exists."""
    path = folder / f"granite-{name}.gguf"
    if not path.exists():
        draft = path.with_suffix(".part")
        if name == "F16":
            convert(draft)
        elif name.startswith("wide-"):
            widen(make(folder, "Q4_K_M", quantize), draft, int(name.removeprefix("wide-")))
        else:
            source = make(folder, "F16", quantize)
            subprocess.run([quantize, source, draft, name], check=True, capture_output=True)
        draft.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", metavar="MODEL")
    parser.add_argument("--quantize", default="llama-quantize", help="llama.cpp's program")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        print(make(arguments.folder, name, arguments.quantize))


if __name__ == "__main__":
    main()
