"""Small models in each form that the servers' plug-ins take, and the rows that they should give."""

import json

import numpy as np
import torch
from ml_dtypes import bfloat16, float4_e2m1fn
from safetensors.torch import load_file

import bundled
import tiny_models
from engram_files import Official, small_tokenizer

QWEN_TOKENS = torch.tensor(bundled.prose(200, 512))
QWEN_FORMS = ("bf16", "fp8", "nvfp4")
ENGRAM_FORMS = ("fp8", "mxfp4")


def assert_bytes(actual, expected):
    """So that NaNs and the sign of zero count."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(*(each.contiguous().view(torch.uint8) for each in (actual, expected)))


def with_config(source, folder, edit=lambda tensors: None, **text_changes):
    """Copies a Qwen, with changes to its tensors and to its language model's settings."""
    text_config = json.loads((source / "config.json").read_text())["text_config"]
    return tiny_models.rewrite(source, folder, edit, text_config={**text_config, **text_changes})


def save_qwens(root):
    """Whole models with two tables each, by the tables' form. `odd` has three heads."""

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
    three_heads = {**changes, "ngram_size": 4, "heads_per_ngram": 1, "ple_embed_dim": 480}
    return {
        "bf16": bf16,
        "fp8": with_config(bf16, root / "fp8", to_fp8, ple_embedding_dtype="float8_e4m3fn"),
        "nvfp4": with_config(bf16, root / "nvfp4", to_nvfp4, ple_embedding_dtype="nvfp4"),
        "odd": tiny_models.save("qwen4_exp", root / "odd", qwen_changes=three_heads),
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
    """DeepSeek V4.1's two tables, its tokenizer, and a config for a tiny model around them."""

    def __init__(self, path, is_fp4):
        tokenizer = small_tokenizer()
        # The heads' sizes start above 61, which vLLM does not take for a prime.
        official = Official.random(tokenizer, engram_layer_ids=[1, 2], engram_vocab_size=62)
        self.path = path
        # It is not in config.json, where a server would take it for a method for dense layers too.
        self.quantization_config = {"engram_embed_quant": "mxfp4" if is_fp4 else "fp8"}
        self.model = official.model
        self.tokens = bundled.prose(40, len(self.model.token_map))
        self._values = {}
        for layer, stored in self.model.tables.items():
            del official.tensors[f"layers.{layer}.engram.wkv.weight"]
            name = f"layers.{layer}.engram.embed."
            # Where a value is subnormal, the servers' kernels differ from the reference.
            scales = official.tensors[name + "scale"]
            scales.view(np.uint8)[:] = 100 + stored[:, 256:] % 40
            if is_fp4:
                official.tensors[name + "weight"] = stored[:, :128].copy()
            codes = official.tensors[name + "weight"]
            values = _unpack_fp4(codes) if is_fp4 else codes.astype(np.float32)
            self._values[layer] = values * scales.astype(np.float32).repeat(32, axis=1)

        # What the tokenizers package needs besides, to load it.
        for token in tokenizer["added_tokens"]:
            flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
            token.update(dict.fromkeys(flags, False))
        tokenizer["model"]["merges"] = []
        official.config.update(_TINY_DEEPSEEK, vocab_size=len(self.model.token_map))
        official.save(path)
        config = json.loads((path / "config.json").read_text())
        config.update(architectures=["DeepseekV41ForCausalLM"], dtype="bfloat16")
        (path / "config.json").write_text(json.dumps(config))

    def ids(self, layer):
        """[token, head], by the reference hash."""
        return torch.from_numpy(self.model.row_ids(layer, self.tokens).astype(np.int64))

    def rows(self, layer):
        """BF16 [token, head, value]"""
        values = self._values[layer][self.ids(layer).numpy()].astype(bfloat16)
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)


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
    return {form: EngramFolder(root / form, form == "mxfp4") for form in ENGRAM_FORMS}
