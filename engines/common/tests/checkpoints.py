"""Small models in each form that the servers' plug-ins take, and the rows that they should give."""

import json
import os

import numpy as np
import torch
from ml_dtypes import float4_e2m1fn, float8_e4m3fn
from safetensors.torch import load_file

import bundled
import tiny_models
from engram_files import Engram, small_tokenizer, valid_rows
from sparse_files import SparseTable

QWEN_TOKENS = torch.tensor(bundled.prose(200, 512))
QWEN_FORMS = ("bf16", "fp8", "nvfp4")
ENGRAM_FORMS = ("fp8", "mxfp4", "huge")


def assert_bytes(actual, expected):
    """So that NaNs and the sign of zero count."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (actual, expected)))


def with_config(source, folder, edit=lambda tensors: None, **text_changes):
    """Copies a Qwen, with changes to its tensors and to its language model's settings."""
    text_config = json.loads((source / "config.json").read_text())["text_config"]
    return tiny_models.rewrite(source, folder, edit, text_config={**text_config, **text_changes})


def save_qwens(root):
    """Whole models with two tables each, by the tables' form. `odd` has five heads."""

    def to_fp8(tensors):
        for name in [name for name in tensors if ".ngram_embedding.shard_" in name]:
            tensors[name] = (tensors[name] * 400).to(torch.float8_e4m3fn)
            tensors[name.partition("shard_")[0] + "weight_scale"] = torch.tensor(
                [0.0021]
            ).bfloat16()

    def to_nvfp4(tensors):
        for name in [name for name in tensors if ".ngram_embedding.shard_" in name]:
            rows, width = tensors[name].shape
            tensors[name] = torch.randint(256, (rows, width // 2), dtype=torch.uint8)
            scales = torch.randint(0x20, 0x60, (rows, width // 16), dtype=torch.uint8)
            tensors[name + "_scale"] = scales.view(torch.float8_e4m3fn)
            tensors[name.partition("shard_")[0] + "weight_scale_2"] = torch.tensor(2.0**-7)

    # SGLang takes no smaller budget, and does not work the interval out.
    changes = {"indexer_budget": 2048, "full_attention_interval": 4}
    bf16 = tiny_models.save("qwen4_exp", root / "bf16", qwen_changes=changes)
    five_heads = {**changes, "ngram_size": 6, "heads_per_ngram": 1, "ple_embed_dim": 800}
    return {
        "bf16": bf16,
        "fp8": with_config(bf16, root / "fp8", to_fp8, ple_embedding_dtype="float8_e4m3fn"),
        "nvfp4": with_config(bf16, root / "nvfp4", to_nvfp4, ple_embedding_dtype="nvfp4"),
        "odd": tiny_models.save("qwen4_exp", root / "odd", qwen_changes=five_heads),
    }


def qwen_table(folder, layer):
    """The whole table's values as BF16, by plain torch."""
    tensors = load_file(folder / "model.safetensors")
    stem = f"model.language_model.layers.{layer}.ple.ple_embedding.ngram_embedding."

    def joined(part):
        return torch.cat([tensors[f"{stem}shard_{shard}.{part}"] for shard in range(16)])

    codes = joined("weight")
    if codes.dtype == torch.uint8:
        scales = joined("weight_scale").float().repeat_interleave(16, dim=1)
        values = torch.from_numpy(_unpack_fp4(codes.numpy()))
        return (values * scales * tensors[stem + "weight_scale_2"]).bfloat16()
    return codes.bfloat16() * tensors.get(stem + "weight_scale", 1)


def _unpack_fp4(packed):
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return codes.view(float4_e2m1fn).astype(np.float32)


class EngramFolder:
    """DeepSeek V4.1's two tables, its tokenizer, and a config for a tiny model around them.

    Only the rows of `tokens` are written, so the file may be of any size. It has one dense tensor.
    """

    DENSE = torch.arange(64).bfloat16()

    def __init__(self, path, is_fp4, head_rows):
        tokenizer = small_tokenizer()
        self.model, config = Engram.from_tokenizer(
            tokenizer, engram_layer_ids=[1, 2], engram_vocab_size=head_rows
        )
        self.path = path
        # It is not in config.json, where a server would take it for a method for dense layers too.
        self.quantization_config = {"engram_embed_quant": "mxfp4" if is_fp4 else "fp8"}
        self.tokens = bundled.prose(40, len(self.model.token_map))
        self._values = {}

        path.mkdir()
        config.update(_TINY_DEEPSEEK, vocab_size=len(self.model.token_map))
        nested = {"model_type": "deepseek_v41", "text_config": config, "dtype": "bfloat16"}
        nested["architectures"] = ["DeepseekV41ForCausalLM"]
        (path / "config.json").write_text(json.dumps(nested))
        (path / "tokenizer.json").write_text(json.dumps(tokenizer))

        rng = np.random.default_rng(0)
        dense = SparseTable(np.arange(64), self.DENSE.view(torch.uint8).view(64, 2).numpy())
        tensors = {"norm.weight": ("BF16", [64], dense)}
        for layer, constants in self.model.constants.items():
            ids = np.unique(self.ids(layer))
            codes = valid_rows(rng, len(ids))[:, : 128 if is_fp4 else 256].copy()
            # Where a value is subnormal, the servers' kernels differ from the reference.
            scales = rng.integers(100, 140, (len(ids), 8), np.uint8)
            values = _unpack_fp4(codes) if is_fp4 else codes.view(float8_e4m3fn).astype(np.float32)
            values *= np.exp2(scales.astype(np.float32) - 127).repeat(32, axis=1)
            self._values[layer] = SparseTable(ids, values)
            for name, kind, rows in (
                ("weight", "U8" if is_fp4 else "F8_E4M3", codes),
                ("scale", "F8_E8M0", scales),
            ):
                entry = (kind, [constants.rows, rows.shape[1]], SparseTable(ids, rows))
                tensors[f"layers.{layer}.engram.embed.{name}"] = entry
        _save_sparse(path / "model.safetensors", tensors)

    def ids(self, layer):
        """[token, head], by the reference hash."""
        return torch.from_numpy(self.model.row_ids(layer, self.tokens).astype(np.int64))

    def rows(self, layer):
        """BF16 [token, head, value]"""
        return torch.from_numpy(self._values[layer][self.ids(layer).numpy()]).bfloat16()


def _save_sparse(path, tensors):
    """Each tensor is its type, its shape and some of its rows. The others are zeros or holes."""
    header, end = {}, 0
    for name, (kind, shape, table) in tensors.items():
        start, end = end, end + shape[0] * table.rows.shape[1]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode().ljust(4088)
    zeros = bytes(end if end < 1 << 30 else 0)
    path.write_bytes(len(text).to_bytes(8, "little") + text + zeros)
    os.truncate(path, 4096 + end)
    for name, (_, shape, table) in tensors.items():
        table.write(path, 4096 + header[name]["data_offsets"][0], 0, shape[0])


_TINY_DEEPSEEK = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "hc_mult": 2,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 2,
    "index_topk": 8,
    "index_head_dim": 128,
    "sliding_window": 128,
    "compress_ratios": [0, 0, 1],
    "kv_source_layer_ids": [2],
}


def save_engrams(root):
    # vLLM does not take 61 for a prime, so the small tables' heads start above that.
    return {
        "fp8": EngramFolder(root / "fp8", False, 62),
        "mxfp4": EngramFolder(root / "mxfp4", True, 62),
        # 203 GB, as published. Linux would refuse to map it on most machines.
        "huge": EngramFolder(root / "huge", False, 16_000_000),
    }
