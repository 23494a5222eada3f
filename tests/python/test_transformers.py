"""What is served from checkpoints saved by transformers equals what that model holds."""

import copy
import json

import numpy as np
import pytest
from safetensors import safe_open

import bundled
import expert_files
from cli import assert_same

pytestmark = pytest.mark.full

EOS = 500
TOKENS = bundled.prose(700, vocab_size=EOS)
TOKENS[[0, 40, 41, 299]] = EOS


def save_tiny_model(folder, save_options=None, dtype="bfloat16", **text_config):
    import torch
    from transformers import AutoModelForImageTextToText, Qwen4ExpConfig

    config = copy.deepcopy(bundled.vectors("qwen-tiny-config"))
    config["text_config"].update(text_config)
    torch.manual_seed(0)
    config = Qwen4ExpConfig.from_dict(config)
    model = AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder, **(save_options or {}))


def embedding_output(folder):
    """[token, table, value] BF16 bits, as the reloaded model computes them in a forward pass."""
    import torch
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16)
    outputs = []
    for name, module in model.named_modules():
        if name.endswith(".ple.ple_embedding"):
            module.register_forward_hook(lambda _module, _inputs, out: outputs.append(out[0]))
    with torch.no_grad():
        model(input_ids=torch.tensor(TOKENS)[None])
    rows = torch.stack(outputs, dim=1)
    assert rows.dtype == torch.bfloat16
    assert rows.any(dim=-1).all(), "blank rows would hide a wrong row id"
    return rows.view(torch.uint16).numpy()


def check_gather(cli, folder, tables=1):
    expected = embedding_output(folder)
    assert expected.shape == (len(TOKENS), tables, 640)
    rows, _ = cli.gather(folder, TOKENS, chunk=300)
    assert_same(rows, expected)
    rows, _ = cli.gather(folder, TOKENS, dtype="f32", chunk=1)
    assert_same(rows, expected.astype(np.uint32) << 16)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_shard_size": "500KB"}, {"save_original_format": False}],
    ids=["default", "several files", "one table tensor"],
)
def test_each_way_of_saving(cli, tmp_path, options):
    save_tiny_model(tmp_path, options)
    check_gather(cli, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_wider_floats(cli, tmp_path, dtype):
    save_tiny_model(tmp_path, dtype=dtype)
    assert cli.report("inspect", tmp_path)["tables"][0]["encoding"] == f"f{dtype[-2:]}"
    assert_same(cli.gather(tmp_path, TOKENS)[0], embedding_output(tmp_path))


def test_shorter_last_shard(cli, tmp_path):
    save_tiny_model(tmp_path, split_ngram_parts=500)
    with safe_open(tmp_path / "model.safetensors", "numpy") as file:
        shards = [file.get_slice(name) for name in file.keys() if ".shard_" in name]  # noqa: SIM118
        assert sorted(shard.get_shape()[0] for shard in shards) == [1] + [9] * 455
    check_gather(cli, tmp_path)


def test_two_layers(cli, tmp_path):
    save_tiny_model(tmp_path, ple_layer_ids=[1, 3])
    check_gather(cli, tmp_path, tables=2)


def test_fp8_table(cli, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    # transformers loads this form but does not quantise to it, so its save is converted here.
    # Without a GPU it applies the scale while loading, with the same rounding.
    save_tiny_model(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    shards = [name for name in tensors if ".ngram_embedding.shard_" in name]
    scale = max(tensors[name].abs().max() for name in shards).reshape(1) / 440
    for name in shards:
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    tensors[shards[0].partition("shard_")[0] + "weight_scale"] = scale
    save_file(tensors, path, {"format": "pt"})

    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "modules_to_convert": ["ple.ple_embedding.ngram_embedding"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_gather(cli, tmp_path)


@pytest.mark.parametrize("per_expert", [True, False], ids=["per expert", "fused"])
@pytest.mark.parametrize("family", ["qwen4_exp_text", "qwen4_moe_text", "mixtral", "llama4_text"])
def test_experts(cli, tmp_path, family, per_expert):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    qwen = {**bundled.vectors("qwen-tiny-config")["text_config"], "model_type": family}
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 2}
    other = {**sizes, "intermediate_size_mlp": 24, "num_local_experts": 4, "model_type": family}
    if family == "qwen4_moe_text":
        del qwen["layer_types"]
    config = AutoConfig.for_model(**(qwen if family.startswith("qwen") else other))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    banks = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            planes = [module.gate_up_proj.data.normal_(), module.down_proj.data.normal_()]
            banks[name] = (
                torch.hstack([plane.flatten(1) for plane in planes]).view(torch.uint8).numpy()
            )
    model.save_pretrained(tmp_path, save_original_format=per_expert)
    expert_files.check_served(cli, tmp_path, banks)
    assert len(cli.report("inspect", tmp_path)["tables"]) == family.startswith("qwen")
