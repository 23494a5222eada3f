"""Random models as transformers saves them."""

import copy
import json

import bundled
import sparse_files
from qwen_files import INDEX

VOCABULARY = 500
BLOCK = (16, 32)
_BASE = "ngram_vocab_size_base"
_SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 48,
    "num_experts_per_tok": 3,
    "initializer_range": 0.2,
}
_OTHERS = {
    "granitemoe": {**_SIZES, "num_local_experts": 12},
    "mixtral": {**_SIZES, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {**_SIZES, "num_experts": 16, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
}
FAMILIES = ("qwen4_exp", *_OTHERS)


def auto_class(folder):
    import transformers

    is_qwen = json.loads((folder / "config.json").read_text())["model_type"] == "qwen4_exp"
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_qwen else 'CausalLM'}")


def save(family, folder, seed=0, qwen_changes=(), **save_options):
    import torch
    import transformers

    qwen = copy.deepcopy(bundled.vectors("qwen-tiny-config"))
    qwen["text_config"].update(ple_layer_ids=[1, 3], initializer_range=0.1)
    qwen["text_config"].update(qwen_changes)
    if family in _OTHERS:
        config = transformers.AutoConfig.for_model(family, **_OTHERS[family])
    else:
        config = transformers.AutoConfig.for_model(
            **(qwen if family == "qwen4_exp" else qwen["text_config"])
        )
    config.save_pretrained(folder)
    torch.manual_seed(seed)
    model = auto_class(folder).from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, **save_options)
    return folder


def stock(folder, **options):
    return auto_class(folder).from_pretrained(folder, **options)


def rewrite(source, folder, edit, **config_changes):
    """Copies a model, with `edit` applied to its dictionary of tensors."""
    from safetensors.torch import load_file, save_file

    folder.mkdir()
    tensors = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {**json.loads((source / "config.json").read_text()), **config_changes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def to_fp8(source, folder):
    """The published FP8 form of a Qwen, and a plain copy that holds its dequantised weights."""
    import torch

    plain = {}

    def store(tensors, name, scale):
        tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        plain[name] = (tensors[name].float() * scale).bfloat16()

    def quantise(tensors):
        for name, weight in list(tensors.items()):
            if ".ngram_embedding.shard_" in name:
                scale = torch.tensor([0.0021]).bfloat16()
                tensors[name.partition("shard_")[0] + "weight_scale"] = scale
                store(tensors, name, scale.float())
            elif ".experts." in name or name.endswith("self_attn.o_proj.weight"):
                blocks = weight.unflatten(1, (-1, BLOCK[1])).unflatten(0, (-1, BLOCK[0]))
                scales = tensors[name + "_scale_inv"] = blocks.abs().amax((1, 3)) / 440
                store(tensors, name, torch.kron(scales.float(), torch.ones(BLOCK)))
        # The published draft layer has experts of its own, which nobody loads.
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.ones(3, 5)

    scheme = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": BLOCK,
        "modules_to_convert": ["ple.ple_embedding.ngram_embedding"],
    }
    fp8 = rewrite(source, folder / "fp8", quantise, quantization_config=scheme)
    return fp8, rewrite(source, folder / "plain", lambda tensors: tensors.update(plain))


def with_published_table(folder, tokens):
    """A tiny Qwen around a sparse FP8 table of 51 GB. Returns its folder and reference."""
    from safetensors.torch import load_file, save_file

    (table := folder / "table").mkdir()
    reference, _ = sparse_files.qwen(table, tokens, None)
    hashing = {"ple_embed_dim": 2560, **reference.config, "hidden_size": 128}
    small = save("qwen4_exp", folder / "small", qwen_changes={**hashing, _BASE: 10})
    dense = load_file(small / "model.safetensors")
    dense = {name: tensor for name, tensor in dense.items() if ".ple_embedding." not in name}
    save_file(dense, table / "dense.safetensors", {"format": "pt"})
    index = json.loads((table / INDEX).read_text())
    index["weight_map"].update(dict.fromkeys(dense, "dense.safetensors"))
    (table / INDEX).write_text(json.dumps({"metadata": {}, **index}))
    config = json.loads((small / "config.json").read_text())
    config["text_config"][_BASE] = hashing[_BASE]
    (table / "config.json").write_text(json.dumps(config))
    return table, reference
