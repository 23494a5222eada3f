"""Qwen checkpoints as the safetensors package writes them, with the rows they should give."""

import json
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

import reference

INDEX = "model.safetensors.index.json"
PUBLISHED_SCALE = np.array([0x3951], np.uint16).view(bfloat16)
JOINED = "per_layer_token_embd.weight"
CONSTANT_TENSORS = {
    "layer_multipliers": "multipliers",
    "ngram_heads_vocab_sizes": "sizes",
    "ngram_heads_offsets": "offsets",
}
# The published shape with small tables. Token 13 is the bundled text's full stop.
SMALL = {
    "vocab_size": 1000,
    "eos_token_id": 13,
    "hidden_size": 2560,
    "ple_layer_ids": [2],
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 500,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 16,
}


def module_name(layer, root="model.language_model"):
    return f"{root}.layers.{layer}.ple.ple_embedding"


def constant_tensors(module, constants):
    return {
        f"{module}.{name}": np.array(getattr(constants, field), np.int64)
        for name, field in CONSTANT_TENSORS.items()
    }


@dataclass
class Qwen:
    config: dict
    constants: dict
    # Layer to stored bytes, indexed by row id.
    tables: dict
    # Layer to its scale, or None for BF16.
    scales: dict

    @classmethod
    def random(cls, fp8=True, constants=None, base=SMALL, **overrides):
        """Every byte value occurs, the NaN codes too."""
        config = {**base, **overrides}
        constants = constants or reference.qwen_constants(config)
        rng = np.random.default_rng(1)
        multiple = config["make_ngram_vocab_size_divisible_by"]
        tables, scales = {}, {}
        for index, (layer, each) in enumerate(constants.items()):
            width = config.get("ple_embed_dim", config["hidden_size"]) // len(each.sizes)
            shape = (-(-each.rows // multiple) * multiple, width if fp8 else 2 * width)
            tables[layer] = rng.integers(0, 256, shape, np.uint8)
            scales[layer] = (PUBLISHED_SCALE * (1 + 2 * index)).astype(bfloat16) if fp8 else None
        return cls(config, constants, tables, scales)

    def row_ids(self, layer, tokens, mask=None):
        return reference.qwen_row_ids(self.config, self.constants[layer], tokens, mask)

    def expected(self, tokens, mask=None, dtype="bf16"):
        """[token, table, head, value]"""

        def rows(layer):
            stored, scale = (
                self.tables[layer][self.row_ids(layer, tokens, mask)],
                self.scales[layer],
            )
            return reference.as_dtype(stored, lambda s: reference.decode_qwen(s, scale), dtype)

        return np.stack([rows(layer) for layer in self.constants], axis=1)

    def tensors(self, stored_constants=True, sharded=True, root="model.language_model"):
        tensors = {f"{root}.norm.weight": np.ones(7, bfloat16)}
        for layer, stored in self.tables.items():
            module = module_name(layer, root)
            scale = self.scales[layer]
            table = stored.view(bfloat16 if scale is None else float8_e4m3fn)
            if sharded:
                step = -(-len(table) // self.config.get("split_ngram_parts", 512))
                for shard, start in enumerate(range(0, len(table), step)):
                    name = f"{module}.ngram_embedding.shard_{shard}.weight"
                    tensors[name] = table[start : start + step]
            else:
                tensors[f"{module}.ngram_embedding.weight"] = table
            if scale is not None:
                tensors[f"{module}.ngram_embedding.weight_scale"] = scale
            if stored_constants:
                tensors.update(constant_tensors(module, self.constants[layer]))
        return tensors

    def config_json(self):
        text_config = {"model_type": "qwen4_exp_text", **self.config}
        return {"model_type": "qwen4_exp", "text_config": text_config}

    def gguf_keys(self, width=160):
        [(layer, constants)] = self.constants.items()
        return {
            "vocab_size": self.config["vocab_size"],
            "embedding_length_per_layer_input": width,
            "ple.layers": [layer],
            "ple.ngram_size": self.config["ngram_size"],
            "ple.heads_per_ngram": self.config["heads_per_ngram"],
            "ple.eos_token_id": self.config["eos_token_id"],
            "ple.layer_multipliers": constants.multipliers,
            "ple.head_vocab_sizes": constants.sizes,
            "ple.head_offsets": constants.offsets,
            # An ordinary token to the hash.
            "tokenizer.ggml.eos_token_id": 11,
        }

    def save(self, folder, files=1, **layout):
        return save_folder(folder, self.config_json(), self.tensors(**layout), files)


def head_tensors(constants, stored, kind):
    """A GGUF table as one tensor for each head."""
    return {
        f"ple_ngram_embd.{head}.weight": (stored[offset : offset + size], kind)
        for head, (offset, size) in enumerate(zip(constants.offsets, constants.sizes))
    }


def nvfp4_tensors(module, packed, scales, scale_2, parts):
    """`parts` is None for one tensor."""
    table = f"{module}.ngram_embedding"
    stems = [f"{table}.shard_{shard}" for shard in range(parts)] if parts else [table]
    tensors = {f"{table}.weight_scale_2": np.array(scale_2, np.float32)}
    for name, plane in {"weight": packed, "weight_scale": scales.view(float8_e4m3fn)}.items():
        tensors.update(zip((f"{stem}.{name}" for stem in stems), np.split(plane, len(stems))))
    return tensors


def changed(entries, changes):
    """A change to None removes the entry."""
    return {name: value for name, value in {**entries, **changes}.items() if value is not None}


def edit_header(path, edit):
    """Rewrites a safetensors header. `edit` changes the parsed one, or returns its new bytes."""
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    text = edit(header)
    text = text if isinstance(text, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[start:])


def save_folder(folder, config, tensors, files=1):
    """Deals the tensors round the files, so that neighbouring shards lie apart."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    weight_map = {}
    for number in range(files):
        file_name = f"model-{number + 1:05}-of-{files:05}.safetensors"
        names = list(tensors)[number::files]
        save_file({name: tensors[name] for name in names}, folder / file_name)
        weight_map.update(dict.fromkeys(names, file_name))
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder
